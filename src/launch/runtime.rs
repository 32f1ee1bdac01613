//! The launcher's own thread and runtime, and deadlines on its clock.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use tokio::time::{Instant, sleep_until};

use crate::{
    Error, Result,
    sys::{self, process},
};

/// How often a launcher that is a container's first process reaps orphans.
const REAP_EVERY: Duration = Duration::from_millis(100);

/// Runs `work` on a thread and a runtime of its own, so that the caller's do not matter.
pub(super) fn run_on_own_thread<F: Future<Output = Result<i32>>>(
    work: impl FnOnce() -> F + Send,
) -> Result<i32> {
    with_own_runtime(Box::new(|runtime| runtime.block_on(work())))
}

type Work<'a> = Box<dyn FnOnce(&sys::Runtime) -> Result<i32> + Send + 'a>;

fn with_own_runtime(work: Work<'_>) -> Result<i32> {
    let (running, ended) = mpsc::channel::<()>();
    let run = move || {
        let _running = running;
        let runtime = sys::runtime()?;
        let status = work(&runtime);
        // A name look-up that hangs must not delay the exit.
        runtime.shutdown_background();
        status
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("launcher".into()).spawn_scoped(scope, run);
        let thread = thread.map_err(|cause| Error::io("start the launcher", cause))?;
        if process::adopts_orphans() {
            while ended.recv_timeout(REAP_EVERY) == Err(RecvTimeoutError::Timeout) {
                process::reap_orphans();
            }
        }
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Sleeps until `deadline`, or for ever.
pub(super) async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// The moment `time` from now, unless that is too far off to represent.
pub(super) fn after(time: Duration) -> Option<Instant> {
    Instant::now().checked_add(time.saturating_mul(2))?;
    Some(Instant::now() + time)
}
