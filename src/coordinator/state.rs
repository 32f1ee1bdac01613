//! The coordinator's state, and how it announces a verdict.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use super::{
    group::Group,
    presence::{Liveness, Presence, Presences},
    protocol::ToRank,
    snapshots::Snapshots,
    work::Throttle,
};
use crate::{
    ErrorKind,
    error::Details,
    job::{
        WorldId, WorldKey,
        fault::{Death, Fault},
        numbered::Numbered,
        peers::{PeerTable, RankNames},
    },
    ordered::Map,
    store::Failure,
};

#[derive(Clone, Debug)]
pub(crate) struct Rules {
    pub size: usize,
    pub dead_after: Option<Duration>,
    /// Whether a launcher reports how each rank's process ends.
    pub supervised: bool,
    /// When every rank has waited this long, in whichever worlds, it is a deadlock. That does not hold for a
    /// rank that has other threads at work, so only the test kit sets it.
    pub deadlock_after: Option<Duration>,
    /// The fewest ranks with which the job goes on, if it may lose any.
    pub min_ranks: Option<usize>,
    /// The job's id, if a process may come with that of another: under `--nnodes` all attempts share a secret.
    pub job: Option<String>,
}

impl Rules {
    pub fn supervised(size: usize, dead_after: Option<Duration>) -> Self {
        Self { size, dead_after, supervised: true, deadlock_after: None, min_ranks: None, job: None }
    }
}

/// For whoever hosts the coordinator.
#[derive(Debug)]
pub(crate) enum Notice {
    Warning(String),
    /// The job cannot go on, or the world from `init` is broken for good. A subgroup's error gives no verdict on the
    /// job, since the program may handle it.
    Verdict {
        message: String,
        culprits: Vec<usize>,
        kind: ErrorKind,
    },
    /// These ranks left a world, a subgroup too, while others needed them.
    Left(Vec<usize>),
    /// This rank's heartbeat is overdue. If a debugger has its process, say so with [`Coordinator::excuse`].
    Overdue {
        rank: usize,
        pid: u32,
    },
    /// This rank has been declared lost while its process may live, and should be ended.
    Silent(usize),
    /// Follows a verdict: the ranks that are left have timed out, so they will not end by themselves.
    OnlyStuckLeft,
    /// The job goes on with these ranks.
    Shrunk(Vec<usize>),
    /// This newcomer has come to wait in `init`.
    Waiting(usize),
    /// These newcomers have been admitted.
    Grown(Vec<usize>),
}

#[derive(Debug)]
pub(crate) enum Action {
    Send(Vec<usize>, ToRank),
    Notify(Notice),
}

#[derive(Default)]
pub(super) struct Admission {
    /// The newcomers that are in `init`, each with how long it has been.
    pub waiting: Map<usize, Duration>,
    /// Whether the ranks were last told that one of them can be admitted.
    pub announced: bool,
    /// The members that wait in `admit`, and how long the first has.
    pub asked: BTreeSet<usize>,
    pub asked_for: Duration,
}

/// Where the two ends of a failed link are in finding out whom they can reach.
pub(super) struct LinkCheck {
    /// The lower first.
    pub ends: [usize; 2],
    /// The ranks that each cannot reach, once it has said.
    pub unreachable: [Option<Vec<usize>>; 2],
    pub waited: Duration,
}

pub(crate) struct Coordinator {
    pub(super) rules: Rules,
    pub(super) ranks: Presences,
    pub(super) peer_table: PeerTable,
    /// 0 until all have joined.
    pub(super) generation: u32,
    /// The first generation whose subgroups may still be whole: that of `init`, or of the latest `shrink`.
    pub(super) whole_since: u32,
    /// In the order of their ranks, which is not that of their numbers once newcomers are among them.
    pub(super) members: Vec<usize>,
    pub(super) admission: Admission,
    /// The live members that have yet to ask for the next membership, while one is due.
    pub(super) absent: BTreeSet<usize>,
    /// How long the first rank to ask for the next membership has waited for the last.
    pub(super) joining_for: Duration,
    /// Whether any rank has called `init`.
    pub(super) anyone_joined: bool,
    /// The first rank to join, and whether it encrypts its links.
    pub(super) encryption: Option<(usize, bool)>,
    /// Why there will be no further membership.
    pub(super) refusal: Option<Details>,
    /// Whether every world is broken.
    pub(super) failed: bool,
    pub(super) groups: Map<WorldKey, Group>,
    /// By rank, oldest first: the worlds that it has failed to join, and that no other member has formed yet.
    pub(super) not_formed: Map<usize, VecDeque<(WorldId, Fault)>>,
    pub(super) snapshots: Snapshots,
    pub(super) link_check: Option<LinkCheck>,
    /// The latest that an elastic job may survive.
    pub(super) last_timeout: Option<Details>,
    pub(super) since_beat: Duration,
    pub(super) throttle: Throttle,
    actions: Vec<Action>,
}

