//! Finds the first cause of a stall, by the same steps for collectives and for messages.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    presence::{Liveness, Presences},
    protocol::{EXIT_GRACE, Wait},
    work::step,
};
use crate::job::fault::Fault;

/// How long news of a rank's end gets to explain a broken link, before the link itself is blamed.
pub(super) const LINK_GRACE: Duration = Duration::from_millis(1500);

/// A link is blamed only once both its ends have been heard from this long after it broke. A host that has gone
/// silent can break links well before its heartbeats are missed.
const OUTLIVED_BY: Duration = Duration::from_millis(400);

pub(super) enum Finding {
    /// A rank that vanished is needed.
    Lost(usize),
    /// The world is broken from collective number `from` on. `during` is the title of a call, or empty.
    Broken { from: u64, fault: Fault, during: String },
    /// These ranks have waited long enough for a warning.
    Slow { fault: Fault, during: String, waiting: Vec<usize> },
}

/// The members of one world, and which of them are still there.
pub(super) struct Members<'a> {
    pub all: &'a [usize],
    /// Who has closed the world, and after how many collectives.
    pub left: &'a BTreeMap<usize, u64>,
    /// Who has ended cleanly without closing it.
    pub exited: BTreeSet<usize>,
    /// Who has hung up without closing it.
    vanished: BTreeSet<usize>,
    pub presence: &'a Presences,
}

impl<'a> Members<'a> {
    pub fn new(
        all: &'a [usize],
        left: &'a BTreeMap<usize, u64>,
        presence: &'a Presences,
        supervised: bool,
    ) -> Self {
        let those = |liveness| {
            let open = all.iter().copied().filter(|rank| !left.contains_key(rank));
            open.filter(|&rank| presence[rank].liveness(supervised) == liveness).collect()
        };
        Self { all, left, exited: those(Liveness::Exited), vanished: those(Liveness::Vanished), presence }
    }

    pub fn those(&self, test: impl Fn(usize) -> bool) -> Vec<usize> {
        self.all.iter().copied().filter(|&rank| test(rank)).collect()
    }

    /// Whether `rank` has left or exited.
    pub fn has_departed(&self, rank: usize) -> bool {
        step();
        self.left.contains_key(&rank) || self.exited.contains(&rank)
    }

    pub fn departures(&self) -> usize {
        self.left.len() + self.exited.len()
    }

    /// Blames `late` for a wait of `rank`'s or, if it waits for nobody in particular, all the others.
    pub fn blame_late(&self, rank: usize, late: Vec<usize>, arrived: bool, waited: Duration) -> Fault {
        let others = || self.those(|member| member != rank || self.all.len() == 1);
        Fault::late(if late.is_empty() { others() } else { late }, arrived, waited)
    }

    fn needed_and_vanished(&self, wait: &Wait) -> Option<usize> {
        let hung_up = wait.broken_peer().filter(|peer| self.vanished.contains(peer));
        hung_up.or(self.vanished.first().copied().filter(|_| wait.waited >= EXIT_GRACE))
    }
}

/// The waits of one kind in one world, and the rules in which the kinds differ.
pub(super) trait Stall {
    /// Each waiting rank, with its report.
    fn waits(&self) -> impl Iterator<Item = (usize, &Wait)>;

    /// The fault, if this wait needs a member that has departed.
    fn departure(&self, rank: usize, wait: &Wait) -> Option<Fault>;

    /// The fault, if the ranks' calls rule each other out.
    fn conflict(&self) -> Option<Fault>;

    /// Whether the wait of `rank` is hopeless once its link to `peer` is gone.
    fn needs_link(&self, _rank: usize, _peer: usize) -> bool {
        true
    }

    /// The fault, if this wait has timed out.
    fn timeout(&self, rank: usize, wait: &Wait) -> Option<Fault>;
}

/// Why `stall` will never end, as soon as that is certain. It breaks collectives from number `from` on.
///
/// A cause comes before its effects: a rank's end breaks links, and anything at all ends in a timeout.
pub(super) fn diagnose(stall: &impl Stall, members: &Members<'_>, from: u64) -> Option<Finding> {
    let broken = |fault, wait: &Wait| Finding::Broken { from, fault, during: wait.call.title() };
    let first = |rule: &dyn Fn(usize, &Wait) -> Option<Fault>| {
        stall.waits().find_map(|(rank, wait)| {
            step();
            Some(broken(rule(rank, wait)?, wait))
        })
    };
    let link_down = |rank: usize, wait: &Wait| {
        let (peer, cause) = wait.broken.as_ref()?;
        let ends = [rank.min(*peer), rank.max(*peer)];
        let has_outlived = |&end: &usize| {
            members.presence.get(end).is_some_and(|presence| presence.silence + OUTLIVED_BY <= wait.waited)
        };
        (wait.waited >= LINK_GRACE && ends.iter().all(has_outlived) && stall.needs_link(rank, *peer))
            .then(|| Fault::LinkDown { ends, cause: cause.clone() })
    };
    let (_, some_wait) = stall.waits().next()?;
    first(&|rank, wait| stall.departure(rank, wait))
        .or_else(|| stall.waits().find_map(|(_, wait)| members.needed_and_vanished(wait)).map(Finding::Lost))
        .or_else(|| Some(broken(stall.conflict()?, some_wait)))
        .or_else(|| first(&link_down))
        .or_else(|| first(&|rank, wait| stall.timeout(rank, wait)))
}
