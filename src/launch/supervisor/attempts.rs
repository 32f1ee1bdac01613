//! Setting a supervisor up, and feeding it events until its attempt at the job is over.

use libc::{SIGTERM, SIGTSTP};
use tokio::{
    sync::{mpsc::unbounded_channel, watch},
    time::Instant,
};

use super::{Phase, Supervisor};
use crate::{
    Config, Result,
    coordinator::{Rules, server::Server},
    launch::{
        after,
        agent::Agent,
        console::Console,
        job::Job,
        layout::Layout,
        outcome::{Cause, Outcome},
        pmi::Exchange,
        protocol::{Recipe, Setup},
        ranks,
        signals::Signals,
        site::Site,
        spawn::Tether,
        until,
    },
    store::Store,
    sys::{self, process},
    telemetry::{
        observer::{Answer, Question},
        profile::TraceFile,
    },
};

/// What lasts from one attempt to the next.
struct Lasting {
    limit: process::DescriptorLimit,
    signals: Signals,
    time_limit: Option<Instant>,
}

/// Runs `job`, as often as it may, and returns its status.
pub(in crate::launch) async fn supervise(job: &Job, layout: Layout) -> Result<i32> {
    let (limit, signals) = (process::DescriptorLimit::raise(), Signals::catch(&[SIGTSTP])?);
    let mut lasting = Lasting { limit, signals, time_limit: job.timeout.and_then(after) };
    let mut attempt = 0;
    loop {
        match run(job, layout.clone(), attempt, &mut lasting, None).await? {
            (_, true) => attempt += 1,
            (status, false) => return Ok(status),
        }
    }
}

/// Runs a job that a rank has spawned, and leaves that process's signals and streams alone.
pub(in crate::launch) async fn supervise_spawned(job: &Job, layout: Layout, tether: Tether) -> Result<i32> {
    let (limit, signals) = (process::DescriptorLimit::raise(), Signals::default());
    let mut lasting = Lasting { limit, signals, time_limit: job.timeout.and_then(after) };
    Ok(run(job, layout, 0, &mut lasting, Some(tether)).await?.0)
}

/// The descriptors that the supervisor and its own host's agent need together.
fn descriptors(job: &Job, layout: &Layout) -> usize {
    /// Listeners for ranks, observers and agents, an observer, a trace, and room for an `accept`.
    const STANDING: usize = 6;
    /// A host's link, its cache's line, and its ssh: two pipes and a handle.
    const PER_HOST: usize = 5;
    let size = layout.seats.len();
    let logs = if job.output_dir.is_some() { size } else { 0 };
    let local = layout.seats.iter().filter(|comm| comm.host == 0).count();
    STANDING + size + logs + PER_HOST * layout.hosts.len() + ranks::descriptors(local)
}

/// Returns the attempt's status, and whether another is due.
async fn run(
    job: &Job,
    layout: Layout,
    attempt: u32,
    lasting: &mut Lasting,
    mut tether: Option<Tether>,
) -> Result<(i32, bool)> {
    let Lasting { limit, ref mut signals, ref mut time_limit } = *lasting;
    let config = Config::from_env()?;
    let size = layout.seats.len();
    let need = descriptors(job, &layout);
    sys::require_descriptors(need..=need)?;

    let Site { secret, network, meeting, directions, door } = Site::open(job, &layout, &config)?;
    let (id, parent, store) = match &tether {
        Some(tether) => (tether.id.clone(), tether.parent.clone(), tether.store.clone()),
        None => (sys::random_hex()?, String::new(), Store::origin(size)),
    };
    let (meeting, mut notices) = Server::with_store(
        vec![meeting],
        secret.clone(),
        store,
        Rules { min_ranks: job.min_ranks, ..Rules::supervised(size, config.dead_after) },
    )?;
    let trace = job.profile.as_deref().map(TraceFile::open).transpose()?;
    if trace.is_some() {
        meeting.ask(Question::StartRecording).await;
    }
    let (console, mut feedback) = match tether.as_mut().and_then(|tether| tether.reports.take()) {
        Some(reports) => (Console::default(), reports),
        None => Console::open(job, size, attempt > 0)?,
    };
    let mut env = vec![
        ("RANKWISE_SIZE".into(), size.to_string()),
        ("RANKWISE_JOB".into(), id.clone()),
        ("RANKWISE_PARENT".into(), parent),
        ("RANKWISE_ATTEMPT".into(), attempt.to_string()),
    ];
    env.extend(
        network
            .ports
            .iter()
            .map(|ports| ("RANKWISE_PORT_RANGE".into(), format!("{}-{}", ports.start(), ports.end()))),
    );

    let below = layout.hosts[1..].iter().map(|host| host.login.clone()).collect();
    let setup = Setup { host: 0, below, network, recipe: Recipe::of(job), shape: layout.shape() };
    let (orders, inbox) = unbounded_channel();
    let (events, mut reports) = unbounded_channel();
    let suspended = watch::Sender::new(false);
    let root = Agent { setup, secret, limit, door, route: None, events, suspended }.serve(inbox);
    tokio::pin!(root);

    let mut this = Supervisor {
        job,
        id,
        env,
        directions,
        meeting,
        orders,
        console,
        tether,
        pmi: Exchange::new(size),
        input: None,
        phase: Phase::Gathering,
        deadline: None,
        absent: vec![true; layout.hosts.len()],
        pids: vec![None; size],
        running: vec![true; size],
        left: size,
        suspending: None,
        outcome: Outcome::new(job.min_ranks.map(|least| size - least)),
        attempt,
        again: false,
        status: 0,
        hurried: false,
        muted: false,
        log_failed: false,
        layout,
    };
    let mut served = false;
    let outcome = loop {
        tokio::select! {
            biased;
            signal = signals.next() => this.on_signal(signal),
            () = until(*time_limit) => {
                *time_limit = None;
                this.interrupt(Cause::Timeout(job.timeout.unwrap_or_default()), SIGTERM);
            }
            () = until(this.deadline) => match this.phase {
                Phase::Finishing => this.conclude(),
                Phase::Draining => break (this.status.max(1), false),
                _ => this.escalate(),
            },
            () = until(this.suspending.and_then(|(_, deadline)| deadline)) => this.suspend(),
            Some(notice) = notices.recv() => this.on_notice(notice),
            ended = &mut root, if !served => served = ended.map(|_| true)?,
            Some(event) = reports.recv() => this.on_event(event),
            news = feedback.recv() => match news {
                Some(news) => this.on_feedback(news),
                None => break (this.status, this.again && !this.hurried),
            },
        }
    };
    if let Some(trace) = trace {
        this.write_profile(trace).await;
    }
    Ok(outcome)
}

impl Supervisor<'_> {
    /// A trace that cannot be written does not change how the job went.
    async fn write_profile(&self, mut trace: TraceFile) {
        match self.meeting.ask(Question::StopRecording).await {
            Some(Answer::Profile(mut profile)) => {
                let written = trace.write(&mut profile);
                profile.to_string().lines().for_each(|line| self.warn(line));
                written.unwrap_or_else(|error| self.warn(&error.to_string()));
            }
            _ => self.warn("no trace was written, because `rankwise profile stop` has taken the recording"),
        }
    }
}
