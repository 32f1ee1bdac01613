//! Setting a supervisor up, and feeding it events until its attempt at the job is over.

use std::time::Duration;

use libc::{SIGTERM, SIGTSTP};
use tokio::{
    sync::{mpsc::unbounded_channel, watch},
    time::Instant,
};

use super::{
    nodes::REJOIN,
    state::{Newcomers, Phase, Supervisor, as_launched},
};
use crate::{
    Config, Result,
    coordinator::{Rules, server::Server},
    launch::{
        agent::Agent,
        console::Console,
        debugger,
        job::{Hosts, Job},
        layout::Layout,
        listeners::Listeners,
        outcome::{Cause, Outcome},
        pmi::exchange::Exchange,
        protocol::{LaunchSpec, Setup},
        ranks,
        runtime::{after, until},
        signals::Signals,
        spawn::recorder::Recorder,
    },
    net::retry::Backoff,
    store::Store,
    sys::{self, process},
    telemetry::{
        observer::{Answer, Question},
        profile::TraceFile,
    },
};

/// The pause before a restart doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// After an attempt that lasted this long, the pause is the first again.
const HEALTHY: Duration = Duration::from_secs(60);

/// How long a restart waits for the ports of the attempt before it.
const PORT_WAIT: Duration = Duration::from_secs(10);

/// What lasts from one attempt to the next.
struct Persistent {
    limit: process::DescriptorLimit,
    signals: Signals,
    time_limit: Option<Instant>,
    /// Before the next attempt's ranks start.
    pause: Option<Duration>,
}

/// Runs `job`, as often as it may, and returns its status.
pub(in crate::launch) async fn supervise(job: &Job, layout: Layout) -> Result<i32> {
    let (limit, signals) = (process::DescriptorLimit::raise(), Signals::catch(&[SIGTSTP])?);
    let mut persistent = Persistent { limit, signals, time_limit: job.timeout.and_then(after), pause: None };
    let mut attempt = 0;
    loop {
        let began = Instant::now();
        match run(job, layout.clone(), attempt, &mut persistent, None).await? {
            (_, true) => attempt += 1,
            (status, false) => return Ok(status),
        }
        let last = persistent.pause.filter(|_| began.elapsed() < HEALTHY);
        persistent.pause = Some(last.map_or(FIRST_PAUSE, |last| (2 * last).min(LONGEST_PAUSE)));
    }
}

/// Runs a job that a rank has spawned, and leaves that process's signals and streams alone.
pub(in crate::launch) async fn supervise_spawned(
    job: &Job,
    layout: Layout,
    recorder: Recorder,
) -> Result<i32> {
    let (limit, signals) = (process::DescriptorLimit::raise(), Signals::default());
    let mut persistent = Persistent { limit, signals, time_limit: job.timeout.and_then(after), pause: None };
    Ok(run(job, layout, 0, &mut persistent, Some(recorder)).await?.0)
}

/// The descriptors that the supervisor and its own host's agent need together.
fn descriptors(job: &Job, layout: &Layout) -> usize {
    /// Listeners for ranks, observers and agents, an observer, a trace, and room for an `accept`.
    const STANDING: usize = 6;
    /// A host's link, its cache's connection, and its ssh: two pipes and a handle.
    const PER_HOST: usize = 5;
    let size = layout.placements.len();
    let logs = if job.output_dir.is_some() { size } else { 0 };
    let local = layout.placements.iter().filter(|placement| placement.host == 0).count();
    STANDING + size + logs + PER_HOST * layout.hosts.len() + ranks::descriptors(local)
}

/// The last attempt's sockets close only when its tasks have been dropped, and a child may hold one until its `exec`.
async fn listen(job: &Job, layout: &Layout, config: &Config, attempt: u32) -> Result<Listeners> {
    let backoff = Backoff::new(if attempt > 0 { PORT_WAIT } else { Duration::ZERO }, FIRST_PAUSE);
    backoff.run(|_| std::future::ready(Listeners::open(job, layout, config)), |_| true).await
}

