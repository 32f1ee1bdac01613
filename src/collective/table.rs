//! The one place where algorithms are chosen. A choice depends only on what all ranks know alike.

use super::{
    Request, Widths,
    blockwise::Blockwise,
    direct::DirectGather,
    exchange::Exchange,
    opening::{Cargo, Opening},
    reduce_scatter::ReduceScatter,
    ring::RingGather,
    round::{Algorithm, Round, Span, others},
    tree::Tree,
};
use crate::transport::{
    copy::Cache,
    shm::{ALIGN, RING},
};

/// The switch points. Lengths are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Switches {
    /// The most that one frame carries. A multiple of 8.
    pub segment: usize,
    /// The parts of a group in the opening's tree, a power of two, and of its top group.
    pub fan: usize,
    pub top: usize,
    /// An allreduce rides in the opening up to this length.
    pub reduction_rides: usize,
    /// The same between two ranks, where riding moves no more bytes but adds every element twice.
    pub pair_rides: usize,
    /// An allgather or a broadcast rides in the opening up to this total length.
    pub gather_rides: usize,
    /// Up to this many ranks, larger gathers are direct; beyond, they go round a ring.
    pub direct_ranks: usize,
}

impl Switches {
    /// When all ranks share memory.
    pub const SHARED: Self = Self {
        segment: 64 << 10,
        fan: 8,
        top: 8,
        reduction_rides: 16 << 10,
        pair_rides: usize::MAX,
        gather_rides: 64 << 10,
        direct_ranks: 32,
    };
    /// When any link is TCP.
    pub const NETWORK: Self = Self {
        segment: 256 << 10,
        fan: 4,
        top: 3,
        reduction_rides: 64 << 10,
        pair_rides: 64 << 10,
        gather_rides: 128 << 10,
        direct_ranks: 2,
    };
}

/// What a rank may put in its ring during a round with a fold. The rest is for wrapping around.
const RING_BUDGET: usize = RING / 2;
/// What a rank may hold of its TCP peers' segments, waiting to combine them.
const HELD_BUDGET: usize = 16 << 20;
/// An output of this length is written past the cache.
const BEYOND_CACHE: usize = 12 << 20;
/// The parts of a group in a blockwise allreduce, and of its top group.
const BLOCKWISE_FAN: usize = 8;
const BLOCKWISE_TOP: usize = 16;

pub(crate) struct Table {
    rank: usize,
    size: usize,
    switches: Switches,
    opening: Tree,
    blockwise: Tree,
    scatter_segment: usize,
}

impl Table {
    /// Ranks with equal `homes` share memory; a rank with none shares with nobody. Only tests pass `switches`.
    pub fn new(rank: usize, homes: &[Option<u64>], switches: Option<Switches>) -> Self {
        let size = homes.len();
        let together = |ranks: &[Option<u64>]| {
            ranks.len() == 1 || ranks.iter().all(|home| home.is_some() && *home == ranks[0])
        };
        let shared = together(homes);
        // The widest aligned runs that stay within hosts.
        let mut host = 1;
        while !shared && homes.chunks(2 * host).all(together) {
            host *= 2;
        }
        let switches = switches.unwrap_or(if shared { Switches::SHARED } else { Switches::NETWORK });
        let opening = Tree::new(size, host, switches.fan, switches.top);
        let mut residents = std::collections::HashMap::new();
        homes.iter().flatten().for_each(|home| *residents.entry(home).or_insert(0) += 1);
        let room = (RING_BUDGET / residents.into_values().max().unwrap_or(1)).min(HELD_BUDGET / size);
        let scatter_segment = switches.segment.min((room / ALIGN).max(1) * ALIGN);
        Self {
            rank,
            size,
            switches,
            opening,
            blockwise: Tree::new(size, host, BLOCKWISE_FAN, BLOCKWISE_TOP),
            scatter_segment,
        }
    }

    /// How to copy into the output.
    #[inline]
    pub fn cache_for(&self, request: &Request<'_>) -> Cache {
        match request {
            // A ring reads again what it has just received.
            Request::Allgather { blocks, .. }
                if blocks.of_all(0..self.size).len() >= BEYOND_CACHE
                    && self.size <= self.switches.direct_ranks =>
            {
                Cache::Bypass
            }
            Request::Exchange { receives, .. } if receives.of_all(0..self.size).len() >= BEYOND_CACHE => {
                Cache::Bypass
            }
            _ => Cache::Keep,
        }
    }

