//! Hierarchical allreduce, reduce-scatter and reduce: Rabenseifner's two phases between hosts of any size.
//!
//! Each host owns a range of the buffer. A segment has a *slice* of every range, and goes through four stages:
//!
//! 1. On each host, a proxy for the slice reduces each of the host's [`Subtrees`].
//! 2. The proxies send those values to the owner's proxy, which joins them in tree order.
//! 3. The result goes to the ranks whose blocks it belongs to, or in an allreduce back to the proxies.
//! 4. In an allreduce, each proxy passes it to the other ranks of its host.
//!
//! The steps are a software pipeline: stage `k` of segment `s` comes with the first of segment `s + k × lag`.
//!
//! Cost: with `t` subtrees on each of `h` hosts, a host sends `tn(h − 1)/h` bytes to combine everything, and in an
//! allreduce `n(h − 1)/h` more. Two crossings of the network, or one in a reduce-scatter. A rank has links within
//! its host and, if hosts are equal, one to each other host. Any `h` from 2.

use std::ops::Range;

use super::{
    Blocks, Widths,
    step::{Algorithm, Buffer, MAX_SCRATCH, Source, Span, Step, others, overlap},
    subtrees::Subtrees,
};
use crate::reduce::Stage;

pub(crate) struct Hierarchical<'a> {
    subtrees: &'a Subtrees,
    rank: usize,
    host: usize,
    /// In elements, like every range in this file.
    count: usize,
    slice: usize,
    segments: usize,
    lag: usize,
    widths: Widths,
    /// Who gets which block of the input's sum. Otherwise every rank gets everything, in place.
    pub destinations: Option<Blocks<'a>>,
}

type Elements = Range<usize>;

impl Algorithm for Hierarchical<'_> {
    fn steps(&self) -> usize {
        let stages = if self.destinations.is_some() { 3 } else { 4 };
        (self.segments + (stages - 1) * self.lag) * self.phases()
    }

    fn window(&self) -> usize {
        self.lag * self.phases() + 1
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let (most, joins) = (self.subtrees.most_on_a_host, self.subtrees.folds.len());
        let (phase, crossing) = (index % self.phases(), self.turns() * most);
        let back = crossing + 1 + joins;
        let stage = usize::from(phase >= crossing) + usize::from(phase >= back) + usize::from(phase > back);
        let number = (index / self.phases()).checked_sub(stage * self.lag);
        let Some(number) = number.filter(|&number| number < self.segments) else { return };
        let segment = Segment { of: self, number };
        match (stage, self.destinations) {
            (0, _) => segment.reduce_within_host(phase / most, phase % most, step),
            (1, _) if phase == crossing => segment.send_to_owners(step),
            (1, _) => segment.join(phase - crossing - 1, step),
            (2, Some(blocks)) => segment.deliver(blocks, step),
            (2, None) => segment.return_to_proxies(step),
            _ => segment.share_within_host(phase - back - 1, step),
        }
    }

    fn scratch(&self) -> usize {
        self.segments.min(self.slots()) * self.slot_size()
    }
}

impl<'a> Hierarchical<'a> {
    /// Slices have up to `segment` bytes, and a step's frames within a host up to `staging` together. About
    /// `in_flight` bytes are in each stage, as far as the data and [`MAX_SCRATCH`] allow.
    pub fn new(
        subtrees: &'a Subtrees,
        rank: usize,
        (len, widths): (usize, Widths),
        destinations: Option<Blocks<'a>>,
        [segment, staging, in_flight]: [usize; 3],
    ) -> Self {
        let (hosts, host, count) = (subtrees.hosts.count(), subtrees.hosts.of(rank), len / widths.element);
        let mut plan =
            Self { subtrees, rank, host, count, slice: 0, segments: 0, lag: 0, widths, destinations };
        // A fold holds a slice from every rank of a subtree, which may take a few rings' worth.
        let together =
            hosts.min(subtrees.most_ranks).max(subtrees.most_on_a_host).max(subtrees.most_ranks.div_ceil(8));
        let most = segment.min(staging / together).min(MAX_SCRATCH / 8 / plan.areas()) / widths.partial;
        let longest = (0..hosts).map(|host| plan.owned(host).len()).max().unwrap_or(0);
        plan.segments = longest.div_ceil(most.max(1));
        plan.slice = longest.div_ceil(plan.segments.max(1)).max(1);
        plan.lag =
            in_flight.div_ceil(plan.slice * hosts * widths.element).min(plan.segments.saturating_sub(1));
        if plan.scratch() > MAX_SCRATCH {
            plan.lag = (MAX_SCRATCH / plan.slot_size() - 1) / plan.lags_in_scratch();
        }
        plan
    }

