//! What the coordinator does with each report, exit and tick.

use std::time::Duration;

use super::{
    group::Group,
    presence::{Lateness, Liveness},
    protocol::{AwaitedBy, Join, ToCoordinator, ToRank},
    stall::Finding,
    state::{Coordinator, Notice},
};
use crate::{
    error::Details,
    job::{
        WorldId, WorldKey,
        fault::{Blocked, Death, Ending, Fault},
    },
    ordered::Map,
};

/// How many of one rank's [`ToCoordinator::NotFormed`] are kept. Each matters only until the other members' reports
/// of the same call are in.
pub(super) const MAX_NOT_FORMED: usize = 64;

impl Coordinator {
    /// Takes a process as a rank, or says why not.
    pub fn join(&mut self, join: Join) -> Result<(), Details> {
        let rank = join.rank;
        self.register(join)?;
        self.rank_changed(rank);
        Ok(())
    }

    /// A report from a rank that has joined.
    pub fn receive(&mut self, rank: usize, report: ToCoordinator) {
        if self.ranks[rank].lost && !matches!(report, ToCoordinator::Shrink(_) | ToCoordinator::Admit(_)) {
            return;
        }
        self.ranks[rank].silence = Duration::ZERO;
        if !matches!(report, ToCoordinator::Beat | ToCoordinator::Stats(..) | ToCoordinator::Snapshot(_)) {
            self.snapshots.forget(rank);
            self.ranks[rank].lateness = Lateness::OnTime;
        }
        match report {
            ToCoordinator::Beat | ToCoordinator::Stats(..) => {}
            ToCoordinator::Snapshot(snapshot) => self.snapshots.set(rank, snapshot),
            ToCoordinator::Named(world, name) => {
                if let Some(group) = self
                    .groups
                    .get_mut(&world)
                    .filter(|group| name.given.is_some() || group.name.given.is_none())
                {
                    group.name = name;
                }
            }
            ToCoordinator::Echo => self.send(vec![rank], ToRank::Echo),
            ToCoordinator::CollectiveWait(world, wait) => {
                self.update(world, |group| group.set_collective_wait(rank, wait))
            }
            ToCoordinator::MessageWait(world, wait) => {
                self.update(world, |group| group.set_message_wait(rank, wait))
            }
            ToCoordinator::SilentPeers(world, wait) => {
                self.update(world, |group| group.set_silent_peers(rank, wait))
            }
            ToCoordinator::MessageCounts(world, counts) => {
                self.update(world, |group| group.set_counts(rank, counts))
            }
            ToCoordinator::Left(world, finished) => self.update(world, |group| group.leave(rank, finished)),
            ToCoordinator::Dropped(world, finished) => {
                self.update(world, |group| group.set_dropped(rank, finished))
            }
            ToCoordinator::Formed(world, members) => self.form(world, members),
            ToCoordinator::NotFormed(id, fault) => self.fail_forming(rank, id, fault),
            ToCoordinator::Broke { world, from, fault } => self.fail_world(world, from, fault, ""),
            ToCoordinator::Failed(Fault::Died { how, .. }) => {
                self.lose(rank, Fault::Died { rank, how });
                self.rank_changed(rank);
            }
            ToCoordinator::Failed(fault) if self.ranks[rank].is_invited => self.lose(rank, fault),
            ToCoordinator::Failed(fault) => self.fail_job(fault),
            ToCoordinator::Admit(timeout) => self.ask_to_admit(rank, timeout),
            ToCoordinator::Shrink(timeout) => {
                self.ranks[rank].timeout = Some(timeout);
                self.shrink(rank);
                self.rank_changed(rank);
            }
            ToCoordinator::Interrupted { generation, fault } => self.interrupt(generation, fault),
            ToCoordinator::Unreachable(peers) => self.set_unreachable(rank, peers),
            ToCoordinator::Goodbye => {
                self.ranks[rank].said_goodbye = true;
                self.rank_changed(rank);
            }
        }
    }

    pub fn disconnected(&mut self, rank: usize) {
        self.ranks[rank].connected = false;
        self.rank_changed(rank);
    }

