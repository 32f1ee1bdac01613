//! What ranks and the coordinator say to each other. Ranks go by their numbers in the job.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    error::Details,
    job::{WorldId, WorldKey, WorldName},
    job::{
        fault::{Blocked, Fault},
        peers::{PeerInfo, PeerTable},
    },
    signature::Signature,
    telemetry::{Activity, ProcessStats},
};

/// How long a call goes on although a member has exited without closing the world. If that member finished the
/// call, then all have arrived, and the call is about to end well.
pub(crate) const EXIT_GRACE: Duration = Duration::from_millis(600);

/// A rank's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Join {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub info: PeerInfo,
    /// The id that its launcher has given the job.
    pub job: Option<String>,
}

/// From a rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToCoordinator {
    /// The answer to [`ToRank::Beat`].
    Beat,
    /// A collective is not moving. `None` withdraws the report.
    CollectiveWait(WorldKey, Option<Wait>),
    /// The same for sends and receives. A rank may have a report of each kind standing, of which at most one is
    /// awaited by the caller.
    MessageWait(WorldKey, Option<(Wait, MessageWait)>),
    /// The same for the started messages with peers that have long been silent, while others' go on.
    SilentPeers(WorldKey, Option<(Wait, MessageWait)>),
    /// Sent before a wait of any kind and before [`Left`](Self::Left), and again whenever the counts change
    /// while a wait stands.
    MessageCounts(WorldKey, MessageCounts),
    /// This rank is in a new world, of these members.
    Formed(WorldKey, Vec<usize>),
    /// This rank knows a world by this name.
    Named(WorldKey, WorldName),
    /// The answer to [`ToRank::Inquire`].
    Snapshot(Snapshot),
    /// This rank failed inside the `split` or `duplicate` that forms the worlds with this id, and will never join
    /// its one. That world is broken from its first call, whether the others have formed it yet or not.
    NotFormed(WorldId, Fault),
    /// This rank has broken a world, from collective number `from` on.
    Broke { world: WorldKey, from: u64, fault: Fault },
    /// This rank fails the whole job.
    Failed(Fault),
    /// This rank has closed a world, after finishing that many collectives.
    Left(WorldKey, u64),
    /// This rank has dropped a world after finishing that many collectives, and its started calls go on.
    Dropped(WorldKey, u64),
    /// This rank asks for a world of the survivors, with this timeout.
    Shrink(Duration),
    /// The same for a world with the newcomers. The answer is a welcome, or [`ToRank::NobodyAdmitted`].
    Admit(Duration),
    /// Comes before a request to shrink: the timeout or the departure that this rank has met in that generation.
    Interrupted { generation: u32, fault: Fault },
    /// The answer to [`ToRank::Probe`].
    Unreachable(Vec<usize>),
    /// The answer to [`ToRank::Poll`], with the poll's time and the rank's own; or the last statistics, with neither.
    Stats(Option<[u64; 2]>, ProcessStats),
    /// This rank has closed its last world.
    Goodbye,
    /// Asks for [`ToRank::Echo`], which follows every answer to earlier reports.
    Echo,
}

/// A call that is not moving.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub call: Signature,
    /// What the call's digest stands for, in words.
    pub note: String,
    /// Where the program made the call.
    pub site: Option<String>,
    /// Whether the signature exchange is over, which shows that all ranks have arrived.
    pub all_arrived: bool,
    /// The peers that it waits for.
    pub on: Vec<usize>,
    /// For how long so far. The coordinator counts on from here.
    pub waited: Duration,
    /// That of the rank's side of the world.
    pub timeout: Duration,
    /// A link that the call needs is gone: its peer, and the cause.
    pub broken: Option<(usize, String)>,
    pub awaited_by: AwaitedBy,
}

/// Who is kept waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum AwaitedBy {
    /// The caller, who can therefore make no other call on this world.
    Caller,
    /// The call is in the background, and somebody waits for a `Pending` of this world.
    Pending,
    /// The call was started and nobody waits for it yet. Such a message never times out.
    Nobody,
}

