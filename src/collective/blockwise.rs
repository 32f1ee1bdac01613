//! Blockwise allreduce: a reduce-scatter up a [`Tree`], then an allgather back down, a segment at a time.
//!
//! With one level, each rank combines the `p` copies of its block, and then sends the result to all.
//! With more, the ranks that hold the same block in each part of a group divide it among themselves, so
//! blocks shrink level by level, and a host's ranks combine before anything crosses the network. A last
//! part that is cut short takes no share: its ranks hand their blocks to whoever holds those elements.
//!
//! Cost: `2L` rounds per segment for `L` levels; each rank sends `2n(p − 1)/p` bytes, as in a ring,
//! when no part is short. Any `p`.

use std::ops::Range;

use super::{
    Widths,
    round::{Algorithm, Buffer, Round, Source, Span, others},
    tree::{Group, Tree},
};
use crate::reduce::Stage;

pub(crate) struct Blockwise<'a> {
    pub tree: &'a Tree,
    pub rank: usize,
    /// In elements, like every range in this file.
    pub count: usize,
    pub segment: usize,
    pub widths: Widths,
}

/// The ranks of the group's full parts, and those of its short one.
fn full_and_short(group: &Group) -> (Range<usize>, Range<usize>) {
    let boundary = group.ranks.end - group.ranks.len() % group.width;
    (group.ranks.start..boundary, boundary..group.ranks.end)
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    let start = one.start.max(other.start);
    start..one.end.min(other.end).max(start)
}

impl Blockwise<'_> {
    /// The elements, of a segment of `len`, that `rank` holds after that many levels.
    fn block(&self, rank: usize, levels: usize, len: usize) -> Range<usize> {
        (0..levels).fold(0..len, |block, level| {
            let group = self.tree.group(level, rank);
            let (parts, part) = (group.ranks.len() / group.width, (rank - group.ranks.start) / group.width);
            let cut = |part: usize| block.start + block.len() * part.min(parts) / parts;
            if parts == 0 { block.clone() } else { cut(part)..cut(part + 1) }
        })
    }

    fn is_wide(&self) -> bool {
        self.widths.partial != self.widths.element
    }

    /// Where `elements` of the segment that starts at `base` lie after that many levels.
    fn place(&self, base: usize, elements: Range<usize>, levels: usize) -> Span {
        if self.is_wide() && 0 < levels && levels < self.tree.levels() {
            self.in_scratch(0, elements)
        } else {
            let width = self.widths.element;
            Buffer::Output.span((base + elements.start) * width..(base + elements.end) * width)
        }
    }

    /// Scratch has two areas: for wide partial results, and for what a short part hands in.
    fn in_scratch(&self, area: usize, elements: Range<usize>) -> Span {
        let at = |element| (area * self.segment.min(self.count) + element) * self.widths.partial;
        Buffer::Scratch.span(at(elements.start)..at(elements.end))
    }
}

impl Algorithm for Blockwise<'_> {
    fn rounds(&self) -> usize {
        self.count.div_ceil(self.segment) * 2 * self.tree.levels()
    }

    fn plan(&self, index: usize, round: &mut Round) {
        let (rank, levels) = (self.rank, self.tree.levels());
        let (base, step) = (index / (2 * levels) * self.segment, index % (2 * levels));
        let len = self.segment.min(self.count - base);
        let (rising, level) = (step < levels, step.min(2 * levels - 1 - step));
        let before = |rank| self.block(rank, level, len);
        let after = |rank| self.block(rank, level + 1, len);
        let partial = |elements| self.place(base, elements, level);
        let result = |elements| self.place(base, elements, levels);

        let group = self.tree.group(level, rank);
        let (full, short) = full_and_short(&group);
        if short.contains(&rank) {
            let ours = before(rank);
            for (peer, shared) in full.map(|peer| (peer, overlap(&ours, &after(peer)))) {
                if rising {
                    round.send_any(peer, partial(shared))
                } else {
                    round.receive_any(peer, result(shared))
                }
            }
            return;
        }

        let ours = after(rank);
        let (parts, part) = (full.len() / group.width, (rank - full.start) / group.width);
        let counterpart = |other: usize| rank + other * group.width - part * group.width;
        let helpers = short.clone().map(|peer| (peer, overlap(&ours, &before(peer))));
        if !rising {
            for peer in others(part, parts).map(counterpart) {
                round.send_any(peer, result(ours.clone()));
                round.receive_any(peer, result(after(peer)));
            }
            return helpers.for_each(|(peer, shared)| round.send_any(peer, result(shared)));
        }
        others(part, parts).map(counterpart).for_each(|peer| round.send_any(peer, partial(after(peer))));
        if !ours.is_empty() {
            let stage = Stage { first: level == 0, last: level + 1 == levels };
            let into = self.place(base, ours.clone(), level + 1);
            round.fold((0..parts).map(counterpart), rank, partial(ours.clone()), into, stage);
            helpers.for_each(|(peer, shared)| round.receive_any(peer, self.in_scratch(1, shared)));
            round.sources.extend((!short.is_empty()).then(|| Source::Local(self.in_scratch(1, ours))));
        }
    }

    fn scratch(&self) -> usize {
        if self.tree.levels() > 1 { self.in_scratch(2, 0..0).start } else { 0 }
    }
}
