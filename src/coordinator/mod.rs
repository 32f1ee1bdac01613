//! The meeting point: admits ranks, counts their heartbeats, and decides who is at fault.
//!
//! It is a state machine with no I/O and no clock. Its [host](super::host) feeds it events and ticks and
//! carries out its [`Action`]s. Time is the sum of ticks, so a suspended job does not age.

use std::{collections::BTreeMap, time::Duration};

use self::{
    group::Group,
    presence::{Presence, Standing},
    protocol::{AwaitedBy, ToCoordinator, ToRank},
};
use crate::{
    error::Details,
    job::{
        WARN_AFTER, WorldKey,
        fault::{Blocked, Death, Ending, Fault},
        peers::{PeerTable, RankNames},
    },
    store::Failure,
};

mod group;
mod membership;
mod messages;
mod observers;
mod presence;
pub(crate) mod protocol;
pub(crate) mod server;
#[cfg(test)]
mod tests;

pub(crate) use membership::NOT_ELASTIC;

#[derive(Clone, Debug)]
pub(crate) struct Rules {
    pub size: usize,
    pub dead_after: Option<Duration>,
    /// Whether a launcher reports how each rank's process ends.
    pub supervised: bool,
    /// When every rank has waited this long, in whichever worlds, it is a deadlock. That is wrong of a
    /// rank that has other threads at work, so only the test kit sets it.
    pub deadlock_after: Option<Duration>,
    /// The fewest ranks with which the job goes on, if it may lose any.
    pub min_ranks: Option<usize>,
}

impl Rules {
    pub fn supervised(size: usize, dead_after: Option<Duration>) -> Self {
        Self { size, dead_after, supervised: true, deadlock_after: None, min_ranks: None }
    }
}

/// For whoever hosts the meeting point.
#[derive(Debug)]
pub(crate) enum Notice {
    Warning(String),
    Verdict {
        message: String,
        culprits: Vec<usize>,
    },
    /// This rank has been declared lost while its process may live, and should be ended.
    Silent(usize),
    /// The job goes on with these ranks.
    Shrunk(Vec<usize>),
}

#[derive(Debug)]
pub(crate) enum Action {
    Send(Vec<usize>, ToRank),
    Notify(Notice),
}

pub(crate) struct Coordinator {
    rules: Rules,
    ranks: Vec<Presence>,
    peer_table: PeerTable,
    /// 0 until all have joined.
    generation: u32,
    members: Vec<usize>,
    /// How long the first rank to ask for the next membership has waited for the last.
    gathering: Duration,
    /// Why there will be no further membership.
    refusal: Option<Details>,
    /// Whether every world is broken.
    failed: bool,
    groups: BTreeMap<WorldKey, Group>,
    since_beat: Duration,
    actions: Vec<Action>,
}

