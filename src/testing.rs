//! Ranks as threads, for your own `cargo test`.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use crate::{
    Config, Error, Result,
    blocking::World,
    config::{MAX_RANKS, Secret},
    coordinator::{Notice, Rules, server::Server},
    job::fault::Ending,
    net::socket,
    schedule::tuning::Tuning,
    sys::block_on,
};

/// When all ranks have waited this long, the test has deadlocked.
const DEADLOCK_AFTER: Duration = Duration::from_secs(3);

/// Runs `rank` on `size` threads, each with its own rank of one world, and returns their results in rank order.
///
/// The ranks use the ordinary transports, but no environment variable, fixed port or global, so tests
/// can run in parallel. When every rank has been stuck in a call for three seconds, all get
/// [`ErrorKind::Deadlock`](crate::ErrorKind::Deadlock), with a list of what each was waiting for.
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
    run_job(size, config, |_, config| config, None, rank)
}

/// [`run`], with each rank's settings passed through `configure`.
#[cfg(test)]
pub(crate) fn run_tuned<R: Send>(
    size: usize,
    configure: impl Fn(usize, Config) -> Config + Sync,
    tuning: Option<Tuning>,
    rank: impl Fn(World) -> R + Sync,
) -> Vec<R> {
    run_job(size, Config::isolated(), configure, tuning, rank)
}

fn run_job<R: Send>(
    size: usize,
    config: Config,
    configure: impl Fn(usize, Config) -> Config + Sync,
    tuning: Option<Tuning>,
    rank: impl Fn(World) -> R + Sync,
) -> Vec<R> {
    assert!((1..=MAX_RANKS).contains(&size), "a job has 1 to {MAX_RANKS} ranks, not {size}");
    let endings = AtomicUsize::new(0);
    let run_rank = |number: usize, config: Config| {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let joined = block_on(crate::World::join(configure(number, config.rank(number)), tuning));
            rank(joined.unwrap_or_else(|error| panic!("rank {number} cannot join: {error}")).into())
        }));
        outcome.map_err(|panic| (endings.fetch_add(1, Ordering::Relaxed), number, panic))
    };
    // A runtime cannot run on a thread that may be inside another.
    let job = thread::scope(|scope| scope.spawn(|| supervise(size, config, &run_rank)).join());
    let (outcomes, culprits) =
        job.unwrap_or_else(|panic| resume_unwind(panic)).unwrap_or_else(|error| panic!("{error}"));

    let mut panics = Vec::new();
    let results =
        outcomes.into_iter().filter_map(|outcome| outcome.map_err(|panic| panics.push(panic)).ok()).collect();
    match panics.into_iter().min_by_key(|(order, number, _)| (!culprits.contains(number), *order)) {
        Some((_, _, panic)) => resume_unwind(panic),
        None => results,
    }
}

/// Hosts the coordinator while the ranks run. Returns their outcomes, and the ranks that the first verdict names.
fn supervise<T: Send>(
    size: usize,
    config: Config,
    run_rank: &(impl Fn(usize, Config) -> T + Sync),
) -> Result<(Vec<T>, Vec<usize>)> {
    let failed = |cause| Error::io("start a test job", cause);
    let runtime = crate::sys::runtime()?;
    let listener = socket::listen(socket::loopback(), None)?;
    let secret = Secret::random()?;
    let addr = listener.local_addr().map_err(failed)?.to_string();
    let config = config.size(size).addr(addr).in_job(crate::sys::random_hex()?, &secret);
    // Threads cannot die alone, and a debugger may stop them.
    let (server, mut notices) = runtime.block_on(async {
        Server::start(
            vec![listener],
            secret,
            Rules { deadlock_after: Some(DEADLOCK_AFTER), ..Rules::supervised(size, None) },
        )
    })?;

    let outcomes = thread::scope(|scope| {
        let (running, mut all_ended) = tokio::sync::mpsc::channel::<()>(1);
        let start = |number| {
            let (config, running, server) = (config.clone(), running.clone(), &server);
            let thread =
                thread::Builder::new().name(format!("rank {number}")).spawn_scoped(scope, move || {
                    let _running = running;
                    let outcome = run_rank(number, config);
                    server.ended(number, Ending::Status(0));
                    outcome
                });
            if thread.is_err() {
                server.ended(number, Ending::Status(1));
            }
            thread
        };
        let threads = Vec::from_iter((0..size).map(start));
        drop(running);
        runtime.block_on(all_ended.recv());
        let finish = |thread: thread::ScopedJoinHandle<'_, T>| {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))
        };
        threads.into_iter().map(|thread| thread.map(finish).map_err(failed)).collect::<Result<Vec<T>>>()
    })?;
    let culprits = std::iter::from_fn(|| notices.try_recv().ok()).find_map(|notice| match notice {
        Notice::Verdict { culprits, .. } => Some(culprits),
        _ => None,
    });
    Ok((outcomes, culprits.unwrap_or_default()))
}
