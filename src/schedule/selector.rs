//! The one place where algorithms are chosen. A choice depends only on what all ranks know alike.

use std::sync::Arc;

use super::{
    Blocks, Collective, Widths,
    adapted::Buffers,
    alltoall::Alltoall,
    broadcast::Broadcast,
    bruck::Bruck,
    chain::Chain,
    direct::DirectGather,
    direct_scan::DirectScan,
    doubling_scan::DoublingScan,
    hierarchical::Hierarchical,
    hosts::Hosts,
    multicast::Multicast,
    piggyback::{Cargo, Piggybacked},
    plan::{Body, Plan},
    radix::{Ends, RadixK},
    reduce_scatter::ReduceScatter,
    ring::RingGather,
    route::Route,
    scatter_allgather::ScatterAllgather,
    signature_exchange::{Piggyback, SignatureExchange},
    step::{CACHE_LINE, STAGING},
    subtrees::Subtrees,
    tree::Tree,
    tuning::Tuning,
};

#[cfg(test)]
pub(crate) mod coverage;

/// What the frames of a radix-k or hierarchical step may lose to alignment. A rank has far fewer than 256 of them.
const MOST_PADDING: usize = 256 * CACHE_LINE;
/// The parts that the signature exchange's top group may have for each host that the tuning allows it.
const MOST_PARTS_PER_HOST: usize = 4;

#[derive(Clone)]
pub(crate) struct Selector {
    rank: usize,
    size: usize,
    tuning: Tuning,
    exchange: Tree,
    route: Route,
    /// Within one host, rings and chains treat each rank as a host.
    hosts: Hosts,
    /// Whether every host is one group of the radix-k tree, which then moves no more than it must.
    hosts_are_groups: bool,
    /// The shortest call that goes by host, and the subtrees for it.
    by_host_from: usize,
    subtrees: Option<Arc<Subtrees>>,
    piggyback_gather: usize,
    /// The longest allreduce that is piggybacked: of most types, and of halves.
    piggyback_allreduce: [usize; 2],
    /// The longest call that sockets copy.
    zero_copy_above: usize,
    /// The segment of a reduce-scatter, if it is direct.
    scatter_segment: Option<usize>,
    /// The window of an algorithm in which every step sends a segment to every peer.
    direct_window: usize,
    #[cfg(test)]
    ids: Arc<[Option<u64>]>,
}

impl Selector {
    /// Ranks with equal `hosts` share memory; a rank with none shares with nobody.
    pub fn new(rank: usize, hosts: &[Option<u64>], tuning: Tuning) -> Self {
        let size = hosts.len();
        let together = |ranks: &[Option<u64>]| {
            ranks.len() == 1 || ranks.iter().all(|id| id.is_some() && *id == ranks[0])
        };
        let shared = together(hosts);
        // The widest aligned runs that stay within hosts.
        let mut host = 1;
        while !shared && hosts.chunks(2 * host).all(together) {
            host *= 2;
        }
        let tree = |fan, top| Tree::new(size, host, tuning.host_fan, fan, top);
        let runs = if shared { Hosts::singles(size) } else { Hosts::new(hosts) };
        let parts = size.div_ceil(host);
        let crosses_once = !shared && runs.count() <= tuning.top && parts <= tuning.top * MOST_PARTS_PER_HOST;
        let exchange = tree(tuning.fan, if crosses_once { parts } else { tuning.top });
        // With several parts on each host, piggybacked data crosses the network once for each pair of them.
        let copies = if crosses_once { parts.div_ceil(runs.count()).pow(2) } else { 1 };
        let by_host = !shared && runs.count() <= tuning.most_hosts;
        let is_direct = size <= tuning.direct_reduce_ranks || exchange.levels() == 1;
        let scatter_segment = (is_direct && host == 1).then(|| {
            let residents = |id: &u64| hosts.iter().flatten().filter(|&other| other == id).count();
            let room = STAGING / hosts.iter().flatten().map(residents).max().unwrap_or(1);
            tuning.segment.min((room / CACHE_LINE).max(1) * CACHE_LINE)
        });
        Self {
            rank,
            size,
            tuning,
            piggyback_allreduce: match size {
                1 => [usize::MAX; 2],
                2 => [tuning.piggyback_pair, tuning.piggyback_half_pair],
                _ => [tuning.piggyback_allreduce / copies; 2],
            },
            piggyback_gather: tuning.piggyback_gather / copies,
            hosts_are_groups: size == runs.count() * host,
            by_host_from: if by_host { tuning.host_block.saturating_mul(size).max(1) } else { usize::MAX },
            subtrees: by_host.then(|| Arc::new(Subtrees::new(&runs))),
            hosts: runs,
            zero_copy_above: tuning.zero_copy_above.saturating_mul(exchange.levels()),
            exchange,
            route: Route::new(tree(tuning.radix, tuning.top_radix), tuning.relay_ratio),
            scatter_segment,
            direct_window: tuning.in_flight.div_ceil(tuning.segment * (size - 1).max(1)) + 1,
            #[cfg(test)]
            ids: hosts.into(),
        }
    }

