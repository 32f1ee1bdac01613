//! Pipelined chain broadcast to some of the ranks.
//!
//! Each segment goes from the first of the listed ranks to the next, and so on. Segment `s` leaves the rank at place
//! `d` in step `s + d × lag`. The other ranks take part in the signature exchange alone.
//!
//! Cost: each listed rank but the first receives `n` bytes, and each but the last sends them. Any number from 2.

use super::step::{Algorithm, Buffer, Step};

pub(crate) struct Multicast<'a> {
    pub ranks: &'a [usize],
    /// Where this rank is among them, if it is.
    pub place: Option<usize>,
    pub len: usize,
    pub segment: usize,
    /// The segments in flight on each hop, from 1.
    pub lag: usize,
}

impl Algorithm for Multicast<'_> {
    fn steps(&self) -> usize {
        self.len.div_ceil(self.segment) + (self.ranks.len() - 2) * self.lag
    }

    fn window(&self) -> usize {
        self.lag
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let Some(place) = self.place else { return };
        let after = |hops: usize| {
            Some(Buffer::Output.span(0..self.len).segment(index.checked_sub(hops * self.lag)?, self.segment))
        };
        if let (Some(&next), Some(segment)) = (self.ranks.get(place + 1), after(place)) {
            step.send_any(next, segment);
        }
        if let Some(segment) = place.checked_sub(1).and_then(after) {
            step.receive_any(self.ranks[place - 1], segment);
        }
    }
}
