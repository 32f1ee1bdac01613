//! Ring allgather and broadcast.
//!
//! Each rank passes on to the next what it has just received from the one before, a segment at a
//! time. With one block, as in a broadcast, the ring is a pipelined chain from the root.
//! Cost: `p − 1` rounds per segment, or in a chain for the first and then one each; each rank sends every
//! block but one, over one link, so data enters a host of consecutive ranks only once. Any `p` from 2.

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

impl RingGather<'_> {
    /// In a broadcast, how many hops we are from the root.
    fn chain(&self) -> Option<usize> {
        match self.blocks {
            Blocks::Only { rank: root, .. } if self.in_place => {
                Some((self.rank + self.size - root) % self.size)
            }
            _ => None,
        }
    }
}

impl Algorithm for RingGather<'_> {
    fn rounds(&self) -> usize {
        let segments = self.blocks.longest().div_ceil(self.segment);
        if self.chain().is_some() { segments + self.size - 2 } else { segments * (self.size - 1) }
    }

    fn plan(&self, index: usize, round: &mut Round) {
        let behind = |distance: usize| (self.rank + self.size - distance) % self.size;
        if let Some(hops) = self.chain() {
            // Segment `s` leaves the root in round `s`.
            let whole = Buffer::Output.span(self.blocks.of(behind(hops)));
            if index >= hops && hops + 1 < self.size {
                round.send_any((self.rank + 1) % self.size, whole.segment(index - hops, self.segment));
            }
            if index + 1 >= hops && hops > 0 {
                round.receive_any(behind(1), whole.segment(index + 1 - hops, self.segment));
            }
            return;
        }
        let (segment, hops) = (index / (self.size - 1), index % (self.size - 1));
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