impl Coordinator {
    pub fn new(rules: Rules) -> Self {
        Self {
            ranks: Presences::new(rules.size),
            peer_table: PeerTable(Numbered::empty(rules.size)),
            members: (0..rules.size).collect(),
            absent: (0..rules.size).collect(),
            rules,
            generation: 0,
            whole_since: 0,
            admission: Admission::default(),
            joining_for: Duration::ZERO,
            anyone_joined: false,
            encryption: None,
            refusal: None,
            failed: false,
            groups: Map::default(),
            not_formed: Map::default(),
            snapshots: Snapshots::default(),
            link_check: None,
            last_timeout: None,
            since_beat: Duration::ZERO,
            throttle: Throttle::default(),
            actions: Vec::new(),
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Whether there is nothing left to serve.
    pub fn is_over(&self) -> bool {
        self.failed || self.refusal.is_some() || !self.ranks.values().any(Presence::is_listening)
    }

    /// The failure of a wait in the store for `rank`, if that has ended.
    pub fn store_failure(&self, rank: usize) -> Option<Failure> {
        match self.liveness(rank) {
            Liveness::Alive => None,
            Liveness::Exited => Some(Failure::Left(rank)),
            _ => Some(Failure::Died(
                rank,
                self.ranks[rank].ending.clone().map_or(Death::Vanished, Death::Ended),
            )),
        }
    }

    pub(super) fn liveness(&self, rank: usize) -> Liveness {
        self.ranks[rank].liveness(self.rules.supervised)
    }

    pub(super) fn listening(&self) -> Vec<usize> {
        self.ranks.those(Presence::is_listening)
    }

    pub(super) fn survivors(&self) -> Vec<usize> {
        self.members.iter().copied().filter(|&rank| self.liveness(rank) == Liveness::Alive).collect()
    }

    /// Whether the job can go on after `fault`, if the survivors shrink.
    pub(super) fn may_survive(&self, fault: &Fault) -> bool {
        self.rules.min_ranks.is_some() && fault.kind().is_recoverable()
    }

    pub(super) fn send(&mut self, ranks: Vec<usize>, message: ToRank) {
        self.actions.push(Action::Send(ranks, message));
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        self.actions.push(Action::Notify(notice));
    }

    pub(super) fn beat(&mut self, ranks: Vec<usize>) {
        self.send(ranks, ToRank::Beat(self.rules.dead_after.unwrap_or(Duration::MAX)));
    }

    pub(super) fn warn(&mut self, ranks: Vec<usize>, warning: String) {
        self.send(ranks, ToRank::Warning(warning.clone()));
        self.notify(Notice::Warning(warning));
    }

    /// Declares `rank` lost, through `fault`.
    pub(super) fn lose(&mut self, rank: usize, fault: Fault) {
        if self.ranks[rank].is_invited {
            return self.lose_newcomer(rank, &fault);
        }
        self.fail_job(fault);
        self.ranks[rank].lost = true;
        self.absent.remove(&rank);
    }

    /// Breaks one world from collective number `from` on, unless it is broken that far back already.
    pub(super) fn fail_world(&mut self, world: WorldKey, from: u64, fault: Fault, during: &str) {
        let Some(group) = self.groups.get_mut(&world) else { return };
        if !group.break_from(from) {
            return;
        }
        let members = group.members().to_vec();
        let fault =
            group.departure_behind(&fault).filter(|_| self.rules.min_ranks.is_some()).unwrap_or(fault);
        if self.may_survive(&fault) {
            match fault {
                Fault::LinkDown { ends, .. } if ends.iter().all(|end| members.contains(end)) => {
                    return self.check_link(ends, fault);
                }
                _ => self.note_timeout(&fault, during),
            }
        }
        if let Fault::Left { ranks, .. } = &fault {
            self.notify(Notice::Left(ranks.clone()));
        }
        if world.id.number == 0 || self.may_survive(&fault) {
            self.announce(&fault, self.describe_in(world, &fault, during));
        }
        for &rank in &members {
            self.snapshots.forget(rank);
        }
        self.send(members, ToRank::Broken { world: world.id, from, fault });
    }

    /// Breaks every world, or the start of the job. Only the first cause counts.
    pub(super) fn fail_job(&mut self, fault: Fault) {
        if self.generation > 0 && !self.failed {
            self.failed = true;
            let waiting = self.groups.values().flat_map(Group::waits).next();
            let during = waiting.map(|(_, wait)| wait.call.title()).unwrap_or_default();
            self.announce(&fault, self.describe(&fault, &during).message);
            self.send(self.listening(), ToRank::Failed(fault.clone()));
            self.groups.clear();
            self.snapshots = Snapshots::default();
            self.not_formed.clear();
            self.absent = self.survivors().into_iter().collect();
        }
        let membership_is_due = self.generation == 0 || self.rules.min_ranks.is_some();
        if membership_is_due && self.refusal.is_none() && !self.may_survive(&fault) {
            self.refuse(self.describe(&fault, if self.generation == 0 { "init" } else { "" }));
        }
    }

    /// Fails `init` and `shrink` for all, from now on.
    pub(super) fn refuse(&mut self, refusal: Details) {
        if self.refusal.is_none() {
            self.notify(Notice::Verdict {
                message: refusal.message.clone(),
                culprits: refusal.ranks.clone(),
                kind: refusal.kind,
            });
            self.send(self.listening(), ToRank::Refused(refusal.clone()));
            self.refusal = Some(refusal);
        }
    }

    /// Describes `fault` with the job's rank numbers.
    pub(super) fn describe(&self, fault: &Fault, during: &str) -> Details {
        let members = Vec::from_iter(0..self.rules.size);
        fault.details(RankNames { peer_table: &self.peer_table, members: &members }, during)
    }

    /// Describes `fault` as the members of `world` would.
    pub(super) fn describe_in(&self, world: WorldKey, fault: &Fault, during: &str) -> String {
        let group = &self.groups[&world];
        group.name.prefix(
            fault.describe(RankNames { peer_table: &self.peer_table, members: group.members() }, during),
        )
    }

    fn announce(&mut self, fault: &Fault, message: String) {
        self.notify(match self.may_survive(fault) {
            true => Notice::Warning(message),
            false => Notice::Verdict { message, culprits: fault.culprits(), kind: fault.kind() },
        });
    }
}
