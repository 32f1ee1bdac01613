//! The ways in which a job fails, and the words for each.

use std::{collections::BTreeSet, io, time::Duration};

use serde::{Deserialize, Serialize};

use super::{WorldName, peers::RankNames};
use crate::{
    error::{Details, Error, ErrorKind, explain},
    net::record::Damage,
    signature::Signature,
    text::{MAX_LISTED, escape, list, seconds, signal_name},
};

/// How a launcher saw a rank's process end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Status(i32),
    Signal(i32),
    /// Its host is out of reach, for this reason.
    HostLost(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Death {
    Ended(Ending),
    Panicked,
    /// Its connections closed without a goodbye, and no launcher knows why.
    Vanished,
    Silent(Duration),
    /// At the hands of the test kit.
    Simulated,
    /// A record between it and the coordinator was damaged.
    Damaged(Damage),
}

/// Ranks that made the same call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Callers {
    pub call: Signature,
    pub note: String,
    /// The distinct places at which they made it.
    pub sites: Vec<String>,
    pub ranks: Vec<usize>,
}

/// A rank in a deadlock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blocked {
    pub rank: usize,
    pub call: Signature,
    pub note: String,
    pub site: Option<String>,
    /// The call's world, if the cycle passes through several.
    pub world: Option<WorldName>,
    /// The ranks of the cycle that it waits for. Empty beyond the entries that an error shows.
    pub on: Vec<usize>,
}

/// A first cause. Ranks go by their numbers in the job, and text is raw until it is [described](Fault::describe).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fault {
    Died {
        rank: usize,
        how: Death,
    },
    /// Ranks ended cleanly after finishing that many collectives.
    Left {
        ranks: Vec<usize>,
        after: u64,
    },
    /// Ranks go between two steps, and all know it.
    Leaving {
        ranks: Vec<usize>,
    },
    Mismatch(Vec<Callers>),
    /// What the first of `ends` sends is not what the second expects.
    PairMismatch {
        ends: [usize; 2],
        /// The number of the collective, unless it is a message. The receiver then does not know the sender's site.
        collective: Option<u64>,
        what: String,
        sent: String,
        expected: String,
    },
    Deadlock(Vec<Blocked>),
    /// Ranks that are alive have not reached the call, or have stopped in it.
    Late {
        ranks: Vec<usize>,
        arrived: bool,
        waited: Duration,
        /// Where ranks of either side are in their programs, in words that follow "is".
        places: Vec<(Vec<usize>, String)>,
        /// The send or receive that has timed out. The error may be met in any other call.
        message: Option<String>,
    },
    LinkDown {
        ends: [usize; 2],
        cause: String,
    },
    Cancelled {
        rank: usize,
        call: Signature,
    },
    Invalid {
        rank: usize,
        call: String,
        why: String,
    },
    Aborted {
        rank: usize,
        reason: String,
    },
    /// The system denied a rank something.
    Unable {
        rank: usize,
        why: String,
        /// It has a meaning only on that rank's system.
        errno: Option<i32>,
    },
    /// The launcher is gone or out of reach.
    LauncherLost(String),
}

impl Fault {
    /// The system has refused `attempt`, which reads on from "cannot".
    pub fn unable_to(rank: usize, attempt: &str, cause: &io::Error) -> Self {
        Self::Unable {
            rank,
            why: format!("cannot {attempt}: {}", explain(cause)),
            errno: cause.raw_os_error(),
        }
    }

    pub fn unable_after(rank: usize, error: &Error) -> Self {
        Self::Unable { rank, why: error.to_string(), errno: error.errno() }
    }

    /// The system's error, if it was `job_rank` that got one.
    pub fn cause_at(&self, job_rank: usize) -> Option<io::Error> {
        match *self {
            Self::Unable { rank, errno, .. } if rank == job_rank => errno.map(io::Error::from_raw_os_error),
            _ => None,
        }
    }

    /// The link between two ranks has carried a damaged record.
    pub fn damaged_link(rank: usize, peer: usize) -> Self {
        Self::LinkDown { ends: [rank.min(peer), rank.max(peer)], cause: Damage::Changed.to_string() }
    }

