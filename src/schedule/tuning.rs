//! The switch points between algorithms. `docs/performance.md` has the measurement behind each.

/// Lengths are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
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
    /// And for `f16` and `bf16`, which take longer to add.
    pub half_pair_rides: usize,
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
    /// Sockets copy a call up to this length for each level of the opening. A longer one has a closing instead.
    pub copied: usize,
    /// Beyond this length, the output of a direct algorithm that only moves data is written past the cache.
    pub beyond_cache: usize,
}

impl Tuning {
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
        pair_rides: 128 << 10,
        half_pair_rides: 32 << 10,
        gather_rides: 64 << 10,
        direct_ranks: 32,
        ring_ranks: 0,
        ring_block: 64 << 10,
        direct_reduce_ranks: 32,
        direct_root_ranks: 32,
        direct_root_block: 16 << 10,
        copied: usize::MAX,
        beyond_cache: 8 << 20,
    };
    /// When ranks are on several hosts.
    pub const NETWORK: Self = Self {
        segment: 256 << 10,
        fan: 4,
        top: 3,
        blockwise_fan: 8,
        blockwise_top: 16,
        host_fan: 8,
        short_ratio: 32,
        reduction_rides: 128 << 10,
        pair_rides: 128 << 10,
        half_pair_rides: 128 << 10,
        gather_rides: 128 << 10,
        direct_ranks: 2,
        ring_ranks: 8,
        ring_block: 256 << 10,
        direct_reduce_ranks: 16,
        direct_root_ranks: 16,
        direct_root_block: 16 << 10,
        copied: 8 << 20,
        beyond_cache: 8 << 20,
    };
    /// When ranks on one host use TCP. A frame then costs a core's time rather than a wait, so the fewest are best.
    pub const LOOPBACK: Self = Self {
        // With its ragged ends it just fits the pipe of an uncopied send.
        segment: 480 << 10,
        fan: 2,
        top: 2,
        gather_rides: 480 << 10,
        direct_ranks: 4,
        copied: 4 << 20,
        ..Self::NETWORK
    };

    pub fn suiting(one_host: bool, all_offer_memory: bool) -> Self {
        match (one_host, all_offer_memory) {
            (true, true) => Self::SHARED,
            (true, false) => Self::LOOPBACK,
            (false, _) => Self::NETWORK,
        }
    }
}
