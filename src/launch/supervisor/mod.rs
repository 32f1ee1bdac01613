//! The one who decides: when ranks start, when they are stopped, and how the job went.

mod attempts;
mod pmi;
mod stopping;

use std::{sync::mpsc, time::Duration};

use libc::SIGTERM;
use tokio::{sync::mpsc::UnboundedSender, time::Instant};

pub(super) use self::attempts::{supervise, supervise_spawned};
use super::{
    console::{Console, Feedback},
    input,
    job::{Hosts, Job},
    layout::Layout,
    outcome::{Cause, Outcome},
    pmi::Exchange,
    protocol::{Command, Event, Order, Source, Start, Stream},
    site::Directions,
    spawn::Tether,
    tree,
};
use crate::{
    coordinator::{Notice, server::Server},
    job::fault::Ending,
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
    meeting: Server,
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

impl Supervisor<'_> {
    fn order(&self, host: Option<usize>, command: Command) {
        // The root agent stops listening only after `Finish`.
        let _ = self.orders.send(Order { host, command });
    }

    fn host_of(&self, rank: usize) -> Option<usize> {
        self.layout.seats.get(rank).map(|comm| comm.host)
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
            // A host that is about to be shut down takes only its own ranks with it.
            Event::Interrupted { host, signal }
                if self.phase == Phase::Running && self.job.min_ranks.is_some() =>
            {
                self.order(Some(host), Command::Signal(signal));
            }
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
            .for_each(|(rank, comm)| ranks[comm.host].push((rank, comm.program)));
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
