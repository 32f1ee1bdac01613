//! Ring allgather and broadcast.
//!
//! Each rank passes on to the next what it has just received from the one before, a segment at a
//! time. With one block, as in a broadcast, the ring is a pipelined chain from the root.
//! Cost: `p − 1` rounds per segment; each rank sends every block but one, over one link, so data enters
//! a host of consecutive ranks only once. Any `p` from 2.

use super::{
    Blocks,
    round::{Algorithm, Buffer, Round},
};

pub(crate) struct RingGather<'a> {
    pub rank: usize,
    pub size: usize,
    pub blocks: Blocks<'a>,
    pub in_place: bool,
    pub segment: usize,
}

impl Algorithm for RingGather<'_> {
    fn rounds(&self) -> usize {
        self.blocks.longest().div_ceil(self.segment) * (self.size - 1)
    }

    fn plan(&self, index: usize, round: &mut Round) {
        let (segment, hops) = (index / (self.size - 1), index % (self.size - 1));
        let behind = |distance: usize| (self.rank + self.size - distance) % self.size;
        let piece = |rank| Buffer::Output.span(self.blocks.of(rank)).segment(segment, self.segment);
        let mut outgoing = piece(behind(hops));
        if hops == 0 && !self.in_place {
            outgoing = Buffer::Input.span(0..self.blocks.of(self.rank).len()).segment(segment, self.segment);
            round.copy = Some((outgoing, piece(self.rank)));
        }
        round.send_any((self.rank + 1) % self.size, outgoing);
        round.receive_any(behind(1), piece(behind(hops + 1)));
    }
}
