//! Ranks as threads, for your own `cargo test`.

mod events;
mod job;
mod scenario;

use self::job::TestJob;
pub use self::scenario::Scenario;
use crate::{Config, blocking::World};

/// Runs `rank` on `size` threads, each with its own rank of one world, and returns their results in rank order.
///
/// The ranks use the ordinary transports, but no environment variable, fixed port or global, so tests
/// can run in parallel. When every rank has been stuck in a call for three seconds, all get
/// [`ErrorKind::Deadlock`](crate::ErrorKind::Deadlock), with a list of what each was waiting for. A rank also counts as
/// stuck while a started call of its own is, if another thread or a callback waits for that.
///
/// ```
/// use rankwise::{Op, testing};
///
/// let sums = testing::run(3, |mut world| world.allreduce_one(world.rank(), Op::Sum).unwrap());
/// assert_eq!(sums, [3, 3, 3]);
/// ```
///
/// # Panics
///
/// If the job cannot start, or if a rank panics. Other ranks then tend to panic on the errors that
/// they get; the panic that goes on is the one that caused the rest.
pub fn run<R: Send>(size: usize, rank: impl Fn(World) -> R + Sync) -> Vec<R> {
    run_with(size, Config::isolated(), rank)
}

/// [`run`], with settings of your own.
///
/// The job has its own ranks, size, address and secret, whatever `config` says, and a silent rank never counts as
/// dead. [`Config::new`] takes the other settings from the environment.
///
/// ```
/// use rankwise::{Config, Op, Transport, testing};
///
/// let tcp = Config::new().transport(Transport::Tcp);
/// let sums = testing::run_with(3, tcp, |mut world| world.allreduce_one(world.rank(), Op::Sum).unwrap());
/// assert_eq!(sums, [3, 3, 3]);
/// ```
///
/// # Panics
///
/// As [`run`] does, and if a setting is wrong.
pub fn run_with<R: Send>(size: usize, config: Config, rank: impl Fn(World) -> R + Sync) -> Vec<R> {
    TestJob::new(size, config).run_unharmed(|_, config| config, rank)
}

/// [`run`], with each rank's settings passed through `configure`.
#[cfg(test)]
pub(crate) fn run_tuned<R: Send>(
    size: usize,
    configure: impl Fn(usize, Config) -> Config + Sync,
    tuning: Option<crate::schedule::tuning::Tuning>,
    rank: impl Fn(World) -> R + Sync,
) -> Vec<R> {
    TestJob { tuning, ..TestJob::new(size, Config::isolated()) }.run_unharmed(configure, rank)
}
