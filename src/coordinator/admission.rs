//! Newcomers: ranks that start after the job has, and wait in `init` until its members call `admit`.
//!
//! Whoever starts the process [invites](Coordinator::invite) its rank first. The members are told whether anybody
//! waits, so `admit` asks the coordinator only then. Once all have asked, they and the newcomers are the next
//! membership. Until then a newcomer's end concerns nobody else.

use std::{mem::take, time::Duration};

use super::{
    presence::{Liveness, Presence},
    protocol::ToRank,
    state::{Coordinator, Notice},
};
use crate::{ErrorKind, error::Details, job::fault::Fault, text::seconds};

impl Coordinator {
    /// A process will join as `rank`, a number beyond those from launch that the job has never used.
    pub fn invite(&mut self, rank: usize) {
        if rank >= self.rules.size && self.ranks.get(rank).is_none() {
            self.ranks.invite(rank);
        }
    }

    /// Drops all that is known of a newcomer whose process has ended, unless it is still a member. Returns whether
    /// it has.
    pub fn forget(&mut self, rank: usize) -> bool {
        let is_gone = rank >= self.rules.size && !self.members.contains(&rank);
        if is_gone {
            self.ranks.forget(rank);
            self.peer_table.0.remove(rank);
            self.admission.waiting.remove(&rank);
            self.snapshots.forget(rank);
            self.not_formed.remove(&rank);
        }
        is_gone
    }

    /// The newcomers that are in `init`, each with how long it has been.
    pub fn waiting_newcomers(&self) -> Vec<(usize, Duration)> {
        self.admission.waiting.iter().map(|(&rank, &waited)| (rank, waited)).collect()
    }

    /// An invited rank has called `init`.
    pub(super) fn queue_newcomer(&mut self, rank: usize) {
        self.ranks[rank].joining = false;
        self.admission.waiting.insert(rank, Duration::ZERO);
        if self.admission.announced {
            self.send(vec![rank], ToRank::Newcomers(true));
        }
        self.announce_newcomers();
        self.notify(Notice::Waiting(rank));
    }

    /// One that has missed a heartbeat would hold the members up, and can wait for a later call.
    fn admissible(&self) -> Vec<usize> {
        let is_fit = |presence: &Presence| presence.is_listening() && !self.is_overdue(presence);
        self.admission.waiting.keys().copied().filter(|&rank| is_fit(&self.ranks[rank])).collect()
    }

    /// Tells the ranks whether anybody can be admitted, if that has changed.
    fn announce_newcomers(&mut self) {
        let any = !self.admissible().is_empty();
        if std::mem::replace(&mut self.admission.announced, any) != any {
            self.send(self.listening(), ToRank::Newcomers(any));
        }
    }

    /// Gives up on a rank that has not been admitted, and has its process ended if that may live.
    pub(super) fn lose_newcomer(&mut self, rank: usize, fault: &Fault) {
        if self.ranks[rank].ending.is_none() {
            self.notify(Notice::Warning(self.describe(fault, "init").message));
            self.notify(Notice::Silent(rank));
        }
        self.ranks[rank].lost = true;
        self.admission.waiting.remove(&rank);
    }

    /// Fails the `init` of a newcomer.
    fn turn_away(&mut self, rank: usize, kind: ErrorKind, message: String) {
        self.send(vec![rank], ToRank::Refused(Details { kind, ranks: Vec::new(), message }));
        self.ranks[rank].lost = true;
        self.admission.waiting.remove(&rank);
    }

    /// A rank is in `admit`, where the members have found that somebody waits.
    pub(super) fn ask_to_admit(&mut self, rank: usize, timeout: Duration) {
        if self.ranks[rank].lost || self.ranks[rank].is_invited || self.generation == 0 {
            return self.send(vec![rank], ToRank::NobodyAdmitted);
        }
        self.ranks[rank].timeout = Some(timeout);
        self.admission.asked.insert(rank);
        if self.failed || self.admission.asked.len() == self.members.len() {
            self.review_admission();
        }
    }

