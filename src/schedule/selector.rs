//! The one place where algorithms are chosen. A choice depends only on what all ranks know alike.

use super::{
    Blocks, Request, Widths,
    blockwise::{Blockwise, Ends},
    direct::DirectGather,
    exchange::Exchange,
    opening::{Cargo, Opening},
    plan::{Body, Plan},
    reduce_scatter::ReduceScatter,
    ring::RingGather,
    route::Route,
    tree::Tree,
    tuning::Tuning,
};
use crate::transport::{
    copy::Cache,
    shm::{ALIGN, RING},
};

#[cfg(test)]
pub(crate) mod coverage;

/// What a rank may put in its ring during a round with a fold. The rest is for wrapping around.
const RING_BUDGET: usize = RING / 2;
/// What a blockwise round's frames may lose to alignment. Its route gives a rank far fewer than 256 of them.
const MOST_PADDING: usize = 256 * ALIGN;

#[derive(Clone)]
pub(crate) struct Selector {
    rank: usize,
    size: usize,
    tuning: Tuning,
    opening: Tree,
    route: Route,
    /// The longest allreduce that rides in the opening: of most types, and of halves.
    reduction_rides: [usize; 2],
    /// The longest call that sockets copy.
    copied: usize,
    /// The segment of a reduce-scatter, if it is direct.
    scatter_segment: Option<usize>,
    #[cfg(test)]
    homes: std::sync::Arc<[Option<u64>]>,
}

impl Selector {
    /// Ranks with equal `homes` share memory; a rank with none shares with nobody.
    pub fn new(rank: usize, homes: &[Option<u64>], tuning: Tuning) -> Self {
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
        let tree = |fan, top| Tree::new(size, host, tuning.host_fan, fan, top);
        let scatter_segment = (size <= tuning.direct_reduce_ranks && host == 1).then(|| {
            let residents = |home: &u64| homes.iter().flatten().filter(|&other| other == home).count();
            let room = RING_BUDGET / homes.iter().flatten().map(residents).max().unwrap_or(1);
            tuning.segment.min((room / ALIGN).max(1) * ALIGN)
        });
        let opening = tree(tuning.fan, tuning.top);
        Self {
            rank,
            size,
            tuning,
            reduction_rides: match size {
                1 => [usize::MAX; 2],
                2 => [tuning.pair_rides, tuning.half_pair_rides],
                _ => [tuning.reduction_rides; 2],
            },
            copied: tuning.copied.saturating_mul(opening.levels()),
            opening,
            route: Route::new(tree(tuning.blockwise_fan, tuning.blockwise_top), tuning.short_ratio),
            scatter_segment,
            #[cfg(test)]
            homes: homes.into(),
        }
    }

