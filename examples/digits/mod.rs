//! What the training examples share: handwritten digits, a small network, and seeded randomness.
//!
//! Nothing here uses rankwise. `README.md` in this folder credits the data.

pub mod model;

/// Pixels in an image.
pub const PIXELS: usize = 64;

/// One labelled image.
pub struct Sample {
    /// From 0 (paper) to 1 (ink).
    pub pixels: [f32; PIXELS],
    /// What the image shows.
    pub digit: u8,
}

/// The training set and the test set, which is every fifth image.
pub fn load() -> (Vec<Sample>, Vec<Sample>) {
    let (mut train, mut test) = (Vec::new(), Vec::new());
    for (index, line) in include_str!("digits.csv").lines().enumerate() {
        let fields: Vec<u8> =
            line.split(',').map(|field| field.parse().expect("digits.csv holds small numbers")).collect();
        let sample =
            Sample { pixels: std::array::from_fn(|at| f32::from(fields[at]) / 16.0), digit: fields[PIXELS] };
        if index % 5 == 4 { &mut test } else { &mut train }.push(sample);
    }
    (train, test)
}

/// Part `index` of `items`, cut into `parts` runs whose lengths differ by at most one.
pub fn shard<T>(items: &[T], index: usize, parts: usize) -> &[T] {
    &items[items.len() * index / parts..items.len() * (index + 1) / parts]
}

/// A linear congruential generator: one seed gives one sequence, on every machine.
pub struct Random(pub u64);

impl Random {
    /// Uniform from 0 up to 1.
    pub fn fraction(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for len in (2..=items.len()).rev() {
            items.swap(len - 1, (self.fraction() * len as f64) as usize);
        }
    }
}
