//! The one place where algorithms are chosen. A choice depends only on what all ranks know alike.

use super::{
    Blocks, Collective, Widths,
    alltoall::Alltoall,
    direct::DirectGather,
    plan::{Body, Plan},
    radix::{Ends, RadixK},
    reduce_scatter::ReduceScatter,
    ring::RingGather,
    route::Route,
    signature_exchange::{Piggyback, SignatureExchange},
    step::{CACHE_LINE, STAGING},
    tree::Tree,
    tuning::Tuning,
};

#[cfg(test)]
pub(crate) mod coverage;

/// What the frames of a radix-k step may lose to alignment. Its route gives a rank far fewer than 256 of them.
const MOST_PADDING: usize = 256 * CACHE_LINE;

#[derive(Clone)]
pub(crate) struct Selector {
    rank: usize,
    size: usize,
    tuning: Tuning,
    exchange: Tree,
    route: Route,
    /// The longest allreduce that is piggybacked: of most types, and of halves.
    piggyback_allreduce: [usize; 2],
    /// The longest call that sockets copy.
    zero_copy_above: usize,
    /// The segment of a reduce-scatter, if it is direct.
    scatter_segment: Option<usize>,
    /// The window of an algorithm in which every step sends a segment to every peer.
    direct_window: usize,
    #[cfg(test)]
    hosts: std::sync::Arc<[Option<u64>]>,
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
        let scatter_segment = (size <= tuning.direct_reduce_ranks && host == 1).then(|| {
            let residents = |id: &u64| hosts.iter().flatten().filter(|&other| other == id).count();
            let room = STAGING / hosts.iter().flatten().map(residents).max().unwrap_or(1);
            tuning.segment.min((room / CACHE_LINE).max(1) * CACHE_LINE)
        });
        let exchange = tree(tuning.fan, tuning.top);
        Self {
            rank,
            size,
            tuning,
            piggyback_allreduce: match size {
                1 => [usize::MAX; 2],
                2 => [tuning.piggyback_pair, tuning.piggyback_half_pair],
                _ => [tuning.piggyback_allreduce; 2],
            },
            zero_copy_above: tuning.zero_copy_above.saturating_mul(exchange.levels()),
            exchange,
            route: Route::new(tree(tuning.radix, tuning.top_radix), tuning.relay_ratio),
            scatter_segment,
            direct_window: tuning.in_flight.div_ceil(tuning.segment * (size - 1).max(1)) + 1,
            #[cfg(test)]
            hosts: hosts.into(),
        }
    }

    #[inline(always)]
    pub fn plan<'a>(&'a self, collective: &Collective<'a>) -> Plan<'a> {
        #[cfg(test)]
        coverage::note(self, collective);
        let (rank, size, tuning) = (self.rank, self.size, &self.tuning);
        let segment = tuning.segment;
        match *collective {
            Collective::Barrier => Plan::piggybacked(self.exchange(Piggyback::Nothing)),
            Collective::Allreduce { len, widths }
                if len <= self.piggyback_allreduce[usize::from(widths.partial != widths.element)] =>
            {
                Plan::piggybacked(self.exchange(Piggyback::Reduction {
                    len,
                    widths,
                    segment: evened(segment, len),
                }))
            }
            Collective::Allreduce { len, widths } => {
                self.radix_k(len, widths, Ends { sources: None, destinations: None, in_place: true })
            }
            Collective::Allgather { blocks, in_place } => match self.total(blocks) {
                len if len <= tuning.piggyback_gather => {
                    Plan::piggybacked(self.exchange(Piggyback::Blocks { blocks, in_place }))
                }
                len if size <= tuning.direct_ranks => self.with(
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
                len if size <= tuning.ring_ranks || len / size >= tuning.ring_block => self.with(
                    Body::RingGather(RingGather {
                        rank,
                        size,
                        blocks,
                        in_place,
                        segment,
                        batch: (tuning.in_flight / segment).max(1),
                    }),
                    len,
                    0,
                ),
                _ => self.moving(blocks, None, in_place),
            },
            Collective::ReduceScatter { blocks, widths } => {
                match (self.scatter_segment, self.total(blocks)) {
                    (Some(segment), len) => self.with(
                        Body::ReduceScatter(ReduceScatter {
                            rank,
                            size,
                            blocks,
                            segment: evened(segment, blocks.longest()),
                            window: self.direct_window,
                        }),
                        len,
                        0,
                    ),
                    (None, len) => self.radix_k(
                        len,
                        widths,
                        Ends { sources: None, destinations: Some(blocks), in_place: false },
                    ),
                }
            }
            Collective::Alltoall {
                sends: sends @ Blocks::Equal(sent),
                receives: receives @ Blocks::Equal(_),
            } => self.alltoall(sends, receives, sent, self.total(sends)),
            // Each rank knows only its own lengths.
            Collective::Alltoall { sends, receives } => {
                self.alltoall(sends, receives, sends.longest().max(receives.longest()), 0)
            }
            Collective::Gather { blocks, root } if self.root_is_direct(blocks) => {
                let (at_root, ours) = self.sides(blocks, root);
                self.alltoall(ours, at_root, blocks.longest(), self.total(blocks))
            }
            Collective::Scatter { blocks, root } if self.root_is_direct(blocks) => {
                let (at_root, ours) = self.sides(blocks, root);
                self.alltoall(at_root, ours, blocks.longest(), self.total(blocks))
            }
            Collective::Gather { blocks, root } => {
                self.moving(blocks, Some(Blocks::Only { rank: root, len: self.total(blocks) }), false)
            }
            Collective::Scatter { blocks, root } => {
                self.moving(Blocks::Only { rank: root, len: self.total(blocks) }, Some(blocks), false)
            }
        }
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

    #[inline]
    fn total(&self, blocks: Blocks<'_>) -> usize {
        blocks.of_all(0..self.size).len()
    }

    #[inline]
    fn root_is_direct(&self, blocks: Blocks<'_>) -> bool {
        self.size <= self.tuning.direct_root_ranks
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
