//! The order in which a long buffer is read: several parts of it, side by side.
//!
//! A CPU prefetches along each part on its own, so more lines are on their way at once. On Zen 3, reading
//! from memory or from another chiplet's cache took about a fifth less time than in one sweep.

pub(crate) const CACHE_LINE: usize = 64;
pub(crate) const PARTS: usize = 4;

/// The bytes in each part of a buffer of `len`: whole lines. The rest comes after them.
#[inline(always)]
pub(crate) fn part_len(len: usize) -> usize {
    // Parts a power of two apart would compete for the same sets of the cache.
    (len / (PARTS * CACHE_LINE)).saturating_sub(5) * CACHE_LINE
}
