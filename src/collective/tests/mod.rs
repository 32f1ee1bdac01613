//! Runs every plan on symbols instead of numbers, which proves both the result and the order of combining.

use std::ops::Range;

use proptest::prelude::*;

use self::machine::{Machine, Term};
use super::{
    Blocks, Request, Widths,
    table::{Switches, Table},
};

mod machine;

const PLAIN: Widths = Widths { element: 1, partial: 1 };
const HALF: Widths = Widths { element: 1, partial: 2 };

/// Small enough that a few dozen bytes reach every entry of the table.
const TINY: Switches = Switches {
    segment: 8,
    fan: 2,
    top: 3,
    reduction_rides: 10,
    pair_rides: 20,
    gather_rides: 10,
    direct_ranks: 5,
};

/// Ranks fill hosts of `per_host`.
fn tables(size: usize, per_host: usize, switches: Switches) -> Vec<Table> {
    let homes = Vec::from_iter((0..size).map(|rank| Some((rank / per_host) as u64)));
    (0..size).map(|rank| Table::new(rank, &homes, Some(switches))).collect()
}

/// The promised order, for `count` terms from `first` on: the left subtree is the largest full one.
fn pairwise(first: usize, count: usize, term: &impl Fn(usize) -> Term) -> Term {
    if count == 1 {
        return term(first);
    }
    let left = 1 << (count - 1).ilog2();
    pairwise(first, left, term).with(pairwise(first + left, count - left, term))
}

fn sums(size: usize, elements: Range<usize>) -> Vec<Term> {
    elements.map(|at| pairwise(0, size, &|rank| Term::element(rank, at)).rounded()).collect()
}

fn check_allreduce(tables: &[Table], len: usize, widths: Widths) {
    let size = tables.len();
    let mut machine = Machine::new(size, widths, |_| Vec::new(), |rank| Term::buffer(rank, len));
    machine.run(tables, |_| Request::Allreduce { len, widths });
    let sums = sums(size, 0..len);
    (0..size)
        .for_each(|rank| assert_eq!(machine.output(rank), sums, "rank {rank} of {size}, {len} elements"));
}

fn check_allgather(tables: &[Table], blocks: Blocks<'_>, in_place: bool) {
    let size = tables.len();
    let own = |rank| Term::buffer(rank, blocks.of(rank).len());
    let output = |rank| {
        let mut output = vec![Term::UNSET; blocks.of_all(0..size).len()];
        if in_place {
            output[blocks.of(rank)].copy_from_slice(&own(rank));
        }
        output
    };
    let mut machine = Machine::new(size, PLAIN, |rank| if in_place { Vec::new() } else { own(rank) }, output);
    machine.run(tables, |_| Request::Allgather { blocks, in_place });
    let all = Vec::from_iter((0..size).flat_map(own));
    (0..size).for_each(|rank| assert_eq!(machine.output(rank), all, "rank {rank} of {size}"));
}

fn check_reduce_scatter(tables: &[Table], blocks: Blocks<'_>) {
    let size = tables.len();
    let input = |rank| Term::buffer(rank, blocks.of_all(0..size).len());
    let mut machine = Machine::new(size, HALF, input, |rank| vec![Term::UNSET; blocks.of(rank).len()]);
    machine.run(tables, |_| Request::ReduceScatter { blocks });
    for rank in 0..size {
        assert_eq!(machine.output(rank), sums(size, blocks.of(rank)), "rank {rank} of {size}");
    }
}

/// `count` says how much one rank has for another.
fn check_exchange(tables: &[Table], count: impl Fn(usize, usize) -> usize) {
    let size = tables.len();
    let sends = Vec::from_iter((0..size).map(|from| starts((0..size).map(|to| count(from, to)))));
    let receives = Vec::from_iter((0..size).map(|to| starts((0..size).map(|from| count(from, to)))));
    let input = |rank: usize| Term::buffer(rank, sends[rank][size]);
    let mut machine = Machine::new(size, PLAIN, input, |rank| vec![Term::UNSET; receives[rank][size]]);
    machine.run(tables, |rank| Request::Exchange {
        sends: Blocks::Starts(&sends[rank]),
        receives: Blocks::Starts(&receives[rank]),
    });
    for to in 0..size {
        let block =
            |from: usize| (sends[from][to]..sends[from][to + 1]).map(move |at| Term::element(from, at));
        assert_eq!(machine.output(to), Vec::from_iter((0..size).flat_map(block)), "rank {to} of {size}");
    }
}

