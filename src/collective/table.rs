//! The one place where algorithms are chosen. A choice depends only on what all ranks know alike.

use super::{
    Blocks, Request, Widths,
    blockwise::{Blockwise, Ends},
    direct::DirectGather,
    exchange::Exchange,
    opening::{Cargo, Opening},
    reduce_scatter::ReduceScatter,
    ring::RingGather,
    round::{Algorithm, Round, Span, others},
    route::Route,
    tree::Tree,
};
use crate::transport::{
    copy::Cache,
    shm::{ALIGN, RING},
};

#[cfg(test)]
pub(crate) mod coverage;

/// The switch points. Lengths are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Switches {
    /// The most that one frame carries. A multiple of 8.
    pub segment: usize,
    /// The parts of a group in the opening's tree, a power of two, and of its top group.
    pub fan: usize,
    pub top: usize,
    /// The same in the tree of the blockwise algorithm.
    pub blockwise_fan: usize,
    pub blockwise_top: usize,
    /// The parts of a group within one of several hosts, in both trees. A power of two.
    pub host_fan: usize,
    /// A group's short part links straight to full parts with up to this many times its ranks; beyond, by relay.
    pub short_ratio: usize,
    /// An allreduce rides in the opening up to this length.
    pub reduction_rides: usize,
    /// The same between two ranks, where riding moves no more bytes but adds every element twice.
    pub pair_rides: usize,
    /// An allgather or a broadcast rides in the opening up to this total length.
    pub gather_rides: usize,
    /// Up to this many ranks, larger ones are direct.
    pub direct_ranks: usize,
    /// Otherwise they go round a ring up to this many ranks, or from this length per rank. The rest are blockwise.
    pub ring_ranks: usize,
    pub ring_block: usize,
    /// Up to this many ranks a reduce-scatter or a reduce is direct, unless hosts can combine first.
    pub direct_reduce_ranks: usize,
    /// A gather or a scatter is direct up to this many ranks, or from this length per rank.
    pub direct_root_ranks: usize,
    pub direct_root_block: usize,
    /// From this length, the output of a direct algorithm that only moves data is written past the cache.
    pub beyond_cache: usize,
}

impl Switches {
    /// When all ranks share memory.
    pub const SHARED: Self = Self {
        segment: 64 << 10,
        fan: 8,
        top: 8,
        blockwise_fan: 8,
        blockwise_top: 16,
        host_fan: 8,
        short_ratio: 32,
        reduction_rides: 16 << 10,
        pair_rides: usize::MAX,
        gather_rides: 64 << 10,
        direct_ranks: 32,
        ring_ranks: 0,
        ring_block: 64 << 10,
        direct_reduce_ranks: 32,
        direct_root_ranks: 32,
        direct_root_block: 16 << 10,
        beyond_cache: 12 << 20,
    };
    /// When any link is TCP.
    pub const NETWORK: Self = Self {
        segment: 256 << 10,
        fan: 4,
        top: 3,
        blockwise_fan: 8,
        blockwise_top: 16,
        host_fan: 8,
        short_ratio: 32,
        reduction_rides: 64 << 10,
        pair_rides: 64 << 10,
        gather_rides: 128 << 10,
        direct_ranks: 2,
        ring_ranks: 8,
        ring_block: 256 << 10,
        direct_reduce_ranks: 16,
        direct_root_ranks: 16,
        direct_root_block: 16 << 10,
        beyond_cache: 12 << 20,
    };
}

/// What a rank may put in its ring during a round with a fold. The rest is for wrapping around.
const RING_BUDGET: usize = RING / 2;
/// What a blockwise round's frames may lose to alignment. Its route gives a rank far fewer than 256 of them.
const MOST_PADDING: usize = 256 * ALIGN;

