//! The reasoning about ranks that wait for messages, and about ranks that wait for each other.
//!
//! A report can be stale, and a message can be on its way, so no time proves a deadlock. Counts do: each
//! rank reports how many announcements and answers it has *told* each peer, and *heard* from it.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    WARN_AFTER,
    group::{Finding, LINK_GRACE},
    presence::{Presence, Standing},
    protocol::{AwaitedBy, EXIT_GRACE, MessageCounts, MessageWait, Wait},
};
use crate::job::fault::{Blocked, Fault};

#[derive(Default)]
pub(super) struct Mail {
    pub waits: BTreeMap<usize, (Wait, MessageWait)>,
    pub counts: BTreeMap<usize, MessageCounts>,
    warned: BTreeSet<usize>,
}

/// The rest of what is known of the world.
pub(super) struct Scene<'a> {
    pub members: &'a [usize],
    pub collectives: &'a BTreeMap<usize, Wait>,
    pub left: &'a BTreeMap<usize, u64>,
    pub ranks: &'a [Presence],
    pub supervised: bool,
}

impl Mail {
    pub fn wait(&mut self, rank: usize, wait: Option<(Wait, MessageWait)>) {
        self.warned.remove(&rank);
        match wait {
            Some(wait) => self.waits.insert(rank, wait),
            None => self.waits.remove(&rank),
        };
    }

    pub fn explain(&mut self, scene: &Scene<'_>) -> Option<Finding> {
        let broken = |fault, wait: &Wait| Some(Finding::Broken { from: 0, fault, during: wait.call.title() });
        let (_, (any, _)) = self.waits.first_key_value()?;
        for (&rank, (wait, _)) in &self.waits {
            let hung_up = |peer| wait.broken.as_ref().is_some_and(|(broken, _)| *broken == peer);
            for &peer in scene.members {
                let awaited = wait.on.contains(&peer);
                let left = scene.left.get(&peer);
                let gone = || Fault::Left { ranks: vec![peer], after: left.copied().unwrap_or(0) };
                match scene.ranks[peer].standing(scene.supervised) {
                    _ if left.is_some() && (hung_up(peer) || self.needs_call(rank, peer)) => {
                        return broken(gone(), wait);
                    }
                    Standing::Gone if hung_up(peer) || awaited && wait.waited >= LINK_GRACE => {
                        return broken(gone(), wait);
                    }
                    Standing::Vanished if hung_up(peer) || wait.waited >= EXIT_GRACE => {
                        return Some(Finding::Lost(peer));
                    }
                    _ => {}
                }
            }
            if let Some((peer, cause)) = wait.broken.as_ref().filter(|_| wait.waited >= LINK_GRACE) {
                return broken(
                    Fault::LinkDown { ends: [rank.min(*peer), rank.max(*peer)], cause: cause.clone() },
                    wait,
                );
            }
        }
        if let Some(cycle) = self.deadlock(scene) {
            return broken(Fault::Deadlock(cycle), any);
        }
        for (&rank, (wait, _)) in self.waits.iter().filter(|(_, (wait, _))| !wait.on.is_empty()) {
            let late = || Fault::Late { ranks: wait.on.clone(), arrived: false, waited: wait.waited };
            if scene.ranks[rank].timeout.is_some_and(|timeout| wait.waited >= timeout) {
                return broken(late(), wait);
            }
            if wait.waited >= WARN_AFTER && self.warned.insert(rank) {
                return Some(Finding::Slow { fault: late(), during: wait.call.title(), waiting: vec![rank] });
            }
        }
        None
    }

    /// Whether `rank` has heard all that `peer` has told it. `None` if it is not waiting for that peer.
    fn caught_up(&self, rank: usize, peer: usize) -> Option<bool> {
        let heard = self.counts.get(&rank)?.read.get(&peer)?;
        Some(*heard == self.counts.get(&peer).and_then(|counts| counts.sent.get(&rank)).copied().unwrap_or(0))
    }

    /// Whether only a further call of `peer`'s can end the wait of `rank`.
    fn needs_call(&self, rank: usize, peer: usize) -> bool {
        let needs = self.waits.get(&rank).is_some_and(|(_, mail)| mail.needs_call.contains(&peer));
        needs && self.caught_up(rank, peer) == Some(true) && self.caught_up(peer, rank) != Some(false)
    }

    /// Ranks that can make no further call until one of the others does.
    fn deadlock(&self, scene: &Scene<'_>) -> Option<Vec<Blocked>> {
        let in_mail = || self.waits.iter().filter(|(_, (wait, _))| wait.awaited_by == AwaitedBy::Caller);
        let mut blocked = BTreeMap::new();
        for (&rank, wait) in scene.collectives.iter().filter(|(_, wait)| wait.awaited_by == AwaitedBy::Caller)
        {
            let absent = in_mail().filter(|(_, (_, mail))| mail.collectives < wait.call.number);
            blocked.insert(rank, wait.blocked(rank, absent.map(|(&peer, _)| peer).collect()));
        }
        for (&rank, (wait, _)) in in_mail() {
            blocked.insert(
                rank,
                wait.blocked(
                    rank,
                    wait.on.iter().copied().filter(|&peer| self.needs_call(rank, peer)).collect(),
                ),
            );
        }
        // Whoever waits for no blocked rank may yet go on, and whoever is not waited for is only a victim.
        loop {
            let before: BTreeSet<usize> = blocked.keys().copied().collect();
            let awaited: BTreeSet<usize> = blocked.values().flat_map(|blocked| blocked.on.clone()).collect();
            blocked.retain(|rank, blocked| {
                blocked.on.retain(|peer| before.contains(peer));
                !blocked.on.is_empty() && awaited.contains(rank)
            });
            if blocked.len() == before.len() {
                return Some(Vec::from_iter(blocked.into_values())).filter(|cycle| !cycle.is_empty());
            }
        }
    }
}
