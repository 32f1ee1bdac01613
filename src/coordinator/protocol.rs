//! What ranks and the meeting point say to each other. Ranks go by their numbers in the job.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    error::Details,
    job::{WorldId, WorldKey},
    job::{
        fault::{Blocked, Fault},
        peers::{PeerInfo, PeerTable},
    },
    signature::Signature,
    telemetry::Reading,
};

/// How long a call goes on although a member has ended without a word. If that member finished the
/// call, then all have arrived, and the call is about to end well.
pub(crate) const EXIT_GRACE: Duration = Duration::from_millis(600);

/// A rank's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Join {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub card: PeerInfo,
}

/// From a rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToCoordinator {
    /// The answer to [`ToRank::Beat`].
    Beat,
    Waiting(WorldKey, Wait),
    /// Takes back the last [`ToCoordinator::Waiting`].
    Moving(WorldKey),
    /// The same two for a message.
    Mail(WorldKey, Option<(Wait, MailWait)>),
    /// How many announcements and answers this rank has addressed to each peer.
    Told(WorldKey, BTreeMap<usize, u64>),
    /// This rank is in a new world, of these members.
    Formed(WorldKey, Vec<usize>),
    /// This rank has broken a world, from collective number `from` on.
    Broke {
        world: WorldKey,
        from: u64,
        fault: Fault,
    },
    /// This rank fails the whole job.
    Failed(Fault),
    /// This rank has closed a world, after finishing that many collectives.
    Left(WorldKey, u64),
    /// This rank asks for a world of the survivors.
    Shrink,
    /// The answer to [`ToRank::Poll`], with its time and ours; or a last one, unasked.
    Reading(Option<[u64; 2]>, Reading),
    /// This rank has closed its last world.
    Goodbye,
    /// Asks for [`ToRank::Echo`], which follows all that earlier reports have set off.
    Echo,
}

/// A call that is not moving.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub call: Signature,
    /// What the call's digest stands for, in words.
    pub note: String,
    /// Whether the opening is over, which shows that all ranks have arrived.
    pub opened: bool,
    pub on: Vec<usize>,
    pub waited: Duration,
    /// A link that the call needs is gone: its peer, and the cause.
    pub broken: Option<(usize, String)>,
    pub holder: Holder,
}

/// Who is kept waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Holder {
    /// The caller, who can therefore make no other call on this world.
    Caller,
    /// The call is in the background, and somebody waits for a `Pending` of this world.
    Pending,
    Nobody,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct MailWait {
    /// How many collectives the rank has begun.
    pub collectives: u64,
    /// For each peer waited for: whether that takes a further call of the peer's, and how much has been heard from it.
    pub peers: BTreeMap<usize, (bool, u64)>,
}

impl Wait {
    pub fn blocked(&self, rank: usize, on: Vec<usize>) -> Blocked {
        Blocked { rank, call: self.call, note: self.note.clone(), on }
    }
}

/// From the meeting point.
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
    /// Asks for a [`ToCoordinator::Reading`], and says whether to record.
    Poll {
        record: bool,
        asked: u64,
    },
    /// Rank 0, which hosts the meeting point, is leaving in good order.
    Closing,
    Echo,
}
