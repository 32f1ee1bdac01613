//! Finds out which entries of the selector a test has reached.
//!
//! An entry is an algorithm, or a side of a switch. A side is reached by a call whose plan would be
//! another if that switch alone were lower, or higher. Every match here is exhaustive, so that a new
//! algorithm or switch does not compile until it is listed, and then fails the tests until they force it.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashSet},
};

use super::{Blocks, Body, Cargo, Ends, Plan, Request, Selector, Tuning};
use crate::schedule::round::{Algorithm, Round};

/// Tuning with which a dozen ranks and a few dozen bytes reach every entry.
pub(crate) const NARROW: Tuning = Tuning {
    segment: 8,
    fan: 2,
    top: 3,
    blockwise_fan: 2,
    blockwise_top: 3,
    host_fan: 2,
    short_ratio: 4,
    reduction_rides: 10,
    pair_rides: 20,
    half_pair_rides: 14,
    gather_rides: 10,
    direct_ranks: 3,
    ring_ranks: 5,
    ring_block: 4,
    direct_reduce_ranks: 3,
    direct_root_ranks: 3,
    direct_root_block: 4,
    copied: 12,
    beyond_cache: 30,
};
pub(crate) const WIDE: Tuning = Tuning { fan: 4, blockwise_fan: 4, host_fan: 4, ..NARROW };

const ALGORITHMS: [&str; 13] = [
    "the bare opening",
    "a reduction rides",
    "blocks ride",
    "blockwise allreduce",
    "blockwise reduce-scatter",
    "blockwise allgather",
    "blockwise gather",
    "blockwise scatter",
    "direct allgather",
    "ring allgather",
    "chain broadcast",
    "direct reduce-scatter",
    "exchange",
];

fn algorithm(plan: &Plan<'_>) -> &'static str {
    let name = match &plan.body {
        None => match plan.opening.cargo {
            Cargo::Nothing => "the bare opening",
            Cargo::Reduction { .. } => "a reduction rides",
            Cargo::Blocks { .. } => "blocks ride",
        },
        Some(Body::Blockwise(body)) => match body.ends {
            Ends { owners: None, takers: None, .. } => "blockwise allreduce",
            Ends { owners: None, takers: Some(_), .. } => "blockwise reduce-scatter",
            Ends { takers: None, .. } => "blockwise allgather",
            Ends { takers: Some(Blocks::Only { .. }), .. } => "blockwise gather",
            Ends { takers: Some(_), .. } => "blockwise scatter",
        },
        Some(Body::DirectGather(_)) => "direct allgather",
        Some(Body::RingGather(body)) if matches!(body.blocks, Blocks::Only { .. }) => "chain broadcast",
        Some(Body::RingGather(_)) => "ring allgather",
        Some(Body::ReduceScatter(_)) => "direct reduce-scatter",
        Some(Body::Exchange(_)) => "exchange",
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
        fan from 2,
        top from 1,
        blockwise_fan from 2,
        blockwise_top from 1,
        host_fan from 2,
        short_ratio from 0,
        reduction_rides from 0,
        pair_rides from 0,
        half_pair_rides from 0,
        gather_rides from 0,
        direct_ranks from 0,
        ring_ranks from 0,
        ring_block from 0,
        direct_reduce_ranks from 0,
        direct_root_ranks from 0,
        direct_root_block from 0,
        copied from 0,
        beyond_cache from 0,
    ]
}

/// Whether two selectors make a rank do the same.
fn agree(selectors: [&Selector; 2], request: &Request<'_>) -> bool {
    let plans = selectors.map(|selector| selector.plan(request));
    let frames = |plan: &Plan<'_>, index| {
        let mut round = Round::default();
        plan.plan(index, &mut round);
        let sends = Vec::from_iter(round.sends.iter().map(|send| (send.peer, send.from)));
        (sends, Vec::from_iter(round.receives.iter().map(|receive| (receive.peer, receive.len))))
    };
    plans[0].cache == plans[1].cache
        && plans[0].rounds() == plans[1].rounds()
        && (0..plans[0].rounds()).all(|index| frames(&plans[0], index) == frames(&plans[1], index))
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
pub(super) fn note(selector: &Selector, request: &Request<'_>) {
    // While it is out, the plans made here go unnoted.
    let Some(mut coverage) = (selector.rank == 0).then(|| WATCHING.take()).flatten() else { return };
    if coverage.seen.insert(format!("{:?} {:?} {request:?}", selector.homes, selector.tuning)) {
        coverage.reached.insert(algorithm(&selector.plan(request)));
        for (side, tuning) in sides(selector.tuning) {
            if !coverage.reached.contains(side)
                && !agree([selector, &Selector::new(0, &selector.homes, tuning)], request)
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
