//! Reductions out of place, in place and widening.

use super::{
    HALF, PLAIN, TINY, check_allreduce_with, for_each_seed, placement,
    prover::{Prover, Term},
    starts, sums, uneven_hosts,
};
use crate::schedule::{Blocks, Collective, Widths, selector::Selector, tuning::Tuning};

/// A reduce-scatter that each rank makes `in_place`, or else out of place.
pub fn check_in_place(
    selectors: &[Selector],
    blocks: Blocks<'_>,
    widths: Widths,
    in_place: impl Fn(usize) -> bool,
) {
    let size = selectors.len();
    let own = |rank| Term::buffer(rank, blocks.of_all(0..size).len());
    let input = |rank| if in_place(rank) { Vec::new() } else { own(rank) };
    let output = |rank| if in_place(rank) { own(rank) } else { vec![Term::UNSET; blocks.of(rank).len()] };
    let mut prover = Prover::new(size, widths, input, output);
    prover.run(selectors, |rank| match in_place(rank) {
        true => Collective::ReduceScatterInPlace { blocks, widths },
        false => Collective::ReduceScatter { blocks, widths },
    });
    for rank in 0..size {
        let mut expected = sums(size, blocks.of(rank));
        if in_place(rank) {
            let mut whole = own(rank);
            whole[blocks.of(rank)].copy_from_slice(&expected);
            expected = whole;
        }
        assert_eq!(prover.output(rank), expected, "rank {rank} of {size}");
    }
}

/// The `blocks` are those of the input. Returns the bytes sent.
pub fn check_widening(selectors: &[Selector], blocks: Blocks<'_>) -> usize {
    let size = selectors.len();
    let starts = starts((0..size).map(|rank| blocks.of(rank).len() * HALF.partial));
    let input = |rank| Term::buffer(rank, blocks.of_all(0..size).len());
    let output = |rank| vec![Term::UNSET; blocks.of(rank).len() * HALF.partial];
    let mut prover = Prover::new(size, HALF, input, output).widening();
    prover.run(selectors, |_| Collective::ReduceScatterWidening {
        blocks: Blocks::Starts(&starts),
        widths: HALF,
    });
    for rank in 0..size {
        let wide = sums(size, blocks.of(rank)).into_iter().flat_map(|sum| [sum, Term::TAIL]);
        assert_eq!(prover.output(rank), Vec::from_iter(wide), "rank {rank} of {size}");
    }
    prover.traffic(|_, _| true)
}

#[test]
fn adapted_reductions_follow_the_pairwise_tree_for_1_to_64_ranks() {
    for selectors in (1..=64).map(|size| placement(size, size % 3)) {
        for (len, widths) in [(0, PLAIN), (9, HALF), (11, PLAIN), (71, HALF)] {
            check_allreduce_with(&selectors, len, widths, |_| false);
        }
        let starts = starts((0..selectors.len()).map(|rank| (rank + 1) % 3));
        for blocks in [Blocks::Equal(0), Blocks::Equal(3), Blocks::Starts(&starts)] {
            check_in_place(&selectors, blocks, HALF, |_| true);
            check_widening(&selectors, blocks);
        }
        check_in_place(&selectors, Blocks::Only { rank: selectors.len() / 2, len: 11 }, HALF, |_| true);
    }
}

#[test]
fn ranks_on_uneven_hosts_may_differ_in_whether_they_reduce_in_place() {
    for_each_seed(|rng| {
        let large = Tuning { most_hosts: 9, host_block: 0, in_flight: rng.usize(0..50), ..TINY };
        let small = Tuning { piggyback_allreduce: 1 << 16, most_hosts: 0, ..TINY };
        let tuning = [large, large, small, TINY][rng.usize(..4)];
        let selectors = uneven_hosts(rng, tuning);
        let (widths, chosen) = (if rng.bool() { HALF } else { PLAIN }, rng.u64(..));
        let in_place = |rank: usize| chosen >> rank & 1 == 1;
        let starts = starts(selectors.iter().map(|_| rng.usize(0..12)));
        check_allreduce_with(&selectors, rng.usize(0..140), widths, in_place);
        check_in_place(&selectors, Blocks::Starts(&starts), widths, in_place);
        check_widening(&selectors, Blocks::Starts(&starts));
        let whole = Blocks::Only { rank: rng.usize(..selectors.len()), len: rng.usize(0..140) };
        check_in_place(&selectors, whole, widths, in_place);
    });
}

#[test]
fn a_direct_widening_reduce_scatter_sends_narrow_elements() {
    assert_eq!(check_widening(&placement(5, 0), Blocks::Equal(20)), 5 * 4 * 20);
}
