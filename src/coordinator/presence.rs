//! What the coordinator knows of one rank's process.

use std::{
    ops::{Index, IndexMut},
    time::Duration,
};

use super::work::step;
use crate::job::{fault::Ending, numbered::Numbered};

/// A process's last messages and the launcher's news of its end race each other. Whichever comes
/// first waits this long for the other, which may never come: a forked child keeps the connection
/// open, and a wrapper script outlives the rank.
const RACE: Duration = Duration::from_millis(300);
/// A rank's failed links are forgotten after this long with none.
const CALM: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub(super) struct Presence {
    /// The rank's own limit on waiting for a membership, once it has joined.
    pub timeout: Option<Duration>,
    pub connected: bool,
    /// It waits in `init` or `shrink` for the next membership.
    pub joining: bool,
    /// It is a newcomer that has not been admitted.
    pub is_invited: bool,
    /// How long such a one has taken to call `init`.
    pub starting_for: Duration,
    pub said_goodbye: bool,
    pub ending: Option<Ending>,
    /// It has been declared dead, and its reports are ignored.
    pub lost: bool,
    pub silence: Duration,
    /// The time since the first sign of its end.
    pub since_end: Duration,
    pub lateness: Lateness,
    pub link_failures: LinkFailures,
}

/// How many links of one rank have failed lately.
#[derive(Clone, Debug, Default)]
pub(super) struct LinkFailures {
    pub count: u32,
    since_last: Duration,
}

impl LinkFailures {
    fn age(&mut self, elapsed: Duration) {
        self.since_last = self.since_last.saturating_add(elapsed);
    }

    pub fn add(&mut self) {
        let earlier = if self.since_last < CALM { self.count } else { 0 };
        *self = Self { count: earlier + 1, since_last: Duration::ZERO };
    }
}

/// Whether a rank has kept others waiting, and has reported no call since.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Lateness {
    #[default]
    OnTime,
    /// A timeout has blamed it, while it was in no call.
    TimedOut,
    /// And a rank has called `shrink` for that reason.
    GivenUp,
}

/// Every rank's, by its number in the job. A newcomer that has been forgotten counts as lost.
pub(super) struct Presences {
    known: Numbered<Presence>,
    forgotten: Presence,
}

impl Presences {
    pub fn new(size: usize) -> Self {
        let forgotten = Presence { lost: true, ..Presence::default() };
        Self { known: (0..size).map(|_| Presence::default()).collect(), forgotten }
    }

    pub fn invite(&mut self, rank: usize) {
        self.known.insert(rank, Presence { is_invited: true, ..Presence::default() });
    }

    pub fn forget(&mut self, rank: usize) {
        self.known.remove(rank);
    }

    pub fn get(&self, rank: usize) -> Option<&Presence> {
        self.known.get(rank)
    }

    pub fn get_mut(&mut self, rank: usize) -> Option<&mut Presence> {
        self.known.get_mut(rank)
    }

    pub fn values(&self) -> impl Iterator<Item = &Presence> {
        self.known.values()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Presence> {
        self.known.values_mut()
    }

    /// The ranks that pass `test`, ascending.
    pub fn those(&self, test: impl Fn(&Presence) -> bool) -> Vec<usize> {
        self.known.those(test)
    }
}

impl Index<usize> for Presences {
    type Output = Presence;

    fn index(&self, rank: usize) -> &Presence {
        self.known.get(rank).unwrap_or(&self.forgotten)
    }
}

impl IndexMut<usize> for Presences {
    fn index_mut(&mut self, rank: usize) -> &mut Presence {
        self.known.get_mut(rank).unwrap_or(&mut self.forgotten)
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Liveness {
    /// Running, or at least not known to be otherwise.
    Alive,
    /// It said goodbye, or exited with status 0.
    Exited,
    /// It hung up with no goodbye and no status. That is a fault only if somebody still needs it.
    Vanished,
    /// It has failed, and is about to be declared lost.
    Dead(Ending),
    Lost,
}

impl Presence {
    pub fn join(&mut self, timeout: Duration) {
        self.timeout = Some(timeout);
        (self.connected, self.joining) = (true, true);
    }

    pub fn is_listening(&self) -> bool {
        step();
        self.connected && !self.said_goodbye && !self.lost && self.ending.is_none()
    }

    pub fn age(&mut self, elapsed: Duration) {
        self.link_failures.age(elapsed);
        if self.ending.is_some() || self.has_hung_up() {
            self.since_end += elapsed;
        }
    }

    fn has_hung_up(&self) -> bool {
        self.timeout.is_some() && !self.connected
    }

    pub fn liveness(&self, supervised: bool) -> Liveness {
        step();
        let race_is_over = self.since_end >= RACE;
        match &self.ending {
            _ if self.lost => Liveness::Lost,
            _ if self.said_goodbye => Liveness::Exited,
            Some(Ending::Status(_) | Ending::Signal(_)) if self.connected && !race_is_over => Liveness::Alive,
            Some(Ending::Status(0)) => Liveness::Exited,
            Some(ending) => Liveness::Dead(ending.clone()),
            None if self.has_hung_up() && (race_is_over || !supervised) => Liveness::Vanished,
            None => Liveness::Alive,
        }
    }
}
