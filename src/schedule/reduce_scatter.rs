//! Direct reduce-scatter, and reduce, in which one block is everything.
//!
//! Each rank sends block `b` straight to rank `b`, which combines the `p` copies in tree order.
//! Cost: one step per segment; each rank sends `n(p − 1)/p` bytes over `p − 1` links. Any `p`.

use super::{
    Blocks,
    step::{Algorithm, Buffer, Step, others, segments},
};
use crate::reduce::Stage;

pub(crate) struct ReduceScatter<'a> {
    pub rank: usize,
    pub size: usize,
    pub blocks: Blocks<'a>,
    pub segment: usize,
    pub window: usize,
}

impl Algorithm for ReduceScatter<'_> {
    #[inline]
    fn steps(&self) -> usize {
        segments(self.blocks.longest(), self.segment)
    }

    #[inline]
    fn window(&self) -> usize {
        self.window
    }

    #[inline]
    fn plan(&self, index: usize, step: &mut Step) {
        let piece = |rank| Buffer::Input.span(self.blocks.of(rank)).segment(index, self.segment);
        for peer in others(self.rank, self.size) {
            step.send_any(peer, piece(peer));
        }
        let into = Buffer::Output.span(0..self.blocks.of(self.rank).len()).segment(index, self.segment);
        if into.len > 0 {
            step.fold(0..self.size, self.rank, piece(self.rank), into, Stage { first: true, last: true });
        }
    }
}