    /// The plan of the commonest small calls. Where the kind of call is a constant, it takes a few instructions.
    #[inline(always)]
    pub fn small_plan<'a>(&'a self, collective: &Collective<'a>) -> Option<Plan<'a>> {
        #[cfg(test)]
        coverage::note(self, collective);
        let piggyback = match *collective {
            Collective::Barrier => Piggyback::Nothing,
            Collective::Allreduce { len, widths }
                if len <= self.piggyback_allreduce[usize::from(widths.partial != widths.element)] =>
            {
                Piggyback::Reduction { len, widths, segment: evened(self.tuning.segment, len) }
            }
            Collective::Allgather { blocks, in_place } if self.total(blocks) <= self.piggyback_gather => {
                Piggyback::Blocks { blocks, in_place }
            }
            Collective::ReduceScatter { blocks: blocks @ Blocks::Equal(_), .. }
                if self.exchange.levels() == 1 && self.total(blocks) < self.by_host_from =>
            {
                return Some(self.reduce_scatter(blocks, self.scatter_segment?, self.total(blocks)));
            }
            Collective::Alltoall {
                sends: sends @ Blocks::Equal(sent),
                receives: receives @ Blocks::Equal(_),
            } if self.exchange.levels() == 1 => {
                return Some(self.alltoall(sends, receives, sent, self.total(sends)));
            }
            _ => return None,
        };
        Some(Plan::piggybacked(self.exchange(piggyback)))
    }

