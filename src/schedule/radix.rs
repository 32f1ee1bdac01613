//! Radix-k reduce-scatter and allgather, after Rabenseifner, in nested groups of ranks.
//!
//! Each segment goes up a [`Route`], until every rank holds a share of it, and comes down the same way.
//!
//! | | on the way up | on the way down |
//! |---|---|---|
//! | allreduce | all ranks' elements are combined | everything goes to all |
//! | reduce-scatter, reduce | the same | each block goes towards its destination |
//! | allgather, broadcast | each block leaves its source | everything goes to all who lack it |
//! | gather, scatter | the same | each block goes towards its destination |
//!
//! The lowest levels lie within hosts, so a host's ranks combine before anything crosses the network,
//! and what comes from the network enters a host once.
//!
//! The steps are a software pipeline: phase `k` of segment `s` comes with phase 0 of segment `s + k × lag`.
//! So `lag` segments are in flight in each phase.
//!
//! Cost: `2L` steps per segment for `L` levels, and a few more if a remainder is relayed; a link to one
//! rank in each other part at each level. With no remainder, a rank sends `n(p − 1)/p` bytes to
//! combine everything and as many to spread everything, as in a ring. Any `p`.

use std::ops::Range;

use super::{
    Blocks, Widths,
    route::{Route, Transfer},
    step::{Algorithm, Buffer, MAX_SCRATCH, Source, Span, Step, others, overlap},
};
use crate::reduce::Stage;

pub(crate) struct RadixK<'a> {
    pub route: &'a Route,
    pub rank: usize,
    /// In elements, like every range in this file.
    pub count: usize,
    pub segment: usize,
    pub lag: usize,
    pub widths: Widths,
    pub ends: Ends<'a>,
}

/// Where the data starts and ends.
#[derive(Clone, Copy)]
pub(crate) struct Ends<'a> {
    /// Who has which block. Otherwise every rank has every element, and they are combined.
    pub sources: Option<Blocks<'a>>,
    /// Who gets which block. Otherwise every rank gets everything.
    pub destinations: Option<Blocks<'a>>,
    /// The data starts in the output rather than the input.
    pub in_place: bool,
}

/// The areas of scratch, each as long as a segment.
#[derive(Clone, Copy)]
enum Area {
    /// Partial results that are wider than the elements.
    Partial,
    /// The elements of a group's remainder.
    Remainder,
    /// Elements that pass through a rank whose output has no place for them.
    Passing,
}

const AREAS: [Area; 3] = [Area::Partial, Area::Remainder, Area::Passing];

type Elements = Range<usize>;

/// A frame is one range, so `known` stays in if it lies in the middle.
fn without(elements: Elements, known: &Elements) -> Elements {
    let known = overlap(&elements, known);
    match (known.start == elements.start, known.end == elements.end) {
        (true, _) => known.end..elements.end,
        (_, true) => elements.start..known.start,
        _ => elements,
    }
}

impl Algorithm for RadixK<'_> {
    fn steps(&self) -> usize {
        (self.segments() + (self.phases() - 1) * self.lag) * self.phases()
    }

    fn window(&self) -> usize {
        self.lag * self.phases() + 1
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let (phases, at) = (&self.route.phases, index % self.phases());
        let number = (index / self.phases()).checked_sub(at * self.lag);
        let Some(number) = number.filter(|&number| number < self.segments()) else { return };
        let (base, scratch) = (number * self.segment, number % self.window() * self.scratch_per_segment());
        let segment = Segment { of: self, base, len: self.segment.min(self.count - base), scratch };
        let (going_up, phase) = (at < phases.len(), &phases[at.min(self.phases() - 1 - at)]);
        if let Some(level) = phase.level {
            segment.divide(level, going_up, step);
        }
        if let Some(transfer) = &phase.transfer {
            segment.transfer(transfer, going_up, step);
        }
    }

    /// A segment is done before the one that is a window of segments later starts.
    fn scratch(&self) -> usize {
        self.segments().min(self.window()) * self.scratch_per_segment()
    }
}

impl RadixK<'_> {
    /// Has about `bytes` in flight in each phase, as far as the data and [`MAX_SCRATCH`] allow.
    pub fn with_in_flight(self, bytes: usize) -> Self {
        if bytes == 0 {
            return self;
        }
        let wanted = (bytes / (self.segment * self.widths.element)).min(self.segments().saturating_sub(1));
        let slots = MAX_SCRATCH / self.scratch_per_segment().max(1);
        Self { lag: wanted.min(slots.saturating_sub(1) / self.phases()), ..self }
    }

    /// Whether step number `index` is the first phase of its segment.
    pub fn reads_elements(&self, index: usize) -> bool {
        index.is_multiple_of(self.phases())
    }

    fn segments(&self) -> usize {
        self.count.div_ceil(self.segment)
    }

    /// Up and down.
    fn phases(&self) -> usize {
        2 * self.route.phases.len()
    }

    fn uses(&self, area: Area) -> bool {
        let reduces = self.ends.sources.is_none();
        match area {
            Area::Partial => self.widths.partial != self.widths.element && self.route.tree.levels() > 1,
            Area::Remainder => reduces && self.route.phases.iter().any(|phase| phase.transfer.is_some()),
            Area::Passing => self.ends.destinations.is_some(),
        }
    }

    /// The bytes of those of `areas` that are in use.
    fn size_of(&self, areas: &[Area]) -> usize {
        let used = areas.iter().filter(|&&area| self.uses(area)).count();
        used * self.segment.min(self.count) * self.widths.partial
    }

    fn scratch_per_segment(&self) -> usize {
        self.size_of(&AREAS)
    }
}

/// One segment. Elements are counted from its `base`.
struct Segment<'a> {
    of: &'a RadixK<'a>,
    base: usize,
    len: usize,
    /// Where its areas of scratch start.
    scratch: usize,
}

