//! Blockwise collectives: a segment at a time rises along a [`Route`], until every rank holds a share of
//! it, and falls back the same way.
//!
//! | | on the way up | on the way down |
//! |---|---|---|
//! | allreduce | all ranks' elements combine | everything goes to all |
//! | reduce-scatter, reduce | the same | each block goes towards its taker |
//! | allgather, broadcast | each block leaves its owner | everything goes to all who lack it |
//! | gather, scatter | the same | each block goes towards its taker |
//!
//! The lowest levels lie within hosts, so a host's ranks combine before anything crosses the network,
//! and what comes from the network enters a host once.
//!
//! Cost: `2L` rounds per segment for `L` levels, and a few more if a short part is relayed; a link to one
//! rank in each other part at each level. When no part is short, a rank sends `n(p − 1)/p` bytes to
//! combine everything and as many to spread everything, as in a ring. Any `p`.

use std::ops::Range;

use super::{
    Blocks, Widths,
    round::{Algorithm, Buffer, Round, Source, Span, others},
    route::{Handover, Route},
};
use crate::reduce::Stage;

pub(crate) struct Blockwise<'a> {
    pub route: &'a Route,
    pub rank: usize,
    /// In elements, like every range in this file.
    pub count: usize,
    pub segment: usize,
    pub widths: Widths,
    pub ends: Ends<'a>,
}

/// Where the data starts and ends.
#[derive(Clone, Copy)]
pub(crate) struct Ends<'a> {
    /// Who has which block. Otherwise every rank has every element, and they are combined.
    pub owners: Option<Blocks<'a>>,
    /// Who gets which block. Otherwise every rank gets everything.
    pub takers: Option<Blocks<'a>>,
    /// The data starts in the output rather than the input.
    pub in_place: bool,
}

/// The areas of scratch, each as long as a segment.
#[derive(Clone, Copy)]
enum Area {
    /// Partial results that are wider than the elements.
    Partial,
    /// What a short part hands in.
    Handed,
    /// Elements that pass through a rank whose output has no place for them.
    Passing,
}

type Elements = Range<usize>;

fn overlap(one: &Elements, other: &Elements) -> Elements {
    let start = one.start.max(other.start);
    start..one.end.min(other.end).max(start)
}

/// A frame is one range, so `known` stays in if it lies in the middle.
fn without(elements: Elements, known: &Elements) -> Elements {
    let known = overlap(&elements, known);
    match (known.start == elements.start, known.end == elements.end) {
        (true, _) => known.end..elements.end,
        (_, true) => elements.start..known.start,
        _ => elements,
    }
}

impl Algorithm for Blockwise<'_> {
    fn rounds(&self) -> usize {
        self.count.div_ceil(self.segment) * 2 * self.route.steps.len()
    }

    fn plan(&self, index: usize, round: &mut Round) {
        let steps = &self.route.steps;
        let (base, at) = (index / (2 * steps.len()) * self.segment, index % (2 * steps.len()));
        let segment = Segment { of: self, base, len: self.segment.min(self.count - base) };
        let (rising, step) = (at < steps.len(), &steps[at.min(2 * steps.len() - 1 - at)]);
        if let Some(level) = step.level {
            segment.divide(level, rising, round);
        }
        if let Some(handover) = &step.handover {
            segment.hand_over(handover, rising, round);
        }
    }

    fn scratch(&self) -> usize {
        let areas = match self.ends {
            Ends { takers: Some(_), .. } => Area::Passing as usize + 1,
            Ends { owners: None, .. } if self.route.tree.levels() > 1 => Area::Handed as usize + 1,
            _ => 0,
        };
        areas * self.area()
    }
}

impl Blockwise<'_> {
    fn area(&self) -> usize {
        self.segment.min(self.count) * self.widths.partial
    }
}

/// The segment in progress. Elements are counted from its `base`.
struct Segment<'a> {
    of: &'a Blockwise<'a>,
    base: usize,
    len: usize,
}