    pub fn plan<'a>(&'a self, collective: &Collective<'a>) -> Plan<'a> {
        if let Some(plan) = self.small_plan(collective) {
            return plan;
        }
        let (rank, size, tuning) = (self.rank, self.size, &self.tuning);
        let segment = tuning.segment;
        match *collective {
            Collective::Barrier => unreachable!("a barrier is small"),
            Collective::Allreduce { len, widths } => match self.subtrees_for(len) {
                Some(subtrees) if !self.hosts_are_groups => self.hierarchical(subtrees, len, widths, None),
                _ => self.radix_k(len, widths, Ends { sources: None, destinations: None, in_place: true }),
            },
            Collective::Allgather { blocks, in_place } => match self.total(blocks) {
                len if self.gather_is_direct(blocks) => self.with(
                    Body::DirectGather(DirectGather {
                        rank,
                        size,
                        blocks,
                        in_place,
                        segment: evened(segment, blocks.longest()),
                        window: self.direct_window,
                    }),
                    len,
                    len,
                ),
                len => self.forwarded(blocks, in_place, len),
            },
            Collective::ReduceScatter { blocks, widths } if self.is_piggybacked(self.total(blocks)) => {
                self.piggybacked(Cargo::Reduced { destinations: blocks, widths })
            }
            Collective::ReduceScatter { blocks, widths } => {
                match (self.scatter_segment, self.total(blocks)) {
                    (Some(segment), len) if len < self.by_host_from => {
                        self.reduce_scatter(blocks, segment, len)
                    }
                    (_, len) => self.reduce_scatter_among_many(blocks, widths, len),
                }
            }
            Collective::Alltoall { sends: Blocks::Equal(block), receives: Blocks::Equal(_) }
                if self.is_piggybacked(block * size) =>
            {
                self.piggybacked(Cargo::Alltoall { block })
            }
            Collective::Alltoall { sends: Blocks::Equal(block), receives: Blocks::Equal(_) }
                if size > tuning.direct_alltoall_ranks && block <= tuning.bruck_block.min(STAGING / size) =>
            {
                self.small_alltoall(block)
            }
            Collective::Alltoall {
                sends: sends @ Blocks::Equal(sent),
                receives: receives @ Blocks::Equal(_),
            } => self.alltoall(sends, receives, sent, self.total(sends)),
            // Each rank knows only its own lengths.
            Collective::Alltoall { sends, receives } => {
                self.alltoall(sends, receives, sends.longest().max(receives.longest()), 0)
            }
            Collective::Multicast { ranks, len } => self.multicast(ranks, len),
            Collective::Gather { blocks, root } if self.root_is_direct(blocks) => {
                let (at_root, ours) = self.sides(blocks, root);
                self.alltoall(ours, at_root, blocks.longest(), self.total(blocks))
            }
            Collective::Scatter { blocks, root } if self.root_is_direct(blocks) => {
                let (at_root, ours) = self.sides(blocks, root);
                self.alltoall(at_root, ours, blocks.longest(), self.total(blocks))
            }
            Collective::Gather { blocks, root } => {
                self.rooted(blocks, Blocks::Only { rank: root, len: self.total(blocks) })
            }
            Collective::Scatter { blocks, root } => {
                self.rooted(Blocks::Only { rank: root, len: self.total(blocks) }, blocks)
            }
            Collective::AllreduceInto { len, widths } => {
                self.plan(&Collective::Allreduce { len, widths }).adapted(Buffers::OutOfPlace)
            }
            Collective::ReduceScatterInPlace { blocks, widths } => {
                let buffers = Buffers::InPlace { block: blocks.of(rank).start };
                self.plan(&Collective::ReduceScatter { blocks, widths }).adapted(buffers)
            }
            Collective::ReduceScatterWidening { blocks, widths: Widths { element, partial } } => {
                let wide = Collective::ReduceScatter { blocks, widths: Widths { element: partial, partial } };
                self.plan(&wide).adapted(Buffers::Widening { factor: partial / element })
            }
            Collective::Scan { len, widths, inclusive } => self.scan(len, widths, inclusive),
        }
    }