impl Segment<'_> {
    /// What the full parts of our group at `level` do among themselves.
    fn divide(&self, level: usize, going_up: bool, step: &mut Step) {
        let RadixK { rank, ends, route, .. } = *self.of;
        let group = route.tree.group(level, rank);
        let (full, remainder) = group.full_and_remainder();
        if remainder.contains(&rank) {
            return;
        }
        let (parts, part) = (full.len() / group.width, (rank - full.start) / group.width);
        let counterpart = |other: usize| rank + other * group.width - part * group.width;
        let peers = || others(part, parts).map(counterpart);
        let part_of = |rank: usize| group.part(rank & !(group.width - 1));
        let share = |rank| route.share(rank, level + 1, self.len);
        let ours = share(rank);

        if !going_up {
            let into = |elements| if level == 0 { self.end(elements) } else { self.result(elements) };
            for peer in peers() {
                step.send_any(peer, self.result(self.going_down(ours.clone(), part_of(peer))));
                step.receive_any(peer, into(self.going_down(share(peer), part_of(rank))));
            }
            if level == 0 && ends.destinations.is_some() {
                let kept = self.going_down(ours, part_of(rank));
                step.copy = (!kept.is_empty()).then(|| (self.result(kept.clone()), self.end(kept)));
            }
            return;
        }

        for peer in peers() {
            step.send_any(peer, self.partial(self.going_up(share(peer), part_of(rank)), level));
        }
        if ends.sources.is_some() {
            for peer in peers() {
                step.receive_any(peer, self.result(self.going_up(ours.clone(), part_of(peer))));
            }
            if level == 0 && !ends.in_place {
                let own = self.going_up(0..self.len, part_of(rank));
                step.copy = (!own.is_empty()).then(|| (self.start(own.clone()), self.result(own)));
            }
        } else if !ours.is_empty() {
            let stage = Stage { first: level == 0, last: level + 1 == route.tree.levels() };
            let (own, into) = (self.partial(ours.clone(), level), self.partial(ours.clone(), level + 1));
            if parts == 1 && remainder.is_empty() && own == into && !stage.first && !stage.last {
                // A lone part passes up unchanged, and a socket may still be reading it.
                return;
            }
            step.fold((0..parts).map(counterpart), rank, own, into, stage);
            step.sources.extend((!remainder.is_empty()).then(|| Source::Local(self.remainder(ours))));
        }
    }

    fn transfer(&self, transfer: &Transfer, going_up: bool, step: &mut Step) {
        let RadixK { rank, ends, route, .. } = *self.of;
        if !going_up && transfer.is_relay() && ends.destinations.is_none() {
            // Those who relay get everything in any case.
            return;
        }
        let Transfer { remainder, from, to, .. } = transfer;
        for (lower, ours, theirs) in [(true, from, to), (false, to, from)] {
            if !ours.ranks.contains(&rank) {
                continue;
            }
            let share = route.share(rank, ours.levels, self.len);
            for peer in transfer.peers(theirs, rank) {
                let common = overlap(&share, &route.share(peer, theirs.levels, self.len));
                let span = if !going_up {
                    self.result(self.going_down(common, remainder.clone()))
                } else if ends.sources.is_some() {
                    self.result(self.going_up(common, remainder.clone()))
                } else if remainder.contains(&rank) {
                    self.partial(common, from.levels)
                } else {
                    self.remainder(common)
                };
                if lower == going_up { step.send_any(peer, span) } else { step.receive_any(peer, span) }
            }
        }
    }

    /// Those of `elements` that come up from the ranks of `part`.
    fn going_up(&self, elements: Elements, part: Range<usize>) -> Elements {
        match self.of.ends.sources {
            Some(sources) => overlap(&elements, &self.blocks(sources, part)),
            None => elements,
        }
    }

    /// Those of `elements` that go down to the ranks of `part`.
    fn going_down(&self, elements: Elements, part: Range<usize>) -> Elements {
        match self.of.ends {
            Ends { destinations: Some(destinations), .. } => {
                overlap(&elements, &self.blocks(destinations, part))
            }
            Ends { sources: Some(sources), .. } => without(elements, &self.blocks(sources, part)),
            _ => elements,
        }
    }

    fn blocks(&self, blocks: Blocks<'_>, ranks: Range<usize>) -> Elements {
        let (bytes, at) = (blocks.of_all(ranks), |byte| byte / self.of.widths.element);
        at(bytes.start).saturating_sub(self.base)..at(bytes.end).saturating_sub(self.base)
    }

    /// Where our `elements` lie at the start.
    fn start(&self, elements: Elements) -> Span {
        match self.of.ends.in_place {
            true => self.in_buffer(Buffer::Output, None, elements),
            false => self.in_buffer(Buffer::Input, self.of.ends.sources, elements),
        }
    }

    /// Where they lie after that many levels.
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

    fn remainder(&self, elements: Elements) -> Span {
        self.in_scratch(Area::Remainder, self.of.widths.partial, elements)
    }

    /// Where they lie on the way down.
    fn result(&self, elements: Elements) -> Span {
        match self.of.ends.destinations {
            Some(_) => self.in_scratch(Area::Passing, self.of.widths.element, elements),
            None => self.end(elements),
        }
    }

    /// Where they lie at the end.
    fn end(&self, elements: Elements) -> Span {
        self.in_buffer(Buffer::Output, self.of.ends.destinations, elements)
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
        if elements.is_empty() {
            return Span::EMPTY;
        }
        let start = self.scratch + self.of.size_of(&AREAS[..area as usize]);
        let at = |element| start + element * width;
        Buffer::Scratch.span(at(elements.start)..at(elements.end))
    }
}