    /// [`Late`](Self::Late), with no places.
    pub fn late(ranks: Vec<usize>, arrived: bool, waited: Duration) -> Self {
        Self::Late { ranks, arrived, waited, places: Vec::new(), message: None }
    }

    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Died { .. } | Self::LinkDown { .. } | Self::LauncherLost(_) => ErrorKind::RankLost,
            Self::Left { .. } | Self::Leaving { .. } => ErrorKind::RankLeft,
            Self::Mismatch(_) | Self::PairMismatch { .. } => ErrorKind::Mismatch,
            Self::Deadlock(_) => ErrorKind::Deadlock,
            Self::Late { .. } => ErrorKind::Timeout,
            Self::Cancelled { .. } => ErrorKind::Cancelled,
            Self::Invalid { .. } => ErrorKind::InvalidArgument,
            Self::Aborted { .. } => ErrorKind::Aborted,
            Self::Unable { .. } => ErrorKind::Io,
        }
    }

    pub fn culprits(&self) -> Vec<usize> {
        match self {
            Self::Died { rank, .. }
            | Self::Cancelled { rank, .. }
            | Self::Invalid { rank, .. }
            | Self::Aborted { rank, .. }
            | Self::Unable { rank, .. } => vec![*rank],
            Self::Left { ranks, .. } | Self::Leaving { ranks } | Self::Late { ranks, .. } => ranks.clone(),
            Self::LinkDown { ends, .. } | Self::PairMismatch { ends, .. } => ends.to_vec(),
            Self::Deadlock(cycle) => {
                let mut ranks = Vec::from_iter(cycle.iter().map(|blocked| blocked.rank));
                ranks.dedup();
                ranks
            }
            Self::LauncherLost(_) => Vec::new(),
            Self::Mismatch(sides) => {
                let most = sides.iter().map(|side| side.ranks.len()).max();
                let largest = |side: &&Callers| Some(side.ranks.len()) == most;
                let tie = sides.iter().filter(largest).count() > 1;
                sides
                    .iter()
                    .filter(|side| tie || !largest(side))
                    .flat_map(|side| side.ranks.clone())
                    .collect()
            }
        }
    }

    /// A [`Late`](Self::Late) as the timeout of `call`, a send or a receive.
    pub fn of_message(mut self, call: &Signature) -> Self {
        if let Self::Late { message, .. } = &mut self {
            *message = Some(call.title());
        }
        self
    }

    /// Whether it is about absent ranks, none of which is among `peers`. Its error must not say that they have missed
    /// a send or a receive that is with `peers`.
    pub fn misses_others_than(&self, peers: &[usize]) -> bool {
        let (Self::Left { ranks, .. } | Self::Late { ranks, .. }) = self else { return false };
        !ranks.iter().any(|rank| peers.contains(rank))
    }

    /// The error for a rank that meets this fault in the call titled `during`.
    pub fn details(&self, names: RankNames<'_>, during: &str) -> Details {
        let culprits = BTreeSet::from_iter(self.culprits());
        let ranks =
            (0..names.members.len()).filter(|&rank| culprits.contains(&names.members[rank])).collect();
        Details { kind: self.kind(), ranks, message: self.describe(names, during) }
    }

    /// `during` is the title of a call, or empty.
    pub fn describe(&self, names: RankNames<'_>, during: &str) -> String {
        let at = |word: &str| if during.is_empty() { String::new() } else { format!(" {word} {during}") };
        match self {
            Self::Died { rank, how } => format!("{} {}", names.name(*rank), how.describe(&at("during"))),
            Self::Left { ranks, after } => {
                let when = match after {
                    0 => "before any collective".into(),
                    _ => format!("after collective #{after}"),
                };
                let (who, needed) = (names.list(ranks), at("and did not take part in"));
                format!("{who} left {when}{needed}; every rank must make the same number of calls")
            }
            Self::Leaving { ranks } => format!("{} left on request, between two steps", names.list(ranks)),
            Self::Mismatch(sides) => {
                let number = sides.first().map_or(0, |side| side.call.number);
                let calls = list(sides.iter().map(|side| {
                    let note = with(&side.note);
                    let sites = at_site(&Some(list(&side.sites)).filter(|sites| !sites.is_empty()));
                    format!("{} called {}{note}{sites}", names.list(&side.ranks), side.call)
                }));
                format!("ranks disagree on collective #{number}: {calls}")
            }
            Self::PairMismatch { ends: [from, to], what, sent, expected, .. } => {
                let ([from, to], [what, sent, expected]) = (
                    [from, to].map(|&rank| names.name(rank)),
                    [what, sent, expected].map(|text| escape(text)),
                );
                format!("ranks disagree on {what}: {from} sends {sent}, but {to} expects {expected}")
            }
            Self::Deadlock(cycle) => describe_deadlock(cycle, names),
            Self::Late { ranks, arrived, waited, places, message } => {
                let state = if let Some(call) = message {
                    format!("not arrived at {}", escape(call))
                } else if *arrived {
                    format!("made no progress{}", at("in"))
                } else {
                    format!("not arrived{}", at("at"))
                };
                let mut message = describe_late(&names.list(ranks), ranks.len(), &state, *waited);
                for (ranks, place) in places.iter().take(MAX_LISTED) {
                    let verb = if ranks.len() == 1 { "is" } else { "are" };
                    message += &format!("; {} {verb} {}", names.brief_list(ranks), escape(place));
                }
                message
            }
            Self::LinkDown { ends, cause } => {
                let (ends, during, cause) = (names.list(ends), at("during"), escape(cause));
                format!("the link between {ends} failed{during}, although both are alive: {cause}")
            }
            Self::Cancelled { rank, call } => {
                let (who, call) = (names.name(*rank), call.title());
                format!("{who} dropped {call} midway; a call that has begun must be awaited to its end")
            }
            Self::Invalid { rank, call, why } => {
                format!(
                    "{} passed an invalid argument to {}: {}",
                    names.name(*rank),
                    escape(call),
                    escape(why)
                )
            }
            Self::Aborted { rank, reason } => {
                format!("{} aborted the job: {}", names.name(*rank), escape(reason))
            }
            Self::Unable { rank, why, .. } => {
                format!("{} failed{}: {}", names.name(*rank), at("during"), escape(why))
            }
            Self::LauncherLost(cause) => format!("the launcher was lost{}: {}", at("during"), escape(cause)),
        }
    }
}

