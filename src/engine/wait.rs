//! The one way to wait: spin, then yield the core between polls, then sleep on sockets.

use std::{
    thread,
    time::{Duration, Instant},
};

/// Polls before the clock is first read. They cover a peer that is a cache miss away.
const QUICK_POLLS: u32 = 128;
/// How long a rank with a core of its own keeps it.
const KEEP_CORE: Duration = Duration::from_micros(30);
/// How long a rank polls before it sleeps. It covers the usual skew between ranks in a training step.
/// It holds in the background too, where each poll yields to the caller: with 200 µs there, overlapping on
/// busy cores cost up to 20% in `benches/overlap.rs`.
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// A yield that lasts this long has given a whole time slice to a thread that computes. A sleeper would have been
/// woken as soon as its frame came, so for some multiple of that time the rank sleeps instead.
const LOST_SLICE: Duration = Duration::from_micros(700);
const SLEEPS_PER_LOST_SLICE: u32 = 16;
/// How long an async caller keeps its runtime's thread.
const TIME_SLICE: Duration = Duration::from_micros(150);

/// Who runs the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// A task, which must not block its thread.
    Async,
    /// The caller's thread.
    Blocking,
    /// The progress thread, while the caller may be computing.
    Background,
    /// A started collective, which the loop polls. It never waits.
    Started,
}

/// What to do after a poll in which nothing moved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    Poll,
    /// Let the async runtime run its other tasks.
    Yield,
    Sleep,
}

pub(super) struct Backoff {
    /// Ranks outnumber cores, so the peer that we wait for probably needs ours.
    oversubscribed: bool,
    /// Whether to poll without yielding the core: never if `oversubscribed`, nor in the progress thread's first time
    /// slice. By waking, that has probably taken the core of the caller, who may have more calls to start.
    may_spin: bool,
    polls: u32,
    /// When the quick polls ended.
    since: Option<Instant>,
    /// When the clock was last read since then, and the waiting that has not been taken.
    seen: Instant,
    waited: Duration,
    no_yield_until: Option<Instant>,
    /// The polls that have moved something in this time slice, and when the clock was first read in it.
    moves: u32,
    slice: Option<Instant>,
}

impl Backoff {
    pub fn new(oversubscribed: bool) -> Self {
        Self {
            oversubscribed,
            may_spin: false,
            polls: 0,
            since: None,
            seen: Instant::now(),
            waited: Duration::ZERO,
            no_yield_until: None,
            moves: 0,
            slice: None,
        }
    }

    /// Something moved: the next wait starts afresh.
    #[inline]
    pub fn reset(&mut self) {
        (self.polls, self.since) = (0, None);
    }

    #[inline]
    pub fn begin_slice(&mut self, mode: Mode) {
        (self.moves, self.slice) = (0, None);
        self.may_spin = !self.oversubscribed && mode != Mode::Background;
    }

    /// Counts a poll that moved something, and returns whether an async caller's time slice is over.
    #[inline]
    pub fn has_worked_long(&mut self) -> bool {
        self.moves += 1;
        self.moves > 2 && self.slice_is_over(Instant::now())
    }

    fn slice_is_over(&mut self, now: Instant) -> bool {
        now - *self.slice.get_or_insert(now) >= TIME_SLICE
    }

    /// Counts a poll of shared memory in which nothing moved, and returns whether to poll again at once.
    #[inline]
    pub fn is_quick(&mut self) -> bool {
        self.polls = self.polls.saturating_add(1);
        self.polls <= QUICK_POLLS && self.may_spin
    }

    /// Counts the time since the last look as waiting, unless something has moved meanwhile. Returns the time.
    pub fn look_at_clock(&mut self) -> Instant {
        let now = Instant::now();
        match self.since {
            Some(_) => self.waited += now - self.seen,
            None => self.since = Some(now),
        }
        self.seen = now;
        now
    }

    /// The waiting since the last call, and for how long nothing has moved.
    #[inline]
    pub fn take_waited(&mut self) -> (Duration, Duration) {
        (std::mem::take(&mut self.waited), self.since.map_or(Duration::ZERO, |since| self.seen - since))
    }

    /// Lets a moment pass.
    ///
    /// A poll of sockets costs more than a yield, so a rank that waits for one never `spins`. That matters where
    /// ranks share cores without knowing it, as containers do.
    pub fn pause(&mut self, mode: Mode, spins: bool) -> Next {
        let now = self.look_at_clock();
        let awake = now - self.since.unwrap_or(now);
        if awake >= STAY_AWAKE {
            return Next::Sleep;
        }
        if mode == Mode::Async && self.slice_is_over(now) {
            return Next::Yield;
        }
        if mode == Mode::Background && self.slice_is_over(now) {
            self.may_spin = !self.oversubscribed;
        }
        if spins && self.may_spin && awake < KEEP_CORE {
            std::hint::spin_loop();
        } else if mode != Mode::Background && self.no_yield_until.is_some_and(|until| now < until) {
            return Next::Sleep;
        } else {
            thread::yield_now();
            let lost = self.look_at_clock() - now;
            if mode != Mode::Background && lost >= LOST_SLICE {
                self.no_yield_until = Some(now + lost.min(STAY_AWAKE) * SLEEPS_PER_LOST_SLICE);
            }
        }
        Next::Poll
    }
}
