//! Direct exchange: alltoall, and gather and scatter, in which most blocks are empty.
//!
//! Each rank sends block `b` straight to rank `b`, a segment per round.
//! Cost: every byte moves once; each rank uses up to `p − 1` links. Any `p`.

use super::{
    Blocks,
    round::{Algorithm, Buffer, Round, others, segments},
};

pub(crate) struct Exchange<'a> {
    pub rank: usize,
    pub size: usize,
    pub sends: Blocks<'a>,
    pub receives: Blocks<'a>,
    /// No block, sent or received, is longer.
    pub longest: usize,
    pub segment: usize,
}

impl Algorithm for Exchange<'_> {
    #[inline]
    fn rounds(&self) -> usize {
        segments(self.longest, self.segment)
    }

    fn plan(&self, index: usize, round: &mut Round) {
        let from = |rank| Buffer::Input.span(self.sends.of(rank)).segment(index, self.segment);
        let into = |rank| Buffer::Output.span(self.receives.of(rank)).segment(index, self.segment);
        round.copy = Some((from(self.rank), into(self.rank)));
        for peer in others(self.rank, self.size) {
            round.send_any(peer, from(peer));
            round.receive_any(peer, into(peer));
        }
    }
}
