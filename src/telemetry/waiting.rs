//! How long a world has waited for its peers, and how much of that has kept the program from going on.
//!
//! Waiting is *exposed* while the program is in a call or waits for a `Pending`. It is *hidden* while a started call
//! waits and the program does something else. Only a call that has to wait reads the clock for this.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{Waited, now};
use crate::sys::lock;

/// One world's waiting. Times are nanoseconds.
#[derive(Default)]
pub(crate) struct WaitClock {
    /// What the engine has waited during the program's calls, and between them. Only its thread writes them.
    in_calls: AtomicU64,
    between_calls: AtomicU64,
    /// The longest time in which nothing has moved, since this was last taken.
    longest: AtomicU64,
    /// How often somebody has begun to wait for a `Pending`.
    awaits: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How many wait for a `Pending`, since when any has, and for how long any had before.
    waiters: usize,
    awaited_since: u64,
    awaited: u64,
    /// Whether the progress thread runs the engine with no call in progress, and when it last stopped.
    in_background: bool,
    in_foreground_since: u64,
}

impl WaitClock {
    /// Counts `time`, after which nothing has moved for `streak`.
    #[inline]
    pub fn add(&self, time: Duration, streak: Duration, in_call: bool) {
        let total = if in_call { &self.in_calls } else { &self.between_calls };
        total.store(total.load(Relaxed) + time.as_nanos() as u64, Relaxed);
        self.longest.store(self.longest.load(Relaxed).max(streak.as_nanos() as u64), Relaxed);
    }

    pub(super) fn take_longest(&self) -> u64 {
        self.longest.swap(0, Relaxed)
    }

    pub fn set_background(&self, in_background: bool) {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.in_background, in_background) && !in_background {
            state.in_foreground_since = now();
        }
    }

    /// Notes that the end of one more started call will wake a thread or run a callback.
    pub fn note_await(&self) {
        self.awaits.fetch_add(1, std::sync::atomic::Ordering::Release);
    }

    pub fn awaits(&self) -> u64 {
        self.awaits.load(std::sync::atomic::Ordering::Acquire)
    }

    /// The program waits for a `Pending` until the result is dropped.
    pub fn expose(self: &Arc<Self>) -> Exposure {
        let mut state = lock(&self.state);
        if state.waiters == 0 {
            state.awaited_since = now();
        }
        state.waiters += 1;
        Exposure(self.clone())
    }

    /// Since when the program has been waiting for what the engine does, if it is.
    pub(super) fn exposed_since(&self) -> Option<u64> {
        let state = lock(&self.state);
        let awaited = (state.waiters > 0).then_some(state.awaited_since);
        awaited.or((!state.in_background).then_some(state.in_foreground_since))
    }

    pub(super) fn total(&self) -> Waited {
        let state = lock(&self.state);
        let awaited = state.awaited + if state.waiters > 0 { now() - state.awaited_since } else { 0 };
        Waited {
            exposed: Duration::from_nanos(self.in_calls.load(Relaxed) + awaited),
            hidden: Duration::from_nanos(self.between_calls.load(Relaxed).saturating_sub(awaited)),
        }
    }
}

pub(crate) struct Exposure(Arc<WaitClock>);

impl Drop for Exposure {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.waiters -= 1;
        if state.waiters == 0 {
            state.awaited += now() - state.awaited_since;
        }
    }
}
