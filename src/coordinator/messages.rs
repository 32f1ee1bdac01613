//! Judges ranks that wait for messages.
//!
//! A report can be stale, and a message can be in flight, so no length of time proves that a wait is hopeless.
//! [`MessageCounts`] that agree at both ends of a link do.

use std::collections::BTreeSet;

use super::{
    deadlock::{Edges, cycles},
    protocol::{AwaitedBy, EXIT_GRACE, MessageCounts, MessageWait, Wait},
    stall::{Finding, LINK_GRACE, Members, Stall, diagnose},
    work::step,
};
use crate::{
    job::{WARN_AFTER, fault::Fault},
    ordered::Map,
    text::MAX_LISTED,
};

/// By rank. `needs_call` is sorted.
type Waits = Map<usize, (Wait, MessageWait)>;

#[derive(Default)]
pub(super) struct MessageWaits {
    pub waits: Waits,
    /// These keep no caller waiting, so they are in no deadlock.
    pub silent_peers: Waits,
    pub counts: Map<usize, MessageCounts>,
    /// The ranks that have been warned of their present wait.
    warned: BTreeSet<usize>,
}

impl MessageWaits {
    pub fn set(&mut self, rank: usize, wait: Option<(Wait, MessageWait)>) {
        self.warned.remove(&rank);
        replace(&mut self.waits, rank, wait);
    }

    pub fn set_silent_peers(&mut self, rank: usize, wait: Option<(Wait, MessageWait)>) {
        replace(&mut self.silent_peers, rank, wait);
    }

    /// `changed` says whether any report has come since the last time.
    pub fn judge(
        &mut self,
        members: &Members<'_>,
        collectives: &Map<usize, Wait>,
        changed: bool,
    ) -> Vec<Finding> {
        let stuck = StuckMessages { waits: &self.waits, counts: &self.counts, members, collectives, changed };
        let silent = StuckMessages { waits: &self.silent_peers, changed: false, ..stuck };
        if let Some(finding) = diagnose(&stuck, members, 0).or_else(|| diagnose(&silent, members, 0)) {
            return vec![finding];
        }
        let mut warnings = Vec::new();
        for (rank, wait) in stuck.waits() {
            if wait.awaited_by != AwaitedBy::Nobody && wait.waited >= WARN_AFTER && self.warned.insert(rank) {
                let (fault, during) = (stuck.late(rank, wait), wait.call.title());
                warnings.push(Finding::Slow { fault, during, waiting: vec![rank] });
            }
        }
        warnings
    }
}

fn replace(waits: &mut Waits, rank: usize, wait: Option<(Wait, MessageWait)>) {
    waits.remove(&rank);
    if let Some((wait, mut message)) = wait {
        message.needs_call.sort();
        waits.insert(rank, (wait, message));
    }
}

struct StuckMessages<'a> {
    waits: &'a Waits,
    counts: &'a Map<usize, MessageCounts>,
    members: &'a Members<'a>,
    collectives: &'a Map<usize, Wait>,
    changed: bool,
}

/// A node of the wait-for graph. Ranks in a collective wait for its node, and that for the ranks which have not begun
/// it, so that there is no edge for each pair.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    Rank(usize),
    Collective(u64),
}