    /// Whether step number `index` is in the first stage of its segment.
    pub fn reads_elements(&self, index: usize) -> bool {
        index % self.phases() < self.turns() * self.subtrees.most_on_a_host
    }

    /// The elements whose values `host` joins.
    fn owned(&self, host: usize) -> Elements {
        let hosts = &self.subtrees.hosts;
        let part = |part: usize, parts: usize| {
            let cut = |part: usize| self.count / parts * part + part.min(self.count % parts);
            cut(part)..cut(part + 1)
        };
        match self.destinations {
            None => part(host, hosts.count()),
            Some(Blocks::Only { rank: root, .. }) => match (hosts.of(root), hosts.count()) {
                (home, 2) if self.subtrees.on(1 - home).len() > 1 => part(host, 2),
                (home, 2) => 0..if host == home { self.count } else { 0 },
                // The whole result enters the root's host, so nothing else should.
                (home, _) if host == home => 0..0,
                (home, count) => part(host - usize::from(host > home), count - 1),
            },
            Some(blocks) => self.elements(blocks.of_all(hosts.ranks(host))),
        }
    }

    fn elements(&self, bytes: Range<usize>) -> Elements {
        bytes.start / self.widths.element..bytes.end / self.widths.element
    }

    /// A rank is the proxy for one slice in each turn.
    fn turns(&self) -> usize {
        self.subtrees.hosts.count().div_ceil(self.subtrees.fewest_ranks)
    }

    fn phases(&self) -> usize {
        let sharing = if self.destinations.is_some() { 0 } else { self.turns() };
        self.turns() * self.subtrees.most_on_a_host + 1 + self.subtrees.folds.len() + 1 + sharing
    }

    /// A segment's scratch has an area for each subtree of the slice that we own, one for its result, and one for each
    /// of our host's subtrees in each turn.
    fn areas(&self) -> usize {
        self.subtrees.ranks.len() + 1 + self.turns() * self.subtrees.most_on_a_host
    }

    fn slot_size(&self) -> usize {
        self.areas() * self.slice * self.widths.partial
    }

    /// The stages that use a segment's scratch.
    fn lags_in_scratch(&self) -> usize {
        if self.destinations.is_some() { 3 } else { 2 }
    }

    fn slots(&self) -> usize {
        self.lags_in_scratch() * self.lag + 1
    }
}

struct Segment<'a> {
    of: &'a Hierarchical<'a>,
    number: usize,
}

