//! Ring allgather and chain broadcast.
//!
//! Each rank passes on to the next what it has received from the one before. A batch of segments makes each hop
//! together, so the first has arrived by the time the last has left. With one block, as in a broadcast, the ring
//! is a pipelined chain from the root.
//! Cost: `p − 1` steps per segment, or in a chain for the first and then one each; each rank sends every
//! block but one, over one link. Any `p` from 2.

use super::{
    Blocks,
    step::{Algorithm, Buffer, Step},
};

pub(crate) struct RingGather<'a> {
    pub rank: usize,
    pub size: usize,
    pub blocks: Blocks<'a>,
    pub in_place: bool,
    pub segment: usize,
    /// The most segments in a batch.
    pub batch: usize,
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

    fn segments(&self) -> usize {
        self.blocks.longest().div_ceil(self.segment)
    }

    fn batches(&self) -> usize {
        self.segments().div_ceil(self.batch).max(1)
    }
}

impl Algorithm for RingGather<'_> {
    fn steps(&self) -> usize {
        match self.chain() {
            Some(_) => self.segments() + self.size - 2,
            None => self.batches() * self.window() * (self.size - 1),
        }
    }

    /// In a chain no rank waits for an answer, so the links' own buffers keep it full.
    fn window(&self) -> usize {
        if self.chain().is_some() { 1 } else { self.segments().div_ceil(self.batches()).max(1) }
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let behind = |distance: usize| (self.rank + self.size - distance) % self.size;
        if let Some(hops) = self.chain() {
            // Segment `s` leaves the root in step `s`.
            let whole = Buffer::Output.span(self.blocks.of(behind(hops)));
            if index >= hops && hops + 1 < self.size {
                step.send_any((self.rank + 1) % self.size, whole.segment(index - hops, self.segment));
            }
            if index + 1 >= hops && hops > 0 {
                step.receive_any(behind(1), whole.segment(index + 1 - hops, self.segment));
            }
            return;
        }
        let (batch, passes) = (self.window(), index / self.window());
        let (segment, hops) = (passes / (self.size - 1) * batch + index % batch, passes % (self.size - 1));
        let piece = |rank| Buffer::Output.span(self.blocks.of(rank)).segment(segment, self.segment);
        let mut outgoing = piece(behind(hops));
        if hops == 0 && !self.in_place {
            outgoing = Buffer::Input.span(0..self.blocks.of(self.rank).len()).segment(segment, self.segment);
            step.copy = Some((outgoing, piece(self.rank)));
        }
        step.send_any((self.rank + 1) % self.size, outgoing);
        step.receive_any(behind(1), piece(behind(hops + 1)));
    }
}
