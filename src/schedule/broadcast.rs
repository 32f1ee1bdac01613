//! What the broadcasts between hosts have in common: segments, and the ranks that handle them.

use super::{
    hosts::Hosts,
    step::{Buffer, Span, Step},
};

/// A broadcast, in place, cut into segments.
pub(crate) struct Broadcast<'a> {
    pub hosts: &'a Hosts,
    pub rank: usize,
    pub root: usize,
    pub len: usize,
    pub segment: usize,
    /// The segments in flight on each hop, from 1.
    pub lag: usize,
}

impl Broadcast<'_> {
    pub fn segments(&self) -> usize {
        self.len.div_ceil(self.segment)
    }

    /// The number and the bytes of the segment that, in step `index`, has made that many hops.
    pub fn after(&self, hops: usize, index: usize) -> Option<(usize, Span)> {
        let number = index.checked_sub(hops * self.lag).filter(|&number| number < self.segments())?;
        Some((number, Buffer::Output.span(0..self.len).segment(number, self.segment)))
    }

    /// How many hosts ours comes after the root's.
    pub fn distance(&self) -> usize {
        (self.hosts.of(self.rank) + self.hosts.count() - self.hosts.of(self.root)) % self.hosts.count()
    }

    /// The rank that first has segment `number` on the host at `distance`.
    pub fn proxy(&self, distance: usize, number: usize) -> usize {
        let host = (self.hosts.of(self.root) + distance) % self.hosts.count();
        if distance == 0 { self.root } else { self.hosts.proxy(host, number) }
    }

    pub fn share_within_host(&self, number: usize, segment: Span, step: &mut Step) {
        let ranks = self.hosts.ranks(self.hosts.of(self.rank));
        step.share(ranks, self.rank, self.proxy(self.distance(), number), segment);
    }
}
