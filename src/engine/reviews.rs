//! When the engine is due to review its started requests, whether it is busy or not.

use std::{
    mem::{replace, take},
    time::{Duration, Instant},
};

use crate::client::watchdog::LONGEST_COUNTED;

/// The least time between two reviews, and the polls after which a busy engine looks at the clock.
const REVIEW_EVERY: Duration = Duration::from_millis(100);
const POLLS_PER_LOOK: u32 = 256;

pub(super) struct Reviews {
    polls: u32,
    last: Instant,
    /// Since then.
    pub slept: Duration,
}

impl Reviews {
    pub fn new() -> Self {
        Self { polls: 0, last: Instant::now(), slept: Duration::ZERO }
    }

    /// Counts a poll, and returns whether to look at the clock.
    #[inline]
    pub fn count_poll(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(POLLS_PER_LOOK)
    }

    /// If one is due: the time since the last, and the part of that in which the engine was awake.
    pub fn begin(&mut self) -> Option<(Duration, Duration)> {
        let now = Instant::now();
        if now - self.last < REVIEW_EVERY {
            return None;
        }
        let elapsed = (now - replace(&mut self.last, now)).min(LONGEST_COUNTED);
        Some((elapsed, elapsed.saturating_sub(take(&mut self.slept))))
    }
}
