//! Finds out which entries of the selector a test has reached.
//!
//! An entry is an algorithm, or a side of a switch. A side is reached by a call whose plan would be
//! another if that switch alone were lower, or higher. Every match here is exhaustive, so that a new
//! algorithm or switch does not compile until it is listed, and then fails the tests until they force it.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashSet},
};

use super::{Blocks, Body, Buffers, Cargo, Collective, Ends, Piggyback, Plan, Selector, Tuning};
use crate::schedule::{adapted::Reduction, step::Step};

/// Tuning with which a dozen ranks and a few dozen bytes reach every entry.
pub(crate) const NARROW: Tuning = Tuning {
    segment: 8,
    in_flight: 40,
    fan: 2,
    top: 3,
    radix: 2,
    top_radix: 3,
    host_fan: 2,
    relay_ratio: 4,
    piggyback_allreduce: 10,
    piggyback_pair: 20,
    piggyback_half_pair: 14,
    piggyback_gather: 10,
    piggyback_scatter: 50,
    direct_ranks: 3,
    direct_equal_ranks: 5,
    ring_ranks: 5,
    ring_block: 5,
    most_hosts: 5,
    host_block: 4,
    chain_hosts: 3,
    broadcast_segment: 6,
    direct_alltoall_ranks: 5,
    bruck_block: 2,
    direct_reduce_ranks: 5,
    direct_root_ranks: 5,
    direct_root_block: 4,
    zero_copy_above: 12,
    beyond_cache: 30,
};
pub(crate) const WIDE: Tuning = Tuning { fan: 4, radix: 4, host_fan: 4, ..NARROW };

const ALGORITHMS: [&str; 36] = [
    "the signature exchange alone",
    "piggybacked allreduce",
    "piggybacked blocks",
    "radix-k allreduce",
    "radix-k reduce-scatter",
    "radix-k allgather",
    "radix-k gather",
    "radix-k scatter",
    "direct allgather",
    "ring allgather",
    "chain broadcast",
    "chain multicast",
    "direct reduce-scatter",
    "direct alltoall",
    "Bruck's alltoall",
    "ring allgather, shared within hosts",
    "scatter and allgather broadcast",
    "hierarchical allreduce",
    "hierarchical reduce-scatter",
    "hierarchical reduce",
    "piggybacked gather or scatter",
    "piggybacked reduce-scatter",
    "piggybacked alltoall",
    "piggybacked allreduce, out of place",
    "radix-k allreduce, out of place",
    "hierarchical allreduce, out of place",
    "piggybacked reduce-scatter, in place",
    "direct reduce-scatter, in place",
    "radix-k reduce-scatter, in place",
    "hierarchical reduce-scatter, in place",
    "piggybacked reduce-scatter, widening",
    "direct reduce-scatter, widening",
    "radix-k reduce-scatter, widening",
    "hierarchical reduce-scatter, widening",
    "direct scan",
    "recursive doubling scan",
];

