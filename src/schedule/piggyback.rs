//! Small calls with a different result for each rank, piggybacked on a signature exchange of several levels.
//!
//! As in a tree gather and scatter, leaders collect their groups' data in scratch on the way up, joining or
//! combining it, and on the way down each part gets the range that its ranks need. In an alltoall that is all the
//! inputs, from which each rank picks its blocks.
//!
//! Cost: the signature exchange's steps and links, then a local copy, or `p` in an alltoall. A frame has up to `n`
//! bytes, or `pn` in an alltoall. Any `p` for which the exchange has two levels or more.

use std::ops::Range;

use super::{
    Blocks, Widths,
    signature_exchange::SignatureExchange,
    step::{Algorithm, Buffer, Span, Step, overlap},
};
use crate::reduce::Stage;

pub(crate) struct Piggybacked<'a> {
    /// It carries nothing itself, and gives the pattern of frames.
    pub exchange: SignatureExchange<'a>,
    pub cargo: Cargo<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Cargo<'a> {
    /// A gather or a scatter: who has which block, and who gets which.
    Moved {
        sources: Blocks<'a>,
        destinations: Blocks<'a>,
    },
    Reduced {
        destinations: Blocks<'a>,
        widths: Widths,
    },
    Alltoall {
        block: usize,
    },
}

impl Piggybacked<'_> {
    fn size(&self) -> usize {
        self.exchange.tree.size()
    }

    /// The bytes, of all that the call moves, which come from `ranks`.
    fn held(&self, ranks: Range<usize>) -> Range<usize> {
        match self.cargo {
            Cargo::Moved { sources, .. } => sources.of_all(ranks),
            Cargo::Reduced { destinations, .. } => destinations.of_all(0..self.size()),
            Cargo::Alltoall { block } => Blocks::Equal(block * self.size()).of_all(ranks),
        }
    }

    /// Those that `ranks` need.
    fn needed(&self, ranks: Range<usize>) -> Range<usize> {
        match self.cargo {
            Cargo::Moved { destinations, .. } | Cargo::Reduced { destinations, .. } => {
                destinations.of_all(ranks)
            }
            Cargo::Alltoall { .. } => self.held(0..self.size()),
        }
    }

    /// Where a leader keeps `bytes` on the way up. Partial results lie after the finished ones.
    fn rising(&self, bytes: Range<usize>) -> Span {
        let Cargo::Reduced { widths, .. } = self.cargo else { return Buffer::Scratch.span(bytes) };
        let at = |byte| self.held(0..self.size()).end + byte / widths.element * widths.partial;
        Buffer::Scratch.span(at(bytes.start)..at(bytes.end))
    }

    /// Puts data in the empty frames of the exchange's step number `hop`.
    fn load(&self, hop: usize, step: &mut Step) {
        let SignatureExchange { tree, rank, .. } = self.exchange;
        let top = tree.levels() - 1;
        let level = top - top.abs_diff(hop);
        let group = tree.group(level, rank);
        let input = Buffer::Input.span(0..self.held(rank..rank + 1).len());
        let bytes = |from, to| match hop.cmp(&top) {
            std::cmp::Ordering::Less => self.held(group.part(from)),
            std::cmp::Ordering::Equal => overlap(&self.held(group.part(from)), &self.needed(group.part(to))),
            std::cmp::Ordering::Greater => self.needed(group.part(to)),
        };
        let place = |bytes| if hop > top { Buffer::Scratch.span(bytes) } else { self.rising(bytes) };
        let own = |to| if hop == 0 { input } else { place(bytes(rank, to)) };
        for send in &mut step.sends {
            send.from = own(send.peer);
        }
        let collects = hop <= top && rank % group.width == 0 && (hop == top || rank == group.ranks.start);
        if collects && matches!(self.cargo, Cargo::Reduced { .. }) {
            let (stage, bytes) = (Stage { first: hop == 0, last: hop == top }, bytes(rank, rank));
            let into = if stage.last { Buffer::Scratch.span(bytes) } else { self.rising(bytes) };
            step.receives.clear();
            return step.fold(group.leaders(), rank, own(rank), into, stage);
        }
        for receive in &mut step.receives {
            let into = place(bytes(receive.peer, rank));
            (receive.len, receive.into) = (into.len, Some(into));
        }
        if collects && hop == 0 {
            step.copy = Some((input, place(bytes(rank, rank))));
        }
    }
}

impl Algorithm for Piggybacked<'_> {
    fn steps(&self) -> usize {
        self.exchange.pass() + if matches!(self.cargo, Cargo::Alltoall { .. }) { self.size() } else { 1 }
    }

    fn window(&self) -> usize {
        1
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let rank = self.exchange.rank;
        match (index.checked_sub(self.exchange.pass()), self.cargo) {
            (None, _) => {
                self.exchange.plan(index, step);
                self.load(index, step);
            }
            (Some(source), Cargo::Alltoall { block }) => {
                let blocks = Blocks::Equal(block);
                let from = Buffer::Scratch.span(blocks.of(source * self.size() + rank));
                step.copy = Some((from, Buffer::Output.span(blocks.of(source))));
            }
            (Some(_), _) => {
                let from = Buffer::Scratch.span(self.needed(rank..rank + 1));
                step.copy = Some((from, Buffer::Output.span(0..from.len)));
            }
        }
    }

    fn scratch(&self) -> usize {
        self.rising(self.held(0..self.size())).range().end
    }
}
