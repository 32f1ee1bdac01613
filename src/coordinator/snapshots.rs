//! Finds deadlocks that pass through several worlds, or through waits for started calls.
//!
//! Reports of stalls cannot show those, since another thread of a waiting process may yet make the missing call. So
//! the ranks that wait are asked for a [`Snapshot`]. A blocked process wakes only if one of its needs is met, and
//! that takes a call which its peers' snapshots do not count. In a cycle of blocked processes none can be the first to
//! wake, so the snapshots need not be of the same moment.

use std::time::Duration;

use super::{
    deadlock::{Edges, cycles},
    group::Group,
    protocol::{Need, Peers, Snapshot, WorldSnapshot},
    work::step,
};
use crate::{
    job::{WorldKey, fault::Blocked},
    ordered::Map,
    text::MAX_LISTED,
};

/// A rank that is not blocked is asked again after a time that doubles from the first of these to the second.
const RETRY: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(4)];
/// When a cycle that other threads could end gets a warning.
const SUSPECT_AFTER: Duration = Duration::from_secs(10);

/// What each rank has answered since its last report.
#[derive(Default)]
pub(super) struct Snapshots {
    ranks: Map<usize, Entry>,
    /// Whether an answer or a report has come since they were last judged.
    changed: bool,
}

#[derive(Default)]
struct Entry {
    /// Its worlds are sorted.
    snapshot: Option<Snapshot>,
    age: Duration,
    /// The age at which to ask again.
    due: Duration,
    is_asked: bool,
    is_warned: bool,
}

pub(super) struct Cycle {
    pub blocked: Vec<Blocked>,
    pub worlds: Vec<WorldKey>,
    /// Otherwise a thread that is not blocked could end it.
    pub is_certain: bool,
}

impl Snapshots {
    pub fn get(&self, rank: usize) -> Option<&Snapshot> {
        self.ranks.get(&rank)?.snapshot.as_ref()
    }

    pub fn set(&mut self, rank: usize, mut snapshot: Snapshot) {
        crate::ordered::sort_by_key(&mut snapshot.worlds, |world| world.key);
        let entry = self.ranks.get_or_default(rank);
        (entry.snapshot, entry.is_asked) = (Some(snapshot), false);
        entry.due = entry.age + entry.age.clamp(RETRY[0], RETRY[1]);
        self.changed = true;
    }

    /// `rank` has woken, or is about to.
    pub fn forget(&mut self, rank: usize) {
        self.ranks.remove(&rank);
        self.changed = true;
    }

    pub fn age(&mut self, elapsed: Duration) {
        for entry in self.ranks.values_mut() {
            entry.age += elapsed;
        }
    }

    /// Whether to ask `rank`, which waits, now.
    pub fn take_turn(&mut self, rank: usize) -> bool {
        step();
        let entry = self.ranks.get_or_default(rank);
        let is_blocked = entry.snapshot.as_ref().is_some_and(|snapshot| snapshot.is_blocked);
        !is_blocked && entry.age >= entry.due && !std::mem::replace(&mut entry.is_asked, true)
    }

    /// A deadlock, or else a likely one that is news.
    pub fn judge(&mut self, groups: &Map<WorldKey, Group>) -> Option<Cycle> {
        if !std::mem::take(&mut self.changed) {
            return None;
        }
        let certain = self.graph(groups, |_, snapshot| snapshot.is_blocked).cycle(true);
        if certain.is_some() {
            return certain;
        }
        let likely = self.graph(groups, |entry, _| entry.age >= SUSPECT_AFTER).cycle(false)?;
        let mut is_news = false;
        for blocked in &likely.blocked {
            is_news |= !std::mem::replace(&mut self.ranks.get_or_default(blocked.rank).is_warned, true);
        }
        is_news.then_some(likely)
    }

    fn graph<'a>(
        &'a self,
        groups: &'a Map<WorldKey, Group>,
        counts: impl Fn(&Entry, &Snapshot) -> bool,
    ) -> Graph<'a> {
        let mut ranks = Map::default();
        for (&rank, entry) in self.ranks.iter() {
            if let Some(snapshot) = entry.snapshot.as_ref().filter(|snapshot| counts(entry, snapshot)) {
                ranks.insert(rank, snapshot);
            }
        }
        Graph { ranks, groups }
    }
}