/// What a [`Wait`] for messages adds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MessageWait {
    /// How many collectives the rank has begun.
    pub collectives: u64,
    /// Those of [`Wait::on`] for which only a further call of that peer can end the wait.
    pub needs_call: Vec<usize>,
    /// Whether a message from any one of [`Wait::on`] ends the wait, as in `recv_any`.
    pub any: bool,
}

/// Counts of announcements (eager message, ready to send) and answers (clear to send, credit), by peer.
/// Equal counts at the two ends of a link prove that nothing is in flight on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MessageCounts {
    /// Queued for each peer.
    pub sent: BTreeMap<usize, u64>,
    /// Read from each peer whose link the rank is now reading, because it has a posted receive or an unanswered
    /// ready to send. Other peers have no entry.
    pub read: BTreeMap<usize, u64>,
}

impl MessageCounts {
    /// Whether `rank`, whose counts these are, has read all that `peer` has sent, and `peer` is not about to read
    /// something that it would answer without a call.
    pub fn is_quiet(&self, rank: usize, peer: usize, theirs: &Self) -> bool {
        let sent = |counts: &Self, to| counts.sent.get(&to).copied().unwrap_or(0);
        self.read.get(&peer) == Some(&sent(theirs, rank))
            && theirs.read.get(&rank).is_none_or(|&read| read == sent(self, peer))
    }
}

/// A whole process at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// Whether no thread of it can run until one of its worlds' needs is met.
    pub is_blocked: bool,
    pub worlds: Vec<WorldSnapshot>,
    pub activities: Vec<Activity>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorldSnapshot {
    pub key: WorldKey,
    pub name: WorldName,
    /// How many collectives it has begun or started.
    pub collectives: u64,
    pub counts: MessageCounts,
    pub needs: Vec<Need>,
}

/// A call whose end will wake a thread or a task, or run a callback.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Need {
    pub call: Signature,
    pub note: String,
    pub site: Option<String>,
    pub peers: Peers,
}

/// Whose further calls a [`Need`] takes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Peers {
    /// Those of the members that have not begun the call.
    Collective,
    All(Vec<usize>),
    Any(Vec<usize>),
}

impl Wait {
    pub fn has_timed_out(&self) -> bool {
        self.waited >= self.timeout
    }

    pub fn broken_peer(&self) -> Option<usize> {
        self.broken.as_ref().map(|(peer, _)| *peer)
    }

    pub fn blocked(&self, rank: usize, on: Vec<usize>) -> Blocked {
        Blocked { rank, call: self.call, note: self.note.clone(), site: self.site.clone(), world: None, on }
    }
}

/// From the coordinator.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToRank {
    /// A heartbeat, with the limit on silence that holds for the job. The first answers a [`Join`].
    Beat(Duration),
    Welcome {
        generation: u32,
        members: Vec<usize>,
        peer_table: PeerTable,
    },
    /// Instead of a welcome.
    Refused(Details),
    /// Whether a newcomer waits to be admitted.
    Newcomers(bool),
    /// None waits any longer, or a verdict has broken the world.
    NobodyAdmitted,
    /// One world is broken, from collective number `from` on.
    Broken {
        world: WorldId,
        from: u64,
        fault: Fault,
    },
    /// The same, because a member has left. Messages can still pass.
    Ended {
        world: WorldId,
        from: u64,
        fault: Fault,
    },
    /// Every world is broken.
    Failed(Fault),
    Warning(String),
    /// Asks for a [`ToCoordinator::Stats`], and says whether to record.
    Poll {
        record: bool,
        asked: u64,
    },
    /// Asks for a [`ToCoordinator::Snapshot`].
    Inquire,
    /// Asks which of these ranks cannot be dialled.
    Probe(Vec<(usize, PeerInfo)>),
    /// Rank 0, which hosts the coordinator, is leaving in good order.
    Closing,
    Echo,
}
