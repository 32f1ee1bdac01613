//! The opening: the pattern in which every collective starts, whatever its arguments.
//!
//! Ranks report up a [`Tree`] to their groups' leaders, the top group's leaders all exchange, and the
//! answer spreads back down. Each frame carries the call's signature, and a rank stops at the first that
//! differs from its own, so finishing the opening proves that all ranks agree. Small data rides along.
//!
//! Cost: `2L − 1` rounds for `L` levels. Up to the top group's width that is one round, everyone to
//! everyone, in which each rank sends its data to `p − 1` others. Any `p`.

use super::{
    Blocks, Widths,
    round::{Algorithm, Buffer, Round, Span, segments},
    tree::{Group, Tree},
};
use crate::reduce::Stage;

#[derive(Clone, Copy)]
pub(crate) struct Opening<'a> {
    pub tree: &'a Tree,
    pub rank: usize,
    pub cargo: Cargo<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Cargo<'a> {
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

impl Opening<'_> {
    /// The rounds of one pass over the tree.
    #[inline]
    pub fn pass(&self) -> usize {
        2 * self.tree.levels() - 1
    }

    /// What `leader` holds for the group at `level`.
    #[inline(always)]
    fn holding(&self, group: &Group, leader: usize, level: usize, pass: usize) -> Span {
        match self.cargo {
            Cargo::Blocks { blocks, in_place: false } if level == 0 && leader == self.rank => {
                Buffer::Input.span(0..blocks.of(leader).len())
            }
            Cargo::Blocks { blocks, .. } => Buffer::Output.span(blocks.of_all(group.part(leader))),
            _ if level == 0 => self.result(pass),
            _ => self.partial(pass),
        }
    }

    #[inline]
    fn result(&self, pass: usize) -> Span {
        match self.cargo {
            Cargo::Nothing => Span::EMPTY,
            Cargo::Reduction { len, segment, .. } => Buffer::Output.span(0..len).segment(pass, segment),
            Cargo::Blocks { blocks, .. } => Buffer::Output.span(blocks.of_all(0..self.tree.size())),
        }
    }

    /// Where a reduction's partial result lies: in place, unless it is wider than the elements.
    fn partial(&self, pass: usize) -> Span {
        match self.cargo {
            Cargo::Reduction { widths, .. } if widths.partial != widths.element => {
                Buffer::Scratch.span(0..self.result(pass).len / widths.element * widths.partial)
            }
            _ => self.result(pass),
        }
    }

    #[inline(never)]
    fn plan_in_tree(&self, index: usize, round: &mut Round) {
        let (pass, step, top) = (index / self.pass(), index % self.pass(), self.tree.levels() - 1);
        self.step(pass, step, top, &self.tree.group(top - top.abs_diff(step), self.rank), round);
    }

    /// One round of a pass, in our `group`. Steps go up to level `top`, and down again.
    #[inline(always)]
    fn step(&self, pass: usize, step: usize, top: usize, group: &Group, round: &mut Round) {
        let (rank, level) = (self.rank, top - top.abs_diff(step));
        if rank & (group.width - 1) != 0 {
            return;
        }
        let head = group.ranks.start;
        let peers = || group.leaders().filter(|&leader| leader != rank);
        if step > top {
            let result = self.result(pass);
            return if rank == head {
                peers().for_each(|peer| round.send(peer, result))
            } else {
                round.receive(head, result)
            };
        }

        let own = self.holding(group, rank, level, pass);
        if level == top {
            peers().for_each(|peer| round.send(peer, own));
        } else if rank != head {
            return round.send(head, own);
        }
        if let Cargo::Reduction { .. } = self.cargo {
            let stage = Stage { first: level == 0, last: level == top };
            let into = if stage.last { self.result(pass) } else { self.partial(pass) };
            return round.fold(group.leaders(), rank, own, into, stage);
        }
        for peer in peers() {
            round.receive(peer, self.holding(group, peer, level, pass));
        }
        if let (Cargo::Blocks { blocks, .. }, Buffer::Input) = (self.cargo, own.buffer) {
            round.copy = Some((own, Buffer::Output.span(blocks.of(rank))));
        }
    }
}

impl Algorithm for Opening<'_> {
    #[inline]
    fn rounds(&self) -> usize {
        match self.cargo {
            Cargo::Reduction { len, segment, .. } => segments(len, segment).max(1) * self.pass(),
            _ => self.pass(),
        }
    }

    #[inline(always)]
    fn plan(&self, index: usize, round: &mut Round) {
        if self.tree.levels() == 1 {
            // With these constants, most of a step is compiled away.
            self.step(index, 0, 0, &Group { ranks: 0..self.tree.size(), width: 1 }, round);
        } else {
            self.plan_in_tree(index, round);
        }
    }

    #[inline]
    fn scratch(&self) -> usize {
        let partial = (self.tree.levels() > 1).then(|| self.partial(0));
        partial.filter(|span| span.buffer == Buffer::Scratch).map_or(0, |span| span.len)
    }
}
