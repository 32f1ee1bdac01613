//! What the supervisor and its agents send each other.
//!
//! Hosts are numbered as in the layout. Commands flow down the tree and events up, through channels
//! that never block. Bulk data is bounded end to end instead: a chunk of output or input is
//! acknowledged once it is used, and its sender waits for that.

use std::{ffi::OsString, net::IpAddr, ops::RangeInclusive, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    directory,
    job::{Bind, Job},
    pmi::messages as pmi,
};
use crate::{job::fault::Ending, sys::terminal::WindowSize};

/// The most bytes in one message of output or input.
pub(super) const CHUNK: usize = 64 << 10;

/// The first message from an agent.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello;

/// The first message to an agent.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setup {
    pub host: usize,
    /// The number by which it has dialled. It differs from `host` for a node that the job had no place for.
    pub node: usize,
    /// The hosts that it brings up in turn, numbered on from `host + 1`. Each has its login, or
    /// none if the user starts it.
    pub below: Vec<Option<Login>>,
    pub network: Network,
    pub spec: LaunchSpec,
    /// See `Layout::shape`.
    pub shape: String,
}

/// How ssh reaches a host.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Login {
    /// `host` or `user@host`.
    pub name: String,
    pub port: Option<u16>,
}

/// How agents reach each other.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Network {
    pub ssh: Vec<String>,
    /// The shell command that starts an agent.
    pub agent: String,
    pub interface: Option<String>,
    pub ports: Option<RangeInclusive<u16>>,
    pub dead_after: Option<Duration>,
    /// How long a host may take to come up.
    pub join_timeout: Duration,
    /// Whether nodes may join at any time.
    pub takes_nodes: bool,
}

/// How to start ranks.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LaunchSpec {
    pub programs: Vec<Invocation>,
    pub bind: Bind,
    /// The launcher's own settings, which ranks on other hosts cannot inherit.
    pub settings: Vec<(OsString, OsString)>,
    /// The paths of the launcher's directory. A host takes the first that it has.
    pub dirs: Vec<OsString>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Invocation {
    pub path: OsString,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub dir: Option<OsString>,
}

impl LaunchSpec {
    pub fn of(job: &Job) -> Self {
        let encrypt = job.encrypt.then(|| ("RANKWISE_ENCRYPT".into(), "1".into()));
        let programs = job.programs.iter().cloned().map(|program| Invocation {
            path: program.path,
            args: program.args,
            env: program.env.into_iter().chain(encrypt.clone()).collect(),
            dir: program.dir.map(Into::into),
        });
        let ours =
            |name: &OsString| name.as_encoded_bytes().starts_with(b"RANKWISE_") && name != "RANKWISE_SECRET";
        Self {
            programs: programs.collect(),
            bind: job.bind,
            settings: std::env::vars_os().filter(|(name, _)| ours(name)).collect(),
            dirs: directory::paths().into_iter().map(Into::into).collect(),
        }
    }
}

/// The ranks that one host starts.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Start {
    pub ranks: Vec<RankStart>,
    /// Among how many slots the host's CPUs are shared out.
    pub slots: usize,
    /// The variables that tell them of their job. The secret is not among them: each host has it already.
    pub env: Vec<(String, String)>,
    /// Those that torchrun would set. The user's own take their place.
    pub torch_env: Vec<(String, String)>,
    pub streams: Streams,
    /// The coordinator's address, as in `RANKWISE_ADDR`.
    pub coordinator: String,
    pub pmi: pmi::JobDescription,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct RankStart {
    pub rank: usize,
    pub program: usize,
    /// Its number on its host. A newcomer has that of the rank that it replaces.
    pub slot: usize,
}

impl Start {
    pub fn is_newcomer(&self, rank: usize) -> bool {
        rank >= self.pmi.size
    }
}

/// What the ranks' standard streams are.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Streams {
    /// The rank that has input.
    pub reader: Option<usize>,
    pub input: Input,
    /// If the launcher's output is a terminal, so is each rank's.
    pub window: Option<WindowSize>,
    /// The command under which the reader runs. Empty for none.
    pub debugger: Vec<String>,
}

impl Streams {
    pub fn input_of(&self, rank: usize) -> Option<Input> {
        (self.reader == Some(rank)).then_some(self.input)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) enum Input {
    /// The agent's own.
    #[default]
    Inherited,
    /// A pipe, fed by [`Command::Input`].
    Piped,
    /// A terminal of its own for all three streams, fed likewise.
    Terminal,
}

/// One output stream of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Source {
    pub rank: usize,
    pub stream: Stream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Stream {
    Out,
    Err,
}

/// A command for one host, or for all.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct AddressedCommand {
    pub host: Option<usize>,
    pub command: Command,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Command {
    Start(Start),
    /// Send this signal to every rank.
    Signal(i32),
    /// Like `Signal`, and from now on a rank lasts until its output closes, since a wrapper may die
    /// while its child still saves its work.
    Interrupt(i32),
    /// Kill one rank, or all.
    Kill(Option<usize>),
    /// The job has gone on without this rank: kill what it has left behind, and forget it.
    Release(usize),
    /// Answer with [`Event::Alive`].
    Probe,
    /// Answer with [`Event::Traced`] if a debugger has this rank's process.
    CheckTraced {
        rank: usize,
        pid: u32,
    },
    /// Stop the ranks, and expect no heartbeat until `Resume`.
    Suspend,
    Resume,
    /// A chunk of this output has been used.
    Written(Source),
    /// Input for the rank that reads it. An empty chunk ends it.
    Input(Bytes),
    Pmi(pmi::Batch),
    /// The job is over, or one node's part in it is: kill what is left, send the last output, and end.
    Finish(Summary),
}

/// How the job ended: the launcher's status, and its last lines.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub status: i32,
    pub lines: Vec<String>,
    /// Whether another attempt follows.
    pub restart: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// An agent awaits `Start`.
    Ready {
        host: usize,
        node: usize,
        name: String,
        route: Option<Route>,
    },
    Started {
        rank: usize,
        pid: u32,
    },
    /// A host cannot start its ranks. `problem` is a sentence of its own.
    Failed {
        host: usize,
        problem: String,
        status: i32,
    },
    /// An empty chunk ends the stream.
    Output(Source, Bytes),
    InputTaken,
    Pmi {
        rank: usize,
        request: pmi::PmiRequest,
    },
    Ended {
        rank: usize,
        ending: Ending,
    },
    Traced(usize),
    Alive(usize),
    /// An agent was asked to stop.
    Interrupted {
        host: usize,
        signal: i32,
    },
    Suspended,
    /// `host` is gone or never came, and with it the `below` hosts after it. `problem` is the rest of
    /// a sentence that starts with its name.
    Lost {
        host: usize,
        below: usize,
        problem: String,
    },
    /// The last event of an agent and all below it.
    Done,
}

/// The launcher's address by which an agent reached it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Route {
    pub ip: IpAddr,
    /// For a link-local address, the number of the agent's interface.
    pub zone: u32,
    /// It is the agent's own address too, so it proves nothing about other hosts.
    pub within_host: bool,
    /// The agent's address on that connection.
    pub from: IpAddr,
}
