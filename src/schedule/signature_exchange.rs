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

    #[inline(always)]
    fn result(&self, pass: usize) -> Span {
        match self.piggyback {
            Piggyback::Nothing => Span::EMPTY,
            Piggyback::Reduction { len, segment, .. } => Buffer::Output.span(0..len).segment(pass, segment),
            Piggyback::Blocks { blocks, .. } => Buffer::Output.span(blocks.of_all(0..self.tree.size())),
        }
    }

    /// Where the data of `rank` ends up.
    #[inline(always)]
    fn place(&self, rank: usize, pass: usize) -> Span {
        match self.piggyback {
            Piggyback::Blocks { blocks, .. } => Buffer::Output.span(blocks.of(rank)),
            _ => self.result(pass),
        }
    }

    /// Where a reduction's partial result lies: in place, unless it is wider than the elements.
    #[inline(always)]
    fn partial(&self, pass: usize) -> Span {
        match self.piggyback {
            Piggyback::Reduction { widths, .. } if widths.partial != widths.element => {
                Buffer::Scratch.span(0..self.result(pass).len / widths.element * widths.partial)
            }
            _ => self.result(pass),
        }
    }

    /// The only step of a pass over a tree of one level.
    #[inline(always)]
    fn plan_all_to_all(&self, pass: usize, step: &mut Step) {
        let (rank, size) = (self.rank, self.tree.size());
        let mut own = self.place(rank, pass);
        if let Piggyback::Blocks { in_place: false, .. } = self.piggyback {
            own = Buffer::Input.span(0..own.len);
            step.copy = Some((own, self.place(rank, pass)));
        }
        let reduces = matches!(self.piggyback, Piggyback::Reduction { .. });
        for peer in 0..size {
            if peer != rank {
                step.send(peer, own);
                if !reduces {
                    step.receive(peer, self.place(peer, pass));
                }
            }
        }
        if reduces {
            step.fold(0..size, rank, own, own, Stage { first: true, last: true });
        }
    }

    /// One step of a pass, in our group. Hops go up to level `top`, and down again.
    #[inline(never)]
    fn plan_in_tree(&self, index: usize, step: &mut Step) {
        let (pass, hop, top) = (index / self.pass(), index % self.pass(), self.tree.levels() - 1);
        let (rank, level) = (self.rank, top - top.abs_diff(hop));
        let group = &self.tree.group(level, rank);
        if rank & (group.width - 1) != 0 {
            return;
        }
        let head = group.ranks.start;
        let peers = || group.leaders().filter(|&leader| leader != rank);
        if hop > top {
            let result = self.result(pass);
            if rank != head {
                return step.receive(head, result);
            }
            for peer in peers() {
                step.send(peer, result);
            }
            return;
        }

        let own = self.holding(group, rank, level, pass);
        if level == top {
            for peer in peers() {
                step.send(peer, own);
            }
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
    #[inline(always)]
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
        if self.tree.levels() == 1 {
            self.plan_all_to_all(index, step)
        } else {
            self.plan_in_tree(index, step)
        }
    }

    #[inline(always)]
    fn scratch(&self) -> usize {
        let partial = (self.tree.levels() > 1).then(|| self.partial(0));
        partial.filter(|span| span.buffer == Buffer::Scratch).map_or(0, |span| span.len)
    }
}
