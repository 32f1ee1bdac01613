//! The description of a job: its programs, its hosts and the launcher's options.

use std::{ffi::OsString, ops::RangeInclusive, path::PathBuf, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, text::escape};

/// One program of a [`Job`], and how many ranks run it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Program {
    pub(super) path: OsString,
    pub(super) args: Vec<OsString>,
    pub(super) ranks: Option<usize>,
    pub(super) env: Vec<(OsString, OsString)>,
    pub(super) dir: Option<PathBuf>,
    pub(super) hosts: Option<Hosts>,
}

impl Program {
    /// The program at `path`. A bare name is looked up in each host's `PATH`.
    pub fn new(path: impl Into<OsString>) -> Self {
        Self { path: path.into(), args: Vec::new(), ranks: None, env: Vec::new(), dir: None, hosts: None }
    }

    /// Adds arguments. No shell sees them.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// The number of ranks (`-n`). A program that has its hosts to itself may leave it out, and then fills every slot.
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks: Some(ranks), ..self }
    }

    /// Sets a variable in its ranks (`-x`).
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Its working directory on every host (`--wdir`). The default is the launcher's.
    pub fn dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { dir: Some(dir.into()), ..self }
    }

    /// Runs on the hosts of a list such as `a:4,b:4`, rather than on the job's.
    pub fn hosts(self, list: impl Into<String>) -> Self {
        Self { hosts: Some(Hosts::List(list.into())), ..self }
    }

    /// Runs on the hosts of a hostfile, rather than on the job's.
    pub fn hostfile(self, path: impl Into<PathBuf>) -> Self {
        Self { hosts: Some(Hosts::File(path.into())), ..self }
    }
}

/// The unit in which a host's CPUs are shared out among its ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Bind {
    /// Ranks run wherever the launcher may.
    #[default]
    None,
    /// Physical cores, with their hardware threads.
    Core,
    /// Processor packages.
    Socket,
    /// NUMA nodes.
    Numa,
}

impl Bind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Core => "core",
            Self::Socket => "socket",
            Self::Numa => "numa",
        }
    }
}

impl FromStr for Bind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut all = [Self::None, Self::Core, Self::Socket, Self::Numa].into_iter();
        all.find(|bind| bind.name().eq_ignore_ascii_case(name))
            .ok_or_else(|| Error::config(format!("`{}` is not none, core, socket or numa", escape(name))))
    }
}

/// Where a job's hosts come from.
#[derive(Clone, Debug, Default)]
pub(super) enum Hosts {
    #[default]
    Local,
    List(String),
    File(PathBuf),
    /// The user starts a launcher on each.
    Nodes {
        count: usize,
        this: usize,
        addr: String,
    },
}

/// A job to launch. Each setting is the flag of `rankwise run` with the same name, unless it names another.
///
/// ```no_run
/// use rankwise::launch::{Job, Program};
///
/// let status = Job::new().program(Program::new("./train").ranks(8)).hosts("a:4,b:4").run()?;
/// # Ok::<(), rankwise::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Job {
    pub(super) programs: Vec<Program>,
    pub(super) hosts: Hosts,
    pub(super) per_host: Option<usize>,
    pub(super) ranks_per_host: Option<usize>,
    pub(super) ssh: Option<String>,
    pub(super) agent: Option<String>,
    pub(super) interface: Option<String>,
    pub(super) ports: Option<RangeInclusive<u16>>,
    pub(super) encrypt: bool,
    pub(super) bind: Bind,
    pub(super) timeout: Option<Duration>,
    pub(super) grace: Option<Duration>,
    pub(super) min_ranks: Option<usize>,
    pub(super) max_ranks: Option<usize>,
    pub(super) respawn: u32,
    pub(super) max_restarts: u32,
    pub(super) profile: Option<PathBuf>,
    pub(super) tag_output: bool,
    pub(super) output_dir: Option<PathBuf>,
    /// The choice of [`Job::stdin`], if one was made.
    pub(super) stdin: Option<Option<usize>>,
    pub(super) debug: Option<usize>,
    pub(super) debugger: Option<String>,
}

impl Job {
    /// A job on this host, with no program yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a program. Its ranks follow those of the programs before it.
    pub fn program(mut self, program: Program) -> Self {
        self.programs.push(program);
        self
    }

    /// Runs on the hosts of a list such as `a:4,b:4`.
    pub fn hosts(self, list: impl Into<String>) -> Self {
        Self { hosts: Hosts::List(list.into()), ..self }
    }

    /// Runs on the hosts of an Open MPI, Hydra or DeepSpeed hostfile.
    pub fn hostfile(self, path: impl Into<PathBuf>) -> Self {
        Self { hosts: Hosts::File(path.into()), ..self }
    }

    /// Runs as node `this` of `count`, each of which runs the same job with the same
    /// `RANKWISE_SECRET`. Node 0 listens at `addr` (`host:port`), and supervises.
    /// The flags are `--nnodes`, `--node-rank` and `--addr`.
    pub fn nodes(self, count: usize, this: usize, addr: impl Into<String>) -> Self {
        Self { hosts: Hosts::Nodes { count, this, addr: addr.into() }, ..self }
    }