    /// The launcher saw a rank's process end.
    pub fn ended(&mut self, rank: usize, ending: Ending) {
        if let Some(presence) = self.ranks.get_mut(rank) {
            presence.ending.get_or_insert(ending);
            self.rank_changed(rank);
        }
    }

    /// Rank 0 is shutting the coordinator down. Gives the verdicts that could be needed later.
    pub fn close(&mut self) {
        self.review();
        let ended = self.groups.iter().filter_map(|(world, group)| {
            let (from, fault) = group.first_impossible_call()?;
            Some((group.members().to_vec(), ToRank::Ended { world: world.id, from, fault }))
        });
        for (members, message) in Vec::from_iter(ended) {
            self.send(members, message);
        }
        self.send(self.listening(), ToRank::Closing);
    }

    pub fn tick(&mut self, elapsed: Duration) {
        let suspended = self.count_silence(elapsed);
        for presence in self.ranks.values_mut() {
            presence.age(elapsed);
        }
        let elapsed = if suspended { Duration::ZERO } else { elapsed };
        for group in self.groups.values_mut() {
            group.age(elapsed);
        }
        self.age_link_check(elapsed);
        self.wait_for_late_joiners(elapsed);
        self.wait_for_admission(elapsed);
        self.review();
        self.inquire(elapsed);
        if let Some(everyone) = self.all_blocked() {
            self.fail_job(Fault::Deadlock(everyone));
        }
    }

    /// Every rank's wait, if all have waited for `deadlock_after`.
    fn all_blocked(&self) -> Option<Vec<Blocked>> {
        let limit = self.rules.deadlock_after?;
        let mut waits = Map::default();
        for group in self.groups.values() {
            for (rank, wait) in group.waits() {
                if wait.awaited_by != AwaitedBy::Nobody && wait.waited >= limit {
                    waits.insert(rank, (wait, &group.name));
                }
            }
        }
        let any_subgroup = waits.values().any(|(_, name)| name.origin.is_some());
        let blocked = |rank| {
            let &(wait, name) = waits.get(&rank)?;
            Some(Blocked { world: any_subgroup.then(|| name.clone()), ..wait.blocked(rank, wait.on.clone()) })
        };
        let members = self.ranks.those(|presence| presence.is_listening() && !presence.is_invited);
        let everyone: Vec<Blocked> = members.into_iter().map(blocked).collect::<Option<_>>()?;
        (!everyone.is_empty()).then_some(everyone)
    }

    /// Sends heartbeats, and declares silent ranks lost. Returns whether the job is suspended.
    fn count_silence(&mut self, elapsed: Duration) -> bool {
        let Some(limit) = self.rules.dead_after else { return false };
        let interval = Self::beat_interval(limit);
        let listening = self.listening();
        self.since_beat += elapsed;
        if self.since_beat >= interval {
            self.since_beat = Duration::ZERO;
            self.beat(listening.clone());
        }
        // When all fall silent together the job has been suspended, and nobody is kept waiting.
        if listening.len() > 1
            && listening.iter().all(|&rank| self.ranks[rank].silence > 2 * interval + elapsed)
        {
            return true;
        }
        for rank in listening {
            self.ranks[rank].silence += elapsed;
            // The silence may have begun as late as the first beat that went unanswered.
            if self.ranks[rank].silence > limit.saturating_add(interval) {
                self.lose(rank, Fault::Died { rank, how: Death::Silent(limit) });
                self.notify(Notice::Silent(rank));
            }
        }
        false
    }

    /// A death, and the last arrival at `init` or `shrink`, take effect at once. The rest may wait for a tick.
    fn rank_changed(&mut self, rank: usize) {
        self.snapshots.forget(rank);
        let was_last = self.absent.len() == 1 && self.absent.contains(&rank);
        self.check_rank(rank);
        if self.throttle.is_due(self.rules.size) || was_last && self.absent.is_empty() {
            self.review();
        }
    }

