//! What the supervisor knows of one attempt at a job.

use std::{sync::mpsc, time::Duration};

use tokio::{sync::mpsc::UnboundedSender, time::Instant};

use crate::{
    coordinator::server::Server,
    launch::{
        console::Console,
        job::Job,
        layout::Layout,
        listeners::CoordinatorAddresses,
        outcome::Outcome,
        pmi::exchange::Exchange,
        protocol::{AddressedCommand, Command},
        spawn::recorder::Recorder,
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
    /// The hosts that are not ready yet.
    pub absent: Vec<bool>,
    /// Each rank's process id, once it has started.
    pub pids: Vec<Option<u32>>,
    pub running: Vec<bool>,
    /// How many ranks are still running.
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
        self.layout.placements.get(rank).map(|placement| placement.host)
    }

    pub fn name(&self, host: usize) -> &str {
        self.layout.hosts.get(host).map_or("?", |host| &host.name)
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
        let pid = self.pids[rank].map_or(String::new(), |pid| format!(", pid {pid}"));
        format!("rank {rank} ({}{pid})", self.name(self.layout.placements[rank].host))
    }
}
