//! Choosing how to write into a ring: through the cache, or past it.
//!
//! The lines of a ring were last touched by its readers. If they share a cache with the writer, plain
//! stores are best. If they are on another chiplet or socket, each line must first be fetched back from them,
//! and going through memory is over twice as fast. Threads and virtual CPUs move, so the writer times both.

use std::time::Instant;

use crate::transport::copy::{Cache, copy};

/// Shorter copies are not worth a look at the clock.
const TIMED: usize = 16 << 10;
/// One timed copy in this many tries the way that has been slower.
const TRIAL: u32 = 128;

pub(super) struct WriteMode {
    /// Seconds per byte, through the cache and past it.
    keep: f32,
    bypass: f32,
    copies: u32,
}

impl WriteMode {
    pub fn new() -> Self {
        Self { keep: f32::INFINITY, bypass: f32::INFINITY, copies: 0 }
    }

    #[inline]
    pub fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        if from.len() < TIMED {
            return copy(to, from, Cache::Keep);
        }
        let (cache, began) = (self.choose(), Instant::now());
        copy(to, from, cache);
        self.learn(cache, began.elapsed().as_secs_f32() / from.len() as f32);
    }

    fn choose(&mut self) -> Cache {
        self.copies = self.copies.wrapping_add(1);
        // Going past the cache slows the readers too, so it must win clearly.
        let bypass = self.keep > 1.5 * self.bypass;
        if bypass != self.copies.is_multiple_of(TRIAL) { Cache::Bypass } else { Cache::Keep }
    }

    /// A cost falls at once and rises slowly, so that an interrupt does not count.
    fn learn(&mut self, cache: Cache, sample: f32) {
        let cost = if cache == Cache::Keep { &mut self.keep } else { &mut self.bypass };
        *cost = sample.min(1.1 * *cost).max(1e-12);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 copies go past the cache, which costs 1, when going through it costs `keep`.
    fn bypassed(write_mode: &mut WriteMode, keep: impl Fn(usize) -> f32) -> usize {
        let bypasses = |&index: &usize| {
            let cache = write_mode.choose();
            write_mode.learn(cache, if cache == Cache::Keep { keep(index) } else { 1.0 });
            cache == Cache::Bypass
        };
        (0..1000).filter(bypasses).count()
    }

    #[test]
    fn choice_follows_the_readers_and_ignores_interrupts() {
        let mut write_mode = WriteMode::new();
        assert!(bypassed(&mut write_mode, |index| if index % 10 == 9 { 500.0 } else { 1.0 }) < 10);
        assert!(bypassed(&mut write_mode, |_| 3.0) > 980);
        assert!(bypassed(&mut write_mode, |_| 0.7) < 140);
    }
}
