//! Judges ranks that wait in a collective.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    protocol::{EXIT_GRACE, Wait},
    stall::{Finding, Members, Stall, diagnose},
    work::step,
};
use crate::{
    job::{
        WARN_AFTER,
        fault::{Callers, Fault},
    },
    ordered::Map,
    text::MAX_LISTED,
};

#[derive(Default)]
pub(super) struct CollectiveWaits {
    pub waits: Map<usize, Wait>,
    /// The last call that was warned of.
    warned: u64,
}

impl CollectiveWaits {
    /// Judges the earliest call that is stuck, of those before number `broken_from`.
    pub fn judge(&mut self, members: &Members<'_>, broken_from: u64) -> Option<Finding> {
        let number =
            self.waits.values().map(|wait| wait.call.number).min().filter(|&first| first < broken_from)?;
        let call = StuckCall {
            number,
            all: &self.waits,
            members,
            left: first_impossible_call(members.all, members.left),
        };
        if let Some(finding) = diagnose(&call, members, number) {
            return Some(finding);
        }
        let (rank, longest) = call.waits().max_by_key(|(_, wait)| wait.waited)?;
        if longest.waited < WARN_AFTER || self.warned == number {
            return None;
        }
        self.warned = number;
        let waiting = call.waits().map(|(rank, _)| rank).collect();
        Some(Finding::Slow { fault: call.late(rank), during: longest.call.title(), waiting })
    }
}

/// The first collective that is ruled out because members have `left`, each after so many, and the fault.
pub(super) fn first_impossible_call(members: &[usize], left: &BTreeMap<usize, u64>) -> Option<(u64, Fault)> {
    let after = *left.values().min()?;
    let ranks = members.iter().copied().filter(|rank| left.get(rank) == Some(&after)).collect();
    Some((after.saturating_add(1), Fault::Left { ranks, after }))
}

struct StuckCall<'a> {
    number: u64,
    /// The waits in later calls too.
    all: &'a Map<usize, Wait>,
    members: &'a Members<'a>,
    left: Option<(u64, Fault)>,
}

impl StuckCall<'_> {
    /// Blames the members that do not wait themselves. Once all have arrived, only those that are waited for.
    fn late(&self, rank: usize) -> Fault {
        let arrived =
            self.waits().any(|(_, wait)| wait.all_arrived) || self.all.len() == self.members.all.len();
        let awaited: BTreeSet<usize> = self.waits().flat_map(|(_, wait)| &wait.on).copied().collect();
        let mut late =
            self.members.those(|rank| !self.all.contains_key(&rank) && (!arrived || awaited.contains(&rank)));
        if late.is_empty() {
            late = self.members.those(|rank| awaited.contains(&rank));
        }
        let waited = self.waits().map(|(_, wait)| wait.waited).max().unwrap_or_default();
        self.members.blame_late(rank, late, arrived, waited)
    }
}

impl Stall for StuckCall<'_> {
    fn waits(&self) -> impl Iterator<Item = (usize, &Wait)> {
        self.all.iter().map(|(&rank, wait)| (rank, wait)).filter(|(_, wait)| {
            step();
            wait.call.number == self.number
        })
    }

    fn departure(&self, _rank: usize, wait: &Wait) -> Option<Fault> {
        if let Some((_, fault)) = self.left.as_ref().filter(|(from, _)| *from <= self.number) {
            return Some(fault.clone());
        }
        // A rank that exited without closing the world may have finished this call first.
        let exited = &self.members.exited;
        let awaited = if wait.waited >= EXIT_GRACE && !exited.is_empty() { &wait.on[..] } else { &[] };
        let peer = wait
            .broken_peer()
            .into_iter()
            .chain(awaited.iter().copied())
            .find(|peer| exited.contains(peer))?;
        Some(Fault::Left { ranks: vec![peer], after: self.number.saturating_sub(1) })
    }

    /// A mismatch is reported once all have called, so that the error shows every side, or else at the timeout.
    fn conflict(&self) -> Option<Fault> {
        let timed_out = self.waits().any(|(_, wait)| wait.has_timed_out());
        if !timed_out && self.waits().count() < self.members.all.len() {
            return None;
        }
        let (mut sides, mut index) = (Vec::new(), HashMap::new());
        for (rank, wait) in self.waits() {
            let side = *index.entry(wait.call.label()).or_insert_with(|| {
                let (sites, ranks) = Default::default();
                sides.push(Callers { call: wait.call, note: wait.note.clone(), sites, ranks });
                sides.len() - 1
            });
            let Callers { sites, ranks, .. } = &mut sides[side];
            ranks.push(rank);
            if let Some(site) =
                wait.site.as_ref().filter(|site| sites.len() < MAX_LISTED && !sites.contains(site))
            {
                sites.push(site.clone());
            }
        }
        (sides.len() > 1).then_some(Fault::Mismatch(sides))
    }

    fn timeout(&self, rank: usize, wait: &Wait) -> Option<Fault> {
        wait.has_timed_out().then(|| self.late(rank))
    }
}