/// A rank waits for any one of its needs, and a need for a collective or for ranks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Node {
    Rank(usize),
    /// With the places of the world in the rank's snapshot, and of the need in that.
    Need(usize, usize, usize),
    Collective(WorldKey, u64),
}

/// The wait-for graph of the `ranks`. Any other rank can go on.
struct Graph<'a> {
    ranks: Map<usize, &'a Snapshot>,
    groups: &'a Map<WorldKey, Group>,
}

impl Graph<'_> {
    fn world(&self, rank: usize, key: WorldKey) -> Option<&WorldSnapshot> {
        step();
        let worlds = &self.ranks.get(&rank)?.worlds;
        Some(&worlds[worlds.binary_search_by_key(&key, |world| world.key).ok()?])
    }

    fn edges(&self) -> Map<Node, Edges<Node>> {
        let mut graph = Map::default();
        for (&rank, snapshot) in self.ranks.iter() {
            let mut needs = Vec::new();
            for (place, world) in snapshot.worlds.iter().enumerate() {
                // A wait in a broken world ends with its error.
                let group = self.groups.get(&world.key).filter(|group| group.is_whole());
                for (index, need) in world.needs.iter().enumerate() {
                    let node = Node::Need(rank, place, index);
                    needs.push(node);
                    let Some(group) = group else { continue };
                    if need.peers == Peers::Collective {
                        let call = Node::Collective(world.key, need.call.number);
                        graph.insert(node, Edges { on: vec![call], any: false });
                        graph.get_or_insert_with(call, || self.absent(world.key, group, need.call.number));
                    } else {
                        graph.insert(node, self.senders(rank, world, group, need));
                    }
                }
            }
            graph.insert(Node::Rank(rank), Edges { on: needs, any: true });
        }
        graph
    }

    /// The members that have not begun collective `number`.
    fn absent(&self, key: WorldKey, group: &Group, number: u64) -> Edges<Node> {
        let is_absent = |&rank: &usize| self.world(rank, key).is_some_and(|world| world.collectives < number);
        let is_doomed = group.first_impossible_call().is_some_and(|(from, _)| from <= number);
        let absent = group.members().iter().copied().filter(|rank| !is_doomed && is_absent(rank));
        Edges { on: absent.map(Node::Rank).collect(), any: false }
    }

    /// The peers without whose next call a `need` for messages cannot be met.
    fn senders(&self, rank: usize, ours: &WorldSnapshot, group: &Group, need: &Need) -> Edges<Node> {
        let (peers, any) = match &need.peers {
            Peers::All(peers) => (&peers[..], false),
            Peers::Any(peers) => (&peers[..], true),
            Peers::Collective => (&[][..], false),
        };
        let mut on = Vec::new();
        for &peer in peers {
            let is_quiet = |theirs| ours.counts.is_quiet(rank, peer, theirs);
            if peer == rank || self.world(peer, ours.key).is_some_and(|theirs| is_quiet(&theirs.counts)) {
                on.push(Node::Rank(peer));
            } else if any && !group.final_counts(peer).is_some_and(is_quiet) {
                return Edges { on: Vec::new(), any };
            }
        }
        Edges { on, any }
    }

    fn cycle(&self, is_certain: bool) -> Option<Cycle> {
        let graph = self.edges();
        let nodes = cycles(&graph);
        let rank_of = |node: &Node| match node {
            Node::Rank(rank) if nodes.binary_search(node).is_ok() => Some(*rank),
            _ => None,
        };
        let (mut blocked, mut worlds) = (Vec::new(), Map::default());
        for node in &nodes {
            let &Node::Need(rank, place, index) = node else { continue };
            let world = &self.ranks[&rank].worlds[place];
            let Need { call, note, site, .. } = world.needs[index].clone();
            let awaited = match &graph[node].on[..] {
                // The error shows no more, and all of them could take p² entries.
                _ if blocked.len() >= MAX_LISTED => &[],
                [call @ Node::Collective(..)] => &graph[call].on[..],
                on => on,
            };
            let on = awaited.iter().filter_map(rank_of).collect();
            blocked.push(Blocked { rank, call, note, site, on, world: Some(world.name.clone()) });
            worlds.insert(world.key, ());
        }
        if worlds.len() == 1 {
            for blocked in &mut blocked {
                blocked.world = None;
            }
        }
        (!blocked.is_empty()).then(|| Cycle { blocked, worlds: worlds.keys().copied().collect(), is_certain })
    }
}