impl Coordinator {
    pub fn new(rules: Rules) -> Self {
        Self {
            ranks: vec![Presence::default(); rules.size],
            peer_table: PeerTable(vec![None; rules.size]),
            members: (0..rules.size).collect(),
            rules,
            generation: 0,
            gathering: Duration::ZERO,
            refusal: None,
            failed: false,
            groups: BTreeMap::new(),
            since_beat: Duration::ZERO,
            actions: Vec::new(),
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Whether there is nothing left to serve.
    pub fn is_over(&self) -> bool {
        self.failed || self.refusal.is_some() || !self.ranks.iter().any(Presence::is_listening)
    }

    /// What a wait in the store comes to, if it is for a rank that has ended.
    pub fn store_failure(&self, rank: usize) -> Option<Failure> {
        let presence = &self.ranks[rank];
        match presence.standing(self.rules.supervised) {
            Standing::Alive => None,
            Standing::Gone => Some(Failure::Left(rank)),
            _ => Some(Failure::Died(rank, presence.ending.clone().map_or(Death::Vanished, Death::Ended))),
        }
    }

    /// A message from a rank that was admitted.
    pub fn receive(&mut self, rank: usize, report: ToCoordinator) {
        if self.ranks[rank].lost && !matches!(report, ToCoordinator::Shrink) {
            return;
        }
        self.ranks[rank].silence = Duration::ZERO;
        match report {
            ToCoordinator::Beat | ToCoordinator::Stats(..) => {}
            ToCoordinator::Echo => self.actions.push(Action::Send(vec![rank], ToRank::Echo)),
            ToCoordinator::CollectiveWait(world, wait) => self.update(world, |group| group.wait(rank, wait)),
            ToCoordinator::MessageWait(world, wait) => {
                self.update(world, |group| group.mail.wait(rank, wait))
            }
            ToCoordinator::MessageCounts(world, counts) => self.update(world, |group| {
                group.mail.counts.insert(rank, counts);
            }),
            ToCoordinator::NotFormed(id, fault) => {
                for world in Vec::from_iter(self.groups.keys().copied().filter(|world| world.id == id)) {
                    if self.groups[&world].members().contains(&rank) {
                        self.update(world, |group| group.confess(0, fault.clone()));
                    }
                }
            }
            ToCoordinator::Formed(world, members) => {
                let plausible = members.len() <= self.rules.size
                    && members.iter().all(|&member| member < self.rules.size);
                if plausible && !self.failed && world.id.generation == self.generation {
                    self.groups.entry(world).or_insert_with(|| Group::new(members));
                }
            }
            ToCoordinator::Broke { world, from, fault } => {
                self.update(world, |group| group.confess(from, fault))
            }
            ToCoordinator::Left(world, finished) => self.update(world, |group| group.leave(rank, finished)),
            ToCoordinator::Shrink => self.shrink(rank),
            ToCoordinator::Failed(Fault::Died { how, .. }) => {
                self.lose(rank, how);
                self.review();
            }
            ToCoordinator::Failed(fault) => self.fail(fault),
            ToCoordinator::Goodbye => {
                self.ranks[rank].said_goodbye = true;
                self.review();
            }
        }
    }

    pub fn disconnected(&mut self, rank: usize) {
        self.ranks[rank].connected = false;
        self.review();
    }

    /// The launcher saw a rank's process end.
    pub fn ended(&mut self, rank: usize, ending: Ending) {
        if let Some(presence) = self.ranks.get_mut(rank) {
            presence.ending.get_or_insert(ending);
            self.review();
        }
    }

    /// Rank 0 is taking the meeting point away. Gives the verdicts that could be needed later.
    pub fn close(&mut self) {
        for (world, group) in &self.groups {
            if let Some((from, fault)) = group.first_impossible_call() {
                self.actions.push(Action::Send(
                    group.members().to_vec(),
                    ToRank::Ended { world: world.id, from, fault },
                ));
            }
        }
        self.actions.push(Action::Send(self.listening(), ToRank::Closing));
    }

    pub fn tick(&mut self, elapsed: Duration) {
        let suspended = self.count_silence(elapsed);
        self.ranks.iter_mut().for_each(|presence| presence.age(elapsed));
        let elapsed = if suspended { Duration::ZERO } else { elapsed };
        self.groups.values_mut().for_each(|group| group.age(elapsed));
        self.wait_for_latecomers(elapsed);
        self.review();
        if let Some(everyone) = self.stalemate() {
            self.fail(Fault::Deadlock(everyone));
        }
    }

    fn stalemate(&self) -> Option<Vec<Blocked>> {
        let limit = self.rules.deadlock_after?;
        let waits = self
            .groups
            .values()
            .flat_map(Group::all_waits)
            .filter(|(_, wait)| wait.awaited_by != AwaitedBy::Nobody);
        let waits = BTreeMap::from_iter(waits.filter(|(_, wait)| wait.waited >= limit));
        let blocked = |rank| waits.get(&rank).map(|wait| wait.blocked(rank, wait.on.clone()));
        self.listening()
            .into_iter()
            .map(blocked)
            .collect::<Option<Vec<_>>>()
            .filter(|everyone| !everyone.is_empty())
    }

    /// Returns whether the job is suspended.
    fn count_silence(&mut self, elapsed: Duration) -> bool {
        let Some(limit) = self.rules.dead_after else { return false };
        let interval = (limit / 5).min(Duration::from_secs(1));
        let listening = self.listening();
        self.since_beat += elapsed;
        if self.since_beat >= interval {
            self.since_beat = Duration::ZERO;
            self.beat(listening.clone());
        }
        // When all fall silent together the job has been suspended, and nobody is kept waiting.
        let suspended = listening.len() > 1
            && listening.iter().all(|&rank| self.ranks[rank].silence > 2 * interval + elapsed);
        for rank in listening.into_iter().filter(|_| !suspended) {
            self.ranks[rank].silence += elapsed;
            // The silence may have begun as late as the first beat that went unanswered.
            if self.ranks[rank].silence > limit.saturating_add(interval) {
                self.lose(rank, Death::Silent(limit));
                self.actions.push(Action::Notify(Notice::Silent(rank)));
            }
        }
        suspended
    }

    fn beat(&mut self, ranks: Vec<usize>) {
        self.actions.push(Action::Send(ranks, ToRank::Beat(self.rules.dead_after.unwrap_or(Duration::MAX))));
    }

    /// Draws whatever follows from the standing of the ranks.
    fn review(&mut self) {
        let gathering = self.generation == 0;
        let anyone_joined = self.peer_table.0.iter().any(Option::is_some);
        for rank in 0..self.rules.size {
            match self.ranks[rank].standing(self.rules.supervised) {
                // A program that never calls `init` is the launcher's business alone.
                _ if !anyone_joined => {}
                Standing::Dead(ending) => self.lose(rank, Death::Ended(ending)),
                Standing::Vanished if gathering || self.rules.min_ranks.is_some() => {
                    self.lose(rank, Death::Vanished)
                }
                Standing::Gone if gathering && self.rules.min_ranks.is_none() => {
                    self.fail(Fault::Left { ranks: vec![rank], after: 0 })
                }
                _ => {}
            }
        }
        self.regroup();
        for world in Vec::from_iter(self.groups.keys().copied()) {
            self.update(world, |_| {});
        }
    }

    /// Changes what is known of a world, then judges it.
    fn update(&mut self, world: WorldKey, change: impl FnOnce(&mut Group)) {
        let Some(group) = self.groups.get_mut(&world) else { return };
        change(group);
        match group.judge(&self.ranks, self.rules.supervised) {
            None if group.is_deserted() => drop(self.groups.remove(&world)),
            None => {}
            Some(group::Finding::Lost(rank)) => self.lose(rank, Death::Vanished),
            Some(group::Finding::Slow { fault, during, waiting }) => {
                let warning = fault
                    .describe(RankNames { peer_table: &self.peer_table, members: group.members() }, &during);
                self.warn(waiting, warning);
            }
            // Two ranks that cannot reach each other cannot be in one world, and either may be the cause.
            Some(group::Finding::Broken {
                fault: fault @ Fault::LinkDown { ends: [_, higher], .. }, ..
            }) if self.rules.min_ranks.is_some() => {
                self.fail(fault);
                self.ranks[higher].lost = true;
                self.actions.push(Action::Notify(Notice::Silent(higher)));
            }
            Some(group::Finding::Broken { from, fault, during }) => {
                let members = group.members().to_vec();
                let message =
                    fault.describe(RankNames { peer_table: &self.peer_table, members: &members }, &during);
                self.announce(&fault, message);
                self.actions.push(Action::Send(members, ToRank::Broken { world: world.id, from, fault }));
            }
        }
    }

    fn lose(&mut self, rank: usize, how: Death) {
        self.fail(Fault::Died { rank, how });
        self.ranks[rank].lost = true;
    }

    /// Breaks every world, or the start of the job. Only the first cause counts.
    fn fail(&mut self, fault: Fault) {
        if self.generation == 0 {
            if !self.may_survive(&fault) {
                self.refuse(self.describe(&fault, "init"));
            }
            return;
        }
        let fatal =
            (self.rules.min_ranks.is_some() && !self.may_survive(&fault)).then(|| self.describe(&fault, ""));
        if !std::mem::replace(&mut self.failed, true) {
            let during = self.groups.values().find_map(Group::current_call).unwrap_or_default();
            let message = self.describe(&fault, &during).message;
            self.groups.clear();
            self.announce(&fault, message);
            self.actions.push(Action::Send(self.listening(), ToRank::Failed(fault)));
        }
        fatal.into_iter().for_each(|refusal| self.refuse(refusal));
    }

    fn announce(&mut self, fault: &Fault, message: String) {
        self.actions.push(Action::Notify(match self.may_survive(fault) {
            true => Notice::Warning(message),
            false => Notice::Verdict { message, culprits: fault.culprits() },
        }));
    }

    fn refuse(&mut self, refusal: Details) {
        if self.refusal.is_none() {
            let verdict =
                Notice::Verdict { message: refusal.message.clone(), culprits: refusal.ranks.clone() };
            self.actions.push(Action::Notify(verdict));
            self.actions.push(Action::Send(self.listening(), ToRank::Refused(refusal.clone())));
            self.refusal = Some(refusal);
        }
    }

    fn warn(&mut self, ranks: Vec<usize>, warning: String) {
        self.actions.push(Action::Send(ranks, ToRank::Warning(warning.clone())));
        self.actions.push(Action::Notify(Notice::Warning(warning)));
    }

    fn describe(&self, fault: &Fault, during: &str) -> Details {
        fault.details(
            RankNames { peer_table: &self.peer_table, members: &Vec::from_iter(0..self.rules.size) },
            during,
        )
    }

    fn listening(&self) -> Vec<usize> {
        (0..self.rules.size).filter(|&rank| self.ranks[rank].is_listening()).collect()
    }
}
