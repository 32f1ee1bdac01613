//! What the supervisor knows of one attempt at a job.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::mpsc,
    time::Duration,
};

use tokio::{sync::mpsc::UnboundedSender, time::Instant};

use crate::{
    coordinator::server::Server,
    job::{fault::Ending, numbered::Numbered},
    launch::{
        console::Console,
        job::Job,
        layout::Layout,
        listeners::CoordinatorAddresses,
        outcome::Outcome,
        pmi::exchange::Exchange,
        protocol::{AddressedCommand, Command, Route, Streams},
        spawn::recorder::Recorder,
        torch::TorchVariables,
    },
    sys::terminal::RawInput,
};

/// How long ranks have to report another's failure, and how long we wait for what may be stuck: a
/// killed rank, an agent's answer, the reader of an interrupted job.
pub(super) const SHORT_WAIT: Duration = Duration::from_secs(2);

/// A job only moves forwards through these. Each but the last two ends when every rank has.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Phase {
    /// Agents are coming up. With a deadline, this is also the pause before a restart.
    Gathering,
    Running,
    /// A rank has failed, and the others have time to report it.
    Failing,
    /// Ranks have been asked to stop.
    Stopping,
    Killing,
    /// Agents are cleaning up and sending the last output.
    Finishing,
    /// The last output is being written.
    Draining,
}

pub(super) struct Host {
    pub name: String,
    /// The number by which its agent has dialled.
    pub node: usize,
    pub phase: HostPhase,
    pub route: Option<Route>,
    /// How many ranks it has room for, and how many of those slots have ever had one.
    pub slots: usize,
    pub in_use: usize,
    /// The signal that has asked its agent to stop, in a job that goes on without it.
    pub leaving: Option<i32>,
}

impl Host {
    pub fn new(name: String, node: usize, slots: usize) -> Self {
        Self { name, node, phase: HostPhase::Absent, route: None, slots, in_use: 0, leaving: None }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum HostPhase {
    /// Its agent has not come yet.
    Absent,
    /// It is a node that has come, and has no place in the job so far.
    Queued,
    Ready,
    Gone,
}

pub(super) struct Rank {
    pub host: usize,
    pub program: usize,
    pub slot: usize,
    /// Once it has started.
    pub pid: Option<u32>,
    pub ending: Option<Ending>,
    pub standing: Standing,
    /// Whether it has ended, and the job has dealt with going on without it.
    pub is_retired: bool,
}

impl Rank {
    pub fn new(host: usize, program: usize, slot: usize) -> Self {
        Self { host, program, slot, pid: None, ending: None, standing: Standing::Member, is_retired: false }
    }

    /// Whether it has yet to end. It may not have started.
    pub fn is_running(&self) -> bool {
        self.ending.is_none()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// A newcomer that has not been admitted.
    Waiting,
    Member,
    /// The others have shrunk without it.
    LeftOut,
}

pub(super) struct Newcomers {
    /// The next one's rank.
    pub next: usize,
    /// How many ranks have been replaced.
    pub replaced: u32,
    /// The ranks whose replacements wait for a spare host to come up.
    pub postponed: Vec<usize>,
    /// Those that are gone and not yet forgotten, oldest first.
    pub gone: VecDeque<usize>,
    /// The most members that the job has had.
    pub largest: usize,
}

/// The hosts and the ranks of `layout`, before any has come.
pub(super) fn as_launched(layout: &Layout) -> (Numbered<Host>, Numbered<Rank>) {
    let hosts = layout.hosts.iter().enumerate();
    let mut hosts =
        Numbered::from_iter(hosts.map(|(node, host)| Host::new(host.name.clone(), node, host.slots)));
    let ranks = Numbered::from_iter(layout.placements.iter().map(|placement| {
        hosts[placement.host].in_use += 1;
        Rank::new(placement.host, placement.program, hosts[placement.host].in_use - 1)
    }));
    (hosts, ranks)
}

pub(super) struct Supervisor<'a> {
    pub job: &'a Job,
    pub id: String,
    pub layout: Layout,
    /// The variables that every rank gets.
    pub env: Vec<(String, String)>,
    pub addresses: CoordinatorAddresses,
    pub coordinator: Server,
    pub commands: UnboundedSender<AddressedCommand>,
    pub console: Console,
    /// A spawned job has this in place of a console.
    pub recorder: Option<Recorder>,
    pub pmi: Exchange,
    pub input: Option<mpsc::Sender<()>>,
    /// While a debugger has the terminal.
    pub raw_input: Option<RawInput>,
    /// The rank that was last found stopped in a debugger, and when.
    pub traced: Option<(usize, Instant)>,
    /// Whether a failed job has been kept for a debugger.
    pub held: bool,
    pub phase: Phase,
    /// When the phase ends by itself.
    pub deadline: Option<Instant>,
    pub hosts: Numbered<Host>,
    pub ranks: Numbered<Rank>,
    /// These two are chosen when the ranks start.
    pub streams: Streams,
    pub torch: Option<TorchVariables>,
    pub newcomers: Newcomers,
    /// The hosts whose agents have yet to answer a probe.
    pub probed: BTreeSet<usize>,
    /// Whether a restart may go ahead without the nodes that are missing.
    pub has_waited_for_nodes: bool,
    /// How many ranks are still running, apart from newcomers that wait.
    pub left: usize,
    /// While Ctrl-Z takes effect: how many agents have yet to confirm, and until when they may.
    pub suspending: Option<(usize, Option<Instant>)>,
    pub outcome: Outcome,
    pub status: i32,
    pub attempt: u32,
    /// Whether the agents have been told that another attempt follows.
    pub restart: bool,
    /// Whether a signal or the time limit has asked for an end, so that we wait for no reader or agent.
    pub interrupted: bool,
    /// Whether nobody reads the output any more.
    pub muted: bool,
    pub log_failed: bool,
}

impl Supervisor<'_> {
    pub fn send(&self, host: Option<usize>, command: Command) {
        // The root agent stops listening only after `Finish`.
        let _ = self.commands.send(AddressedCommand { host, command });
    }

    pub fn host_of(&self, rank: usize) -> Option<usize> {
        self.ranks.get(rank).map(|rank| rank.host)
    }

    pub fn is_running(&self, rank: usize) -> bool {
        self.ranks.get(rank).is_some_and(Rank::is_running)
    }

    /// Whether it goes on when ranks are lost.
    pub fn is_elastic(&self) -> bool {
        self.job.least_ranks(self.ranks.launched()).is_some()
    }

    pub fn name(&self, host: usize) -> &str {
        self.hosts.get(host).map_or("?", |host| &host.name)
    }

    pub fn print(&self, line: &str) {
        if !self.muted {
            self.console.print(line);
        }
    }

    /// Like [`print`](Self::print), but works after the console has closed too.
    pub fn warn(&self, line: &str) {
        if self.phase < Phase::Draining {
            self.print(line);
        } else {
            let _ =
                std::io::Write::write_all(&mut std::io::stderr(), format!("rankwise: {line}\n").as_bytes());
        }
    }

    pub fn describe(&self, rank: usize) -> String {
        let Some(Rank { host, pid, .. }) = self.ranks.get(rank) else { return format!("rank {rank}") };
        let pid = pid.map_or(String::new(), |pid| format!(", pid {pid}"));
        format!("rank {rank} ({}{pid})", self.name(*host))
    }
}