fn starts(counts: impl IntoIterator<Item = usize>) -> Vec<usize> {
    counts.into_iter().fold(vec![0], |mut starts, count| {
        starts.push(starts[starts.len() - 1] + count);
        starts
    })
}

fn placement(size: usize, number: usize) -> Vec<Table> {
    match number {
        0 => tables(size, size, Switches { fan: 8, top: 8, direct_ranks: 64, ..TINY }),
        1 => tables(size, 1, TINY),
        _ => tables(size, 4, Switches { fan: 4, ..TINY }),
    }
}

fn placements(size: usize) -> [Vec<Table>; 3] {
    [0, 1, 2].map(|number| placement(size, number))
}

#[test]
fn allreduce_follows_the_pairwise_tree_for_1_to_64_ranks() {
    for tables in (1..=64).flat_map(placements) {
        for (len, widths) in [(0, PLAIN), (1, PLAIN), (9, HALF), (11, PLAIN), (71, HALF)] {
            check_allreduce(&tables, len, widths);
        }
    }
}

#[test]
fn gathers_and_broadcasts_place_every_block_for_1_to_64_ranks() {
    for tables in (1..=64).flat_map(placements) {
        let size = tables.len();
        check_allgather(&tables, Blocks::Equal(0), false);
        check_allgather(&tables, Blocks::Equal(1), false);
        check_allgather(
            &tables,
            Blocks::Starts(&starts((0..size).map(|rank| usize::from(rank % 7 == 2)))),
            false,
        );
        check_allgather(&tables, Blocks::Starts(&starts((0..size).map(|rank| rank * 5 % 11))), size % 2 == 0);
        check_allgather(&tables, Blocks::Only { rank: size - 1, len: 3 }, true);
        check_allgather(&tables, Blocks::Only { rank: size / 2, len: 20 }, true);
    }
}

#[test]
fn reduce_scatter_and_reduce_follow_the_pairwise_tree_for_1_to_64_ranks() {
    // The placement changes only the opening, so each size takes one in turn.
    for tables in (1..=64).map(|size| placement(size, size % 3)) {
        let size = tables.len();
        check_reduce_scatter(&tables, Blocks::Starts(&starts((0..size).map(|rank| (rank + 1) % 3))));
        check_reduce_scatter(&tables, Blocks::Only { rank: size / 2, len: 11 });
    }
}

#[test]
fn exchanges_place_every_block_for_1_to_64_ranks() {
    for tables in (1..=64).map(|size| placement(size, size % 3)) {
        let root = tables.len() / 2;
        check_exchange(&tables, |from, to| if from == root { 9 } else { (from + 2 * to) % 3 });
    }
}

#[test]
fn a_host_combines_before_it_uses_the_network() {
    let (tables, len) = (tables(16, 4, TINY), 320);
    let mut machine = Machine::new(16, PLAIN, |_| Vec::new(), |rank| Term::buffer(rank, len));
    machine.run(&tables, |_| Request::Allreduce { len, widths: PLAIN });
    assert_eq!(machine.traffic(|from, to| from / 4 == 0 && to / 4 != 0), len * 3 / 2);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_placement_gives_the_same_order(size in 1..150usize, per_host in 1..20usize, len in 0..90usize, half: bool) {
        check_allreduce(&tables(size, per_host, TINY), len, if half { HALF } else { PLAIN });
    }

    #[test]
    fn any_counts_are_scattered_and_exchanged(counts in prop::collection::vec(0..20usize, 1..10), per_host in 1..9usize) {
        let tables = tables(counts.len(), per_host, TINY);
        check_reduce_scatter(&tables, Blocks::Equal(counts[0]));
        check_reduce_scatter(&tables, Blocks::Starts(&starts(counts.clone())));
        check_exchange(&tables, |from, to| counts[(from + 2 * to) % counts.len()]);
    }

    #[test]
    fn any_counts_are_gathered(counts in prop::collection::vec(0..20usize, 1..24), per_host in 1..9usize, in_place: bool) {
        check_allgather(&tables(counts.len(), per_host, TINY), Blocks::Starts(&starts(counts)), in_place);
    }
}