#[derive(Clone)]
pub(crate) struct Table {
    rank: usize,
    size: usize,
    switches: Switches,
    opening: Tree,
    route: Route,
    /// The segment of a reduce-scatter, if it is direct.
    scatter_segment: Option<usize>,
    #[cfg(test)]
    homes: std::sync::Arc<[Option<u64>]>,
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
        let tree = |fan, top| Tree::new(size, host, switches.host_fan, fan, top);
        let scatter_segment = (size <= switches.direct_reduce_ranks && host == 1).then(|| {
            let residents = |home: &u64| homes.iter().flatten().filter(|&other| other == home).count();
            let room = RING_BUDGET / homes.iter().flatten().map(residents).max().unwrap_or(1);
            switches.segment.min((room / ALIGN).max(1) * ALIGN)
        });
        Self {
            rank,
            size,
            switches,
            opening: tree(switches.fan, switches.top),
            route: Route::new(tree(switches.blockwise_fan, switches.blockwise_top), switches.short_ratio),
            scatter_segment,
            #[cfg(test)]
            homes: homes.into(),
        }
    }

    /// How to copy into the output. Rings and blockwise plans read again what they have just received.
    #[inline]
    pub fn cache_for(&self, request: &Request<'_>) -> Cache {
        let written = match *request {
            Request::Allgather { blocks, .. } if self.size <= self.switches.direct_ranks => {
                self.total(blocks)
            }
            Request::Exchange { receives, .. } => self.total(receives),
            Request::Gather { blocks, .. } if self.root_is_direct(blocks) => self.total(blocks),
            Request::Scatter { blocks, .. } if self.root_is_direct(blocks) => blocks.of(self.rank).len(),
            _ => return Cache::Keep,
        };
        if written >= self.switches.beyond_cache { Cache::Bypass } else { Cache::Keep }
    }

    #[inline(always)]
    pub fn plan<'a>(&'a self, request: &Request<'a>) -> Plan<'a> {
        #[cfg(test)]
        coverage::note(self, request);
        let (rank, size, switches) = (self.rank, self.size, &self.switches);
        let segment = switches.segment;
        let exchange =
            |sends, receives| Some(Body::Exchange(Exchange { rank, size, sends, receives, segment }));
        let (cargo, body) = match *request {
            Request::Barrier => (Cargo::Nothing, None),
            Request::ReduceScatter { blocks, widths } => {
                let body = match self.scatter_segment {
                    Some(segment) => Body::ReduceScatter(ReduceScatter { rank, size, blocks, segment }),
                    None => {
                        let ends = Ends { owners: None, takers: Some(blocks), in_place: false };
                        Body::Blockwise(self.blockwise(self.total(blocks), widths, ends))
                    }
                };
                (Cargo::Nothing, Some(body))
            }
            Request::Exchange { sends, receives } => (Cargo::Nothing, exchange(sends, receives)),
            Request::Gather { blocks, root } if self.root_is_direct(blocks) => {
                let (at_root, ours) = self.sides(blocks, root);
                (Cargo::Nothing, exchange(ours, at_root))
            }
            Request::Scatter { blocks, root } if self.root_is_direct(blocks) => {
                let (at_root, ours) = self.sides(blocks, root);
                (Cargo::Nothing, exchange(at_root, ours))
            }
            Request::Gather { blocks, root } => {
                let whole = Blocks::Only { rank: root, len: self.total(blocks) };
                (Cargo::Nothing, Some(Body::Blockwise(self.moving(blocks, Some(whole), false))))
            }
            Request::Scatter { blocks, root } => {
                let whole = Blocks::Only { rank: root, len: self.total(blocks) };
                (Cargo::Nothing, Some(Body::Blockwise(self.moving(whole, Some(blocks), false))))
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
                let ends = Ends { owners: None, takers: None, in_place: true };
                (Cargo::Nothing, Some(Body::Blockwise(self.blockwise(len, widths, ends))))
            }
            Request::Allgather { blocks, in_place } if self.total(blocks) <= switches.gather_rides => {
                (Cargo::Blocks { blocks, in_place }, None)
            }
            Request::Allgather { blocks, in_place } if size <= switches.direct_ranks => (
                Cargo::Nothing,
                Some(Body::DirectGather(DirectGather { rank, size, blocks, in_place, segment })),
            ),
            Request::Allgather { blocks, in_place }
                if size <= switches.ring_ranks || self.total(blocks) / size >= switches.ring_block =>
            {
                (Cargo::Nothing, Some(Body::RingGather(RingGather { rank, size, blocks, in_place, segment })))
            }
            Request::Allgather { blocks, in_place } => {
                (Cargo::Nothing, Some(Body::Blockwise(self.moving(blocks, None, in_place))))
            }
        };
        Plan { opening: Opening { tree: &self.opening, rank, cargo }, body }
    }

    #[inline]
    fn total(&self, blocks: Blocks<'_>) -> usize {
        blocks.of_all(0..self.size).len()
    }

    #[inline]
    fn root_is_direct(&self, blocks: Blocks<'_>) -> bool {
        self.size <= self.switches.direct_root_ranks
            || self.total(blocks) / self.size >= self.switches.direct_root_block
    }

    /// A gather's or a scatter's buffers as those of an exchange: the one that only a root has, and our block.
    #[inline]
    fn sides<'a>(&self, blocks: Blocks<'a>, root: usize) -> (Blocks<'a>, Blocks<'a>) {
        let at_root = if self.rank == root { blocks } else { Blocks::Equal(0) };
        (at_root, Blocks::Only { rank: root, len: blocks.of(self.rank).len() })
    }

    fn moving<'a>(&'a self, owners: Blocks<'a>, takers: Option<Blocks<'a>>, in_place: bool) -> Blockwise<'a> {
        self.blockwise(self.total(owners), Widths::BYTES, Ends { owners: Some(owners), takers, in_place })
    }

    fn blockwise<'a>(&'a self, len: usize, widths: Widths, ends: Ends<'a>) -> Blockwise<'a> {
        let (route, tree) = (&self.route, &self.route.tree);
        // In a round a rank sends at most a segment, of partial results if there are several levels.
        let width = if tree.levels() > 1 { widths.partial } else { widths.element };
        let room = RING_BUDGET - (self.size * ALIGN).min(MOST_PADDING);
        let first_group = tree.group(0, 0).ranks.len();
        let segment = (self.switches.segment * first_group).min(room) / width;
        Blockwise { route, rank: self.rank, count: len / widths.element, segment, widths, ends }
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
