//! Failing the whole job on purpose, from the thread that has the world or from another.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use super::World;
use crate::{
    client::{
        comm::{Comm, Tell},
        process::Process,
    },
    job::fault::Fault,
    sys::ForkGuard,
    text::MAX_TEXT,
};

/// Aborts a job from any thread, also while another is blocked in a call. It does not keep the world open.
///
/// ```
/// use std::thread;
/// use rankwise::{ErrorKind, testing};
///
/// testing::run(2, |mut world| {
///     let handle = world.abort_handle();
///     thread::spawn(move || handle.abort("the user pressed stop"));
///     let never_sent = world.recv(&mut [0u8], 1 - world.rank(), 0);
///     assert_eq!(never_sent.unwrap_err().kind(), ErrorKind::Aborted);
/// });
/// ```
#[derive(Clone)]
pub struct AbortHandle {
    comm: Weak<Comm>,
    /// A world gets a new `Comm` when its members change, and keeps this.
    process: Weak<Process>,
    fork: Arc<ForkGuard>,
}

impl AbortHandle {
    /// [`World::abort`]. It does nothing once this process has left the job.
    pub fn abort(&self, reason: impl fmt::Display) {
        if self.fork.in_child() {
            return;
        }
        if let Some(process) = self.process.upgrade() {
            process.fail_job(aborted(process.rank, reason));
        } else if let Some(comm) = self.comm.upgrade() {
            comm.fail(Tell::Job, 0, aborted(comm.job_rank(), reason), "");
        }
    }
}

impl World {
    /// Fails the whole job. Every rank's current or next call, this rank's too, returns
    /// [`ErrorKind::Aborted`](crate::ErrorKind::Aborted) with the first 2,000 characters of `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        if !self.comm.fork.in_child() {
            self.comm.fail(Tell::Job, 0, aborted(self.comm.job_rank(), reason), "");
        }
    }

    /// A handle with which another thread can [`abort`](Self::abort) the job.
    pub fn abort_handle(&self) -> AbortHandle {
        let process = self.comm.process.as_ref().filter(|_| !self.comm.fork.in_child());
        AbortHandle {
            comm: if self.comm.fork.in_child() { Weak::new() } else { Arc::downgrade(&self.comm) },
            process: process.map_or_else(Weak::new, |process| Arc::downgrade(&process.share())),
            fork: Arc::new(ForkGuard::new()),
        }
    }
}

fn aborted(rank: usize, reason: impl fmt::Display) -> Fault {
    Fault::Aborted { rank, reason: reason.to_string().chars().take(MAX_TEXT + 1).collect() }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").finish_non_exhaustive()
    }
}
