//! What the supervisor does with each event from the agents, the coordinator and the console.

use libc::SIGTERM;
use tokio::time::Instant;

use super::state::{Phase, Supervisor};
use crate::{
    coordinator::Notice,
    job::fault::Ending,
    launch::{
        console::Feedback,
        debugger, input,
        job::Hosts,
        outcome::{Cause, Verdict},
        pmi::{
            exchange::mapping,
            messages::{JobDescription, PmiRequest},
        },
        protocol::{AddressedCommand, Command, Event, Input, Source, Start, Stream, Streams},
        torch::TorchVariables,
        tree,
    },
    sys::terminal::{RawInput, WindowSize},
    text::{escape, list},
};

impl Supervisor<'_> {
    pub(super) fn on_event(&mut self, event: Event) {
        if let Some(recorder) = &self.recorder {
            recorder.observe(&event, &self.layout);
        }
        match event {
            Event::Ready { host, name, route } if host < self.absent.len() => {
                self.absent[host] = false;
                if matches!(self.job.hosts, Hosts::Nodes { .. }) {
                    self.layout.hosts[host].name = escape(&name);
                    self.addresses.set_route(host, route);
                } else if tree::is_below_root(host, self.absent.len()) {
                    self.addresses.set_route(host, route);
                }
                self.start_if_ready();
            }
            Event::Started { rank, pid } if rank < self.pids.len() => self.pids[rank] = Some(pid),
            Event::Failed { host, problem, status } => {
                let place =
                    if self.absent.len() > 1 { format!("host {}: ", self.name(host)) } else { String::new() };
                self.outcome.set_cause(Cause::Fault { message: place + &escape(&problem), status });
                self.stop(SIGTERM);
                for rank in 0..self.pids.len() {
                    if self.host_of(rank) == Some(host) && self.pids[rank].is_none() {
                        self.on_end(rank, Ending::Status(status));
                    }
                }
            }
            Event::Output(source, _) if self.muted => self.on_feedback(Feedback::Written(source)),
            Event::Output(source, chunk) => {
                if source.stream == Stream::Err && source.rank < self.pids.len() {
                    self.outcome.last_lines.push(source.rank, &chunk);
                }
                self.console.show(source, chunk);
            }
            Event::InputTaken => {
                if let Some(input) = &self.input {
                    let _ = input.send(());
                }
            }
            Event::Pmi { rank, request } if rank < self.pids.len() => self.on_pmi(rank, request),
            Event::Ended { rank, ending } => self.on_end(rank, ending),
            Event::Traced(rank) => {
                self.traced = Some((rank, Instant::now()));
                self.coordinator.traced(rank);
            }
            // A host that is about to be shut down takes only its own ranks with it.
            Event::Interrupted { host, signal }
                if self.phase == Phase::Running && self.job.min_ranks.is_some() =>
            {
                self.send(Some(host), Command::Signal(signal));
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
            Event::Done if self.phase == Phase::Finishing => self.publish_summary(),
            Event::Ready { .. }
            | Event::Started { .. }
            | Event::Pmi { .. }
            | Event::Interrupted { .. }
            | Event::Done => {}
        }
    }

    pub(super) fn start_if_ready(&mut self) {
        if self.phase > Phase::Gathering || self.deadline.is_some() || self.absent.contains(&true) {
            return;
        }
        self.phase = Phase::Running;
        if self.recorder.is_some() {
            return self.start_ranks(&Streams::default());
        }
        let reader = self.job.input_rank();
        let host = reader.and_then(|rank| self.host_of(rank));
        self.raw_input = self.job.debug.and_then(|_| RawInput::begin().ok());
        let input = match host {
            Some(_) if self.raw_input.is_some() => Input::Terminal,
            Some(host) if host > 0 || input::in_background() => Input::Piped,
            _ => Input::Inherited,
        };
        // The layout has checked the command.
        let debugger = debugger::command(self.job).unwrap_or_default();
        self.start_ranks(&Streams { reader, input, window: WindowSize::of_output(), debugger });
        if input != Input::Inherited {
            let commands = self.commands.clone();
            let send = move |chunk| {
                let _ = commands.send(AddressedCommand { host, command: Command::Input(chunk) });
            };
            match input::relay(send) {
                Ok(input) => self.input = Some(input),
                Err(cause) => {
                    self.outcome.set_cause(Cause::Fault {
                        message: format!("cannot start a thread: {cause}"),
                        status: 1,
                    });
                    self.stop(SIGTERM);
                }
            }
        }
    }

    fn start_ranks(&self, streams: &Streams) {
        let mut ranks = vec![Vec::new(); self.layout.hosts.len()];
        for (rank, placement) in self.layout.placements.iter().enumerate() {
            ranks[placement.host].push((rank, placement.program));
        }
        let mapping = mapping(self.layout.placements.iter().map(|placement| placement.host));
        let description =
            JobDescription { name: self.id.clone(), size: self.layout.placements.len(), mapping };
        let torch = TorchVariables::new(&self.id, &self.layout, &self.addresses);
        for (host, (ranks, coordinator)) in ranks.into_iter().zip(self.addresses.for_hosts()).enumerate() {
            let mut env = self.env.clone();
            env.push(("RANKWISE_HOST".into(), self.name(host).into()));
            if !ranks.is_empty() {
                self.send(
                    Some(host),
                    Command::Start(Start {
                        ranks,
                        env,
                        torch_env: torch.for_host(host, &coordinator),
                        streams: streams.clone(),
                        coordinator,
                        pmi: description.clone(),
                    }),
                );
            }
        }
    }

    fn on_pmi(&mut self, rank: usize, request: PmiRequest) {
        match self.pmi.receive(rank, request) {
            Ok(batches) => {
                for batch in batches {
                    self.send(None, Command::Pmi(batch));
                }
            }
            Err(violation) => self.on_violation(violation),
        }
    }

    fn on_loss(&mut self, hosts: std::ops::RangeInclusive<usize>, problem: &str) {
        let mut message = format!("host {} {}", self.name(*hosts.start()), escape(problem));
        let ranks =
            (0..self.running.len()).filter(|&rank| hosts.contains(&self.layout.placements[rank].host));
        let ranks = Vec::from_iter(ranks);
        let ending = Ending::HostLost(message.clone());
        if self.phase > Phase::Gathering && !ranks.is_empty() {
            message +=
                &format!("; it served {} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, list(&ranks));
        }
        if self.phase == Phase::Running && self.job.min_ranks.is_some() {
            self.print(&message);
        } else if self.phase == Phase::Gathering || ranks.iter().any(|&rank| self.running[rank]) {
            self.outcome.set_cause(Cause::Fault { message, status: 1 });
        } else {
            self.print(&format!("{message}, whose last output may be missing"));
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

    pub(super) fn on_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Warning(warning) => self.print(&warning),
            Notice::Verdict { message, culprits, kind } => {
                self.outcome.verdict(Verdict { message, culprits, kind })
            }
            Notice::Left(ranks) => self.outcome.left(ranks),
            Notice::Overdue { rank, pid } => {
                self.send(self.host_of(rank), Command::CheckTraced { rank, pid })
            }
            Notice::Shrunk(survivors) => {
                self.print(&format!(
                    "the job goes on with {} of its {} ranks",
                    survivors.len(),
                    self.pids.len()
                ));
                self.outcome.shrunk(survivors);
            }
            Notice::Silent(rank) => self.send(self.host_of(rank), Command::Kill(Some(rank))),
        }
    }

    pub(super) fn on_feedback(&mut self, item: Feedback) {
        match item {
            Feedback::Written(source) => self.send(self.host_of(source.rank), Command::Written(source)),
            Feedback::Kill => self.kill(),
            Feedback::ReaderLeft => {
                self.muted |= self.phase == Phase::Running;
                self.outcome.set_cause(Cause::ReaderLeft);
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
}
