//! Starting a job's ranks and supervising them until it ends.
//!
//! [`replicate`] turns a program into its own launcher. [`Job`] is all that `rankwise run` can do.

// The `supervisor` hosts the coordinator, decides when the job ends, and prints. It exchanges the
// commands and events of `protocol` with a `tree` of agents, one per host, whose root is in this
// process. Each `agent` starts and watches the `ranks` of its host.
mod agent;
mod console;
mod debugger;
mod directory;
mod hosts;
mod input;
mod job;
mod last_lines;
mod late_nodes;
mod layout;
mod lines;
mod link;
mod listeners;
mod network;
mod outcome;
mod own_host;
mod pmi;
mod protocol;
mod ranks;
mod remote;
mod run;
mod runtime;
mod services;
mod signals;
mod spawn;
mod ssh;
mod supervisor;
mod torch;
mod tree;
mod warnings;

use std::{env, io::Write, process};

pub use job::{Bind, Job, Program};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use pmi::fuzz::pmi as fuzz_pmi;
#[doc(hidden)]
pub use remote::serve_as_agent;
pub use spawn::child::Child;
pub(crate) use spawn::plan::SpawnPlan;

use crate::{Error, Result, bootstrap::Role};

/// Runs this program as `n` ranks on this host.
///
/// In a rank, under any launcher, it returns at once. Elsewhere it starts `n` copies with the same
/// arguments and exits with the job's status, so call it first in `main`. It needs no `rankwise`
/// binary, and works inside or outside a tokio runtime. If another launcher has started only this one
/// rank, it prints a warning. A Slurm batch script or `srun --pty bash` is not a launcher.
///
/// ```no_run
/// rankwise::launch::replicate(4)?;
/// let world = rankwise::blocking::World::init()?;
/// println!("rank {} of {}", world.rank(), world.size());
/// # Ok::<(), rankwise::Error>(())
/// ```
///
/// # Errors
///
/// If the job cannot be set up: `n` is 0, say, or a `RANKWISE_*` variable is malformed.
pub fn replicate(n: usize) -> Result<()> {
    match Role::ours() {
        Role::NoRank => {}
        Role::OnlyRank(launcher) if n > 1 => {
            warnings::warn(&format!(
                "{launcher} has started this process as a job of one rank, so it does not start {n}; \
                 ask that launcher for {n}, or have it start `rankwise run -n {n}`"
            ));
            return Ok(());
        }
        Role::Rank | Role::OnlyRank(_) => return Ok(()),
    }
    let path = env::current_exe().map_err(|cause| Error::io("find this program's file", cause))?;
    // The ranks' output bypasses this buffer.
    let _ = std::io::stdout().flush();
    let status = Job::new().program(Program::new(path).args(env::args_os().skip(1)).ranks(n)).run()?;
    process::exit(status)
}

/// How many times the launcher has restarted this job: 0 on the first attempt.
///
/// It reads `RANKWISE_ATTEMPT`, which `rankwise run --max-restarts K` counts up, or else torchrun's count.
/// torchrun's hosts count differently, so call this after `init`: all ranks then get the same number.
pub fn attempt() -> u32 {
    crate::bootstrap::attempt()
}
