//! What the meeting point knows of one world, and the reasoning that finds the first cause of a stall.

use std::{collections::BTreeMap, time::Duration};

use super::{
    WARN_AFTER,
    messages::{Mail, Scene},
    presence::{Presence, Standing},
    protocol::{EXIT_GRACE, Wait},
};
use crate::job::fault::{Callers, Fault};

/// How long news of a rank's end gets to explain a broken link, before the link itself is blamed.
pub(super) const LINK_GRACE: Duration = Duration::from_millis(1500);

pub(super) struct Group {
    members: Vec<usize>,
    waits: BTreeMap<usize, Wait>,
    pub mail: Mail,
    /// Who has closed the world, and after how many collectives.
    left: BTreeMap<usize, u64>,
    /// A fault that a member reported of itself, and the first call that it breaks.
    confession: Option<(u64, Fault)>,
    /// The last call that was warned of.
    warned: u64,
    /// The first call that a verdict has broken. Ranks may still be in an earlier one.
    broken_from: u64,
}

pub(super) enum Finding {
    /// A rank that vanished is needed.
    Lost(usize),
    Broken {
        from: u64,
        fault: Fault,
        during: String,
    },
    Slow {
        fault: Fault,
        during: String,
        waiting: Vec<usize>,
    },
}

impl Group {
    pub fn new(members: Vec<usize>) -> Self {
        Self {
            members,
            waits: BTreeMap::new(),
            mail: Mail::default(),
            left: BTreeMap::new(),
            confession: None,
            warned: 0,
            broken_from: u64::MAX,
        }
    }

    pub fn members(&self) -> &[usize] {
        &self.members
    }

    pub fn is_deserted(&self) -> bool {
        self.left.len() >= self.members.len()
    }

    /// The title of a call that some member is waiting in.
    pub fn current_call(&self) -> Option<String> {
        self.all_waits().next().map(|(_, wait)| wait.call.title())
    }

    pub fn all_waits(&self) -> impl Iterator<Item = (usize, &Wait)> {
        let messages = self.mail.waits.iter().map(|(&rank, (wait, _))| (rank, wait));
        self.waits.iter().map(|(&rank, wait)| (rank, wait)).chain(messages)
    }

    pub fn wait(&mut self, rank: usize, wait: Option<Wait>) {
        match wait {
            Some(wait) => self.waits.insert(rank, wait),
            None => self.waits.remove(&rank),
        };
    }

    pub fn leave(&mut self, rank: usize, finished: u64) {
        self.waits.remove(&rank);
        self.left.insert(rank, finished);
    }

    pub fn confess(&mut self, from: u64, fault: Fault) {
        self.confession.get_or_insert((from, fault));
    }

    /// The first collective that a member's leaving rules out.
    pub fn first_impossible_call(&self) -> Option<(u64, Fault)> {
        let after = *self.left.values().min()?;
        let ranks = self.members_that(|rank| self.left.get(&rank) == Some(&after));
        Some((after.saturating_add(1), Fault::Left { ranks, after }))
    }

    pub fn age(&mut self, elapsed: Duration) {
        let messages = self.mail.waits.values_mut().map(|(wait, _)| wait);
        self.waits
            .values_mut()
            .chain(messages)
            .for_each(|wait| wait.waited = wait.waited.saturating_add(elapsed));
    }

    pub fn judge(&mut self, ranks: &[Presence], supervised: bool) -> Option<Finding> {
        // A process can end before it has taken back a wait.
        self.waits.retain(|&rank, _| ranks[rank].is_listening());
        self.mail.waits.retain(|&rank, _| ranks[rank].is_listening());
        let finding = match self.confession.take().filter(|(from, _)| *from < self.broken_from) {
            Some((from, fault)) => Finding::Broken { from, fault, during: String::new() },
            None => self.explain(ranks, supervised).or_else(|| {
                let scene = Scene {
                    members: &self.members,
                    collectives: &self.waits,
                    left: &self.left,
                    ranks,
                    supervised,
                };
                (self.broken_from == u64::MAX).then(|| self.mail.explain(&scene))?
            })?,
        };
        if let Finding::Broken { from, .. } = finding {
            self.broken_from = from;
        }
        Some(finding)
    }

