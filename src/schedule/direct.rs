//! Direct allgather and broadcast.
//!
//! Each rank sends its block straight to every other, a segment per step. In shared memory the
//! segment is written once and read by all.
//! Cost: each rank sends its block to `p − 1` others and receives every other block once. Any `p`.

use super::{
    Blocks,
    step::{Algorithm, Buffer, Step, others, segments},
};

pub(crate) struct DirectGather<'a> {
    pub rank: usize,
    pub size: usize,
    pub blocks: Blocks<'a>,
    pub in_place: bool,
    pub segment: usize,
    pub window: usize,
}

impl Algorithm for DirectGather<'_> {
    fn steps(&self) -> usize {
        segments(self.blocks.longest(), self.segment)
    }

    #[inline]
    fn window(&self) -> usize {
        self.window
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let piece = |rank| Buffer::Output.span(self.blocks.of(rank)).segment(index, self.segment);
        let mut own = piece(self.rank);
        if !self.in_place {
            own = Buffer::Input.span(0..self.blocks.of(self.rank).len()).segment(index, self.segment);
            step.copy = Some((own, piece(self.rank)));
        }
        for peer in others(self.rank, self.size) {
            step.send_any(peer, own);
            step.receive_any(peer, piece(peer));
        }
    }
}
