//! What a process must remember, across its worlds, to go on after an error.

use std::sync::Mutex;

use crate::{job::fault::Fault, sys::lock};

#[derive(Default)]
pub(crate) struct Recovery(Mutex<State>);

#[derive(Default)]
struct State {
    /// The generation that the latest `shrink` began. All worlds of earlier ones are broken.
    shrunk_to: u32,
    /// The latest recoverable fault that a call has returned since.
    interruption: Option<Fault>,
    /// Unless no call has looked at the state yet.
    standing: Option<Standing>,
    is_leave_requested: bool,
    has_left: bool,
}

/// What the program's state is worth on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Whole,
    /// The rank is a newcomer, and has not been given the job's state.
    New,
    /// A copy into it was cut short.
    Torn,
}

impl Standing {
    pub fn from_code(code: u64) -> Self {
        [Self::Whole, Self::New].into_iter().find(|&standing| standing as u64 == code).unwrap_or(Self::Torn)
    }
}

impl Recovery {
    /// A call in a world of this `generation` is about to return `fault`.
    pub fn note(&self, generation: u32, fault: &Fault) {
        let mut state = lock(&self.0);
        if fault.kind().is_recoverable() && generation >= state.shrunk_to {
            state.interruption = Some(fault.clone());
        }
    }

    /// The latest recoverable fault in any world, unless a `shrink` has mended it.
    pub fn interruption(&self) -> Option<Fault> {
        lock(&self.0).interruption.clone()
    }

    pub fn standing(&self, is_newcomer: bool) -> Standing {
        lock(&self.0).standing.unwrap_or(if is_newcomer { Standing::New } else { Standing::Whole })
    }

    pub fn set_standing(&self, standing: Standing) {
        lock(&self.0).standing = Some(standing);
    }

    pub fn request_leave(&self) {
        lock(&self.0).is_leave_requested = true;
    }

    pub fn is_leave_requested(&self) -> bool {
        lock(&self.0).is_leave_requested
    }

    /// `begin_step` has taken this rank out of the job.
    pub fn set_left(&self) {
        lock(&self.0).has_left = true;
    }

    pub fn has_left(&self) -> bool {
        lock(&self.0).has_left
    }

    /// A `shrink` has begun this `generation`.
    pub fn shrunk(&self, generation: u32) {
        let mut state = lock(&self.0);
        (state.shrunk_to, state.interruption) = (generation, None);
    }

    /// Whether a `shrink` has left the worlds of this `generation` behind.
    pub fn has_shrunk_since(&self, generation: u32) -> bool {
        generation < lock(&self.0).shrunk_to
    }
}
