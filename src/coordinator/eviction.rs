//! Going on without ranks that are alive but stuck.
//!
//! A timeout evicts nobody, since it may blame a rank that only waits for another. But `shrink` then fails every call
//! in the job, so all ranks that can still act ask for the next membership. Those that do not are the stuck ones.

use std::{collections::BTreeSet, time::Duration};

use super::{
    group::Group,
    presence::Lateness,
    protocol::{AwaitedBy, ToRank},
    state::{Coordinator, Notice},
};
use crate::{
    ErrorKind,
    error::Details,
    job::fault::{Ending, Fault},
};

/// How long `shrink` waits for a rank that has used up a timeout already.
const LAST_CHANCE: Duration = Duration::from_secs(2);

impl Coordinator {
    /// Notes which of the ranks that a timeout blames are in no call of their own.
    pub(super) fn note_timeout(&mut self, fault: &Fault, during: &str) {
        let Fault::Late { ranks, .. } = fault else { return };
        let waits = self.groups.values().flat_map(Group::waits);
        let waiting = BTreeSet::from_iter(
            waits.filter(|(_, wait)| wait.awaited_by != AwaitedBy::Nobody).map(|(rank, _)| rank),
        );
        for rank in ranks.iter().filter(|rank| !waiting.contains(rank)) {
            if let Some(presence) = self.ranks.get_mut(*rank) {
                presence.lateness = Lateness::TimedOut;
            }
        }
        self.last_timeout = Some(self.describe(fault, during));
    }

    /// A rank is about to call `shrink` because of `fault`, which may have broken one world only, or none.
    pub(super) fn interrupt(&mut self, generation: u32, fault: Fault) {
        if generation != self.generation || !self.may_survive(&fault) {
            return;
        }
        if let Fault::Late { ranks, .. } = &fault {
            for &rank in ranks {
                if let Some(presence) =
                    self.ranks.get_mut(rank).filter(|late| late.lateness == Lateness::TimedOut)
                {
                    presence.lateness = Lateness::GivenUp;
                }
            }
        }
        self.fail_job(fault);
    }

    /// Evicts the ranks that `call` has waited for long enough, unless too few would be left. Returns whether it has.
    pub(super) fn evict_absent(&mut self, call: &str, waited: Duration, timeout: Duration) -> bool {
        let Some(least) = self.rules.min_ranks else { return false };
        let is_due = |&rank: &usize| {
            waited >= timeout || waited >= LAST_CHANCE && self.ranks[rank].lateness == Lateness::GivenUp
        };
        let late = Vec::from_iter(self.absent.iter().copied().filter(is_due));
        if late.is_empty() || self.survivors().len() < least + late.len() {
            return false;
        }
        let why = self.describe(&Fault::late(late.clone(), false, waited), call).message;
        self.evict(&late, &why);
        true
    }

    /// Leaves `ranks` out of the membership that is due, and has their processes ended.
    pub(super) fn evict(&mut self, ranks: &[usize], why: &str) {
        let whom = if ranks.len() == 1 { "it is" } else { "they are" };
        let message = format!("{why}, so {whom} evicted");
        self.notify(Notice::Warning(message.clone()));
        let refusal = Details { kind: ErrorKind::RankLost, ranks: Vec::new(), message };
        let listening = ranks.iter().copied().filter(|&rank| self.ranks[rank].is_listening()).collect();
        self.send(listening, ToRank::Refused(refusal));
        for &rank in ranks {
            self.ranks[rank].lost = true;
            self.absent.remove(&rank);
            self.notify(Notice::Silent(rank));
        }
    }

    /// Fails the job if a timeout has made ranks fail, and only those that caused it are left.
    pub(super) fn check_only_stuck_are_left(&mut self) {
        let Some(timeout) = self.last_timeout.as_ref().filter(|_| self.refusal.is_none()) else { return };
        let has_failed =
            |&rank: &usize| matches!(self.ranks[rank].ending, Some(Ending::Status(status)) if status != 0);
        let survivors = self.survivors();
        if !survivors.is_empty()
            && survivors.iter().all(|&rank| self.ranks[rank].lateness != Lateness::OnTime)
            && self.members.iter().any(has_failed)
        {
            self.refuse(timeout.clone());
            self.notify(Notice::OnlyStuckLeft);
        }
    }
}
