//! Who is in the job: the first membership, and each smaller one that follows a loss.
//!
//! A membership is settled when every rank that is still alive has asked for it, by `init` or by `shrink`.
//! It gets the next generation number, and a rank that was declared lost is never in one again.

use std::time::Duration;

use super::{
    Action, Coordinator, Notice, WARN_AFTER,
    group::Group,
    presence::Standing,
    protocol::{Join, ToRank},
};
use crate::{
    ErrorKind,
    error::Details,
    job::{WorldId, WorldKey, fault::Fault, peers::PeerTable},
    text::{escape, list},
};

pub(crate) const NOT_ELASTIC: &str = "only a job under `rankwise run --min-ranks M` can shrink";

impl Coordinator {
    /// Admits a process as a rank, or says why not.
    pub fn join(&mut self, Join { rank, size, timeout, info }: Join) -> Result<(), Details> {
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        let newcomer = format!("pid {} on {}", info.pid, escape(&info.host));
        let problem = if size != self.rules.size || rank >= size {
            let expected = self.rules.size;
            format!(
                "ranks disagree on the size: {newcomer} is rank {rank} of {size}, but the job has {expected} ranks"
            )
        } else if self.ranks[rank].said_goodbye
            && self.peer_table.info(rank).is_some_and(|old| old.pid == info.pid)
        {
            format!(
                "rank {rank} called init twice, but a process joins its launcher's job once; keep the first world"
            )
        } else if let Some(holder) = self.peer_table.info(rank) {
            format!(
                "two processes claim rank {rank}: pid {} on {}, then {newcomer}; a rank's child inherits its RANKWISE_* variables and must not call init",
                holder.pid,
                escape(&holder.host),
            )
        } else if self.generation > 0 {
            format!("the job has started without rank {rank}, which was declared lost")
        } else {
            self.peer_table.0[rank] = Some(info);
            self.ranks[rank].arrive(timeout);
            self.beat(vec![rank]);
            self.review();
            return Ok(());
        };
        let refusal = Details { kind: ErrorKind::Config, ranks: Vec::new(), message: problem };
        // A running job ignores a pretender. One that is still gathering can no longer be right.
        if self.generation == 0 {
            self.refuse(refusal.clone());
        }
        Err(refusal)
    }

    /// Whether a process that claims `rank` is early for the next job at this address: this job's rank has gone.
    pub fn is_for_next_job(&self, rank: usize) -> bool {
        let gone = self.ranks.get(rank).is_some_and(|presence| !presence.is_listening());
        gone && self.generation > 0 && !self.rules.supervised
    }

    /// Whether the job can go on after `fault`, if the survivors shrink.
    pub(super) fn may_survive(&self, fault: &Fault) -> bool {
        self.rules.min_ranks.is_some() && matches!(fault.kind(), ErrorKind::RankLost | ErrorKind::RankLeft)
    }

    /// A rank has called `shrink`.
    pub(super) fn shrink(&mut self, rank: usize) {
        // A member that has closed the world, or exited, breaks it only when it is missed.
        let closed =
            self.groups.get(&self.root()).and_then(Group::first_impossible_call).map(|(_, left)| left);
        let survivors = self.survivors();
        let gone = self.members.iter().find(|member| !survivors.contains(member));
        let left = closed.or(gone.map(|&rank| Fault::Left { ranks: vec![rank], after: 0 }));
        if let Some(left) = left.filter(|left| self.may_survive(left)) {
            self.fail(left);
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
                self.ranks[rank].applying = true;
                return self.review();
            }
        };
        self.actions.push(Action::Send(vec![rank], ToRank::Refused(refusal)));
    }

    /// The title of the call in which ranks wait for the next membership, if one is due.
    pub(super) fn regrouping(&self) -> Option<&'static str> {
        match self.generation {
            _ if self.refusal.is_some() => None,
            0 => Some("init"),
            _ => (self.failed && self.rules.min_ranks.is_some()).then_some("shrink"),
        }
    }

    fn survivors(&self) -> Vec<usize> {
        let alive = |&rank: &usize| self.ranks[rank].standing(self.rules.supervised) == Standing::Alive;
        self.members.iter().copied().filter(alive).collect()
    }

    /// Settles the next membership, if it is due and all have asked for it.
    pub(super) fn regroup(&mut self) {
        if self.regrouping().is_none() || !self.ranks.iter().any(|presence| presence.applying) {
            return;
        }
        let survivors = self.survivors();
        let least = self.rules.min_ranks.unwrap_or(self.rules.size);
        if survivors.len() < least {
            let lost = (0..self.rules.size).filter(|rank| !survivors.contains(rank));
            let (left, size) = (survivors.len(), self.rules.size);
            let message = format!(
                "only {left} of {size} ranks are left, and --min-ranks is {least}; gone: rank {}",
                list(lost)
            );
            self.refuse(Details { kind: ErrorKind::RankLost, ranks: Vec::new(), message });
        } else if survivors.iter().all(|&rank| self.ranks[rank].applying && self.ranks[rank].is_listening()) {
            self.welcome(survivors);
        }
    }

    fn welcome(&mut self, members: Vec<usize>) {
        (self.generation, self.failed, self.gathering) = (self.generation + 1, false, Duration::ZERO);
        self.ranks.iter_mut().for_each(|presence| presence.applying = false);
        // A rank may outlive its own panic, or its wrapper script may.
        let lingering = std::mem::replace(&mut self.members, members.clone())
            .into_iter()
            .filter(|&rank| self.ranks[rank].lost && self.ranks[rank].ending.is_none());
        self.actions.extend(lingering.map(|rank| Action::Notify(Notice::Silent(rank))));
        self.groups.insert(self.root(), Group::new(members.clone()));
        let mut peer_table = PeerTable(vec![None; self.rules.size]);
        members.iter().for_each(|&rank| peer_table.0[rank] = self.peer_table.0[rank].clone());
        if members.len() < self.rules.size {
            self.actions.push(Action::Notify(Notice::Shrunk(members.clone())));
        }
        self.actions.push(Action::Send(
            members.clone(),
            ToRank::Welcome { generation: self.generation, members, peer_table },
        ));
    }

    fn root(&self) -> WorldKey {
        WorldKey { id: WorldId { generation: self.generation, number: 0 }, first: self.members[0] }
    }

    pub(super) fn wait_for_latecomers(&mut self, elapsed: Duration) {
        let Some(call) = self.regrouping() else { return };
        let applicants =
            Vec::from_iter(self.listening().into_iter().filter(|&rank| self.ranks[rank].applying));
        let Some(timeout) = applicants.iter().filter_map(|&rank| self.ranks[rank].timeout).min() else {
            return;
        };
        let before = self.gathering;
        self.gathering += elapsed;
        let ranks = self.survivors().into_iter().filter(|&rank| !self.ranks[rank].applying).collect();
        let late = self.describe(&Fault::Late { ranks, arrived: false, waited: self.gathering }, call);
        if self.gathering >= timeout {
            self.refuse(late);
        } else if before < WARN_AFTER && self.gathering >= WARN_AFTER {
            self.warn(applicants, late.message);
        }
    }
}
