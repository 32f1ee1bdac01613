//! The signature exchange: the pattern in which every collective starts, whatever its arguments.
//!
//! Ranks report up a [`Tree`] to their groups' leaders, the top group's leaders all exchange, and the
//! answer spreads back down. Each frame carries the call's signature, and a rank stops at the first that
//! differs from its own, so finishing proves that all ranks agree. Small data is piggybacked on these frames.
//!
//! Cost: `2L − 1` steps for `L` levels. Up to the top group's width that is one step, everyone to
//! everyone, in which each rank sends its data to `p − 1` others. Any `p`.

use super::{
    Blocks, Widths,
    step::{Algorithm, Buffer, Span, Step, segments},
    tree::{Group, Tree},
};
use crate::reduce::Stage;

#[derive(Clone, Copy)]
pub(crate) struct SignatureExchange<'a> {
    pub tree: &'a Tree,
    pub rank: usize,
    pub piggyback: Piggyback<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Piggyback<'a> {
    Nothing,
    /// Leaders combine what they receive. Data beyond a segment repeats the pattern.
    Reduction {
        len: usize,
        widths: Widths,
        segment: usize,
    },
    /// Leaders join what they receive.
    Blocks {
        blocks: Blocks<'a>,
        in_place: bool,
    },
}

impl SignatureExchange<'_> {
    /// The steps of one pass over the tree.
    #[inline]
    pub fn pass(&self) -> usize {
        2 * self.tree.levels() - 1
    }

    /// What `leader` holds for the group at `level`.
    #[inline(always)]
    fn holding(&self, group: &Group, leader: usize, level: usize, pass: usize) -> Span {
        match self.piggyback {
            Piggyback::Blocks { blocks, in_place: false } if level == 0 && leader == self.rank => {
                Buffer::Input.span(0..blocks.of(leader).len())
            }
            Piggyback::Blocks { blocks, .. } => Buffer::Output.span(blocks.of_all(group.part(leader))),
            _ if level == 0 => self.result(pass),
            _ => self.partial(pass),
        }
    }

    #[inline]
    fn result(&self, pass: usize) -> Span {
        match self.piggyback {
            Piggyback::Nothing => Span::EMPTY,
            Piggyback::Reduction { len, segment, .. } => Buffer::Output.span(0..len).segment(pass, segment),
            Piggyback::Blocks { blocks, .. } => Buffer::Output.span(blocks.of_all(0..self.tree.size())),
        }
    }

    /// Where a reduction's partial result lies: in place, unless it is wider than the elements.
    fn partial(&self, pass: usize) -> Span {
        match self.piggyback {
            Piggyback::Reduction { widths, .. } if widths.partial != widths.element => {
                Buffer::Scratch.span(0..self.result(pass).len / widths.element * widths.partial)
            }
            _ => self.result(pass),
        }
    }

    #[inline(never)]
    fn plan_in_tree(&self, index: usize, step: &mut Step) {
        let (pass, hop, top) = (index / self.pass(), index % self.pass(), self.tree.levels() - 1);
        self.hop(pass, hop, top, &self.tree.group(top - top.abs_diff(hop), self.rank), step);
    }

    /// One step of a pass, in our `group`. Hops go up to level `top`, and down again.
    #[inline(always)]
    fn hop(&self, pass: usize, hop: usize, top: usize, group: &Group, step: &mut Step) {
        let (rank, level) = (self.rank, top - top.abs_diff(hop));
        if rank & (group.width - 1) != 0 {
            return;
        }
        let head = group.ranks.start;
        let peers = || group.leaders().filter(|&leader| leader != rank);
        if hop > top {
            let result = self.result(pass);
            return if rank == head {
                peers().for_each(|peer| step.send(peer, result))
            } else {
                step.receive(head, result)
            };
        }

        let own = self.holding(group, rank, level, pass);
        if level == top {
            peers().for_each(|peer| step.send(peer, own));
        } else if rank != head {
            return step.send(head, own);
        }
        if let Piggyback::Reduction { .. } = self.piggyback {
            let stage = Stage { first: level == 0, last: level == top };
            let into = if stage.last { self.result(pass) } else { self.partial(pass) };
            return step.fold(group.leaders(), rank, own, into, stage);
        }
        for peer in peers() {
            step.receive(peer, self.holding(group, peer, level, pass));
        }
        if let (Piggyback::Blocks { blocks, .. }, Buffer::Input) = (self.piggyback, own.buffer) {
            step.copy = Some((own, Buffer::Output.span(blocks.of(rank))));
        }
    }
}

impl Algorithm for SignatureExchange<'_> {
    #[inline]
    fn steps(&self) -> usize {
        match self.piggyback {
            Piggyback::Reduction { len, segment, .. } => segments(len, segment).max(1) * self.pass(),
            _ => self.pass(),
        }
    }

    #[inline]
    fn window(&self) -> usize {
        1
    }

    #[inline(always)]
    fn plan(&self, index: usize, step: &mut Step) {
        if let (1, Piggyback::Nothing) = (self.tree.levels(), self.piggyback) {
            for peer in (0..self.tree.size()).filter(|&peer| peer != self.rank) {
                step.send(peer, Span::EMPTY);
                step.receive(peer, Span::EMPTY);
            }
        } else if self.tree.levels() == 1 {
            // With these constants, most of a hop is compiled away.
            self.hop(index, 0, 0, &Group { ranks: 0..self.tree.size(), width: 1 }, step);
        } else {
            self.plan_in_tree(index, step);
        }
    }

    #[inline]
    fn scratch(&self) -> usize {
        let partial = (self.tree.levels() > 1).then(|| self.partial(0));
        partial.filter(|span| span.buffer == Buffer::Scratch).map_or(0, |span| span.len)
    }
}
