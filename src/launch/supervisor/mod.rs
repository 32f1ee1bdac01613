//! The one who decides: when ranks start, when they are stopped, and how the job went.

mod pmi;
mod stopping;

use std::{sync::mpsc, time::Duration};

use libc::{SIGTERM, SIGTSTP};
use tokio::{
    sync::{
        mpsc::{UnboundedSender, unbounded_channel},
        watch,
    },
    time::Instant,
};

use super::{
    after,
    agent::Agent,
    console::{Console, Feedback},
    input,
    job::{Hosts, Job},
    layout::Layout,
    outcome::{Cause, Outcome},
    pmi::Exchange,
    protocol::{Command, Event, Order, Recipe, Setup, Source, Start, Stream},
    signals::Signals,
    site::{Directions, Site},
    spawn::Tether,
    tree, until,
};
use crate::{
    Config, Result,
    control::{
        fault::Ending,
        host::Host,
        meeting::{Notice, Rules},
        store::Hub,
    },
    sys::{self, process},
    text::{escape, list},
};

/// How long ranks have to report another's failure, and how long we wait for what may be stuck: a
/// killed rank, an agent's answer, the reader of an interrupted job.
const MOMENT: Duration = Duration::from_secs(2);

/// A job only moves forwards through these. Each but the last two ends when every rank has.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    /// Agents are coming up.
    Gathering,
    Running,
    /// A rank has failed, and the others may say so.
    Failing,
    /// Ranks have been asked to stop.
    Stopping,
    Killing,
    /// Agents are cleaning up and sending the last output.
    Finishing,
    /// The last output is being written.
    Draining,
}

struct Supervisor<'a> {
    job: &'a Job,
    id: String,
    layout: Layout,
    /// What tells every rank of its job.
    env: Vec<(String, String)>,
    directions: Directions,
    meeting: Host,
    orders: UnboundedSender<Order>,
    console: Console,
    /// A spawned job has this in place of a console.
    tether: Option<Tether>,
    pmi: Exchange,
    input: Option<mpsc::Sender<()>>,
    phase: Phase,
    /// When the phase ends by itself.
    deadline: Option<Instant>,
    /// The hosts that are not ready yet.
    absent: Vec<bool>,
    /// Each rank's process id, once it has started.
    pids: Vec<Option<u32>>,
    running: Vec<bool>,
    left: usize,
    /// While Ctrl-Z takes effect: how many agents have yet to confirm, and until when they may.
    suspending: Option<(usize, Option<Instant>)>,
    outcome: Outcome,
    status: i32,
    attempt: u32,
    /// Whether the agents have been told that another attempt follows.
    again: bool,
    /// Whether a signal or the time limit has asked for an end, so that we wait for no reader or agent.
    hurried: bool,
    muted: bool,
    log_failed: bool,
}

/// What lasts from one attempt to the next.
struct Lasting {
    limit: process::DescriptorLimit,
    signals: Signals,
    time_limit: Option<Instant>,
}

