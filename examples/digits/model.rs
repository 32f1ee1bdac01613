//! A network with one hidden layer, over one flat slice of weights.
//!
//! A layer's weights are a row for each input, then a row of biases. The hidden layer comes first.

use super::{PIXELS, Random, Sample};

/// Units in the hidden layer.
pub const HIDDEN: usize = 48;
/// Outputs: a score for each digit.
pub const DIGITS: usize = 10;
/// Weights in the hidden layer.
pub const HIDDEN_WEIGHTS: usize = (PIXELS + 1) * HIDDEN;
/// Weights in all.
pub const WEIGHTS: usize = HIDDEN_WEIGHTS + (HIDDEN + 1) * DIGITS;

/// Small random weights.
pub fn initial_weights(random: &mut Random) -> Vec<f32> {
    (0..WEIGHTS).map(|_| (random.fraction() as f32 - 0.5) * 0.4).collect()
}

/// The digit with the highest score.
pub fn predict(weights: &[f32], sample: &Sample) -> u8 {
    let (lower, upper) = weights.split_at(HIDDEN_WEIGHTS);
    let scores: [f32; DIGITS] = forward(upper, &activate(forward(lower, &sample.pixels)));
    (0..DIGITS).max_by(|&a, &b| scores[a].total_cmp(&scores[b])).expect("there are ten scores") as u8
}

/// The share of `samples` whose prediction is right.
pub fn accuracy(predictions: &[u8], samples: &[Sample]) -> f64 {
    assert_eq!(predictions.len(), samples.len());
    let right = predictions.iter().zip(samples).filter(|(digit, sample)| **digit == sample.digit).count();
    right as f64 / samples.len() as f64
}

/// Sets `gradient` to the sum of the samples' gradients, and returns the sum of their losses.
pub fn gradient(weights: &[f32], samples: &[Sample], gradient: &mut [f32]) -> f32 {
    gradient.fill(0.0);
    let (lower, upper) = weights.split_at(HIDDEN_WEIGHTS);
    let (lower_gradient, upper_gradient) = gradient.split_at_mut(HIDDEN_WEIGHTS);
    let mut total = 0.0;
    for sample in samples {
        let hidden = activate(forward(lower, &sample.pixels));
        let (loss, score_slopes) = cross_entropy(forward(upper, &hidden), sample.digit);
        add_gradient(upper_gradient, &hidden, &score_slopes);
        add_gradient(lower_gradient, &sample.pixels, &backward(upper, &hidden, &score_slopes));
        total += loss;
    }
    total
}

/// One step of descent with momentum, for a `gradient` that is a sum over `images`.
pub fn descend(weights: &mut [f32], velocity: &mut [f32], gradient: &[f32], images: usize, rate: f32) {
    const MOMENTUM: f32 = 0.9;
    for ((weight, velocity), gradient) in weights.iter_mut().zip(velocity).zip(gradient) {
        *velocity = MOMENTUM * *velocity + gradient / images as f32;
        *weight -= rate * *velocity;
    }
}

/// One layer's outputs.
pub fn forward<const N: usize>(layer: &[f32], inputs: &[f32]) -> [f32; N] {
    let mut outputs = [0.0; N];
    for (row, &input) in layer.chunks_exact(N).zip(inputs.iter().chain(&[1.0])) {
        add_scaled(&mut outputs, row, input);
    }
    outputs
}

/// The hidden units' activation: a rectifier.
pub fn activate(sums: [f32; HIDDEN]) -> [f32; HIDDEN] {
    sums.map(|sum| sum.max(0.0))
}

/// The loss of `scores` for an image of `digit`, and its derivative with respect to each score.
pub fn cross_entropy(scores: [f32; DIGITS], digit: u8) -> (f32, [f32; DIGITS]) {
    let highest = scores.into_iter().fold(f32::MIN, f32::max);
    let odds = scores.map(|score| (score - highest).exp());
    let total: f32 = odds.iter().sum();
    let mut slopes = odds.map(|odds| odds / total);
    slopes[usize::from(digit)] -= 1.0;
    (total.ln() + highest - scores[usize::from(digit)], slopes)
}

/// Backpropagates those derivatives, the slopes, through the output layer and the activation.
pub fn backward(upper: &[f32], hidden: &[f32; HIDDEN], score_slopes: &[f32; DIGITS]) -> [f32; HIDDEN] {
    std::array::from_fn(|unit| {
        let row = &upper[unit * DIGITS..][..DIGITS];
        if hidden[unit] > 0.0 {
            row.iter().zip(score_slopes).map(|(weight, slope)| weight * slope).sum()
        } else {
            0.0
        }
    })
}

/// Adds one sample's part to a layer's gradient, given the derivatives with respect to its outputs.
pub fn add_gradient(layer_gradient: &mut [f32], inputs: &[f32], slopes: &[f32]) {
    for (row, &input) in layer_gradient.chunks_exact_mut(slopes.len()).zip(inputs.iter().chain(&[1.0])) {
        add_scaled(row, slopes, input);
    }
}

fn add_scaled(sums: &mut [f32], values: &[f32], scale: f32) {
    // About half of the pixels and of the hidden units are zero.
    if scale != 0.0 {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += scale * value;
        }
    }
}

/// A fingerprint of every bit of the weights (FNV-1a).
pub fn checksum(weights: &[f32]) -> u64 {
    let bytes = weights.iter().flat_map(|weight| weight.to_le_bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
