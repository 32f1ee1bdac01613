//! What the coordinator knows of one world.

use std::{collections::BTreeMap, mem::take, time::Duration};

use super::{
    collectives::{CollectiveWaits, first_impossible_call},
    messages::MessageWaits,
    presence::Presences,
    protocol::{AwaitedBy, MessageCounts, MessageWait, Wait},
    stall::{Finding, Members},
    work::Throttle,
};
use crate::job::{WorldName, fault::Fault};

pub(super) struct Group {
    /// As a member last gave it.
    pub name: WorldName,
    members: Vec<usize>,
    collectives: CollectiveWaits,
    messages: MessageWaits,
    /// Who has closed the world, and after how many collectives.
    left: BTreeMap<usize, u64>,
    /// The same for those that have dropped it while they had started calls.
    dropped: BTreeMap<usize, u64>,
    /// The first call that a verdict has broken. Ranks may still be in an earlier one.
    broken_from: u64,
    /// Whether a report has come since the world was last judged.
    changed: bool,
    throttle: Throttle,
}

impl Group {
    pub fn new(members: Vec<usize>) -> Self {
        let (name, collectives, messages, left, dropped, throttle) = Default::default();
        Self {
            name,
            members,
            collectives,
            messages,
            left,
            dropped,
            broken_from: u64::MAX,
            changed: false,
            throttle,
        }
    }

    pub fn members(&self) -> &[usize] {
        &self.members
    }

    pub fn all_have_left(&self) -> bool {
        self.left.len() >= self.members.len()
    }

    /// Whether no verdict has broken it.
    pub fn is_whole(&self) -> bool {
        self.broken_from == u64::MAX
    }

    /// The counts of `rank`, if it has left.
    pub fn final_counts(&self, rank: usize) -> Option<&MessageCounts> {
        static NONE: MessageCounts = MessageCounts { sent: BTreeMap::new(), read: BTreeMap::new() };
        self.left.contains_key(&rank).then(|| self.messages.counts.get(&rank).unwrap_or(&NONE))
    }

    pub fn first_impossible_call(&self) -> Option<(u64, Fault)> {
        first_impossible_call(&self.members, &self.left)
    }

    /// The waits that no verdict has ended.
    pub fn waits(&self) -> impl Iterator<Item = (usize, &Wait)> {
        let collectives =
            self.collectives.waits.iter().filter(|(_, wait)| wait.call.number < self.broken_from);
        let messages = self.messages.waits.iter().map(|(rank, (wait, _))| (rank, wait));
        let messages = messages.filter(|(_, wait)| self.is_whole() && wait.awaited_by != AwaitedBy::Nobody);
        collectives.chain(messages).map(|(&rank, wait)| (rank, wait))
    }

    pub fn set_collective_wait(&mut self, rank: usize, wait: Option<Wait>) {
        match wait {
            Some(wait) => self.collectives.waits.insert(rank, wait),
            None => self.collectives.waits.remove(&rank),
        };
    }

    pub fn set_message_wait(&mut self, rank: usize, wait: Option<(Wait, MessageWait)>) {
        self.messages.set(rank, wait);
    }

    pub fn set_silent_peers(&mut self, rank: usize, wait: Option<(Wait, MessageWait)>) {
        self.messages.set_silent_peers(rank, wait);
    }

    pub fn set_counts(&mut self, rank: usize, counts: MessageCounts) {
        self.messages.counts.insert(rank, counts);
    }

    pub fn leave(&mut self, rank: usize, finished: u64) {
        self.collectives.waits.remove(&rank);
        self.left.insert(rank, finished);
    }

    pub fn set_dropped(&mut self, rank: usize, finished: u64) {
        self.dropped.insert(rank, finished);
    }

    /// The departure behind `fault`, if that is a deadlock with the started calls of a rank that has dropped the world.
    pub fn departure_behind(&self, fault: &Fault) -> Option<Fault> {
        let Fault::Deadlock(cycle) = fault else { return None };
        let (&rank, &after) = cycle.iter().find_map(|blocked| self.dropped.get_key_value(&blocked.rank))?;
        Some(Fault::Left { ranks: vec![rank], after })
    }

    /// Notes that a report has come, and returns whether to judge the world now rather than at the next tick.
    pub fn note_report(&mut self) -> bool {
        self.changed = true;
        self.throttle.is_due(self.members.len())
    }

    /// Breaks the world from collective number `from` on. Returns whether that is news.
    pub fn break_from(&mut self, from: u64) -> bool {
        let is_news = from < self.broken_from;
        self.broken_from = self.broken_from.min(from);
        is_news
    }

    pub fn age(&mut self, elapsed: Duration) {
        let messages = self.messages.waits.values_mut().chain(self.messages.silent_peers.values_mut());
        let messages = messages.map(|(wait, _)| wait);
        for wait in self.collectives.waits.values_mut().chain(messages) {
            wait.waited = wait.waited.saturating_add(elapsed);
        }
    }

    pub fn judge(&mut self, presence: &Presences, supervised: bool) -> Vec<Finding> {
        // A process can end before it has withdrawn a wait.
        self.collectives.waits.retain(|rank| presence[rank].is_listening());
        self.messages.waits.retain(|rank| presence[rank].is_listening());
        self.messages.silent_peers.retain(|rank| presence[rank].is_listening());
        if self.collectives.waits.is_empty()
            && self.messages.waits.is_empty()
            && self.messages.silent_peers.is_empty()
        {
            return Vec::new();
        }
        let members = Members::new(&self.members, &self.left, presence, supervised);
        match self.collectives.judge(&members, self.broken_from) {
            Some(finding) => vec![finding],
            None if self.is_whole() => {
                self.messages.judge(&members, &self.collectives.waits, take(&mut self.changed))
            }
            None => Vec::new(),
        }
    }
}