impl StuckMessages<'_> {
    fn sent(&self, from: usize, to: usize) -> u64 {
        self.counts.get(&from).and_then(|counts| counts.sent.get(&to)).copied().unwrap_or(0)
    }

    /// `None` if `to` is not reading that link.
    fn read(&self, from: usize, to: usize) -> Option<u64> {
        self.counts.get(&to)?.read.get(&from).copied()
    }

    fn is_any(&self, rank: usize) -> bool {
        self.waits[&rank].1.any
    }

    /// Whether `rank` has read all that `peer` has sent, and needs a further call of it.
    fn needs_call(&self, rank: usize, peer: usize) -> bool {
        step();
        self.waits[&rank].1.needs_call.binary_search(&peer).is_ok()
            && self.read(peer, rank) == Some(self.sent(peer, rank))
    }

    /// The same, and `peer` is not about to read something that it would answer without a call.
    fn is_stuck_on(&self, rank: usize, peer: usize) -> bool {
        let none = MessageCounts::default();
        let [ours, theirs] = [rank, peer].map(|rank| self.counts.get(&rank).unwrap_or(&none));
        self.needs_call(rank, peer) && ours.is_quiet(rank, peer, theirs)
    }

    /// Whether `peer` has departed, and nothing more will come from it to `rank`.
    fn is_exhausted(&self, rank: usize, wait: &Wait, peer: usize) -> bool {
        if !self.members.has_departed(peer) {
            return false;
        }
        if self.members.left.contains_key(&peer) && self.needs_call(rank, peer) {
            return true;
        }
        let unread = self.read(peer, rank).unwrap_or(0) < self.sent(peer, rank);
        if unread && self.is_any(rank) {
            return false;
        }
        // Counts prove nothing here, so what the peer sent just before its end gets time to arrive.
        let grace = if unread { LINK_GRACE } else { EXIT_GRACE };
        wait.broken_peer() == Some(peer)
            || wait.waited >= LINK_GRACE && self.members.presence[peer].since_end >= grace
    }

    fn late(&self, rank: usize, wait: &Wait) -> Fault {
        let present = wait.on.iter().copied().filter(|&peer| !self.members.has_departed(peer));
        let late =
            Some(Vec::from_iter(present)).filter(|late| !late.is_empty()).unwrap_or_else(|| wait.on.clone());
        self.members.blame_late(rank, late, false, wait.waited).of_message(&wait.call)
    }

    /// The ranks whose callers are blocked, and what each cannot go on without.
    fn wait_for_graph(&self) -> Map<Node, Edges<Node>> {
        let blocked = || self.waits.iter().filter(|(_, (wait, _))| wait.awaited_by == AwaitedBy::Caller);
        let mut graph = Map::default();
        for (&rank, wait) in self.collectives.iter().filter(|(_, wait)| wait.awaited_by == AwaitedBy::Caller)
        {
            let call = Node::Collective(wait.call.number);
            graph.insert(Node::Rank(rank), Edges { on: vec![call], any: false });
            graph.get_or_insert_with(call, || {
                let absent = blocked().filter(|(_, (_, message))| message.collectives < wait.call.number);
                Edges { on: absent.map(|(&peer, _)| Node::Rank(peer)).collect(), any: false }
            });
        }
        for (&rank, (wait, message)) in blocked() {
            let peers = wait.on.iter().copied().filter(|&peer| !self.is_exhausted(rank, wait, peer));
            let (stuck, moving): (Vec<_>, Vec<_>) = peers.partition(|&peer| self.is_stuck_on(rank, peer));
            if !message.any || moving.is_empty() {
                graph.insert(
                    Node::Rank(rank),
                    Edges { on: stuck.into_iter().map(Node::Rank).collect(), any: message.any },
                );
            }
        }
        graph
    }
}

impl Stall for StuckMessages<'_> {
    fn waits(&self) -> impl Iterator<Item = (usize, &Wait)> {
        self.waits.iter().map(|(&rank, (wait, _))| (rank, wait))
    }

    fn departure(&self, rank: usize, wait: &Wait) -> Option<Fault> {
        let exhausted = |peer: &usize| self.is_exhausted(rank, wait, *peer);
        let ranks = match self.members.departures() {
            0 => return None,
            departures if self.is_any(rank) => {
                (departures >= wait.on.len() && wait.on.iter().all(exhausted)).then(|| wait.on.clone())?
            }
            _ => vec![wait.broken_peer().into_iter().chain(wait.on.iter().copied()).find(exhausted)?],
        };
        let after = ranks.iter().map(|peer| self.members.left.get(peer).copied().unwrap_or(0)).min()?;
        Some(Fault::Left { ranks, after })
    }

    fn conflict(&self) -> Option<Fault> {
        // Between reports, only an exit's grace running out can close a cycle.
        if !self.changed && self.members.exited.is_empty() {
            return None;
        }
        let graph = self.wait_for_graph();
        let cycle = cycles(&graph);
        let rank_of = |node: &Node| match node {
            Node::Rank(rank) if cycle.binary_search(node).is_ok() => Some(*rank),
            _ => None,
        };
        let blocked = cycle.iter().filter_map(rank_of).enumerate().map(|(at, rank)| {
            let (wait, on) = match &graph[&Node::Rank(rank)].on[..] {
                [call @ Node::Collective(_)] => (&self.collectives[&rank], &graph[call].on[..]),
                on => (&self.waits[&rank].0, on),
            };
            // The error shows no more, and all of them could take p² entries.
            wait.blocked(
                rank,
                if at < MAX_LISTED { on.iter().filter_map(rank_of).collect() } else { Vec::new() },
            )
        });
        (!cycle.is_empty()).then(|| Fault::Deadlock(blocked.collect()))
    }

    fn needs_link(&self, rank: usize, peer: usize) -> bool {
        !(self.is_any(rank) && self.members.has_departed(peer))
    }

    fn timeout(&self, rank: usize, wait: &Wait) -> Option<Fault> {
        (wait.awaited_by != AwaitedBy::Nobody && wait.has_timed_out()).then(|| self.late(rank, wait))
    }
}
