//! Direct alltoall, and gather and scatter, in which most blocks are empty.
//!
//! Each rank sends block `b` straight to rank `b`, a segment per step.
//! Cost: every byte moves once; each rank uses up to `p − 1` links. Any `p`.

use super::{
    Blocks,
    step::{Algorithm, Buffer, Step, others, segments},
};

pub(crate) struct Alltoall<'a> {
    pub rank: usize,
    pub size: usize,
    pub sends: Blocks<'a>,
    pub receives: Blocks<'a>,
    /// No block, sent or received, is longer.
    pub longest: usize,
    pub segment: usize,
    pub window: usize,
}

impl Algorithm for Alltoall<'_> {
    #[inline]
    fn steps(&self) -> usize {
        segments(self.longest, self.segment)
    }

    #[inline]
    fn window(&self) -> usize {
        self.window
    }

    #[inline]
    fn plan(&self, index: usize, step: &mut Step) {
        let from = |rank| Buffer::Input.span(self.sends.of(rank)).segment(index, self.segment);
        let into = |rank| Buffer::Output.span(self.receives.of(rank)).segment(index, self.segment);
        step.copy = Some((from(self.rank), into(self.rank)));
        for peer in others(self.rank, self.size) {
            step.send_any(peer, from(peer));
            step.receive_any(peer, into(peer));
        }
    }
}
