//! What ranks and the meeting point say to each other. Ranks go by their numbers in the job.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    call::Call,
    fault::{Blocked, Fault},
    roster::{Card, Roster},
};
use crate::{error::Details, observe::Reading};

/// Names a world among those of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct WorldId {
    /// Counts the job's memberships from 1.
    pub generation: u32,
    /// 0 for the world from `init`. The worlds that one `split` makes share a number.
    pub number: u64,
}

/// Names a world among those of the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct WorldKey {
    pub id: WorldId,
    /// The job rank of its rank 0.
    pub first: usize,
}

/// A rank's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Join {
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub card: Card,
}

/// From a rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The answer to [`Order::Beat`].
    Beat,
    Waiting(WorldKey, Wait),
    /// Takes back the last [`Report::Waiting`].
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
    /// The answer to [`Order::Poll`], with its time and ours; or a last one, unasked.
    Reading(Option<[u64; 2]>, Reading),
    /// This rank has closed its last world.
    Goodbye,
    /// Asks for [`Order::Echo`], which follows all that earlier reports have set off.
    Echo,
}

/// A call that is not moving.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    pub call: Call,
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
pub(crate) enum Order {
    /// A heartbeat, with the limit on silence that holds for the job. The first answers a [`Join`].
    Beat(Duration),
    Welcome {
        generation: u32,
        members: Vec<usize>,
        roster: Roster,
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
    /// Asks for a [`Report::Reading`], and says whether to record.
    Poll {
        record: bool,
        asked: u64,
    },
    /// Rank 0, which hosts the meeting point, is leaving in good order.
    Closing,
    Echo,
}