fn describe_deadlock(cycle: &[Blocked], names: RankNames<'_>) -> String {
    // Each world numbers the ranks in its own way, so a cycle through several goes by the job's numbers.
    let spans_worlds = cycle.iter().any(|blocked| blocked.world.is_some());
    let everyone = Vec::from_iter(0..if spans_worlds { names.peer_table.0.launched() } else { 0 });
    let names = if spans_worlds { RankNames { members: &everyone, ..names } } else { names };
    let waits = cycle.iter().map(|Blocked { rank, call, note, site, world, on }| {
        let number = if call.number == 0 { String::new() } else { format!(" #{}", call.number) };
        let world = world.as_ref().map_or_else(String::new, |world| format!(" of {world}"));
        let (who, whom, note, site) = (names.name(*rank), names.list(on), with(note), at_site(site));
        format!("{who} waits for {whom} in {call}{number}{note}{world}{site}")
    });
    if !spans_worlds {
        return format!("deadlock: {}", list(waits));
    }
    // A world is not told all of a long cycle, so the rest cannot be counted.
    let more = if cycle.len() > MAX_LISTED { "; and so on" } else { "" };
    let waits = Vec::from_iter(waits.take(MAX_LISTED)).join("; ");
    format!(
        "deadlock: {waits}{more}. Ranks go by their numbers in the job, and must use shared worlds in one order"
    )
}

/// " at src/main.rs:12", if the place is known.
pub(crate) fn at_site(site: &Option<String>) -> String {
    site.as_ref().map_or_else(String::new, |site| format!(" at {}", escape(site)))
}

fn with(note: &str) -> String {
    if note.is_empty() { String::new() } else { format!(" with {}", escape(note)) }
}

/// "rank 2 has not arrived at init after 60 s of waiting". `who` names `count` ranks, and `state` follows "has".
pub(crate) fn describe_late(who: &str, count: usize, state: &str, waited: Duration) -> String {
    format!("{who} {} {state} after {} of waiting", if count == 1 { "has" } else { "have" }, seconds(waited))
}

impl Ending {
    /// "was killed by SIGKILL", with `context` after the verb's phrase.
    pub fn describe(&self, context: &str) -> String {
        match self {
            Self::Status(status) => format!("exited with status {status}{context}"),
            Self::Signal(signal) => format!("was killed by {}{context}", signal_name(*signal)),
            Self::HostLost(why) => format!("was lost with its host{context}: {}", escape(why)),
        }
    }
}

impl Death {
    /// What happened, then `context`, then a likely cause.
    pub fn describe(&self, context: &str) -> String {
        match self {
            Self::Ended(ending @ Ending::Signal(libc::SIGKILL)) => {
                format!("{}; the kernel's out-of-memory killer is a common cause", ending.describe(context))
            }
            Self::Ended(ending) => ending.describe(context),
            Self::Panicked => format!("panicked{context}"),
            Self::Simulated => format!("was killed by the test{context}"),
            Self::Vanished => {
                format!("hung up without a goodbye{context}; it was killed, crashed or exited abruptly")
            }
            Self::Damaged(damage) => format!("lost its connection to the coordinator{context}: {damage}"),
            Self::Silent(limit) => format!(
                "sent no heartbeat for {}{context}; it is frozen or out of reach \
                 (under a debugger, set RANKWISE_DEAD_AFTER=0)",
                seconds(*limit)
            ),
        }
    }
}
