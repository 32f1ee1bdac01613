//! A job whose ranks are threads, and the thread that plays its launcher.

use std::{
    any::Any,
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Mutex,
    thread,
    time::Duration,
};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::events::{Request, Run, Script};
use crate::{
    Config, Error, Result,
    blocking::World,
    config::{MAX_RANKS, Secret},
    coordinator::{Notice, Rules, server::Server},
    job::fault::Ending,
    net::socket,
    schedule::tuning::Tuning,
    sys::{self, block_on, lock},
};

/// When all ranks have waited this long, the test has deadlocked.
const DEADLOCK_AFTER: Duration = Duration::from_secs(3);

pub(super) struct TestJob {
    pub size: usize,
    pub config: Config,
    pub tuning: Option<Tuning>,
    pub min_ranks: Option<usize>,
}

/// How each rank has ended, in the order in which they did.
type Outcomes<R> = Vec<(usize, Result<Option<R>, Box<dyn Any + Send>>)>;

impl TestJob {
    pub fn new(size: usize, config: Config) -> Self {
        Self { size, config, tuning: None, min_ranks: None }
    }

    /// Returns the results in rank order.
    pub fn run_unharmed<R: Send>(
        &self,
        configure: impl Fn(usize, Config) -> Config + Sync,
        rank: impl Fn(World) -> R + Sync,
    ) -> Vec<R> {
        self.run(None, configure, rank).0.into_iter().flatten().collect()
    }

    /// Returns the results by job rank, and the indices of the harms in `script` whose calls never came.
    pub fn run<R: Send>(
        &self,
        script: Option<&Script>,
        configure: impl Fn(usize, Config) -> Config + Sync,
        rank: impl Fn(World) -> R + Sync,
    ) -> (Vec<Option<R>>, Vec<usize>) {
        let Self { size, tuning, .. } = *self;
        assert!((1..=MAX_RANKS).contains(&size), "a job has 1 to {MAX_RANKS} ranks, not {size}");
        let channel = unbounded_channel();
        let run = script.map(|script| Run::new(script.clone(), channel.0.clone()));
        let outcomes = Mutex::new(Outcomes::new());
        let run_rank = |number: usize, config: Config| {
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let mut config = configure(number, config.rank(number));
                // A short timeout is meant for the calls, and a newcomer may wait in `init` for many of them.
                let timeout = config.timeout;
                if number >= size {
                    config.timeout = Duration::MAX;
                }
                let mut world = match block_on(crate::World::join(config, tuning)) {
                    Ok(world) => world,
                    Err(_) if number >= size => return None,
                    Err(error) => panic!("rank {number} cannot join: {error}"),
                };
                world.set_timeout(timeout);
                if let Some(run) = &run {
                    world.set_call_hook(|process| run.hook(process));
                }
                Some(rank(world.into()))
            }));
            // What a rank does after its death does not count, whether it has caught the unwinding or passed it on.
            let is_dead = run.as_ref().is_some_and(|run| run.has_harmed(number));
            lock(&outcomes).push((number, if is_dead { Ok(None) } else { outcome }));
        };
        // A runtime cannot run on a thread that may be inside another.
        let job = thread::scope(|scope| scope.spawn(|| self.supervise(channel, &run_rank)).join());
        let culprits =
            job.unwrap_or_else(|panic| resume_unwind(panic)).unwrap_or_else(|error| panic!("{error}"));

        let outcomes = std::mem::take(&mut *lock(&outcomes));
        let (mut results, mut panics) = (Vec::from_iter(outcomes.iter().map(|_| None)), Vec::new());
        for (number, outcome) in outcomes {
            match outcome {
                Ok(result) => results[number] = result,
                Err(panic) => panics.push((number, panic)),
            }
        }
        match panics.into_iter().min_by_key(|(number, _)| !culprits.contains(number)) {
            Some((_, panic)) => resume_unwind(panic),
            None => (results, run.map_or_else(Vec::new, |run| run.unharmed())),
        }
    }

    /// Hosts the coordinator while the ranks run. Returns the ranks that the first verdict names.
    fn supervise(
        &self,
        (sender, mut requests): (UnboundedSender<Request>, UnboundedReceiver<Request>),
        run_rank: &(dyn Fn(usize, Config) + Sync),
    ) -> Result<Vec<usize>> {
        let failed = |cause| Error::io("start a test job", cause);
        let runtime = sys::runtime()?;
        let listener = socket::listen(socket::loopback(), None)?;
        let secret = Secret::random()?;
        let addr = listener.local_addr().map_err(failed)?.to_string();
        let config = self.config.clone().size(self.size).addr(addr).in_job(sys::random_hex()?, &secret);
        // Threads cannot fall silent alone, and a debugger may stop them.
        let rules = Rules {
            deadlock_after: Some(DEADLOCK_AFTER),
            min_ranks: self.min_ranks,
            ..Rules::supervised(self.size, None)
        };
        let (server, mut notices) =
            runtime.block_on(async { Server::start(vec![listener], secret, rules) })?;

        thread::scope(|scope| {
            let mut outcome = Ok(());
            let mut start = |number| {
                let (config, ending) = (config.clone(), sender.clone());
                let started =
                    thread::Builder::new().name(format!("rank {number}")).spawn_scoped(scope, move || {
                        run_rank(number, config);
                        let _ = ending.send(Request::Ended(number));
                    });
                if let Err(cause) = started {
                    server.ended(number, Ending::Status(1));
                    let _ = sender.send(Request::Ended(number));
                    outcome = Err(failed(cause));
                }
            };
            for number in 0..self.size {
                start(number);
            }
            let (mut started, mut ended, mut culprits) = (self.size, 0, None);
            // The senders that ranks wait on: by the newcomer that they have asked for, and by the rank that hangs.
            let (mut joining, mut hanging) = (HashMap::new(), HashMap::new());
            runtime.block_on(async {
                while ended < started {
                    tokio::select! {
                        biased;
                        Some(notice) = notices.recv() => match notice {
                            Notice::Verdict { culprits: named, .. } => {
                                culprits.get_or_insert(named);
                            }
                            Notice::Waiting(newcomer) => {
                                if let Some(asker) = joining.remove(&newcomer) {
                                    let _ = std::sync::mpsc::Sender::send(&asker, ());
                                }
                            }
                            Notice::Silent(rank) => {
                                hanging.remove(&rank);
                            }
                            _ => {}
                        },
                        Some(request) = requests.recv() => match request {
                            Request::Newcomer(asker) => {
                                server.invite(started);
                                joining.insert(started, asker);
                                start(started);
                                started += 1;
                            }
                            Request::Hang(rank, release) => {
                                hanging.insert(rank, release);
                            }
                            Request::Ended(rank) => {
                                server.ended(rank, Ending::Status(0));
                                joining.remove(&rank);
                                ended += 1;
                            }
                        },
                    }
                    if culprits.is_some() || ended + hanging.len() == started {
                        hanging.clear();
                    }
                }
            });
            outcome.map(|()| culprits.unwrap_or_default())
        })
    }
}
