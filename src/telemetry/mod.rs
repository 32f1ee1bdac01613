//! Status and traces of a running job or service.
//!
//! Calls update their [`stats`]. A job's coordinator polls its ranks for those and merges them in an [`aggregator`];
//! a service has an aggregator of its own. Either answers the questions of an [`observer`].

use std::{borrow::Cow, time::Duration};

use serde::{Deserialize, Serialize};

pub(crate) mod aggregator;
pub(crate) mod observer;
pub(crate) mod profile;
pub(crate) mod stats;
pub(crate) mod status;

/// Nanoseconds on a clock that all processes of a host share.
pub(crate) fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// One call that has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub name: Cow<'static, str>,
    /// The world and the number of a collective, which are the same on all its ranks. Otherwise the number is 0.
    pub world: u64,
    pub number: u64,
    pub start: u64,
    pub end: u64,
    pub bytes: u64,
}

/// What a rank is doing in one world, or what a service is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Activity {
    pub world: u64,
    /// How many collectives it has begun there. `None` for messages and handlers.
    pub begun: Option<u64>,
    /// The call in progress.
    pub call: Option<String>,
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
}

impl Activity {
    fn is(&self, call: ControlCall) -> bool {
        self.world == call as u64
    }

    /// Names the call, if this is a [`ControlCall`].
    fn name_control_call(&mut self) {
        let names =
            [(ControlCall::Shrink, "shrink"), (ControlCall::Fence, "fence"), (ControlCall::Get, "get")];
        if let Some((_, name)) = names.into_iter().find(|(call, _)| self.is(*call)) {
            self.call = Some(name.into());
        }
    }
}

/// What a process answers to a poll.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProcessStats {
    pub activities: Vec<Activity>,
    pub bytes: u64,
    /// Since the last poll.
    pub records: Vec<Record>,
    /// The records that did not fit.
    pub dropped: u64,
}