    /// Why the earliest call that is stuck is stuck, as soon as that is certain.
    fn explain(&mut self, ranks: &[Presence], supervised: bool) -> Option<Finding> {
        let unbroken =
            self.waits.values().map(|wait| wait.call).filter(|call| call.number < self.broken_from);
        let call = unbroken.min_by_key(|call| call.number)?;
        let stuck = || self.waits.iter().filter(|(_, wait)| wait.call.number == call.number);
        let broken = |fault| Some(Finding::Broken { from: call.number, fault, during: call.title() });
        let waited = stuck().map(|(_, wait)| wait.waited).max()?;

        if let Some((_, fault)) = self.first_impossible_call().filter(|(from, _)| *from <= call.number) {
            return broken(fault);
        }
        // A rank that ended without closing the world may have finished this call first.
        for &rank in self.members.iter().filter(|rank| !self.left.contains_key(rank)) {
            let hung_up =
                || stuck().any(|(_, wait)| wait.broken.as_ref().is_some_and(|(peer, _)| *peer == rank));
            let awaited = || stuck().any(|(_, wait)| wait.waited >= EXIT_GRACE && wait.on.contains(&rank));
            match ranks[rank].standing(supervised) {
                Standing::Vanished if hung_up() || waited >= EXIT_GRACE => return Some(Finding::Lost(rank)),
                Standing::Gone if hung_up() || awaited() => {
                    return broken(Fault::Left { ranks: vec![rank], after: call.number.saturating_sub(1) });
                }
                _ => {}
            }
        }

        let expired =
            stuck().any(|(&rank, wait)| ranks[rank].timeout.is_some_and(|timeout| wait.waited >= timeout));
        if expired || stuck().count() == self.members.len() {
            let sides = sides(stuck());
            if sides.len() > 1 {
                return broken(Fault::Mismatch(sides));
            }
        }
        for (&rank, wait) in stuck().filter(|(_, wait)| wait.waited >= LINK_GRACE) {
            if let Some((peer, cause)) = &wait.broken {
                return broken(Fault::LinkDown {
                    ends: [rank.min(*peer), rank.max(*peer)],
                    cause: cause.clone(),
                });
            }
        }

        if !expired && (waited < WARN_AFTER || self.warned == call.number) {
            return None;
        }
        let arrived = stuck().any(|(_, wait)| wait.all_arrived) || self.waits.len() == self.members.len();
        let awaited = |rank| stuck().any(|(_, wait)| wait.on.contains(&rank));
        let mut late =
            self.members_that(|rank| !self.waits.contains_key(&rank) && (!arrived || awaited(rank)));
        if late.is_empty() {
            late = self.members_that(awaited);
        }
        let fault = Fault::Late { ranks: late, arrived, waited };
        if expired {
            return broken(fault);
        }
        let waiting = stuck().map(|(&rank, _)| rank).collect();
        self.warned = call.number;
        Some(Finding::Slow { fault, during: call.title(), waiting })
    }

    fn members_that(&self, test: impl Fn(usize) -> bool) -> Vec<usize> {
        self.members.iter().copied().filter(|&rank| test(rank)).collect()
    }
}

/// Sorts ranks by the call that they made.
fn sides<'a>(waits: impl Iterator<Item = (&'a usize, &'a Wait)>) -> Vec<Callers> {
    let mut sides: Vec<Callers> = Vec::new();
    for (&rank, wait) in waits {
        match sides.iter_mut().find(|side| side.call == wait.call) {
            Some(side) => side.ranks.push(rank),
            None => sides.push(Callers { call: wait.call, note: wait.note.clone(), ranks: vec![rank] }),
        }
    }
    sides
}
