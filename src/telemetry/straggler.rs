//! Finds stragglers in running totals. Ranks that go in step all wait for the slowest, which therefore waits least.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Period;
use crate::ordered::sort;

/// The others must have lost this share of the period, and this much time.
const LEAST_SHARE: f64 = 0.05;
const LEAST_TIME: Duration = Duration::from_millis(50);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Straggler {
    pub rank: usize,
    /// How much longer than this rank the median rank has waited, within the last `period` seconds.
    pub seconds: f64,
    pub period: f64,
}

/// The ranks that have waited clearly less than most.
pub(super) fn find(ranks: &[(usize, Period)]) -> Vec<Straggler> {
    let mut waits = Vec::from_iter(ranks.iter().map(|(_, period)| period.exposed));
    sort(&mut waits);
    let Some(&median) = waits.get(waits.len() / 2) else { return Vec::new() };
    // A rank that is only a little slow does not matter beside one that is much slower.
    let least = LEAST_TIME.max((median - waits[0]) / 2);
    let straggler = |&(rank, Period { length, exposed }): &(usize, Period)| {
        let lost = median.saturating_sub(exposed);
        let (seconds, period) = (lost.as_secs_f64(), length.as_secs_f64());
        (lost >= least && seconds >= LEAST_SHARE * period).then_some(Straggler { rank, seconds, period })
    };
    ranks.iter().filter_map(straggler).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_wait_clearly_less_than_most_are_stragglers() {
        let found = |waits: &[u64]| {
            let period =
                |&wait| Period { length: Duration::from_secs(10), exposed: Duration::from_millis(wait) };
            let ranks = Vec::from_iter(waits.iter().map(period).enumerate());
            Vec::from_iter(find(&ranks).iter().map(|straggler| straggler.rank))
        };
        assert_eq!(found(&[1700, 30]), [1]);
        assert_eq!(found(&[1700, 1100, 30, 1650]), [2]);
        assert_eq!(found(&[20, 1700, 30, 1650]), [0, 2]);
        for even in [&[][..], &[5000], &[3000, 3300, 2900], &[9000, 100, 120, 90]] {
            assert_eq!(found(even), [], "{even:?}");
        }
    }
}
