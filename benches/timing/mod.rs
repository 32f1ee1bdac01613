//! Times a short operation on one thread, and prints a row of a table.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

/// A batch runs for at least this long, so that reading the clock costs nothing.
const BATCH: Duration = Duration::from_millis(1);
const BATCHES: usize = 31;

/// A named measurement that the command line asks for.
pub struct Case(String);

impl Case {
    /// `None` unless `name` contains every argument on the command line that is not a flag.
    pub fn new(name: String) -> Option<Self> {
        let wanted = std::env::args().skip(1).all(|word| word.starts_with('-') || name.contains(&word));
        wanted.then_some(Self(name))
    }

    /// Prints the least and the median time of `operation`, and the rate at which it handles its `bytes`.
    pub fn time<T>(self, bytes: usize, mut operation: impl FnMut() -> T) {
        let mut batch = |calls: u32| {
            let start = Instant::now();
            for _ in 0..calls {
                black_box(operation());
            }
            start.elapsed()
        };
        let mut calls = 1;
        while batch(calls) < BATCH {
            calls *= 2;
        }
        let mut times = [(); BATCHES].map(|()| batch(calls).as_nanos() as f64 / f64::from(calls));
        times.sort_by(f64::total_cmp);
        let (least, median) = (times[0], times[BATCHES / 2]);
        let rate = bytes as f64 / median;
        println!("{:<32} least {least:>12.1} ns  median {median:>12.1} ns {rate:>7.2} GB/s", self.0);
    }
}