/// Returns the attempt's status, and whether another is due.
async fn run(
    job: &Job,
    layout: Layout,
    attempt: u32,
    persistent: &mut Persistent,
    mut recorder: Option<Recorder>,
) -> Result<(i32, bool)> {
    let Persistent { limit, ref mut signals, ref mut time_limit, pause } = *persistent;
    let config = Config::from_env()?;
    let size = layout.placements.len();
    let min_ranks = job.least_ranks(size);
    let need = descriptors(job, &layout);
    sys::require_descriptors(need..=need)?;

    let Listeners { secret, network, coordinator: listener, addresses, agent_listener } =
        listen(job, &layout, &config, attempt).await?;
    let (id, parent, store) = match &recorder {
        Some(recorder) => (recorder.id.clone(), recorder.parent.clone(), recorder.store.clone()),
        None => (sys::random_hex()?, String::new(), Store::origin(size)),
    };
    let (coordinator, mut notices) = Server::with_store(
        vec![listener],
        secret.clone(),
        store,
        Rules { min_ranks, job: Some(id.clone()), ..Rules::supervised(size, config.dead_after) },
    )?;
    let trace = job.profile.as_deref().map(TraceFile::open).transpose()?;
    if trace.is_some() {
        coordinator.ask(Question::StartRecording).await;
    }
    let (console, mut feedback) = match recorder.as_mut().and_then(|recorder| recorder.requests.take()) {
        Some(requests) => (Console::default(), requests),
        None => Console::open(job, size, attempt > 0)?,
    };
    let mut env = vec![
        ("RANKWISE_SIZE".into(), size.to_string()),
        ("RANKWISE_JOB".into(), id.clone()),
        ("RANKWISE_PARENT".into(), parent),
        ("RANKWISE_ATTEMPT".into(), attempt.to_string()),
    ];
    env.extend(debugger::timeout(job));
    env.extend(network.interface.iter().map(|interface| ("RANKWISE_INTERFACE".into(), interface.clone())));
    env.extend(
        network
            .ports
            .iter()
            .map(|ports| ("RANKWISE_PORT_RANGE".into(), format!("{}-{}", ports.start(), ports.end()))),
    );

    let mut rejoin_limit = pause.filter(|_| network.takes_nodes).and_then(|pause| after(pause + REJOIN));
    let below = layout.hosts[1..].iter().map(|host| host.login.clone()).collect();
    let setup = Setup { host: 0, node: 0, below, network, spec: LaunchSpec::of(job), shape: layout.shape() };
    let (commands, inbox) = unbounded_channel();
    let (events, mut incoming) = unbounded_channel();
    let suspended = watch::Sender::new(false);
    let root = Agent { setup, secret, limit, agent_listener, route: None, events, suspended }.serve(inbox);
    tokio::pin!(root);

    let (hosts, ranks) = as_launched(&layout);
    let mut supervisor = Supervisor {
        job,
        id,
        env,
        addresses,
        coordinator,
        commands,
        console,
        recorder,
        pmi: Exchange::new(size),
        input: None,
        raw_input: None,
        traced: None,
        held: false,
        phase: Phase::Gathering,
        deadline: pause.and_then(after),
        hosts,
        ranks,
        streams: Default::default(),
        torch: None,
        newcomers: Newcomers {
            next: size,
            replaced: 0,
            postponed: Vec::new(),
            gone: Default::default(),
            largest: size,
        },
        probed: Default::default(),
        has_waited_for_nodes: false,
        left: size,
        suspending: None,
        outcome: Outcome::new(min_ranks.map(|least| size - least)),
        attempt,
        restart: false,
        status: 0,
        interrupted: false,
        muted: false,
        log_failed: false,
        layout,
    };
    let mut served = false;
    let outcome = loop {
        // ssh waits for the end of the pause too. Nodes may join during it, and so hear of a signal.
        let pausing = supervisor.phase == Phase::Gathering && supervisor.deadline.is_some();
        let serving = !served && (!pausing || matches!(job.hosts, Hosts::Nodes { .. }));
        tokio::select! {
            biased;
            signal = signals.next() => supervisor.on_signal(signal),
            () = until(*time_limit) => {
                *time_limit = None;
                supervisor.interrupt(Cause::Timeout(job.timeout.unwrap_or_default()), SIGTERM);
            }
            () = until(supervisor.deadline) => match supervisor.phase {
                Phase::Finishing => supervisor.publish_summary(),
                Phase::Draining => break (supervisor.status.max(1), false),
                _ => supervisor.escalate(),
            },
            () = until(rejoin_limit) => {
                (rejoin_limit, supervisor.has_waited_for_nodes) = (None, true);
                supervisor.start_if_ready();
            }
            () = until(supervisor.suspending.and_then(|(_, deadline)| deadline)) => supervisor.suspend(),
            Some(notice) = notices.recv() => supervisor.on_notice(notice),
            ended = &mut root, if serving => served = ended.map(|_| true)?,
            Some(event) = incoming.recv() => supervisor.on_event(event),
            item = feedback.recv() => match item {
                Some(item) => supervisor.on_feedback(item),
                None => break (supervisor.status, supervisor.restart && !supervisor.interrupted),
            },
        }
    };
    if let Some(trace) = trace {
        supervisor.write_profile(trace).await;
    }
    Ok(outcome)
}

impl Supervisor<'_> {
    /// A trace that cannot be written does not change how the job went.
    async fn write_profile(&self, mut trace: TraceFile) {
        match self.coordinator.ask(Question::StopRecording).await {
            Some(Answer::Profile(mut profile)) => {
                let written = trace.write(&mut profile);
                for line in profile.to_string().lines() {
                    self.warn(line);
                }
                if let Err(error) = written {
                    self.warn(&error.to_string());
                }
            }
            _ => self.warn("no trace was written, because `rankwise profile stop` has taken the recording"),
        }
    }
}
