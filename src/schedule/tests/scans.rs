//! Prefix scans.

use super::{
    HALF, PLAIN, TINY, for_each_seed, placement,
    prover::{Prover, Term},
    sums, uneven_hosts,
};
use crate::schedule::{Collective, Widths, selector::Selector, tuning::Tuning};

/// An inclusive scan, and an exclusive one.
pub fn check(selectors: &[Selector], len: usize, widths: Widths) {
    let size = selectors.len();
    for inclusive in [true, false] {
        let mut prover = Prover::new(size, widths, |_| Vec::new(), |rank| Term::buffer(rank, len));
        prover.run(selectors, |_| Collective::Scan { len, widths, inclusive });
        for rank in 0..size {
            let expected = match rank + usize::from(inclusive) {
                0 => Term::buffer(0, len),
                ranks => sums(ranks, 0..len),
            };
            assert_eq!(prover.output(rank), expected, "rank {rank} of {size}, inclusive: {inclusive}");
        }
    }
}

#[test]
fn each_prefix_is_the_pairwise_tree_of_its_ranks_for_1_to_64_ranks() {
    for selectors in (1..=64).map(|size| placement(size, size % 3)) {
        for (len, widths) in [(0, PLAIN), (1, HALF), (23, PLAIN)] {
            check(&selectors, len, widths);
        }
    }
}

#[test]
fn any_window_and_placement_give_the_same_prefixes() {
    for_each_seed(|rng| {
        let tuning = Tuning { in_flight: rng.usize(0..50), ..TINY };
        let selectors = uneven_hosts(rng, tuning);
        check(&selectors, rng.usize(0..60), if rng.bool() { HALF } else { PLAIN });
    });
}
