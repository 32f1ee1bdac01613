//! Status and traces of a running job or service.
//!
//! Calls update their [`stats`]. A job's coordinator polls its ranks for those and merges them in an [`aggregator`];
//! a service has an aggregator of its own. Either answers the questions of an [`observer`].

use std::{borrow::Cow, ops::AddAssign, time::Duration};

use serde::{Deserialize, Serialize};

use crate::job::WorldName;

pub(crate) mod aggregator;
pub(crate) mod observer;
pub(crate) mod profile;
pub(crate) mod started;
pub(crate) mod stats;
pub(crate) mod status;
mod straggler;
mod summary;
pub(crate) mod waiting;

/// Nanoseconds on a clock that all processes of a host share.
pub(crate) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// One call that has ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    pub name: Cow<'static, str>,
    /// The world and the number of a collective, which are the same on all its ranks. Otherwise the number is 0.
    pub world: u64,
    pub number: u64,
    pub start: u64,
    pub end: u64,
    pub bytes: u64,
    /// How long it went on before the program began to wait for it.
    pub hidden: u64,
    /// For a message, the longest time in which nothing moved. For a started one, the time until its data first did.
    pub stalled: u64,
}

/// What a rank is doing in one world, or what a service is doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Activity {
    pub world: u64,
    pub name: WorldName,
    /// How many collectives it has begun there. `None` for messages and handlers.
    pub begun: Option<u64>,
    /// The call in progress.
    pub call: Option<String>,
    /// Whether that is a started call which the program is not waiting for.
    pub is_hidden: bool,
    /// The latest call, if that has ended.
    pub ended: Option<String>,
    /// Where the latest call was made.
    pub site: Option<String>,
    /// The job rank that a message waits for.
    pub peer: Option<usize>,
    /// How long it has been in that call, or out of any.
    pub lasted: Duration,
}

/// A call that waits for the coordinator. It belongs to no world, so its statistics use this number as their world.
#[derive(Clone, Copy)]
pub(crate) enum ControlCall {
    Shrink = 1,
    Fence,
    Get,
    Admit,
}

impl Activity {
    fn is(&self, call: ControlCall) -> bool {
        self.world == call as u64
    }

    /// A world's number is a digest, and so is never this small.
    pub fn is_control_call(&self) -> bool {
        (1..256).contains(&self.world)
    }

    /// Names the call, if this is a [`ControlCall`].
    fn name_control_call(&mut self) {
        let names = [
            (ControlCall::Shrink, "shrink"),
            (ControlCall::Fence, "fence"),
            (ControlCall::Get, "get"),
            (ControlCall::Admit, "admit"),
        ];
        if let Some((_, name)) = names.into_iter().find(|(call, _)| self.is(*call)) {
            self.call = Some(name.into());
        }
    }
}

/// Time spent [`waiting`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Waited {
    pub exposed: Duration,
    pub hidden: Duration,
}

impl AddAssign for Waited {
    fn add_assign(&mut self, more: Self) {
        self.exposed = self.exposed.saturating_add(more.exposed);
        self.hidden = self.hidden.saturating_add(more.hidden);
    }
}

/// A time that ends now, and the exposed waiting in it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Period {
    pub length: Duration,
    pub exposed: Duration,
}

/// What a process answers to a poll.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProcessStats {
    pub activities: Vec<Activity>,
    pub bytes: u64,
    /// In its `lifetime`, which begins when `init` returns.
    pub waited: Waited,
    pub lifetime: Duration,
    pub recent: Period,
    /// Of the worlds that the records may be from.
    pub names: Vec<(u64, WorldName)>,
    /// Since the last poll.
    pub records: Vec<Record>,
    /// The records that did not fit.
    pub dropped: u64,
}