    #[inline(always)]
    pub fn plan<'a>(&'a self, request: &Request<'a>) -> Plan<'a> {
        let Self { rank, size, switches, .. } = *self;
        let segment = switches.segment;
        let (cargo, body) = match *request {
            Request::Barrier => (Cargo::Nothing, None),
            Request::ReduceScatter { blocks } => {
                let body = ReduceScatter { rank, size, blocks, segment: self.scatter_segment };
                (Cargo::Nothing, Some(Body::ReduceScatter(body)))
            }
            Request::Exchange { sends, receives } => {
                (Cargo::Nothing, Some(Body::Exchange(Exchange { rank, size, sends, receives, segment })))
            }
            Request::Allreduce { len, widths }
                if len
                    <= match size {
                        1 => usize::MAX,
                        2 => switches.pair_rides,
                        _ => switches.reduction_rides,
                    } =>
            {
                (Cargo::Reduction { len, widths, segment }, None)
            }
            Request::Allreduce { len, widths } => {
                (Cargo::Nothing, Some(Body::Blockwise(self.blockwise(len, widths))))
            }
            Request::Allgather { blocks, in_place }
                if blocks.of_all(0..size).len() <= switches.gather_rides =>
            {
                (Cargo::Blocks { blocks, in_place }, None)
            }
            Request::Allgather { blocks, in_place } if size <= switches.direct_ranks => (
                Cargo::Nothing,
                Some(Body::DirectGather(DirectGather { rank, size, blocks, in_place, segment })),
            ),
            Request::Allgather { blocks, in_place } => {
                (Cargo::Nothing, Some(Body::RingGather(RingGather { rank, size, blocks, in_place, segment })))
            }
        };
        Plan { opening: Opening { tree: &self.opening, rank, cargo }, body }
    }

    fn blockwise(&self, len: usize, widths: Widths) -> Blockwise<'_> {
        let tree = &self.blockwise;
        // In a round a rank sends at most a segment, of partial results if there are several levels, in up to `size` frames.
        let width = if tree.levels() > 1 { widths.partial } else { widths.element };
        let room = RING_BUDGET - (self.size * ALIGN).min(RING_BUDGET / 2);
        let first_group = tree.group(0, 0).ranks.len();
        let segment = (self.switches.segment * first_group).min(room) / width;
        Blockwise { tree, rank: self.rank, count: len / widths.element, segment, widths }
    }
}

/// The opening, and whatever does not ride in it.
pub(crate) struct Plan<'a> {
    opening: Opening<'a>,
    body: Option<Body<'a>>,
}

enum Body<'a> {
    Blockwise(Blockwise<'a>),
    DirectGather(DirectGather<'a>),
    RingGather(RingGather<'a>),
    ReduceScatter(ReduceScatter<'a>),
    Exchange(Exchange<'a>),
}

impl Plan<'_> {
    /// After this many rounds, all ranks are known to be in the same call.
    pub fn opening_rounds(&self) -> usize {
        self.opening.pass()
    }

    /// The body, and the round in which it starts. An opening of one round shares that round with it.
    #[inline]
    fn body(&self) -> Option<(&dyn Algorithm, usize)> {
        let body: &dyn Algorithm = match self.body.as_ref()? {
            Body::Blockwise(body) => body,
            Body::DirectGather(body) => body,
            Body::RingGather(body) => body,
            Body::ReduceScatter(body) => body,
            Body::Exchange(body) => body,
        };
        Some((body, Some(self.opening.pass()).filter(|&rounds| rounds > 1).unwrap_or(0)))
    }
}

impl Algorithm for Plan<'_> {
    #[inline]
    fn rounds(&self) -> usize {
        self.body().map_or_else(|| self.opening.rounds(), |(body, start)| (start + body.rounds()).max(1))
    }

    #[inline]
    fn plan(&self, index: usize, round: &mut Round) {
        let Some((body, start)) = self.body().filter(|&(_, start)| index >= start) else {
            return self.opening.plan(index, round);
        };
        body.plan(index - start, round);
        if index == 0 {
            // Empty frames complete the body's first round to the opening's: everyone to everyone.
            for peer in others(self.opening.rank, self.opening.tree.size()) {
                if !round.sends.iter().any(|send| send.peer == peer) {
                    round.send(peer, Span::EMPTY);
                }
                if !round.receives.iter().any(|receive| receive.peer == peer) {
                    round.receive(peer, Span::EMPTY);
                }
            }
        }
    }

    #[inline]
    fn scratch(&self) -> usize {
        self.body().map_or_else(|| self.opening.scratch(), |(body, _)| body.scratch())
    }
}