impl Segment<'_> {
    /// Our host's subtree number `nth`, for the slices of that turn.
    fn reduce_within_host(&self, turn: usize, nth: usize, step: &mut Step) {
        let Hierarchical { subtrees, rank, host, .. } = *self.of;
        let Some(subtree) = subtrees.on(host).nth(nth) else { return };
        let ranks = &subtrees.ranks[subtree];
        for owner in self.owners(turn) {
            let (proxy, own) = (self.proxy(host, owner), self.start(self.slice(owner)));
            if proxy == rank && own.len > 0 {
                let into = self.values(owner, subtree..subtree + 1);
                step.fold(ranks.clone(), rank, own, into, Stage { first: true, last: false });
            } else if ranks.contains(&rank) {
                step.send_any(proxy, own);
            }
        }
    }

    fn send_to_owners(&self, step: &mut Step) {
        let Hierarchical { subtrees, rank, host, .. } = *self.of;
        for other in others(host, subtrees.hosts.count()) {
            if self.proxy(host, other) == rank {
                step.send_any(self.proxy(other, other), self.values(other, subtrees.on(host)));
            }
            if self.proxy(host, host) == rank {
                step.receive_any(self.proxy(other, host), self.values(host, subtrees.on(other)));
            }
        }
    }

    fn join(&self, nth: usize, step: &mut Step) {
        let Hierarchical { subtrees, rank, host, .. } = *self.of;
        if self.proxy(host, host) != rank || self.slice(host).is_empty() {
            return;
        }
        let (sources, last) = (&subtrees.folds[nth], nth + 1 == subtrees.folds.len());
        let value = |subtree: usize| self.values(host, subtree..subtree + 1);
        let into = if last { self.result(self.slice(host)) } else { value(sources[0]) };
        step.sources.extend(sources.iter().map(|&subtree| Source::Local(value(subtree))));
        step.fold_sources(value(sources[0]).len, into, Stage { first: false, last });
        // It uses no link, so its wait holds up no other step.
        step.depend_on_all();
    }

    fn deliver(&self, blocks: Blocks<'_>, step: &mut Step) {
        let Hierarchical { subtrees, rank, host, widths, .. } = *self.of;
        let common = |owner, rank| overlap(&self.slice(owner), &self.of.elements(blocks.of(rank)));
        let end = |elements: Elements| {
            let at = |element| element * widths.element - blocks.of(rank).start;
            Buffer::Output.span(at(elements.start)..at(elements.end))
        };
        if self.proxy(host, host) == rank {
            let ranks = match blocks {
                Blocks::Only { rank: root, .. } => root..root + 1,
                _ => subtrees.hosts.ranks(host),
            };
            for peer in ranks.filter(|&peer| peer != rank && !common(host, peer).is_empty()) {
                step.send(peer, self.result(common(host, peer)));
            }
        }
        for owner in (0..subtrees.hosts.count()).filter(|&owner| !common(owner, rank).is_empty()) {
            let (proxy, ours) = (self.proxy(owner, owner), common(owner, rank));
            if proxy == rank {
                step.copy = Some((self.result(ours.clone()), end(ours)));
            } else {
                step.receive(proxy, end(ours));
            }
        }
    }

    fn return_to_proxies(&self, step: &mut Step) {
        let Hierarchical { subtrees, rank, host, .. } = *self.of;
        for other in others(host, subtrees.hosts.count()) {
            if self.proxy(host, host) == rank {
                step.send_any(self.proxy(other, host), self.result(self.slice(host)));
            }
            if self.proxy(host, other) == rank {
                step.receive_any(self.proxy(other, other), self.result(self.slice(other)));
            }
        }
    }

    fn share_within_host(&self, turn: usize, step: &mut Step) {
        let Hierarchical { subtrees, rank, host, .. } = *self.of;
        for owner in self.owners(turn) {
            step.share(
                subtrees.hosts.ranks(host),
                rank,
                self.proxy(host, owner),
                self.result(self.slice(owner)),
            );
        }
    }

    /// The owners of the slices that our host deals with in that turn.
    fn owners(&self, turn: usize) -> Range<usize> {
        let hosts = &self.of.subtrees.hosts;
        let ranks = hosts.ranks(self.of.host).len();
        turn * ranks..((turn + 1) * ranks).min(hosts.count())
    }

    /// The rank of `host` that deals with `owner`'s slice.
    fn proxy(&self, host: usize, owner: usize) -> usize {
        self.of.subtrees.hosts.proxy(host, self.number + owner)
    }

    fn slice(&self, owner: usize) -> Elements {
        let owned = self.of.owned(owner);
        let at = |number: usize| (owned.start + number * self.of.slice).min(owned.end);
        at(self.number)..at(self.number + 1)
    }

    /// Where our `elements` lie at the start.
    fn start(&self, elements: Elements) -> Span {
        let buffer = if self.of.destinations.is_some() { Buffer::Input } else { Buffer::Output };
        buffer.span(elements.start * self.of.widths.element..elements.end * self.of.widths.element)
    }

    /// Where the values of `subtrees` lie, one after the other, for `owner`'s slice.
    fn values(&self, owner: usize, subtrees: Range<usize>) -> Span {
        let Hierarchical { subtrees: all, host, widths, .. } = *self.of;
        let (area, first) = if owner == host {
            (0, 0)
        } else {
            let turn = owner / all.hosts.ranks(host).len();
            (all.ranks.len() + 1 + turn * all.most_on_a_host, all.on(host).start)
        };
        let at = |subtree| self.area(area) + (subtree - first) * self.slice(owner).len() * widths.partial;
        Buffer::Scratch.span(at(subtrees.start)..at(subtrees.end))
    }

    /// Where finished `elements` lie. Those on their way to a destination are of the slice that we own.
    fn result(&self, elements: Elements) -> Span {
        if self.of.destinations.is_none() {
            return self.start(elements);
        }
        let (area, first) = (self.area(self.of.subtrees.ranks.len()), self.slice(self.of.host).start);
        let at = |element| area + (element - first) * self.of.widths.element;
        Buffer::Scratch.span(at(elements.start)..at(elements.end))
    }

    fn area(&self, area: usize) -> usize {
        self.number % self.of.slots() * self.of.slot_size() + area * self.of.slice * self.of.widths.partial
    }
}
