//! Starting a job's ranks and seeing them to their end.
//!
//! [`replicate`] turns a program into its own launcher. [`Job`] is all that `rankwise run` can do.

// A `supervisor` hosts the meeting point, decides when the job ends, and prints. It talks in the
// commands and events of `protocol` to a `tree` of agents, one per host, whose root is in this
// process. Each `agent` starts and watches the `ranks` of its host.
mod agent;
mod console;
mod hosts;
mod input;
mod job;
mod layout;
mod lines;
mod link;
mod network;
mod outcome;
mod pmi;
mod protocol;
mod ranks;
mod remote;
mod services;
mod signals;
mod site;
mod spawn;
mod ssh;
mod supervisor;
mod tree;

use std::{env, future::Future, io::Write, process, thread};

pub use job::{Bind, Job, Program};
#[doc(hidden)]
pub use remote::serve_as_agent;
pub use spawn::Child;
pub(crate) use spawn::SpawnPlan;

use crate::{Error, Result, sys};

/// Runs this program as `n` ranks on this host.
///
/// In a rank, under any launcher, it returns at once. Elsewhere it starts `n` copies with the same
/// arguments and exits with the job's status, so call it first in `main`. It needs no `rankwise`
/// binary, and works inside or outside a tokio runtime.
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
    if crate::bootstrap::is_rank() {
        return Ok(());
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
pub fn attempt() -> u32 {
    ["RANKWISE_ATTEMPT", "TORCHELASTIC_RESTART_COUNT"]
        .iter()
        .find_map(|name| env::var(name).ok()?.parse().ok())
        .unwrap_or(0)
}

/// Runs `work` on a thread and a runtime of its own, so that the caller's do not matter.
fn run_apart<F: Future<Output = Result<i32>>>(work: impl FnOnce() -> F + Send) -> Result<i32> {
    let run = || {
        let runtime = sys::runtime()?;
        let status = runtime.block_on(work());
        // A name look-up that hangs must not hold us.
        runtime.shutdown_background();
        status
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("launcher".into()).spawn_scoped(scope, run);
        let thread = thread.map_err(|cause| Error::io("start the launcher", cause))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Sleeps until `deadline`, or for ever.
async fn until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// The moment `time` from now, unless that is too far off to name.
fn after(time: std::time::Duration) -> Option<tokio::time::Instant> {
    tokio::time::Instant::now().checked_add(time.saturating_mul(2))?;
    Some(tokio::time::Instant::now() + time)
}