    /// Answers the members that wait in `admit`, if it can, and keeps all told of who waits.
    pub(super) fn review_admission(&mut self) {
        for rank in Vec::from_iter(self.admission.waiting.keys().copied()) {
            if self.liveness(rank) != Liveness::Alive {
                self.admission.waiting.remove(&rank);
            }
        }
        let has_ended = |rank: &usize| self.ranks[*rank].ending.is_some();
        if !self.admission.waiting.is_empty() && self.members.iter().all(has_ended) {
            for (rank, _) in self.waiting_newcomers() {
                let message = format!("the job has ended without admitting rank {rank}");
                self.turn_away(rank, ErrorKind::RankLeft, message);
            }
        }
        self.announce_newcomers();
        if self.admission.asked.is_empty() {
            return;
        }
        // A member that is dead is about to break every world. One that has left breaks this one only now.
        let has_died = |&rank: &usize| matches!(self.liveness(rank), Liveness::Dead(_) | Liveness::Vanished);
        if let Some(left) = self.departure().filter(|_| !self.members.iter().any(has_died)) {
            self.fail_world(self.root(), 0, left, "admit");
        }
        let is_whole = self.groups.get(&self.root()).is_some_and(|root| root.is_whole());
        let has_asked = |rank| self.admission.asked.contains(rank) && self.ranks[*rank].is_listening();
        if is_whole && !self.members.iter().all(has_asked) {
            return;
        }
        let newcomers = if is_whole { self.admissible() } else { Vec::new() };
        let asked = take(&mut self.admission.asked);
        self.admission.asked_for = Duration::ZERO;
        if newcomers.is_empty() {
            // Any verdict has gone ahead of this.
            return self.send(asked.into_iter().collect(), ToRank::NobodyAdmitted);
        }
        for rank in &newcomers {
            self.ranks[*rank].is_invited = false;
            self.admission.waiting.remove(rank);
        }
        self.announce_newcomers();
        self.groups.remove(&self.root());
        self.members.extend(&newcomers);
        self.notify(Notice::Grown(newcomers));
        self.begin_generation();
    }

    /// Ends the waits of newcomers and of members at their timeouts.
    pub(super) fn wait_for_admission(&mut self, elapsed: Duration) {
        // One that never calls `init` has no timeout of its own, and would keep its replacement from starting.
        let is_starting = |presence: &Presence| presence.is_invited && presence.timeout.is_none();
        for rank in
            self.ranks.those(|presence| is_starting(presence) && !presence.lost && presence.ending.is_none())
        {
            self.ranks[rank].starting_for += elapsed;
            let waited = self.ranks[rank].starting_for;
            if self.ranks[self.members[0]].timeout.is_some_and(|timeout| waited >= timeout) {
                self.lose_newcomer(rank, &Fault::late(vec![rank], false, waited));
            }
        }
        for waited in self.admission.waiting.values_mut() {
            *waited += elapsed;
        }
        for (rank, waited) in self.waiting_newcomers() {
            if self.ranks[rank].timeout.is_some_and(|timeout| waited >= timeout) {
                let waited = seconds(waited);
                let message = format!(
                    "rank {rank} has not been admitted after {waited} of waiting; the job's ranks must call admit"
                );
                self.turn_away(rank, ErrorKind::Timeout, message);
            }
        }
        let asked = &self.admission.asked;
        let Some(timeout) = asked.iter().filter_map(|&rank| self.ranks[rank].timeout).min() else { return };
        self.admission.asked_for += elapsed;
        if self.admission.asked_for >= timeout {
            let late = Vec::from_iter(self.members.iter().copied().filter(|rank| !asked.contains(rank)));
            if !late.is_empty() {
                self.fail_world(self.root(), 0, Fault::late(late, true, self.admission.asked_for), "admit");
            }
        }
    }
}
