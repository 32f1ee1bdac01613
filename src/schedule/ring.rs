//! Ring allgather, over hosts.
//!
//! The ranks of a host take turns as its proxy. In each turn the proxies form a ring, in which each passes on a
//! segment of its own block and then what it has received from the one before. It also shares those segments with
//! the other ranks of its host. A batch of turns makes each hop together, so the first has arrived by the time the
//! last has left.
//!
//! Cost: `h − 1` steps per turn, and as many within hosts. Each byte enters each host once, and a host sends every
//! block but those of the next, to that one alone. Any `h` from 2.

use super::{
    Blocks,
    hosts::Hosts,
    step::{Algorithm, Buffer, Span, Step},
};

pub(crate) struct RingGather<'a> {
    hosts: &'a Hosts,
    rank: usize,
    host: usize,
    blocks: Blocks<'a>,
    in_place: bool,
    segment: usize,
    /// The turns in a batch, and the hops of all turns.
    batch: usize,
    hops: usize,
}

impl<'a> RingGather<'a> {
    pub fn new(
        hosts: &'a Hosts,
        rank: usize,
        blocks: Blocks<'a>,
        in_place: bool,
        segment: usize,
        in_flight: usize,
    ) -> Self {
        let turns = blocks.longest().div_ceil(segment) * hosts.sizes().max().unwrap_or(1);
        let batches = turns.div_ceil((in_flight / segment).max(1)).max(1);
        let batch = turns.div_ceil(batches).max(1);
        let hops = batches * batch * (hosts.count() - 1);
        Self { hosts, rank, host: hosts.of(rank), blocks, in_place, segment, batch, hops }
    }

    /// The turn that hop number `index` belongs to, and how far its segment has come by then.
    fn turn_and_distance(&self, index: usize) -> (usize, usize) {
        let (passes, lap) = (index / self.batch, self.hosts.count() - 1);
        (passes / lap * self.batch + index % self.batch, passes % lap)
    }

    fn behind(&self, distance: usize) -> usize {
        (self.host + self.hosts.count() - distance) % self.hosts.count()
    }

    /// The segment that `host` adds to the ring in that turn.
    fn piece(&self, host: usize, turn: usize) -> Span {
        let block = Buffer::Output.span(self.blocks.of(self.hosts.proxy(host, turn)));
        block.segment(turn / self.hosts.ranks(host).len(), self.segment)
    }

    fn hop(&self, index: usize, step: &mut Step) {
        let (turn, distance) = self.turn_and_distance(index);
        let proxy = |distance| self.hosts.proxy(self.behind(distance), turn);
        let mut outgoing = self.piece(self.behind(distance), turn);
        if proxy(0) == self.rank {
            if distance == 0 && !self.in_place {
                let start = outgoing.start - self.blocks.of(self.rank).start;
                let own = Buffer::Input.span(start..start + outgoing.len);
                (step.copy, outgoing) = (Some((own, outgoing)), own);
            }
            step.send_any(proxy(self.hosts.count() - 1), outgoing);
            step.receive_any(proxy(1), self.piece(self.behind(distance + 1), turn));
        }
        if distance == 0 {
            step.share(self.hosts.ranks(self.host), self.rank, proxy(0), outgoing);
        }
    }

    /// Shares what came in hop number `index` within the host.
    fn share(&self, index: usize, step: &mut Step) {
        let (turn, distance) = self.turn_and_distance(index);
        let piece = self.piece(self.behind(distance + 1), turn);
        step.share(self.hosts.ranks(self.host), self.rank, self.hosts.proxy(self.host, turn), piece);
    }
}

impl Algorithm for RingGather<'_> {
    fn steps(&self) -> usize {
        if self.hosts.any_has_several() { 2 * (self.hops + self.batch) } else { self.hops }
    }

    fn window(&self) -> usize {
        if self.hosts.any_has_several() { 2 * self.batch } else { self.batch }
    }

    fn plan(&self, index: usize, step: &mut Step) {
        match (index / 2, index % 2) {
            _ if !self.hosts.any_has_several() => self.hop(index, step),
            (hop, 0) if hop < self.hops => self.hop(hop, step),
            (hop, 1) if hop >= self.batch => self.share(hop - self.batch, step),
            _ => {}
        }
    }
}