    /// Looks at every rank and every world.
    fn review(&mut self) {
        for rank in self.ranks.those(|presence| !presence.lost) {
            self.check_rank(rank);
        }
        self.check_only_stuck_are_left();
        if self.conclude_link_check() {
            self.try_new_membership();
        }
        for world in Vec::from_iter(self.groups.keys().copied()) {
            self.judge(world);
        }
        self.review_admission();
    }

    /// Fails the job if the end of `rank` does that by itself.
    fn check_rank(&mut self, rank: usize) {
        let (starting, elastic) = (self.generation == 0, self.rules.min_ranks.is_some());
        let liveness = self.liveness(rank);
        if liveness != Liveness::Alive || self.ranks[rank].joining {
            self.absent.remove(&rank);
        }
        match liveness {
            // A program that never calls `init` concerns only the launcher.
            _ if !self.anyone_joined => {}
            Liveness::Dead(ending) => self.lose(rank, Fault::Died { rank, how: Death::Ended(ending) }),
            Liveness::Vanished if starting || elastic => {
                self.lose(rank, Fault::Died { rank, how: Death::Vanished })
            }
            Liveness::Exited if starting && !elastic && !self.ranks[rank].is_invited => {
                self.fail_job(Fault::Left { ranks: vec![rank], after: 0 })
            }
            _ => {}
        }
    }

    /// Applies a report to its world.
    fn update(&mut self, world: WorldKey, change: impl FnOnce(&mut Group)) {
        let Some(group) = self.groups.get_mut(&world) else { return };
        change(group);
        if group.note_report() {
            self.judge(world);
        }
    }

    fn judge(&mut self, world: WorldKey) {
        let Some(group) = self.groups.get_mut(&world) else { return };
        let findings = group.judge(&self.ranks, self.rules.supervised);
        if findings.is_empty() && group.all_have_left() {
            self.groups.remove(&world);
        }
        for finding in findings {
            match finding {
                Finding::Lost(rank) => self.lose(rank, Fault::Died { rank, how: Death::Vanished }),
                Finding::Broken { from, mut fault, during } => {
                    self.locate(world, &mut fault);
                    self.fail_world(world, from, fault, &during);
                }
                Finding::Slow { mut fault, during, waiting } => {
                    self.locate(world, &mut fault);
                    self.warn(waiting, self.describe_in(world, &fault, &during));
                }
            }
        }
    }

    /// Whether no loss has broken the worlds of this one's generation.
    fn may_be_whole(&self, world: WorldId) -> bool {
        !self.failed && (self.whole_since..=self.generation).contains(&world.generation)
    }

    fn form(&mut self, world: WorldKey, members: Vec<usize>) {
        let is_new = self.may_be_whole(world.id) && !self.groups.contains_key(&world);
        let is_known = |&member: &usize| self.ranks.get(member).is_some_and(|presence| !presence.is_invited);
        if !is_new || members.len() > self.members.len() || !members.iter().all(is_known) {
            return;
        }
        self.groups.insert(world, Group::new(members.clone()));
        for rank in members {
            if let Some(failures) = self.not_formed.get_mut(&rank)
                && let Some(at) = failures.iter().position(|(id, _)| *id == world.id)
                && let Some((_, fault)) = failures.remove(at)
            {
                self.fail_without(rank, world, fault);
            }
        }
    }

    /// `rank` will never join its world of this `id`.
    fn fail_forming(&mut self, rank: usize, id: WorldId, fault: Fault) {
        let formed = self
            .groups
            .iter_from(WorldKey { id, first: 0 })
            .take_while(|(world, _)| world.id == id)
            .find(|(_, group)| group.members().contains(&rank));
        if let Some((&world, _)) = formed {
            self.fail_without(rank, world, fault);
        } else if self.may_be_whole(id) {
            let failures = self.not_formed.get_or_default(rank);
            if failures.len() == MAX_NOT_FORMED {
                failures.pop_front();
            }
            failures.push_back((id, fault));
        }
    }

    /// Breaks `world`, and counts `rank` as having left, so that the world is forgotten when the others have.
    fn fail_without(&mut self, rank: usize, world: WorldKey, fault: Fault) {
        self.fail_world(world, 0, fault, "");
        self.update(world, |group| group.leave(rank, 0));
    }
}