/// Runs `job`, as often as it may, and returns its status.
pub(super) async fn supervise(job: &Job, layout: Layout) -> Result<i32> {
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
pub(super) async fn supervise_spawned(job: &Job, layout: Layout, tether: Tether) -> Result<i32> {
    let (limit, signals) = (process::DescriptorLimit::raise(), Signals::default());
    let mut lasting = Lasting { limit, signals, time_limit: job.timeout.and_then(after) };
    Ok(run(job, layout, 0, &mut lasting, Some(tether)).await?.0)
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
    let local = layout.seats.iter().filter(|seat| seat.host == 0).count();
    let logs = if job.output_dir.is_some() { size } else { 0 };
    sys::require_descriptors(size + 3 * local + logs + 3 * layout.hosts.len() + 28)?;

    let Site { secret, network, meeting, directions, door } = Site::open(job, &layout, &config)?;
    let (id, parent, store) = match &tether {
        Some(tether) => (tether.id.clone(), tether.parent.clone(), tether.store.clone()),
        None => (sys::random_hex()?, String::new(), Hub::origin(size)),
    };
    let (meeting, mut notices) = Host::with_store(
        vec![meeting],
        secret.clone(),
        store,
        Rules { min_ranks: job.min_ranks, ..Rules::supervised(size, config.dead_after) },
    )?;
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
    loop {
        tokio::select! {
            biased;
            signal = signals.next() => this.on_signal(signal),
            () = until(*time_limit) => {
                *time_limit = None;
                this.interrupt(Cause::Timeout(job.timeout.unwrap_or_default()), SIGTERM);
            }
            () = until(this.deadline) => match this.phase {
                Phase::Finishing => this.conclude(),
                Phase::Draining => return Ok((this.status.max(1), false)),
                _ => this.escalate(),
            },
            () = until(this.suspending.and_then(|(_, deadline)| deadline)) => this.suspend(),
            Some(notice) = notices.recv() => this.on_notice(notice),
            ended = &mut root, if !served => served = ended.map(|_| true)?,
            Some(event) = reports.recv() => this.on_event(event),
            news = feedback.recv() => match news {
                Some(news) => this.on_feedback(news),
                None => return Ok((this.status, this.again && !this.hurried)),
            },
        }
    }
}

impl Supervisor<'_> {
    fn order(&self, host: Option<usize>, command: Command) {
        // The root agent stops listening only after `Finish`.
        let _ = self.orders.send(Order { host, command });
    }

    fn host_of(&self, rank: usize) -> Option<usize> {
        self.layout.seats.get(rank).map(|seat| seat.host)
    }

    fn name(&self, host: usize) -> &str {
        self.layout.hosts.get(host).map_or("?", |host| &host.name)
    }

    fn say(&self, line: &str) {
        if !self.muted {
            self.console.say(line);
        }
    }

    fn on_event(&mut self, event: Event) {
        self.tether.as_ref().inspect(|tether| tether.observe(&event, &self.layout));
        match event {
            Event::Ready { host, name, route } if host < self.absent.len() => {
                self.absent[host] = false;
                if matches!(self.job.hosts, Hosts::Nodes { .. }) {
                    self.layout.hosts[host].name = escape(&name);
                    self.directions.learn(host, route);
                } else if tree::is_below_root(host, self.absent.len()) {
                    self.directions.learn(host, route);
                }
                if self.phase == Phase::Gathering && !self.absent.contains(&true) {
                    self.start();
                }
            }
            Event::Started { rank, pid } if rank < self.pids.len() => self.pids[rank] = Some(pid),
            Event::Failed { host, problem, status } => {
                let place =
                    if self.absent.len() > 1 { format!("host {}: ", self.name(host)) } else { String::new() };
                self.outcome.blame(Cause::Fault { message: place + &escape(&problem), status });
                self.stop(SIGTERM);
                for rank in 0..self.pids.len() {
                    if self.host_of(rank) == Some(host) && self.pids[rank].is_none() {
                        self.on_end(rank, Ending::Status(status));
                    }
                }
            }
            Event::Output(source, _) if self.muted => self.on_feedback(Feedback::Written(source)),
            Event::Output(source, chunk) => self.console.show(source, chunk),
            Event::InputTaken => _ = self.input.as_ref().map(|input| input.send(())),
            Event::Pmi { rank, deed } if rank < self.pids.len() => self.on_pmi(rank, deed),
            Event::Ended { rank, ending } => self.on_end(rank, ending),
            Event::Interrupted { host, signal } if self.phase < Phase::Stopping => {
                self.interrupt(Cause::Signal(signal, Some(self.name(host).into())), signal);
            }
            Event::Suspended => match &mut self.suspending {
                Some((1, _)) => self.suspend(),
                Some((awaited, _)) => *awaited -= 1,
                None => {}
            },
            Event::Lost { host, below, problem } => self.on_loss(host..=host.saturating_add(below), &problem),
            Event::Done if self.phase == Phase::Finishing => self.conclude(),
            Event::Ready { .. }
            | Event::Started { .. }
            | Event::Pmi { .. }
            | Event::Interrupted { .. }
            | Event::Done => {}
        }
    }

    fn start(&mut self) {
        self.phase = Phase::Running;
        if self.tether.is_some() {
            self.start_ranks(true);
            return self.order(self.host_of(0), Command::Input(Default::default()));
        }
        let relay_input = self.host_of(0) != Some(0) || input::in_background();
        self.start_ranks(relay_input);
        if relay_input {
            let (orders, host) = (self.orders.clone(), self.host_of(0));
            match input::relay(move |chunk| _ = orders.send(Order { host, command: Command::Input(chunk) })) {
                Ok(input) => self.input = Some(input),
                Err(cause) => {
                    self.outcome.blame(Cause::Fault {
                        message: format!("cannot start a thread: {cause}"),
                        status: 1,
                    });
                    self.stop(SIGTERM);
                }
            }
        }
    }

    fn start_ranks(&self, relay_input: bool) {
        let mut ranks = vec![Vec::new(); self.layout.hosts.len()];
        self.layout
            .seats
            .iter()
            .enumerate()
            .for_each(|(rank, seat)| ranks[seat.host].push((rank, seat.program)));
        let facts = self.pmi_facts();
        for (host, (ranks, meeting)) in ranks.into_iter().zip(self.directions.for_hosts()).enumerate() {
            let mut env = self.env.clone();
            env.push(("RANKWISE_HOST".into(), self.name(host).into()));
            if !ranks.is_empty() {
                self.order(
                    Some(host),
                    Command::Start(Start { ranks, env, relay_input, meeting, pmi: facts.clone() }),
                );
            }
        }
    }

    fn on_end(&mut self, rank: usize, ending: Ending) {
        if self.phase >= Phase::Finishing || !self.running.get_mut(rank).is_some_and(std::mem::take) {
            return;
        }
        self.left -= 1;
        self.meeting.ended(rank, ending.clone());
        self.tether.as_ref().inspect(|tether| tether.ended(rank, &ending));
        if ending == Ending::Status(0)
            && let Err(offence) = self.pmi.exited(rank)
        {
            self.on_offence(offence);
        }
        if self.outcome.ended(rank, ending) && !self.outcome.is_bearable() && self.phase == Phase::Running {
            self.enter(Phase::Failing, MOMENT.min(self.grace()));
        }
        if self.left == 0 {
            self.finish();
        }
    }

    fn on_loss(&mut self, hosts: std::ops::RangeInclusive<usize>, problem: &str) {
        let mut message = format!("host {} {}", self.name(*hosts.start()), escape(problem));
        let ranks = (0..self.running.len()).filter(|&rank| hosts.contains(&self.layout.seats[rank].host));
        let ranks = Vec::from_iter(ranks);
        let ending = Ending::HostLost(message.clone());
        if self.phase > Phase::Gathering && !ranks.is_empty() {
            message +=
                &format!("; it served {} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, list(&ranks));
        }
        if self.phase == Phase::Running && self.job.min_ranks.is_some() {
            self.say(&message);
        } else if self.phase == Phase::Gathering || ranks.iter().any(|&rank| self.running[rank]) {
            self.outcome.blame(Cause::Fault { message, status: 1 });
        } else {
            self.say(&format!("{message}, whose last output may be missing"));
        }
        if self.phase == Phase::Gathering {
            self.finish();
        }
        for rank in ranks {
            for stream in [Stream::Out, Stream::Err] {
                self.console.show(Source { rank, stream }, Default::default());
            }
            self.on_end(rank, ending.clone());
        }
    }

    fn on_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Warning(warning) => self.say(&warning),
            Notice::Verdict { message, culprits } => self.outcome.verdict(message, culprits),
            Notice::Shrunk(survivors) => {
                self.say(&format!(
                    "the job goes on with {} of its {} ranks",
                    survivors.len(),
                    self.pids.len()
                ));
                self.outcome.shrunk(survivors);
            }
            Notice::Silent(rank) => self.order(self.host_of(rank), Command::Kill(Some(rank))),
        }
    }

    fn on_feedback(&mut self, news: Feedback) {
        match news {
            Feedback::Written(source) => self.order(self.host_of(source.rank), Command::Written(source)),
            Feedback::Kill => self.kill(),
            Feedback::ReaderLeft => {
                self.muted |= self.phase == Phase::Running;
                self.outcome.blame(Cause::ReaderLeft);
                self.stop(SIGTERM);
            }
            Feedback::Unwritable(cause) => {
                self.status = self.status.max(1);
                self.warn(&format!("the job's output is being lost: {cause}"));
            }
            Feedback::LogFailed(rank, cause) => {
                if !std::mem::replace(&mut self.log_failed, true) {
                    self.warn(&format!(
                        "cannot write the log of rank {rank}: {cause}; logs will be incomplete"
                    ));
                }
            }
        }
    }

    /// Says what the writers found, which may be after the console has closed.
    fn warn(&self, line: &str) {
        if self.phase < Phase::Draining {
            self.say(line);
        } else {
            let _ =
                std::io::Write::write_all(&mut std::io::stderr(), format!("rankwise: {line}\n").as_bytes());
        }
    }

    fn describe(&self, rank: usize) -> String {
        let pid = self.pids[rank].map_or(String::new(), |pid| format!(", pid {pid}"));
        format!("rank {rank} ({}{pid})", self.name(self.layout.seats[rank].host))
    }
}
