//! What the supervisor does with each event from the agents, the coordinator and the console.

use libc::SIGTERM;
use tokio::time::Instant;

use super::{
    newcomers::name_ranks,
    state::{HostPhase, Phase, Rank, Standing, Supervisor},
};
use crate::{
    coordinator::Notice,
    job::fault::Ending,
    launch::{
        console::Feedback,
        debugger, input,
        outcome::{Cause, Verdict},
        pmi::{
            exchange::mapping,
            messages::{JobDescription, PmiRequest},
        },
        protocol::{AddressedCommand, Command, Event, Input, RankStart, Source, Start, Stream, Streams},
        torch::TorchVariables,
    },
    ordered::Map,
    sys::terminal::{RawInput, WindowSize},
    text::escape,
};

impl Supervisor<'_> {
    pub(super) fn on_event(&mut self, event: Event) {
        if let Some(recorder) = &self.recorder {
            recorder.observe(&event, &self.layout);
        }
        match event {
            Event::Ready { host, node, name, route } => self.on_ready(host, node, &name, route),
            Event::Alive(host) => self.on_probed(host),
            Event::Started { rank, pid } if self.is_running(rank) => self.ranks[rank].pid = Some(pid),
            Event::Failed { host, problem, status } => {
                if self.on_failure_of_newcomers(host, &problem, status) {
                    return;
                }
                let place = if self.hosts.launched() > 1 {
                    format!("host {}: ", self.name(host))
                } else {
                    String::new()
                };
                self.outcome.set_cause(Cause::Fault { message: place + &escape(&problem), status });
                self.stop(SIGTERM);
                for rank in self.ranks.those(|rank| rank.host == host && rank.pid.is_none()) {
                    self.on_end(rank, Ending::Status(status));
                }
            }
            Event::Output(source, _) if self.muted => self.on_feedback(Feedback::Written(source)),
            Event::Output(source, chunk) => {
                if source.stream == Stream::Err && self.ranks.get(source.rank).is_some() {
                    self.outcome.last_lines.push(source.rank, &chunk);
                }
                self.console.show(source, chunk);
            }
            Event::InputTaken => {
                if let Some(input) = &self.input {
                    let _ = input.send(());
                }
            }
            Event::Pmi { rank, request } if rank < self.ranks.launched() => self.on_pmi(rank, request),
            Event::Ended { rank, ending } => self.on_end(rank, ending),
            Event::Traced(rank) => {
                self.traced = Some((rank, Instant::now()));
                self.coordinator.traced(rank);
            }
            // A host that is about to be shut down takes only its own ranks with it.
            Event::Interrupted { host, signal }
                if self.phase == Phase::Running && self.is_elastic() || host >= self.hosts.launched() =>
            {
                self.send(Some(host), Command::Signal(signal));
                self.on_leaving(host, signal);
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
            Event::Started { .. } | Event::Pmi { .. } | Event::Interrupted { .. } | Event::Done => {}
        }
    }

    pub(super) fn start_if_ready(&mut self) {
        if self.phase > Phase::Gathering || self.deadline.is_some() || !self.fill_places() {
            return;
        }
        self.phase = Phase::Running;
        if self.recorder.is_some() {
            return self.start_ranks();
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
        self.streams = Streams { reader, input, window: WindowSize::of_output(), debugger };
        self.start_ranks();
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

    fn start_ranks(&mut self) {
        self.torch = Some(TorchVariables::new(&self.id, &self.layout, &self.addresses));
        let mut by_host = Map::<usize, Vec<usize>>::default();
        for (number, rank) in self.ranks.iter() {
            by_host.get_or_default(rank.host).push(number);
        }
        let (addresses, description) = (self.addresses.for_hosts(), self.describe_to_pmi());
        for (&host, ranks) in by_host.iter().filter(|(host, _)| self.hosts[**host].phase == HostPhase::Ready)
        {
            let address = addresses.get(host).cloned();
            let address = address.unwrap_or_else(|| self.addresses.for_host(self.hosts[host].route));
            self.send_start(host, ranks, address, &description);
        }
        self.give_up_missing();
        self.take_in_nodes();
    }

    pub(super) fn describe_to_pmi(&self) -> JobDescription {
        let mapping = mapping(self.layout.placements.iter().map(|placement| placement.host));
        JobDescription { name: self.id.clone(), size: self.layout.placements.len(), mapping }
    }

    /// Has `host` start `ranks`, which reach the coordinator at `coordinator`.
    pub(super) fn send_start(&self, host: usize, ranks: &[usize], coordinator: String, pmi: &JobDescription) {
        let mut env = self.env.clone();
        env.push(("RANKWISE_HOST".into(), self.name(host).into()));
        let ranks = ranks.iter().map(|&rank| {
            let Rank { program, slot, .. } = self.ranks[rank];
            RankStart { rank, program, slot }
        });
        let (slots, streams) = (self.hosts[host].in_use, self.streams.clone());
        let torch_env = self.torch.iter().flat_map(|torch| torch.for_host(host, &coordinator)).collect();
        let start =
            Start { ranks: ranks.collect(), slots, env, torch_env, streams, coordinator, pmi: pmi.clone() };
        self.send(Some(host), Command::Start(start));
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
        let first = *hosts.start();
        if self.hosts.get(first).is_none_or(|host| host.phase == HostPhase::Gone) {
            return;
        }
        let mut message = format!("host {} {}", self.name(first), escape(problem));
        let is_tolerated = self.phase == Phase::Gathering && self.may_start_without(first);
        let lost =
            Vec::from_iter(self.hosts.iter().map(|(host, _)| host).filter(|host| hosts.contains(host)));
        for &host in &lost {
            self.hosts[host].phase = HostPhase::Gone;
        }
        if is_tolerated {
            self.print(&message);
            self.on_probed(first);
            return self.start_if_ready();
        }
        let ranks = self.ranks.those(|rank| hosts.contains(&rank.host) && !rank.is_retired);
        let ending = Ending::HostLost(message.clone());
        if self.phase > Phase::Gathering && !ranks.is_empty() {
            message += &format!("; it served {}", name_ranks(&ranks));
        }
        if self.is_elastic()
            && (self.phase == Phase::Running || self.phase > Phase::Running && ranks.is_empty())
        {
            self.print(&message);
        } else if self.phase == Phase::Gathering
            || ranks
                .iter()
                .any(|&rank| self.is_running(rank) && self.ranks[rank].standing != Standing::Waiting)
        {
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
        for host in lost {
            self.on_probed(host);
        }
        self.replace_postponed();
        self.forget_nodes();
    }

    pub(super) fn on_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Warning(warning) => self.print(&warning),
            Notice::Verdict { message, culprits, kind } => {
                self.outcome.verdict(Verdict { message, culprits, kind })
            }
            Notice::OnlyStuckLeft if self.phase == Phase::Running => self.stop(SIGTERM),
            Notice::OnlyStuckLeft | Notice::Waiting(_) => {}
            Notice::Left(ranks) => self.outcome.left(ranks),
            Notice::Overdue { rank, pid } => {
                self.send(self.host_of(rank), Command::CheckTraced { rank, pid })
            }
            Notice::Shrunk(survivors) => self.on_shrunk(survivors),
            Notice::Grown(newcomers) => self.on_grown(&newcomers),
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
            Feedback::LogFailed(rank, cause) => self.on_log_failure(rank, &cause),
        }
    }

    pub(super) fn on_log_failure(&mut self, rank: usize, cause: &std::io::Error) {
        if !std::mem::replace(&mut self.log_failed, true) {
            self.warn(&format!("cannot write the log of rank {rank}: {cause}; logs will be incomplete"));
        }
    }
}
