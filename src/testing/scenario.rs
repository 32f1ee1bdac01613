//! Jobs in which ranks die, get stuck and join at chosen calls.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

use super::{
    events::{Harm, Script},
    job::TestJob,
};
use crate::{Config, blocking::World};

/// An elastic job of threads, for testing a program's recovery inside `cargo test`.
///
/// Ranks go by their [`job_rank`](crate::World::job_rank). Each counts its calls from 1, over all its worlds: every
/// collective, send and receive, started or not, and `shrink`. A call that is made of several, such as
/// [`begin_step`](crate::World::begin_step), counts each, and so does every copy within a
/// [`sync_state`](crate::World::sync_state).
///
/// ```
/// use rankwise::{Op, StepStart, blocking::World, testing::Scenario};
///
/// fn train(mut world: World) -> [u64; 1] {
///     let (mut step, mut total) = (0, [0]);
///     while world.begin_step(&mut step, &mut [&mut total]).unwrap() != StepStart::Left && step < 3 {
///         match world.allreduce_one(step, Op::Max) {
///             Ok(value) => (step, total[0]) = (step + 1, total[0] + value),
///             Err(error) => assert!(error.is_recoverable()),
///         }
///     }
///     total
/// }
///
/// let totals = Scenario::new(3).kill(0, 6).respawn().run(train);
/// assert_eq!(totals, [None, Some([3]), Some([3]), Some([3])]);
///
/// Scenario::new(2).run_with_each_death(train, |totals| assert!(totals.iter().flatten().all(|total| *total == [3])));
/// ```
#[derive(Clone, Debug)]
#[must_use = "a scenario does nothing until it is run"]
pub struct Scenario {
    size: usize,
    min_ranks: usize,
    config: Config,
    script: Script,
}

impl Scenario {
    /// A job that starts with `size` ranks, and goes on while one is left.
    pub fn new(size: usize) -> Self {
        Self { size, min_ranks: 1, config: Config::isolated(), script: Script::default() }
    }

    /// The fewest ranks with which the job goes on, as `--min-ranks` sets it.
    pub fn min_ranks(self, min_ranks: usize) -> Self {
        Self { min_ranks, ..self }
    }

    /// Settings of your own, as for [`run_with`](super::run_with).
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Kills `rank` in its call of that number. The others get [`RankLost`](crate::ErrorKind::RankLost).
    ///
    /// Its thread unwinds as from a panic, with no message, so its values are dropped.
    pub fn kill(mut self, rank: usize, call: usize) -> Self {
        self.script.harms.push((rank, call, Harm::Kill));
        self
    }

    /// Keeps `rank` from making its call of that number, as a stuck loader would, until it is evicted. The others get
    /// [`Timeout`](crate::ErrorKind::Timeout), so give the [`config`](Self::config) a short one.
    pub fn hang(mut self, rank: usize, call: usize) -> Self {
        self.script.harms.push((rank, call, Harm::Hang));
        self
    }

    /// Adds a newcomer, which is waiting in `init` before any rank makes its call of that number.
    pub fn newcomer(mut self, call: usize) -> Self {
        self.script.newcomers.push(call);
        self
    }

    /// Replaces each rank that is killed or hangs with a newcomer, which is waiting by the time the others notice.
    pub fn respawn(mut self) -> Self {
        self.script.respawns = true;
        self
    }

    /// Runs `rank` on every rank, and returns the results by job rank. Newcomers come last, in the order in which they
    /// were started. A rank that was killed or evicted has no result, and nor has a newcomer that was never admitted.
    ///
    /// # Panics
    ///
    /// As [`run`](super::run) does, and if a rank ends before the call at which it was to be killed or to hang.
    pub fn run<R: Send>(&self, rank: impl Fn(World) -> R + Sync) -> Vec<Option<R>> {
        let (results, unharmed) = self.play(&rank);
        if let Some(&at) = unharmed.first() {
            let (rank, call, _) = self.script.harms[at];
            panic!("rank {rank} never came to its call {call}");
        }
        results
    }

    /// [Runs](Self::run) the scenario as it is, and then once more for each call of each rank, newcomers too, with
    /// that rank killed in that call. `check` gets the results of every run. Returns the number of deaths tried.
    ///
    /// # Panics
    ///
    /// If a rank or `check` does. The message then says which death it was, so that [`kill`](Self::kill) can repeat it.
    pub fn run_with_each_death<R: Send>(
        &self,
        rank: impl Fn(World) -> R + Sync,
        mut check: impl FnMut(Vec<Option<R>>),
    ) -> usize {
        let results = self.run(&rank);
        let (ranks, added, mut deaths) = (results.len(), self.script.harms.len(), 0);
        check(results);
        for victim in 0..ranks {
            for call in 1.. {
                let has_died = catch_unwind(AssertUnwindSafe(|| {
                    let (results, unharmed) = self.clone().kill(victim, call).play(&rank);
                    let has_died = !unharmed.contains(&added);
                    if has_died {
                        check(results);
                    }
                    has_died
                }));
                if !has_died.unwrap_or_else(|panic| blame(panic, victim, call)) {
                    break;
                }
                deaths += 1;
            }
        }
        deaths
    }

    /// Also returns the indices of the harms whose calls never came.
    fn play<R: Send>(&self, rank: &(impl Fn(World) -> R + Sync)) -> (Vec<Option<R>>, Vec<usize>) {
        let Self { size, min_ranks, .. } = *self;
        assert!((1..=size).contains(&min_ranks), "min_ranks is {min_ranks}, but the job has {size} ranks");
        let job = TestJob { min_ranks: Some(min_ranks), ..TestJob::new(size, self.config.clone()) };
        job.run(Some(&self.script), |_, config| config, rank)
    }
}

fn blame(panic: Box<dyn Any + Send>, victim: usize, call: usize) -> ! {
    let message =
        panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    match message {
        Some(message) => panic!("with rank {victim} killed at its call {call}: {message}"),
        None => resume_unwind(panic),
    }
}