    /// A scan overwrites what it has sent, so it is never zero-copy.
    fn scan(&self, len: usize, widths: Widths, inclusive: bool) -> Plan<'_> {
        let Self { rank, size, ref tuning, .. } = *self;
        // Up to three ranks, recursive doubling would send no less.
        let body = if size <= 3 || self.exchange.levels() == 1 && len <= self.piggyback_allreduce[0] {
            let (segment, window) = (evened(tuning.segment, len), self.direct_window);
            Body::DirectScan(DirectScan { rank, size, len, inclusive, segment, window })
        } else {
            let (count, segment) = (len / widths.element, tuning.segment / widths.partial);
            let scan = DoublingScan { rank, size, count, segment, lag: 0, widths, inclusive };
            Body::DoublingScan(scan.with_in_flight(tuning.in_flight))
        };
        self.with(body, 0, 0)
    }

    #[inline(always)]
    fn exchange<'a>(&'a self, piggyback: Piggyback<'a>) -> SignatureExchange<'a> {
        SignatureExchange { tree: &self.exchange, rank: self.rank, piggyback }
    }

    /// All ranks know the call's `len` alike. `unread` bytes of the output are written and not read again.
    #[inline(always)]
    fn with<'a>(&'a self, body: Body<'a>, len: usize, unread: usize) -> Plan<'a> {
        let bypass_cache = unread > self.tuning.beyond_cache;
        Plan::with_body(self.exchange(Piggyback::Nothing), body, len > self.zero_copy_above, bypass_cache)
    }

    #[inline(always)]
    fn alltoall<'a>(
        &'a self,
        sends: Blocks<'a>,
        receives: Blocks<'a>,
        longest: usize,
        len: usize,
    ) -> Plan<'a> {
        let (rank, size, most) = (self.rank, self.size, self.tuning.segment);
        // With no `len`, ranks may differ in `longest`.
        let segment = if len > 0 { evened(most, longest) } else { most };
        self.with(
            Body::Alltoall(Alltoall {
                rank,
                size,
                sends,
                receives,
                longest,
                segment,
                window: self.direct_window,
            }),
            len,
            self.total(receives),
        )
    }

    /// Whether a reduce-scatter or an alltoall with inputs of `len` is so short that frames of its own would cost more.
    #[inline(always)]
    fn is_piggybacked(&self, len: usize) -> bool {
        self.exchange.levels() > 1 && (1..=self.tuning.piggyback_scatter / self.size).contains(&len)
    }

    fn small_alltoall(&self, block: usize) -> Plan<'_> {
        let (rank, size) = (self.rank, self.size);
        if (block * size).saturating_mul(size) <= self.piggyback_gather {
            return self.piggybacked(Cargo::Alltoall { block });
        }
        // It overwrites what it has sent, so it is never zero-copy.
        self.with(Body::Bruck(Bruck { rank, size, block, radix: self.tuning.radix }), 0, 0)
    }

    fn piggybacked<'a>(&'a self, cargo: Cargo<'a>) -> Plan<'a> {
        self.with(Body::Piggybacked(Piggybacked { exchange: self.exchange(Piggyback::Nothing), cargo }), 0, 0)
    }

    fn multicast<'a>(&'a self, ranks: &'a [usize], len: usize) -> Plan<'a> {
        let segment = self.tuning.segment.min(self.tuning.broadcast_segment);
        let lag = (self.tuning.in_flight.min(len) / segment).max(1);
        let place = ranks.iter().position(|&rank| rank == self.rank);
        let unread = if ranks.last() == Some(&self.rank) { len } else { 0 };
        self.with(Body::Multicast(Multicast { ranks, place, len, segment, lag }), len, unread)
    }

    /// An allgather or a broadcast in which ranks pass on each other's data.
    fn forwarded<'a>(&'a self, blocks: Blocks<'a>, in_place: bool, len: usize) -> Plan<'a> {
        let Self { rank, size, ref hosts, ref tuning, .. } = *self;
        let by_host = len >= self.by_host_from;
        let suits_ring = size > 1 && (size <= tuning.ring_ranks || len / size >= tuning.ring_block);
        let body = match blocks {
            Blocks::Only { rank: root, .. } if in_place && (by_host || suits_ring) => {
                let segment = tuning.segment.min(tuning.broadcast_segment);
                let lag = (tuning.in_flight.min(len) / segment).max(1);
                let broadcast = Broadcast { hosts, rank, root, len, segment, lag };
                if by_host && hosts.count() > tuning.chain_hosts {
                    Body::ScatterAllgather(ScatterAllgather(broadcast))
                } else {
                    Body::Chain(Chain(broadcast))
                }
            }
            _ if suits_ring || by_host && !self.hosts_are_groups => Body::RingGather(RingGather::new(
                hosts,
                rank,
                blocks,
                in_place,
                tuning.segment,
                tuning.in_flight,
            )),
            _ => return self.moving(blocks, None, in_place),
        };
        self.with(body, len, 0)
    }

    #[inline(always)]
    fn reduce_scatter<'a>(&'a self, blocks: Blocks<'a>, segment: usize, len: usize) -> Plan<'a> {
        let (rank, size, window) = (self.rank, self.size, self.direct_window);
        let segment = evened(segment, blocks.longest());
        self.with(Body::ReduceScatter(ReduceScatter { rank, size, blocks, segment, window }), len, 0)
    }

    /// A reduce-scatter or a reduce among many ranks, or a large one among several hosts.
    fn reduce_scatter_among_many<'a>(&'a self, blocks: Blocks<'a>, widths: Widths, len: usize) -> Plan<'a> {
        // Partial results must be fewer bytes than the elements, or else spare a root the inputs of many hosts.
        let saves = |subtrees: &&Subtrees| {
            subtrees.ranks.len() * widths.partial < self.size * widths.element
                || matches!(blocks, Blocks::Only { .. }) && self.hosts.count() > 2
        };
        // A piggybacked call is not cut into segments, and its partial results may be twice as wide.
        let is_small = len <= self.piggyback_allreduce[0].min(STAGING / 4);
        match (self.subtrees_for(len).filter(saves), self.scatter_segment) {
            (Some(subtrees), _) => self.hierarchical(subtrees, len, widths, Some(blocks)),
            (None, Some(segment)) => self.reduce_scatter(blocks, segment, len),
            _ if is_small => self.piggybacked(Cargo::Reduced { destinations: blocks, widths }),
            _ => {
                self.radix_k(len, widths, Ends { sources: None, destinations: Some(blocks), in_place: false })
            }
        }
    }

    #[inline]
    fn subtrees_for(&self, len: usize) -> Option<&Subtrees> {
        self.subtrees.as_deref().filter(|_| len >= self.by_host_from)
    }

    fn hierarchical<'a>(
        &'a self,
        subtrees: &'a Subtrees,
        len: usize,
        widths: Widths,
        destinations: Option<Blocks<'a>>,
    ) -> Plan<'a> {
        let limits = [self.tuning.segment, STAGING - MOST_PADDING, self.tuning.in_flight];
        let body = Hierarchical::new(subtrees, self.rank, (len, widths), destinations, limits);
        self.with(Body::Hierarchical(body), len, 0)
    }

    /// A gather or a scatter that is not direct.
    fn rooted<'a>(&'a self, sources: Blocks<'a>, destinations: Blocks<'a>) -> Plan<'a> {
        if self.total(sources) <= self.piggyback_gather {
            return self.piggybacked(Cargo::Moved { sources, destinations });
        }
        self.moving(sources, Some(destinations), false)
    }

    #[inline(always)]
    fn total(&self, blocks: Blocks<'_>) -> usize {
        blocks.of_all(0..self.size).len()
    }

    fn gather_is_direct(&self, blocks: Blocks<'_>) -> bool {
        self.size <= self.tuning.direct_ranks
            || self.size <= self.tuning.direct_equal_ranks && matches!(blocks, Blocks::Equal(_))
    }

    #[inline]
    fn root_is_direct(&self, blocks: Blocks<'_>) -> bool {
        self.size <= self.tuning.direct_root_ranks
            || self.exchange.levels() == 1
            || self.total(blocks) / self.size >= self.tuning.direct_root_block
    }

    /// A gather's or a scatter's buffers as those of an alltoall: the one that only a root has, and our block.
    #[inline]
    fn sides<'a>(&self, blocks: Blocks<'a>, root: usize) -> (Blocks<'a>, Blocks<'a>) {
        let at_root = if self.rank == root { blocks } else { Blocks::Equal(0) };
        (at_root, Blocks::Only { rank: root, len: blocks.of(self.rank).len() })
    }

    fn moving<'a>(
        &'a self,
        sources: Blocks<'a>,
        destinations: Option<Blocks<'a>>,
        in_place: bool,
    ) -> Plan<'a> {
        self.radix_k(
            self.total(sources),
            Widths::BYTES,
            Ends { sources: Some(sources), destinations, in_place },
        )
    }

    fn radix_k<'a>(&'a self, len: usize, widths: Widths, ends: Ends<'a>) -> Plan<'a> {
        let (route, tree) = (&self.route, &self.route.tree);
        // In a step a rank sends at most a segment, of partial results if there are several levels.
        let width = if tree.levels() > 1 { widths.partial } else { widths.element };
        let room = STAGING - (self.size * CACHE_LINE).min(MOST_PADDING);
        let first_group = tree.group(0, 0).ranks.len();
        let segment = (self.tuning.segment * first_group).min(room) / width;
        let count = len / widths.element;
        let body = RadixK { route, rank: self.rank, count, segment, lag: 0, widths, ends };
        self.with(Body::RadixK(body.with_in_flight(self.tuning.in_flight)), len, 0)
    }
}

/// A segment of up to `most` that cuts `len` into about equal pieces. With a short last piece, a call in shared
/// memory that is just over one segment takes three times as long as one just under.
#[inline]
fn evened(most: usize, len: usize) -> usize {
    if len <= most { most } else { len.div_ceil(len.div_ceil(most)).next_multiple_of(CACHE_LINE).min(most) }
}
