//! Runs every plan on symbols instead of numbers, which proves both the result and the order of combining.

use std::ops::Range;

use fastrand::Rng;

use self::{
    prover::{Prover, Term},
    zero_copy::ZeroCopy,
};
use super::{
    Blocks, Collective, Widths,
    selector::{
        Selector,
        coverage::{self, Coverage},
    },
    step::Step,
    tuning::Tuning,
};

mod adapted;
mod costs;
mod hazards;
mod network;
mod prover;
mod scale;
mod scans;
mod version;
mod zero_copy;

const PLAIN: Widths = Widths { element: 1, partial: 1 };
const HALF: Widths = Widths { element: 1, partial: 2 };

/// Small enough that a few dozen bytes reach every entry of the selector.
const TINY: Tuning = coverage::NARROW;

/// Ranks fill hosts of `per_host`.
fn selectors(size: usize, per_host: usize, tuning: Tuning) -> Vec<Selector> {
    let hosts = Vec::from_iter((0..size).map(|rank| Some((rank / per_host) as u64)));
    Selector::new(0, &hosts, tuning).of_every_rank()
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

fn check_allreduce(selectors: &[Selector], len: usize, widths: Widths) {
    check_allreduce_with(selectors, len, widths, |_| true);
}

/// Each rank reduces `in_place`, or else out of place.
fn check_allreduce_with(
    selectors: &[Selector],
    len: usize,
    widths: Widths,
    in_place: impl Fn(usize) -> bool,
) {
    let (size, own) = (selectors.len(), |rank| Term::buffer(rank, len));
    let input = |rank| if in_place(rank) { Vec::new() } else { own(rank) };
    let output = |rank| if in_place(rank) { own(rank) } else { vec![Term::UNSET; len] };
    let mut prover = Prover::new(size, widths, input, output);
    prover.run(selectors, |rank| match in_place(rank) {
        true => Collective::Allreduce { len, widths },
        false => Collective::AllreduceInto { len, widths },
    });
    let sums = sums(size, 0..len);
    (0..size).for_each(|rank| assert_eq!(prover.output(rank), sums, "rank {rank} of {size}, {len} elements"));
}

fn check_allgather(selectors: &[Selector], blocks: Blocks<'_>, in_place: bool) {
    let size = selectors.len();
    let own = |rank| Term::buffer(rank, blocks.of(rank).len());
    let output = |rank| {
        let mut output = vec![Term::UNSET; blocks.of_all(0..size).len()];
        if in_place {
            output[blocks.of(rank)].copy_from_slice(&own(rank));
        }
        output
    };
    let mut prover = Prover::new(size, PLAIN, |rank| if in_place { Vec::new() } else { own(rank) }, output);
    prover.run(selectors, |_| Collective::Allgather { blocks, in_place });
    let all = Vec::from_iter((0..size).flat_map(own));
    (0..size).for_each(|rank| assert_eq!(prover.output(rank), all, "rank {rank} of {size}"));
}

fn check_multicast(selectors: &[Selector], ranks: &[usize], len: usize) {
    let size = selectors.len();
    let mut prover = Prover::new(size, PLAIN, |_| Vec::new(), |rank| Term::buffer(rank, len));
    prover.run(selectors, |_| Collective::Multicast { ranks, len });
    for rank in 0..size {
        let origin = if ranks.contains(&rank) { ranks[0] } else { rank };
        assert_eq!(prover.output(rank), Term::buffer(origin, len), "rank {rank} of {size}");
    }
    assert_eq!(prover.traffic(|_, _| true), len * (ranks.len() - 1));
}

fn check_reduce_scatter(selectors: &[Selector], blocks: Blocks<'_>, widths: Widths) {
    let size = selectors.len();
    let input = |rank| Term::buffer(rank, blocks.of_all(0..size).len());
    let mut prover = Prover::new(size, widths, input, |rank| vec![Term::UNSET; blocks.of(rank).len()]);
    prover.run(selectors, |_| Collective::ReduceScatter { blocks, widths });
    for rank in 0..size {
        assert_eq!(prover.output(rank), sums(size, blocks.of(rank)), "rank {rank} of {size}");
    }
}

/// A gather, and then the scatter that undoes it.
fn check_rooted(selectors: &[Selector], blocks: Blocks<'_>, root: usize) {
    let size = selectors.len();
    let own = |rank| Term::buffer(rank, blocks.of(rank).len());
    let all = |rank| if rank == root { Vec::from_iter((0..size).flat_map(own)) } else { Vec::new() };
    let mut prover = Prover::new(size, PLAIN, own, |rank| vec![Term::UNSET; all(rank).len()]);
    prover.run(selectors, |_| Collective::Gather { blocks, root });
    assert_eq!(prover.output(root), all(root), "rank {root} of {size}");

    let mut prover = Prover::new(size, PLAIN, all, |rank| vec![Term::UNSET; own(rank).len()]);
    prover.run(selectors, |_| Collective::Scatter { blocks, root });
    (0..size).for_each(|rank| assert_eq!(prover.output(rank), own(rank), "rank {rank} of {size}"));
}

/// `count` says how much one rank has for another.
fn check_alltoall(selectors: &[Selector], count: impl Fn(usize, usize) -> usize) {
    let size = selectors.len();
    let sends = Vec::from_iter((0..size).map(|from| starts((0..size).map(|to| count(from, to)))));
    let receives = Vec::from_iter((0..size).map(|to| starts((0..size).map(|from| count(from, to)))));
    let input = |rank: usize| Term::buffer(rank, sends[rank][size]);
    let mut prover = Prover::new(size, PLAIN, input, |rank| vec![Term::UNSET; receives[rank][size]]);
    prover.run(selectors, |rank| Collective::Alltoall {
        sends: Blocks::Starts(&sends[rank]),
        receives: Blocks::Starts(&receives[rank]),
    });
    for to in 0..size {
        let block =
            |from: usize| (sends[from][to]..sends[from][to + 1]).map(move |at| Term::element(from, at));
        assert_eq!(prover.output(to), Vec::from_iter((0..size).flat_map(block)), "rank {to} of {size}");
    }
}

fn check_equal_alltoall(selectors: &[Selector], block: usize) {
    let (size, blocks) = (selectors.len(), Blocks::Equal(block));
    let input = |rank| Term::buffer(rank, size * block);
    let mut prover = Prover::new(size, PLAIN, input, |_| vec![Term::UNSET; size * block]);
    prover.run(selectors, |_| Collective::Alltoall { sends: blocks, receives: blocks });
    for to in 0..size {
        let block = |from| blocks.of(to).map(move |at| Term::element(from, at));
        assert_eq!(prover.output(to), Vec::from_iter((0..size).flat_map(block)), "rank {to} of {size}");
    }
}

fn starts(counts: impl IntoIterator<Item = usize>) -> Vec<usize> {
    counts.into_iter().fold(vec![0], |mut starts, count| {
        starts.push(starts[starts.len() - 1] + count);
        starts
    })
}

/// One host with direct algorithms, a host each, and hosts of 4.
fn placement(size: usize, number: usize) -> Vec<Selector> {
    let direct =
        Tuning { direct_ranks: 40, direct_reduce_ranks: 40, direct_root_ranks: 40, ..coverage::WIDE };
    match number {
        0 => selectors(size, size, Tuning { fan: 8, top: 8, radix: 8, top_radix: 16, ..direct }),
        1 => selectors(size, 1, TINY),
        _ => selectors(size, 4, coverage::WIDE),
    }
}

fn placements(size: usize) -> [Vec<Selector>; 3] {
    [0, 1, 2].map(|number| placement(size, number))
}

#[test]
fn allreduce_follows_the_pairwise_tree_for_1_to_64_ranks() {
    for selectors in (1..=64).flat_map(placements) {
        for (len, widths) in [(0, PLAIN), (1, PLAIN), (9, HALF), (11, PLAIN), (71, HALF)] {
            check_allreduce(&selectors, len, widths);
        }
    }
}

#[test]
fn gathers_and_broadcasts_place_every_block_for_1_to_64_ranks() {
    for selectors in (1..=64).flat_map(placements) {
        let size = selectors.len();
        check_allgather(&selectors, Blocks::Equal(0), false);
        check_allgather(&selectors, Blocks::Equal(1), false);
        check_allgather(
            &selectors,
            Blocks::Starts(&starts((0..size).map(|rank| usize::from(rank % 7 == 2)))),
            false,
        );
        check_allgather(
            &selectors,
            Blocks::Starts(&starts((0..size).map(|rank| rank * 5 % 11))),
            size % 2 == 0,
        );
        check_allgather(&selectors, Blocks::Only { rank: size - 1, len: 3 }, true);
        check_allgather(&selectors, Blocks::Only { rank: size / 2, len: 20 }, true);
        check_allgather(&selectors, Blocks::Only { rank: size / 3, len: 4 * size + 9 }, true);
    }
}

#[test]
fn reduce_scatter_and_reduce_follow_the_pairwise_tree_for_1_to_64_ranks() {
    for selectors in (1..=64).flat_map(placements) {
        let size = selectors.len();
        check_reduce_scatter(&selectors, Blocks::Starts(&starts((0..size).map(|rank| (rank + 1) % 3))), HALF);
        check_reduce_scatter(&selectors, Blocks::Only { rank: size / 2, len: 11 }, HALF);
        check_reduce_scatter(&selectors, Blocks::Only { rank: size - 1, len: 19 }, PLAIN);
    }
}

#[test]
fn gathers_and_scatters_place_every_block_for_1_to_64_ranks() {
    for selectors in (1..=64).flat_map(placements) {
        let size = selectors.len();
        check_rooted(&selectors, Blocks::Starts(&starts((0..size).map(|rank| (rank + 1) % 3))), size - 1);
        check_rooted(&selectors, Blocks::Equal(size % 6), size / 3);
    }
}

/// Every call, with `len` bytes in a block or in all.
fn check_all(selectors: &[Selector], len: usize) {
    let last = selectors.len() - 1;
    check_allreduce(selectors, len, HALF);
    check_allreduce_with(selectors, len, HALF, |_| false);
    scans::check(selectors, len, HALF);
    check_multicast(selectors, &[last, 0], len);
    for blocks in [Blocks::Equal(len / 8), Blocks::Only { rank: last, len }] {
        check_allgather(selectors, blocks, matches!(blocks, Blocks::Only { .. }));
        check_reduce_scatter(selectors, blocks, HALF);
        adapted::check_in_place(selectors, blocks, HALF, |_| true);
        adapted::check_widening(selectors, blocks);
        check_rooted(selectors, blocks, last / 2);
    }
}

#[test]
fn remainders_within_remainders_are_relayed_in_order() {
    for (size, per_host) in [(129, 1), (137, 8), (145, 2), (209, 16), (256, 8)] {
        check_all(&selectors(size, per_host, Tuning { segment: 32, ..coverage::WIDE }), 15);
    }
}

#[test]
fn a_relayed_part_of_two_ranks_leaves_what_it_sent_alone() {
    check_allreduce(&selectors(18, 5, Tuning { most_hosts: 0, ..TINY }), 49, PLAIN);
}

#[test]
fn every_entry_of_the_selector_is_proved() {
    let coverage = Coverage::of(|| {
        for tuning in [TINY, coverage::WIDE] {
            for (size, per_host) in [(2, 1), (3, 3), (5, 1), (6, 3), (7, 1), (9, 4), (13, 4)] {
                let selectors = selectors(size, per_host, tuning);
                [0, 9, 15, 41].into_iter().for_each(|len| check_all(&selectors, len));
                [9, 41].into_iter().for_each(|len| check_allreduce(&selectors, len, PLAIN));
                check_alltoall(&selectors, |from, to| from + to);
                [0, 1, 3].into_iter().for_each(|block| check_equal_alltoall(&selectors, block));
            }
        }
    });
    assert_eq!(coverage.missing(), [""; 0]);
}

#[test]
#[should_panic = "overwrites what it sent"]
fn a_plan_that_overwrites_what_a_socket_still_holds_is_caught() {
    let selectors = selectors(2, 1, TINY);
    let plan = |rank: usize, len| selectors[rank].plan(&Collective::Allreduce { len, widths: PLAIN });
    // A piggybacked reduction folds into the very bytes that it sends, so it cannot have a long call's completion barrier.
    let steps = [0, 1].map(|rank| {
        let mut step = Step::default();
        plan(rank, 4).write(0, &mut step);
        step
    });
    ZeroCopy::new(2).step(0, &[plan(0, 99), plan(1, 99)], &steps);
}

#[test]
fn entries_that_no_call_reaches_are_reported() {
    let missing = Coverage::of(|| check_allreduce(&selectors(2, 1, TINY), 1, PLAIN)).missing();
    let is_missing = |entry| missing.contains(&entry);
    assert!(!is_missing("piggybacked allreduce") && !is_missing("piggyback_pair, if lower"));
    assert!(is_missing("ring allgather") && is_missing("piggyback_pair, if higher"));
}

#[test]
fn alltoalls_place_every_block_for_1_to_64_ranks() {
    for selectors in (1..=64).map(|size| placement(size, size % 3)) {
        let root = selectors.len() / 2;
        check_alltoall(&selectors, |from, to| if from == root { 9 } else { (from + 2 * to) % 3 });
    }
}

#[test]
fn a_host_combines_before_it_uses_the_network() {
    let (selectors, len) = (selectors(16, 4, TINY), 320);
    let mut prover = Prover::new(16, PLAIN, |_| Vec::new(), |rank| Term::buffer(rank, len));
    prover.run(&selectors, |_| Collective::Allreduce { len, widths: PLAIN });
    assert_eq!(prover.traffic(|from, to| from / 4 == 0 && to / 4 != 0), len * 3 / 2);
}

/// Runs `case` once for each of a fixed set of seeds. The last seed in the output is the one that failed.
fn for_each_seed(case: impl Fn(&mut Rng)) {
    for seed in 0..96 {
        println!("seed {seed}");
        case(&mut Rng::with_seed(seed));
    }
}

/// The block lengths of 1 to `most` ranks.
fn random_counts(rng: &mut Rng, most: usize) -> Vec<usize> {
    (0..rng.usize(1..=most)).map(|_| rng.usize(0..20)).collect()
}

#[test]
fn any_placement_gives_the_same_order() {
    for_each_seed(|rng| {
        let (size, per_host, len) = (rng.usize(1..100), rng.usize(1..20), rng.usize(0..90));
        let (selectors, widths) = (selectors(size, per_host, TINY), if rng.bool() { HALF } else { PLAIN });
        check_allreduce(&selectors, len, widths);
        check_reduce_scatter(&selectors, Blocks::Only { rank: len % size, len: len / 4 }, widths);
    });
}

#[test]
fn any_counts_are_scattered_and_exchanged() {
    for_each_seed(|rng| {
        let counts = random_counts(rng, 9);
        let selectors = selectors(counts.len(), rng.usize(1..9), TINY);
        check_reduce_scatter(&selectors, Blocks::Equal(counts[0]), PLAIN);
        check_reduce_scatter(&selectors, Blocks::Starts(&starts(counts.clone())), HALF);
        check_alltoall(&selectors, |from, to| counts[(from + 2 * to) % counts.len()]);
    });
}

#[test]
fn small_alltoalls_place_every_block_in_any_radix() {
    for size in (5..=18).chain([31, 64, 65]) {
        let radix = [2, 4, 8][size % 3];
        check_equal_alltoall(&selectors(size, 1 + size % 4, Tuning { radix, ..TINY }), 2);
    }
}

/// Up to 7 hosts of up to 7 ranks each. Now and then a host's ranks are not consecutive, or share no memory.
fn uneven_hosts(rng: &mut Rng, tuning: Tuning) -> Vec<Selector> {
    let mut ids = Vec::new();
    for host in 0..rng.u64(2..=7) {
        let id = match rng.u8(0..10) {
            0 => None,
            1 => Some(host.saturating_sub(2)),
            _ => Some(host),
        };
        ids.extend(std::iter::repeat_n(id, rng.usize(1..=7).min(rng.usize(1..=9))));
    }
    Selector::new(0, &ids, tuning).of_every_rank()
}

#[test]
fn large_calls_keep_the_order_and_the_blocks_on_uneven_hosts() {
    for_each_seed(|rng| {
        let (in_flight, chain_hosts) = (rng.usize(0..50), rng.usize(0..7));
        let selectors =
            uneven_hosts(rng, Tuning { most_hosts: 9, host_block: 0, in_flight, chain_hosts, ..TINY });
        let (size, widths) = (selectors.len(), if rng.bool() { HALF } else { PLAIN });
        let (root, len) = (rng.usize(0..size), rng.usize(11..140));
        let starts = starts((0..size).map(|_| rng.usize(0..12)));
        match rng.u8(0..3) {
            0 => check_allreduce(&selectors, len, widths),
            1 => {
                check_reduce_scatter(&selectors, Blocks::Starts(&starts), widths);
                check_reduce_scatter(&selectors, Blocks::Only { rank: root, len }, widths);
            }
            _ => {
                check_allgather(&selectors, Blocks::Starts(&starts), rng.bool());
                check_allgather(&selectors, Blocks::Only { rank: root, len }, true);
            }
        }
    });
}

#[test]
fn small_calls_are_piggybacked_in_order_on_uneven_hosts() {
    for_each_seed(|rng| {
        let small = Tuning { piggyback_allreduce: 1 << 16, piggyback_gather: 1 << 16, most_hosts: 0, ..TINY };
        let selectors = uneven_hosts(rng, small);
        let (size, widths) = (selectors.len(), if rng.bool() { HALF } else { PLAIN });
        let (root, starts) = (rng.usize(0..size), starts((0..size).map(|_| rng.usize(0..3))));
        match rng.u8(0..4) {
            0 => check_reduce_scatter(&selectors, Blocks::Starts(&starts), widths),
            1 => check_reduce_scatter(&selectors, Blocks::Only { rank: root, len: 3 }, widths),
            2 => check_rooted(&selectors, Blocks::Starts(&starts), root),
            _ => check_equal_alltoall(&selectors, 2),
        }
    });
}

#[test]
fn any_counts_are_gathered() {
    for_each_seed(|rng| {
        let counts = random_counts(rng, 23);
        let block = if rng.bool() { 0 } else { usize::MAX };
        let tuning = Tuning { ring_block: block, direct_root_block: block, ..TINY };
        let selectors = selectors(counts.len(), rng.usize(1..9), tuning);
        let (root, starts) = (counts[0] % counts.len(), starts(counts));
        check_allgather(&selectors, Blocks::Starts(&starts), rng.bool());
        check_rooted(&selectors, Blocks::Starts(&starts), root);
    });
}

#[test]
fn a_multicast_reaches_any_ranks_and_sends_nothing_to_the_others() {
    for_each_seed(|rng| {
        let selectors = placement(rng.usize(2..20), rng.usize(0..3));
        let mut ranks = Vec::from_iter(0..selectors.len());
        rng.shuffle(&mut ranks);
        check_multicast(&selectors, &ranks[..rng.usize(2..=ranks.len())], rng.usize(1..90));
    });
}
