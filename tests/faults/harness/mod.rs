//! Runs this test program again as the ranks of a job.
//!
//! A test begins with [`part`], which holds what each rank does. Ranks print what happens to them, and the
//! test reads that from its [`Job`]. The test speaks to ranks by opening gates, which are files.

mod job;
pub mod os;
mod rank;
mod relay;

use std::{fmt, thread, time::Duration};

pub use job::Job;
pub use rank::{Me, Part, World, part};
pub use relay::{Harm, Relay, Way};

pub use crate::common::DEADLINE;

/// What "at once" may take on a noisy machine. The chaos driver measures the real figures.
pub const PROMPT: Duration = Duration::from_secs(8);

/// One way to run a job.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// By `rankwise run`, or else by hand, with rank 0 hosting the coordinator.
    pub launched: bool,
    pub tcp: bool,
    pub blocking: bool,
}

impl Setup {
    pub const BY_HAND: Self = Self { launched: false, tcp: false, blocking: true };

    pub fn all() -> impl Iterator<Item = Self> {
        (0..8).map(|bits| Self { launched: bits & 1 != 0, tcp: bits & 2 != 0, blocking: bits & 4 != 0 })
    }

    /// Half of them, which cover every combination of any two settings.
    pub fn pairs() -> impl Iterator<Item = Self> {
        Self::all().filter(|setup| setup.launched ^ setup.tcp ^ setup.blocking)
    }

    pub fn by_hand() -> impl Iterator<Item = Self> {
        Self::pairs().filter(|setup| !setup.launched)
    }
}

/// Checks all `cases` side by side, since they mostly sleep. A panic names its case.
pub fn each<T: fmt::Debug + Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for case in cases {
            let check = &check;
            thread::Builder::new()
                .name(format!("{case:?}"))
                .spawn_scoped(scope, move || check(case))
                .unwrap();
        }
    });
}

/// Every setup with every variant.
pub fn cross<T: Copy>(setups: impl Iterator<Item = Setup>, variants: &[T]) -> Vec<(Setup, T)> {
    setups.flat_map(|setup| variants.iter().map(move |&variant| (setup, variant))).collect()
}

pub fn sleep_ms(time: u64) {
    thread::sleep(Duration::from_millis(time));
}

/// Polls until `done`.
#[track_caller]
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    crate::common::eventually(what, || done().then_some(()));
}