    #[inline(always)]
    pub fn plan<'a>(&'a self, request: &Request<'a>) -> Plan<'a> {
        #[cfg(test)]
        coverage::note(self, request);
        let (rank, size, tuning) = (self.rank, self.size, &self.tuning);
        let segment = tuning.segment;
        match *request {
            Request::Barrier => Plan::riding(self.opening(Cargo::Nothing)),
            Request::Allreduce { len, widths }
                if len <= self.reduction_rides[usize::from(widths.partial != widths.element)] =>
            {
                Plan::riding(self.opening(Cargo::Reduction { len, widths, segment: evened(segment, len) }))
            }
            Request::Allreduce { len, widths } => {
                self.blockwise(len, widths, Ends { owners: None, takers: None, in_place: true })
            }
            Request::Allgather { blocks, in_place } => match self.total(blocks) {
                len if len <= tuning.gather_rides => {
                    Plan::riding(self.opening(Cargo::Blocks { blocks, in_place }))
                }
                len if size <= tuning.direct_ranks => self.with(
                    Body::DirectGather(DirectGather {
                        rank,
                        size,
                        blocks,
                        in_place,
                        segment: evened(segment, blocks.longest()),
                    }),
                    len,
                    len,
                ),
                len if size <= tuning.ring_ranks || len / size >= tuning.ring_block => {
                    self.with(Body::RingGather(RingGather { rank, size, blocks, in_place, segment }), len, 0)
                }
                _ => self.moving(blocks, None, in_place),
            },
            Request::ReduceScatter { blocks, widths } => match (self.scatter_segment, self.total(blocks)) {
                (Some(segment), len) => self.with(
                    Body::ReduceScatter(ReduceScatter {
                        rank,
                        size,
                        blocks,
                        segment: evened(segment, blocks.longest()),
                    }),
                    len,
                    0,
                ),
                (None, len) => {
                    self.blockwise(len, widths, Ends { owners: None, takers: Some(blocks), in_place: false })
                }
            },
            Request::Exchange {
                sends: sends @ Blocks::Equal(sent),
                receives: receives @ Blocks::Equal(_),
            } => self.exchange(sends, receives, sent, self.total(sends)),
            // Each rank knows only its own lengths.
            Request::Exchange { sends, receives } => {
                self.exchange(sends, receives, sends.longest().max(receives.longest()), 0)
            }
            Request::Gather { blocks, root } if self.root_is_direct(blocks) => {
                let (at_root, ours) = self.sides(blocks, root);
                self.exchange(ours, at_root, blocks.longest(), self.total(blocks))
            }
            Request::Scatter { blocks, root } if self.root_is_direct(blocks) => {
                let (at_root, ours) = self.sides(blocks, root);
                self.exchange(at_root, ours, blocks.longest(), self.total(blocks))
            }
            Request::Gather { blocks, root } => {
                self.moving(blocks, Some(Blocks::Only { rank: root, len: self.total(blocks) }), false)
            }
            Request::Scatter { blocks, root } => {
                self.moving(Blocks::Only { rank: root, len: self.total(blocks) }, Some(blocks), false)
            }
        }
    }

    #[inline(always)]
    fn opening<'a>(&'a self, cargo: Cargo<'a>) -> Opening<'a> {
        Opening { tree: &self.opening, rank: self.rank, cargo }
    }

    /// All ranks know the call's `len` alike. `unread` bytes of the output are written and not read again.
    #[inline(always)]
    fn with<'a>(&'a self, body: Body<'a>, len: usize, unread: usize) -> Plan<'a> {
        let cache = if unread > self.tuning.beyond_cache { Cache::Bypass } else { Cache::Keep };
        Plan::with_body(self.opening(Cargo::Nothing), body, len > self.copied, cache)
    }

    #[inline(always)]
    fn exchange<'a>(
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
            Body::Exchange(Exchange { rank, size, sends, receives, longest, segment }),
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

    /// A gather's or a scatter's buffers as those of an exchange: the one that only a root has, and our block.
    #[inline]
    fn sides<'a>(&self, blocks: Blocks<'a>, root: usize) -> (Blocks<'a>, Blocks<'a>) {
        let at_root = if self.rank == root { blocks } else { Blocks::Equal(0) };
        (at_root, Blocks::Only { rank: root, len: blocks.of(self.rank).len() })
    }

    fn moving<'a>(&'a self, owners: Blocks<'a>, takers: Option<Blocks<'a>>, in_place: bool) -> Plan<'a> {
        self.blockwise(self.total(owners), Widths::BYTES, Ends { owners: Some(owners), takers, in_place })
    }

    fn blockwise<'a>(&'a self, len: usize, widths: Widths, ends: Ends<'a>) -> Plan<'a> {
        let (route, tree) = (&self.route, &self.route.tree);
        // In a round a rank sends at most a segment, of partial results if there are several levels.
        let width = if tree.levels() > 1 { widths.partial } else { widths.element };
        let room = RING_BUDGET - (self.size * ALIGN).min(MOST_PADDING);
        let first_group = tree.group(0, 0).ranks.len();
        let segment = (self.tuning.segment * first_group).min(room) / width;
        let count = len / widths.element;
        self.with(Body::Blockwise(Blockwise { route, rank: self.rank, count, segment, widths, ends }), len, 0)
    }
}

/// A segment of up to `most` that cuts `len` into about equal pieces. After a short last piece a tray would come
/// back mostly unwritten, and a call just over one segment took three times as long as one just under.
#[inline]
fn evened(most: usize, len: usize) -> usize {
    if len <= most { most } else { len.div_ceil(len.div_ceil(most)).next_multiple_of(ALIGN).min(most) }
}
