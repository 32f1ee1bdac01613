//! Who is in the job: the first membership, and each smaller one that follows a loss. Larger ones come
//! by [`admission`](super::admission).
//!
//! A membership forms when every rank that is still alive has asked for it, by `init` or by `shrink`.
//! It gets the next generation number, and a rank that was declared lost is never in one again.

use std::{collections::BTreeSet, time::Duration};

use super::{
    group::Group,
    presence::Liveness,
    protocol::{Join, ToRank},
    state::{Coordinator, Notice},
};
use crate::{
    ErrorKind,
    error::Details,
    job::{WARN_AFTER, WorldId, WorldKey, fault::Fault, numbered::Numbered, peers::PeerTable},
    text::{escape, list, on_or_off},
};

pub(crate) const NOT_ELASTIC: &str = "only a job under `rankwise run --min-ranks M` can shrink";

impl Coordinator {
    /// Records a process as a rank, or says why not.
    pub(super) fn register(&mut self, Join { rank, size, timeout, info, job }: Join) -> Result<(), Details> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let process = format!("pid {} on {}", info.pid, escape(&info.host));
        if self.rules.job.as_ref().zip(job).is_some_and(|(ours, theirs)| *ours != theirs) {
            let message = format!("{process} belongs to an earlier attempt at this job, or to another job");
            return Err(Details { kind: ErrorKind::Config, ranks: Vec::new(), message });
        }
        let (is_late, may_grow) = (rank >= self.rules.size, self.rules.min_ranks.is_some());
        let problem = if size == self.rules.size && is_late && self.ranks.get(rank).is_none() && may_grow {
            format!("{process} claims rank {rank}, which the job's launcher has not started, or has given up")
        } else if size != self.rules.size || self.ranks.get(rank).is_none() {
            let expected = self.rules.size;
            format!(
                "ranks disagree on the size: {process} is rank {rank} of {size}, but the job has {expected} ranks"
            )
        } else if self.ranks[rank].said_goodbye
            && self.peer_table.info(rank).is_some_and(|old| old.pid == info.pid)
        {
            format!(
                "rank {rank} called init twice, but a process joins its launcher's job once; keep the first world"
            )
        } else if self.ranks[rank].lost && self.peer_table.info(rank).is_some() && may_grow {
            format!("{process} claims rank {rank}, which was declared lost; a number is never used twice")
        } else if let Some(first) = self.peer_table.info(rank) {
            format!(
                "two processes claim rank {rank}: pid {} on {}, then {process}; a rank's child inherits its RANKWISE_* variables and must not call init",
                first.pid,
                escape(&first.host),
            )
        } else if is_late && self.liveness(rank) != Liveness::Alive || !is_late && self.generation > 0 {
            format!("the job has started without rank {rank}, which was declared lost")
        } else if let Some((first, theirs)) = self.encryption.filter(|&(_, theirs)| theirs != info.encrypt) {
            format!(
                "ranks disagree on encryption: it is {} for rank {rank} ({process}), but {} for rank {first}; \
                 give all the same RANKWISE_ENCRYPT or --encrypt",
                on_or_off(info.encrypt),
                on_or_off(theirs),
            )
        } else {
            self.encryption.get_or_insert((rank, info.encrypt));
            self.peer_table.0.insert(rank, info);
            self.ranks[rank].join(timeout);
            self.beat(vec![rank]);
            match is_late {
                true => self.queue_newcomer(rank),
                false => self.anyone_joined = true,
            }
            return Ok(());
        };
        let refusal = Details { kind: ErrorKind::Config, ranks: Vec::new(), message: problem };
        // A running job ignores such a process. One that is still starting has been set up wrongly.
        if self.generation == 0 && !(is_late && may_grow) {
            self.refuse(refusal.clone());
        }
        Err(refusal)
    }

    /// Whether a process that claims `rank` is early for the next job at this address: this job's rank has gone.
    pub fn is_for_next_job(&self, rank: usize) -> bool {
        let gone = self.ranks.get(rank).is_some_and(|presence| !presence.is_listening());
        gone && self.generation > 0 && !self.rules.supervised
    }

    /// A rank has called `shrink`.
    pub(super) fn shrink(&mut self, rank: usize) {
        // A member that has closed the world, or exited, breaks it only when it is missed.
        if !self.failed
            && let Some(left) = self.departure().filter(|left| self.may_survive(left))
        {
            self.fail_job(left);
        }
        let refusal = |kind, message: &str| Details { kind, ranks: Vec::new(), message: message.into() };
        let refusal = match &self.refusal {
            _ if self.rules.min_ranks.is_none() => refusal(ErrorKind::Config, NOT_ELASTIC),
            _ if self.ranks[rank].lost => refusal(
                ErrorKind::RankLost,
                &format!("rank {rank} of the job was declared lost, and the job has gone on without it"),
            ),
            Some(refusal) => refusal.clone(),
            None if !self.failed => {
                refusal(ErrorKind::InvalidArgument, "shrink is for after a rank is lost, and none is")
            }
            None => {
                self.ranks[rank].joining = true;
                return;
            }
        };
        self.send(vec![rank], ToRank::Refused(refusal));
    }

    /// The fault, if a member has closed the world from `init` or is no longer alive.
    pub(super) fn departure(&self) -> Option<Fault> {
        if let Some((_, left)) = self.groups.get(&self.root()).and_then(Group::first_impossible_call) {
            return Some(left);
        }
        let gone = self.members.iter().find(|&&member| self.liveness(member) != Liveness::Alive)?;
        Some(Fault::Left { ranks: vec![*gone], after: 0 })
    }

    /// The call in which ranks wait for the next membership, if one is due.
    fn joining_call(&self) -> Option<&'static str> {
        match self.generation {
            _ if self.refusal.is_some() => None,
            0 => Some("init"),
            _ => (self.failed && self.rules.min_ranks.is_some()).then_some("shrink"),
        }
    }

    /// Forms the next membership, if it is due and all have asked for it.
    pub(super) fn try_new_membership(&mut self) {
        if self.joining_call().is_none() || !self.ranks.values().any(|presence| presence.joining) {
            return;
        }
        let survivors = self.survivors();
        let least = self.rules.min_ranks.unwrap_or(self.rules.size);
        if survivors.len() < least {
            let mut lost = BTreeSet::from_iter(self.ranks.those(|presence| !presence.is_invited));
            for rank in &survivors {
                lost.remove(rank);
            }
            let (left, size) = (survivors.len(), self.rules.size.max(self.members.len()));
            let message = format!(
                "only {left} of {size} ranks are left, and --min-ranks is {least}; gone: rank {}",
                list(lost)
            );
            self.refuse(Details { kind: ErrorKind::RankLost, ranks: Vec::new(), message });
        } else if survivors.iter().all(|&rank| self.ranks[rank].joining && self.ranks[rank].is_listening()) {
            self.welcome(survivors);
        }
    }

    fn welcome(&mut self, members: Vec<usize>) {
        (self.whole_since, self.failed, self.joining_for) = (self.generation + 1, false, Duration::ZERO);
        let has_shrunk = members.len() < self.members.len();
        for rank in std::mem::replace(&mut self.members, members.clone()) {
            self.ranks[rank].joining = false;
            // A rank may outlive its own panic, or its wrapper script may.
            if self.ranks[rank].lost && self.ranks[rank].ending.is_none() {
                self.notify(Notice::Silent(rank));
            }
        }
        if has_shrunk {
            self.notify(Notice::Shrunk(members));
        }
        self.begin_generation();
    }

    /// Gives the members their world.
    pub(super) fn begin_generation(&mut self) {
        self.generation += 1;
        let members = self.members.clone();
        self.groups.insert(self.root(), Group::new(members.clone()));
        let mut peer_table = PeerTable(Numbered::empty(self.rules.size));
        for &rank in &members {
            if let Some(info) = self.peer_table.info(rank) {
                peer_table.0.insert(rank, info.clone());
            }
        }
        self.send(members.clone(), ToRank::Welcome { generation: self.generation, members, peer_table });
    }

    /// The world from `init`, or from the latest `shrink` or `admit`.
    pub(super) fn root(&self) -> WorldKey {
        WorldKey { id: WorldId { generation: self.generation, number: 0 }, first: self.members[0] }
    }

    /// Warns the ranks that wait in `init` or `shrink`, and fails them at their timeout.
    pub(super) fn wait_for_late_joiners(&mut self, elapsed: Duration) {
        let Some(call) = self.joining_call() else { return };
        let waiting = Vec::from_iter(self.listening().into_iter().filter(|&rank| self.ranks[rank].joining));
        let Some(timeout) = waiting.iter().filter_map(|&rank| self.ranks[rank].timeout).min() else {
            return;
        };
        let before = self.joining_for;
        self.joining_for += elapsed;
        let waited = self.joining_for;
        // With nobody absent, the membership waits only for news of a rank that has just hung up.
        if self.absent.is_empty() {
            return;
        }
        if self.evict_absent(call, waited, timeout) {
            return;
        }
        let late = Fault::late(self.absent.iter().copied().collect(), false, waited);
        if waited >= timeout {
            self.refuse(self.describe(&late, call));
        } else if before < WARN_AFTER && waited >= WARN_AFTER {
            self.warn(waiting, self.describe(&late, call).message);
        }
    }
}