fn algorithm(selector: &Selector, plan: &Plan<'_>) -> &'static str {
    let name = match &plan.body {
        None => match plan.exchange.piggyback {
            Piggyback::Nothing => "the signature exchange alone",
            Piggyback::Reduction { .. } => "piggybacked allreduce",
            Piggyback::Blocks { .. } => "piggybacked blocks",
        },
        Some(Body::RadixK(body)) => match body.ends {
            Ends { sources: None, destinations: None, .. } => "radix-k allreduce",
            Ends { sources: None, destinations: Some(_), .. } => "radix-k reduce-scatter",
            Ends { destinations: None, .. } => "radix-k allgather",
            Ends { destinations: Some(Blocks::Only { .. }), .. } => "radix-k gather",
            Ends { destinations: Some(_), .. } => "radix-k scatter",
        },
        Some(Body::DirectGather(_)) => "direct allgather",
        Some(Body::Chain(_)) => "chain broadcast",
        Some(Body::ScatterAllgather(_)) => "scatter and allgather broadcast",
        Some(Body::Multicast(_)) => "chain multicast",
        Some(Body::Bruck(_)) => "Bruck's alltoall",
        Some(Body::Hierarchical(body)) => match body.destinations {
            None => "hierarchical allreduce",
            Some(Blocks::Only { .. }) => "hierarchical reduce",
            Some(_) => "hierarchical reduce-scatter",
        },
        Some(Body::Piggybacked(body)) => match body.cargo {
            Cargo::Moved { .. } => "piggybacked gather or scatter",
            Cargo::Reduced { .. } => "piggybacked reduce-scatter",
            Cargo::Alltoall { .. } => "piggybacked alltoall",
        },
        Some(Body::RingGather(_)) if selector.hosts.any_has_several() => {
            "ring allgather, shared within hosts"
        }
        Some(Body::RingGather(_)) => "ring allgather",
        Some(Body::ReduceScatter(_)) => "direct reduce-scatter",
        Some(Body::Alltoall(_)) => "direct alltoall",
        Some(Body::Adapted(body)) => match (&body.reduction, body.buffers) {
            (Reduction::Exchange(_), Buffers::OutOfPlace) => "piggybacked allreduce, out of place",
            (Reduction::RadixK(_), Buffers::OutOfPlace) => "radix-k allreduce, out of place",
            (Reduction::Hierarchical(_), Buffers::OutOfPlace) => "hierarchical allreduce, out of place",
            (Reduction::Piggybacked(_), Buffers::InPlace { .. }) => "piggybacked reduce-scatter, in place",
            (Reduction::Direct(_), Buffers::InPlace { .. }) => "direct reduce-scatter, in place",
            (Reduction::RadixK(_), Buffers::InPlace { .. }) => "radix-k reduce-scatter, in place",
            (Reduction::Hierarchical(_), Buffers::InPlace { .. }) => "hierarchical reduce-scatter, in place",
            (Reduction::Piggybacked(_), Buffers::Widening { .. }) => "piggybacked reduce-scatter, widening",
            (Reduction::Direct(_), Buffers::Widening { .. }) => "direct reduce-scatter, widening",
            (Reduction::RadixK(_), Buffers::Widening { .. }) => "radix-k reduce-scatter, widening",
            (Reduction::Hierarchical(_), Buffers::Widening { .. }) => "hierarchical reduce-scatter, widening",
            _ => "an adaptation that no call should need",
        },
        Some(Body::DirectScan(_)) => "direct scan",
        Some(Body::DoublingScan(_)) => "recursive doubling scan",
    };
    assert!(ALGORITHMS.contains(&name), "{name} is not among the algorithms");
    name
}

/// Each side of each switch, and `base` with that switch moved to that side.
fn sides(base: Tuning) -> Vec<(&'static str, Tuning)> {
    macro_rules! sides {
        ($($switch:ident from $low:expr),* $(,)?) => {{
            let Tuning { $($switch: _),* } = base;
            vec![$(
                (concat!(stringify!($switch), ", if lower"), Tuning { $switch: $low, ..base }),
                (concat!(stringify!($switch), ", if higher"), Tuning { $switch: 1 << 16, ..base }),
            )*]
        }};
    }
    sides![
        segment from base.segment / 2,
        in_flight from 0,
        fan from 2,
        top from 1,
        radix from 2,
        top_radix from 1,
        host_fan from 2,
        relay_ratio from 0,
        piggyback_allreduce from 0,
        piggyback_pair from 0,
        piggyback_half_pair from 0,
        piggyback_gather from 0,
        piggyback_scatter from 0,
        direct_ranks from 0,
        direct_equal_ranks from 0,
        ring_ranks from 0,
        ring_block from 0,
        most_hosts from 0,
        host_block from 0,
        chain_hosts from 0,
        broadcast_segment from base.broadcast_segment / 2,
        direct_alltoall_ranks from 0,
        bruck_block from 0,
        direct_reduce_ranks from 0,
        direct_root_ranks from 0,
        direct_root_block from 0,
        zero_copy_above from 0,
        beyond_cache from 0,
    ]
}

/// Whether two selectors make a rank do the same.
fn agree(selectors: [&Selector; 2], collective: &Collective<'_>) -> bool {
    let plans = selectors.map(|selector| selector.plan(collective));
    let frames = |plan: &Plan<'_>, index| {
        let mut step = Step::default();
        plan.write(index, &mut step);
        let sends = Vec::from_iter(step.sends.iter().map(|send| (send.peer, send.from)));
        (step.after, sends, Vec::from_iter(step.receives.iter().map(|receive| (receive.peer, receive.len))))
    };
    plans[0].bypass_cache == plans[1].bypass_cache
        && plans[0].steps == plans[1].steps
        && (0..plans[0].steps).all(|index| frames(&plans[0], index) == frames(&plans[1], index))
}

#[derive(Default)]
pub(crate) struct Coverage {
    reached: BTreeSet<&'static str>,
    /// A call asks for its plan again after every sleep.
    seen: HashSet<String>,
}

thread_local! {
    static WATCHING: RefCell<Option<Coverage>> = const { RefCell::new(None) };
}

/// Called for every plan. Rank 0 speaks for all, since all choose alike.
pub(super) fn note(selector: &Selector, collective: &Collective<'_>) {
    // While it is out, the plans made here go unnoted.
    let Some(mut coverage) = (selector.rank == 0).then(|| WATCHING.take()).flatten() else { return };
    if coverage.seen.insert(format!("{:?} {:?} {collective:?}", selector.ids, selector.tuning)) {
        coverage.reached.insert(algorithm(selector, &selector.plan(collective)));
        for (side, tuning) in sides(selector.tuning) {
            if !coverage.reached.contains(side)
                && !agree([selector, &Selector::new(0, &selector.ids, tuning)], collective)
            {
                coverage.reached.insert(side);
            }
        }
    }
    WATCHING.set(Some(coverage));
}

impl Coverage {
    /// What the plans that `test` makes on this thread reach.
    pub fn of(test: impl FnOnce()) -> Self {
        WATCHING.set(Some(Self::default()));
        test();
        WATCHING.take().unwrap()
    }

    pub fn add(&mut self, other: Self) {
        self.reached.extend(other.reached);
    }

    pub fn missing(&self) -> Vec<&'static str> {
        let entries = ALGORITHMS.into_iter().chain(sides(NARROW).into_iter().map(|(side, _)| side));
        entries.filter(|entry| !self.reached.contains(entry)).collect()
    }
}

impl Selector {
    pub fn of_every_rank(&self) -> Vec<Self> {
        (0..self.size).map(|rank| Self { rank, ..self.clone() }).collect()
    }
}
