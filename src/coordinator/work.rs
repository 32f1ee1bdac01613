//! Keeps the coordinator's work linear in the number of ranks.

/// How many ranks one event pays for looking at.
const RANKS_PER_EVENT: usize = 16;

/// Spaces out passes over all ranks, so that an event from each of `p` ranks costs O(p) and not O(p²).
///
/// With few ranks every event gets its pass. With many, the next tick judges the events that got none.
#[derive(Default)]
pub(super) struct Throttle {
    events: usize,
}

impl Throttle {
    /// Counts an event, and returns whether a pass over that many `ranks` is due.
    pub fn is_due(&mut self, ranks: usize) -> bool {
        self.events += 1;
        let due = self.events * RANKS_PER_EVENT >= ranks;
        if due {
            self.events = 0;
        }
        due
    }
}

#[cfg(test)]
thread_local!(pub(super) static STEPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

/// Counts a look at one rank, wait or edge, so that tests can measure work without a clock.
#[inline]
pub(super) fn step() {
    #[cfg(test)]
    STEPS.set(STEPS.get() + 1);
}