    /// The slots of each host that states none (`--ppn`).
    pub fn per_host(self, slots: usize) -> Self {
        Self { per_host: Some(slots), ..self }
    }

    /// The slots of every host, whatever it states (`--npernode`, `--nproc-per-node`).
    pub fn ranks_per_host(self, ranks: usize) -> Self {
        Self { ranks_per_host: Some(ranks), ..self }
    }

    /// Replaces `ssh`. The command is split as by a shell, then given a host and a shell command.
    pub fn ssh(self, command: impl Into<String>) -> Self {
        Self { ssh: Some(command.into()), ..self }
    }

    /// The path of the `rankwise` binary on the other hosts.
    pub fn agent(self, path: impl Into<String>) -> Self {
        Self { agent: Some(path.into()), ..self }
    }

    /// The network between hosts: an interface's name, or a subnet such as `10.1.0.0/16`.
    pub fn interface(self, name_or_subnet: impl Into<String>) -> Self {
        Self { interface: Some(name_or_subnet.into()), ..self }
    }

    /// The only ports that the job listens on.
    pub fn port_range(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// Whether the ranks encrypt their data too, as `RANKWISE_ENCRYPT=1` has them do.
    /// A job that an encrypting rank [spawns](crate::World::spawn) always does.
    pub fn encrypt(self, encrypt: bool) -> Self {
        Self { encrypt, ..self }
    }

    /// Gives each rank its own share of its host's CPUs.
    pub fn bind_to(self, bind: Bind) -> Self {
        Self { bind, ..self }
    }

    /// Stops the job after this long, with status 124.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long ranks have between being asked to stop and being killed (5 s).
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace: Some(grace), ..self }
    }

    /// Lets the job go on while this many ranks are left: see [`World::shrink`](crate::World::shrink).
    pub fn min_ranks(self, ranks: usize) -> Self {
        Self { min_ranks: Some(ranks), ..self }
    }

    /// Lets [nodes](Self::nodes) join the running job while it has fewer ranks than this: see
    /// [`World::admit`](crate::World::admit). [`min_ranks`](Self::min_ranks) is then the size at launch, unless it is set.
    pub fn max_ranks(self, ranks: usize) -> Self {
        Self { max_ranks: Some(ranks), ..self }
    }

    /// Replaces up to this many dead ranks with newcomers: see [`World::admit`](crate::World::admit).
    /// [`min_ranks`](Self::min_ranks) is then 1, unless it is set.
    pub fn respawn(self, respawn: u32) -> Self {
        Self { respawn, ..self }
    }

    /// Starts the whole job again when it fails, up to this many times: see [`attempt`](super::attempt).
    pub fn max_restarts(self, max_restarts: u32) -> Self {
        Self { max_restarts, ..self }
    }

    /// Records every call, writes a Chrome trace to `path` at the end, and prints a summary.
    pub fn profile(self, path: impl Into<PathBuf>) -> Self {
        Self { profile: Some(path.into()), ..self }
    }

    /// Whether each line of output starts with its rank.
    pub fn tag_output(self, tag_output: bool) -> Self {
        Self { tag_output, ..self }
    }

    /// Also copies each rank's output to `rank-N.log` in `dir`, and the launcher's own lines to `launcher.log`.
    pub fn output_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { output_dir: Some(dir.into()), ..self }
    }

    /// The rank that reads standard input, if any does. The default is rank 0.
    pub fn stdin(self, rank: Option<usize>) -> Self {
        Self { stdin: Some(rank), ..self }
    }

    /// Runs this rank under a debugger, which gets the terminal and its Ctrl-C.
    pub fn debug(self, rank: usize) -> Self {
        Self { debug: Some(rank), ..self }
    }

    /// Replaces gdb for [`debug`](Self::debug). The command is split as by a shell, then given the program and its
    /// arguments.
    pub fn debugger(self, command: impl Into<String>) -> Self {
        Self { debugger: Some(command.into()), ..self }
    }

    /// The fewest ranks with which a job that is launched with `size` goes on, if it is elastic.
    pub(super) fn least_ranks(&self, size: usize) -> Option<usize> {
        self.min_ranks.or((self.respawn > 0).then_some(1)).or(self.max_ranks.map(|_| size))
    }

    /// The rank that reads standard input.
    pub(super) fn input_rank(&self) -> Option<usize> {
        self.stdin.unwrap_or(self.debug.or(Some(0)))
    }
}

/// The words of a command that the user gave with `flag`.
pub(super) fn split_command(flag: &str, text: &str) -> Result<Vec<String>> {
    let words = shlex::split(text).filter(|words| !words.is_empty());
    words.ok_or_else(|| Error::config(format!("{flag} `{}` is empty or has an open quote", escape(text))))
}
