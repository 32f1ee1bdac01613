//! Direct allgather and broadcast.
//!
//! Each rank sends its block straight to every other, a segment per round. In shared memory the
//! segment is written once and read by all.
//! Cost: each rank sends its block to `p − 1` others and receives every other block once. Any `p`.

use super::{
    Blocks,
    round::{Algorithm, Buffer, Round, others, segments},
};

pub(crate) struct DirectGather<'a> {
    pub rank: usize,
    pub size: usize,
    pub blocks: Blocks<'a>,
    pub in_place: bool,
    pub segment: usize,
}

impl Algorithm for DirectGather<'_> {
    fn rounds(&self) -> usize {
        segments(self.blocks.longest(), self.segment)
    }

    fn plan(&self, index: usize, round: &mut Round) {
        let piece = |rank| Buffer::Output.span(self.blocks.of(rank)).segment(index, self.segment);
        let mut own = piece(self.rank);
        if !self.in_place {
            own = Buffer::Input.span(0..self.blocks.of(self.rank).len()).segment(index, self.segment);
            round.copy = Some((own, piece(self.rank)));
        }
        for peer in others(self.rank, self.size) {
            round.send_any(peer, own);
            round.receive_any(peer, piece(peer));
        }
    }
}