impl Segment<'_> {
    /// What the full parts of our group at `level` do among themselves.
    fn divide(&self, level: usize, rising: bool, round: &mut Round) {
        let Blockwise { rank, ends, route, .. } = *self.of;
        let group = route.tree.group(level, rank);
        let (full, short) = group.full_and_short();
        if short.contains(&rank) {
            return;
        }
        let (parts, part) = (full.len() / group.width, (rank - full.start) / group.width);
        let counterpart = |other: usize| rank + other * group.width - part * group.width;
        let peers = || others(part, parts).map(counterpart);
        let part_of = |rank: usize| group.part(rank & !(group.width - 1));
        let share = |rank| route.share(rank, level + 1, self.len);
        let ours = share(rank);

        if !rising {
            let into = |elements| if level == 0 { self.end(elements) } else { self.result(elements) };
            for peer in peers() {
                round.send_any(peer, self.result(self.falling(ours.clone(), part_of(peer))));
                round.receive_any(peer, into(self.falling(share(peer), part_of(rank))));
            }
            if level == 0 && ends.takers.is_some() {
                let kept = self.falling(ours, part_of(rank));
                round.copy = (!kept.is_empty()).then(|| (self.result(kept.clone()), self.end(kept)));
            }
            return;
        }

        for peer in peers() {
            round.send_any(peer, self.partial(self.rising(share(peer), part_of(rank)), level));
        }
        if ends.owners.is_some() {
            for peer in peers() {
                round.receive_any(peer, self.result(self.rising(ours.clone(), part_of(peer))));
            }
            if level == 0 && !ends.in_place {
                let own = self.rising(0..self.len, part_of(rank));
                round.copy = (!own.is_empty()).then(|| (self.start(own.clone()), self.result(own)));
            }
        } else if !ours.is_empty() {
            let stage = Stage { first: level == 0, last: level + 1 == route.tree.levels() };
            let (own, into) = (self.partial(ours.clone(), level), self.partial(ours.clone(), level + 1));
            round.fold((0..parts).map(counterpart), rank, own, into, stage);
            round.sources.extend((!short.is_empty()).then(|| Source::Local(self.handed(ours))));
        }
    }

    fn hand_over(&self, handover: &Handover, rising: bool, round: &mut Round) {
        let Blockwise { rank, ends, route, .. } = *self.of;
        if !rising && handover.is_relay() && ends.takers.is_none() {
            // Those who relay get everything in any case.
            return;
        }
        let Handover { short, from, to, .. } = handover;
        for (lower, ours, theirs) in [(true, from, to), (false, to, from)] {
            if !ours.ranks.contains(&rank) {
                continue;
            }
            let share = route.share(rank, ours.levels, self.len);
            for peer in handover.peers(theirs, rank) {
                let common = overlap(&share, &route.share(peer, theirs.levels, self.len));
                let span = if !rising {
                    self.result(self.falling(common, short.clone()))
                } else if ends.owners.is_some() {
                    self.result(self.rising(common, short.clone()))
                } else if short.contains(&rank) {
                    self.partial(common, from.levels)
                } else {
                    self.handed(common)
                };
                if lower == rising { round.send_any(peer, span) } else { round.receive_any(peer, span) }
            }
        }
    }

    /// Those of `elements` that come up from the ranks of `part`.
    fn rising(&self, elements: Elements, part: Range<usize>) -> Elements {
        match self.of.ends.owners {
            Some(owners) => overlap(&elements, &self.blocks(owners, part)),
            None => elements,
        }
    }

    /// Those of `elements` that go down to the ranks of `part`.
    fn falling(&self, elements: Elements, part: Range<usize>) -> Elements {
        match self.of.ends {
            Ends { takers: Some(takers), .. } => overlap(&elements, &self.blocks(takers, part)),
            Ends { owners: Some(owners), .. } => without(elements, &self.blocks(owners, part)),
            _ => elements,
        }
    }

    fn blocks(&self, blocks: Blocks<'_>, ranks: Range<usize>) -> Elements {
        let (bytes, at) = (blocks.of_all(ranks), |byte| byte / self.of.widths.element);
        at(bytes.start).saturating_sub(self.base)..at(bytes.end).saturating_sub(self.base)
    }

    /// Where our `elements` lie at first.
    fn start(&self, elements: Elements) -> Span {
        match self.of.ends.in_place {
            true => self.in_buffer(Buffer::Output, None, elements),
            false => self.in_buffer(Buffer::Input, self.of.ends.owners, elements),
        }
    }

    /// Where they lie after rising that many levels.
    fn partial(&self, elements: Elements, levels: usize) -> Span {
        let Widths { element, partial } = self.of.widths;
        if levels == 0 {
            self.start(elements)
        } else if partial != element && levels < self.of.route.tree.levels() {
            self.in_scratch(Area::Partial, partial, elements)
        } else {
            self.result(elements)
        }
    }

    fn handed(&self, elements: Elements) -> Span {
        self.in_scratch(Area::Handed, self.of.widths.partial, elements)
    }

    /// Where they lie on the way down.
    fn result(&self, elements: Elements) -> Span {
        match self.of.ends.takers {
            Some(_) => self.in_scratch(Area::Passing, self.of.widths.element, elements),
            None => self.end(elements),
        }
    }

    /// Where they lie at last.
    fn end(&self, elements: Elements) -> Span {
        self.in_buffer(Buffer::Output, self.of.ends.takers, elements)
    }

    /// In a buffer that holds everything, or else only our one of `blocks`.
    fn in_buffer(&self, buffer: Buffer, blocks: Option<Blocks<'_>>, elements: Elements) -> Span {
        if elements.is_empty() {
            return Span::EMPTY;
        }
        let origin = blocks.map_or(0, |blocks| blocks.of(self.of.rank).start);
        let at = |element| (self.base + element) * self.of.widths.element - origin;
        buffer.span(at(elements.start)..at(elements.end))
    }

    fn in_scratch(&self, area: Area, width: usize, elements: Elements) -> Span {
        let at = |element| area as usize * self.of.area() + element * width;
        Buffer::Scratch.span(at(elements.start)..at(elements.end))
    }
}
