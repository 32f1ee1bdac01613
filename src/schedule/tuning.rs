//! The switch points between algorithms. `docs/performance.md` gives the reason for each.

use std::time::Duration;

/// Lengths are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// The most that one frame carries. A multiple of 8.
    pub segment: usize,
    /// How far a rank's sends may run ahead of its receives. It must cover a link's bandwidth times its delay.
    pub in_flight: usize,
    /// The parts of a group in the signature exchange's tree, a power of two, and of its top group. Among up to `top`
    /// hosts, the top group takes several parts from each if it must, so that the network is crossed once.
    pub fan: usize,
    pub top: usize,
    /// The same in the tree of the radix-k algorithm.
    pub radix: usize,
    pub top_radix: usize,
    /// The parts of a group within one of several hosts, in both trees. A power of two.
    pub host_fan: usize,
    /// A group's remainder links straight to full parts with up to this many times its ranks; beyond, by relay.
    pub relay_ratio: usize,
    /// An allreduce of up to this length is piggybacked on the signature exchange, and so is a reduce-scatter or a
    /// reduce that is not direct.
    pub piggyback_allreduce: usize,
    /// The same between two ranks, where that moves no more bytes but adds every element twice.
    pub piggyback_pair: usize,
    /// And for `f16` and `bf16`, which take longer to add.
    pub piggyback_half_pair: usize,
    /// An allgather or a broadcast of up to this total length is piggybacked, and so is a gather, a scatter or an
    /// alltoall that is not direct. The total of an alltoall is that of all ranks.
    pub piggyback_gather: usize,
    /// Where that exchange is a tree, so is a reduce-scatter or an alltoall whose inputs together have up to this length.
    pub piggyback_scatter: usize,
    /// Up to this many ranks, larger ones are direct.
    pub direct_ranks: usize,
    /// And up to this many if the blocks are equal, so that no rank sends more than in a ring.
    pub direct_equal_ranks: usize,
    /// Otherwise they go round a ring up to this many ranks, or from this length per rank. The rest are radix-k.
    pub ring_ranks: usize,
    pub ring_block: usize,
    /// Among up to this many hosts, and from this length per rank, a call goes by host, whatever their sizes: in a ring,
    /// a chain, a scatter and allgather, or a hierarchical reduction.
    pub most_hosts: usize,
    pub host_block: usize,
    /// Up to this many hosts such a broadcast is a chain, which has one flow on each link but takes a delay for each
    /// host. Beyond, it is a scatter and allgather, which takes two delays. Long links want fewer.
    pub chain_hosts: usize,
    /// The segment of both, if it is the smaller. Each further host waits for one.
    pub broadcast_segment: usize,
    /// An alltoall is direct up to this many ranks, or beyond this length per block. The rest are piggybacked, or Bruck's.
    pub direct_alltoall_ranks: usize,
    pub bruck_block: usize,
    /// Up to this many ranks a reduce-scatter or a reduce is direct, unless hosts can combine first.
    pub direct_reduce_ranks: usize,
    /// A gather or a scatter is direct up to this many ranks, or from this length per rank.
    pub direct_root_ranks: usize,
    pub direct_root_block: usize,
    /// Beyond this length for each level of the signature exchange, a call is sent zero-copy.
    pub zero_copy_above: usize,
    /// Beyond this length, the output of a direct algorithm that only moves data is written past the cache.
    pub beyond_cache: usize,
}

impl Tuning {
    /// When all ranks share memory.
    pub const SHARED: Self = Self {
        segment: 64 << 10,
        in_flight: 0,
        fan: 8,
        top: 8,
        radix: 8,
        top_radix: 16,
        host_fan: 8,
        relay_ratio: 32,
        piggyback_allreduce: 16 << 10,
        piggyback_pair: 128 << 10,
        piggyback_half_pair: 32 << 10,
        piggyback_gather: 64 << 10,
        piggyback_scatter: 0,
        direct_ranks: 32,
        direct_equal_ranks: 0,
        ring_ranks: 0,
        ring_block: 64 << 10,
        most_hosts: 0,
        host_block: 4 << 10,
        chain_hosts: 8,
        broadcast_segment: 64 << 10,
        direct_alltoall_ranks: 32,
        bruck_block: 256,
        direct_reduce_ranks: 32,
        direct_root_ranks: 32,
        direct_root_block: 16 << 10,
        zero_copy_above: usize::MAX,
        beyond_cache: 8 << 20,
    };
    /// When ranks are on several hosts.
    pub const NETWORK: Self = Self {
        segment: 256 << 10,
        in_flight: 8 << 20,
        fan: 4,
        top: 8,
        radix: 8,
        top_radix: 16,
        host_fan: 8,
        relay_ratio: 32,
        piggyback_allreduce: 128 << 10,
        piggyback_pair: 128 << 10,
        piggyback_half_pair: 128 << 10,
        piggyback_gather: 128 << 10,
        piggyback_scatter: 32 << 10,
        direct_ranks: 2,
        direct_equal_ranks: 0,
        ring_ranks: 8,
        ring_block: 256 << 10,
        most_hosts: 32,
        host_block: 4 << 10,
        chain_hosts: 8,
        broadcast_segment: 32 << 10,
        direct_alltoall_ranks: 32,
        bruck_block: 256,
        direct_reduce_ranks: 16,
        direct_root_ranks: 16,
        direct_root_block: 16 << 10,
        // A completion barrier would cost round trips.
        zero_copy_above: usize::MAX,
        beyond_cache: 8 << 20,
    };
    /// When ranks on one host use TCP. A frame then costs a core's time rather than a wait, so the fewest are best.
    pub const LOOPBACK: Self = Self {
        // With its partial pages it just fits the pipe of a zero-copy send.
        segment: 480 << 10,
        in_flight: 0,
        fan: 2,
        top: 2,
        piggyback_gather: 480 << 10,
        direct_ranks: 4,
        most_hosts: 0,
        broadcast_segment: 480 << 10,
        zero_copy_above: 4 << 20,
        ..Self::NETWORK
    };

    /// [`NETWORK`](Self::NETWORK), for that many `hosts` that are up to `round_trip` from one of them, and so at most
    /// that far apart one way. Unless a `window` is given, it is what 10 Gbit/s carry in that time.
    pub fn across_hosts(hosts: usize, round_trip: Duration, window: Option<usize>) -> Self {
        let needed = (round_trip.as_micros() as usize).saturating_mul(1250);
        // Hosts this close share a machine, where a frame costs more than a crossing.
        let Self { fan, top, .. } =
            if round_trip < Duration::from_micros(25) { Self::LOOPBACK } else { Self::NETWORK };
        let is_long = round_trip >= Duration::from_millis(5);
        Self {
            fan,
            top,
            in_flight: window.unwrap_or(needed.clamp(Self::NETWORK.in_flight, 64 << 20)),
            // A rank's flows to its peers stay level only if it turns from one to the next often.
            segment: match hosts {
                ..=2 => Self::NETWORK.segment,
                5..=16 => 32 << 10,
                _ => 64 << 10,
            },
            // A chain pays the delay once for each host.
            chain_hosts: if is_long { 2 } else { Self::NETWORK.chain_hosts },
            // A ring leaves one connection with a high rate and the others with none, and on a long link TCP takes
            // several calls to level them again. With more ranks than hosts, a byte would enter a host twice.
            direct_equal_ranks: if is_long { hosts.min(Self::NETWORK.top) } else { 0 },
            ..Self::NETWORK
        }
    }
}
