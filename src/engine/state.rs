//! The engine's state: how requests enter it, and how it fails.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
    task::Waker,
};

use super::{
    collectives::Collectives,
    endpoint::Endpoint,
    messages::{Exchange, Messages},
    queue::{Queue, Started, StartedCollective},
    reviews::Reviews,
    wait::{Backoff, Mode},
    work::Work,
};
use crate::{
    Error,
    client::{
        comm::{Comm, Tell},
        snapshot::Stuck,
    },
    coordinator::protocol::{MessageCounts, ToCoordinator},
    job::fault::{Death, Fault},
    schedule::plan::Plan,
    signature::Signature,
    sys::Bell,
    transport::{LinkError, Progress, frame::Header, links::BrokenLink},
};

/// The world has failed. [`Comm::check`] has the error.
pub(super) struct Failed;

/// What the caller is waiting for, also while its future is not being polled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Nothing,
    Collective,
    Messages,
    StartedCollectives,
    AllStarted,
}

/// Where the engine lies while the loop polls a started collective, which takes it from there.
pub(super) type EngineCell = Mutex<Option<Box<Engine>>>;

pub(super) struct Engine {
    pub endpoint: Endpoint,
    pub collectives: Collectives,
    pub messages: Messages,
    pub queue: Arc<Queue>,
    /// Taken from the queue. Only the first has begun.
    pub started: VecDeque<StartedCollective<'static>>,
    pub cell: Arc<EngineCell>,
    /// Whether the started collective that is being polled has moved.
    pub started_moved: bool,
    pub caller: Caller,
    /// The call whose future has last returned `Pending`.
    pub suspended: Option<Signature>,
    /// An async caller, for whom the progress thread is to [`sleep`](Self::sleep).
    pub sleeper: Option<Waker>,
    pub backoff: Backoff,
    pub bell: Arc<Bell>,
    /// What the coordinator was last told.
    pub reported_counts: MessageCounts,
    /// What the next sleep waits for, if nothing has moved for long.
    pub stuck: Option<Stuck>,
    pub reviews: Reviews,
}

impl Engine {
    pub fn new(comm: Arc<Comm>) -> crate::Result<Self> {
        Ok(Self {
            bell: comm.inbox.make_bell().map_err(|cause| Error::io("make a doorbell", cause))?,
            collectives: Collectives::new(&comm),
            messages: Messages::default(),
            queue: Arc::default(),
            started: VecDeque::new(),
            cell: Arc::default(),
            started_moved: false,
            caller: Caller::Nothing,
            suspended: None,
            sleeper: None,
            backoff: Backoff::new(comm.load.is_gt()),
            reported_counts: MessageCounts::default(),
            stuck: None,
            reviews: Reviews::new(),
            endpoint: Endpoint::new(comm),
        })
    }

    /// Whether there is anything to do outside a call.
    #[inline]
    pub fn has_background(&self) -> bool {
        self.messages.has_work() || !self.started.is_empty() || !self.queue.is_empty()
    }

    /// Whether some of that is more than waiting for a peer's next call.
    pub fn is_busy(&self) -> bool {
        self.messages.is_transferring() || !self.started.is_empty() || !self.queue.is_empty()
    }

    /// Whether the caller is in a call whose future is not being polled.
    #[inline]
    pub fn is_caller_absent(&self, mode: Mode) -> bool {
        mode == Mode::Background && self.caller != Caller::Nothing
    }

    /// Posts the requests in the queue, and returns whether there were any.
    #[inline]
    pub fn take_queue(&mut self) -> Result<bool, Failed> {
        if self.queue.is_empty() { Ok(false) } else { self.post_queue().map(|()| true) }
    }

    fn post_queue(&mut self) -> Result<(), Failed> {
        if self.endpoint.comm.error.get().is_some() {
            return Err(self.abandon());
        }
        while let Some(request) = self.queue.pop() {
            let posted = match request {
                Started::Collective(collective) => {
                    self.started.push_back(collective);
                    Ok(())
                }
                Started::Send { to, envelope, buffer } => {
                    self.messages.start_send(&mut self.endpoint, to, envelope, buffer)
                }
                Started::Recv { from, pattern, buffer } => {
                    self.messages.start_recv(&mut self.endpoint, from, pattern, buffer)
                }
            };
            posted.map_err(|fault| self.fail(Tell::World, 0, fault, ""))?;
        }
        Ok(())
    }

    /// Posts the caller's exchange, after the requests that were started before it.
    #[inline]
    pub fn post(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Failed> {
        self.caller = Caller::Messages;
        // Posting may fill the buffer of a started receive.
        let post = AssertUnwindSafe(|| {
            self.take_queue()?;
            let posted = self.messages.begin(&mut self.endpoint, exchange);
            posted.map_err(|fault| self.fail(Tell::World, 0, fault, &exchange.signature.title()))
        });
        catch_unwind(post).unwrap_or_else(|_| Err(self.fail_after_panic()))
    }

    #[inline(always)]
    pub fn advance_collective(&mut self, plan: &Plan<'_>, work: &mut Work<'_>) -> Result<Progress, Failed> {
        match self.collectives.advance(&mut self.endpoint, plan, work) {
            Ok(progress) => Ok(progress),
            Err(broken) => self.link_broke(broken).map(|()| Progress::Stuck),
        }
    }

    #[cold]
    pub fn link_broke(&mut self, BrokenLink { link, error }: BrokenLink) -> Result<(), Failed> {
        if let LinkError::NoMemory(cause) = &*error {
            return Err(self.fail_for_lack_of("get shared memory", cause));
        }
        let peer = self.endpoint.job_rank(link);
        if let LinkError::Damaged = *error {
            let (fault, call) =
                (Fault::damaged_link(self.endpoint.comm.job_rank(), peer), self.collectives.signature);
            return Err(self.fail(Tell::World, call.number, fault, &call.title()));
        }
        match self.endpoint.is_for_collectives(link) {
            true => self.collectives.watchdog.link_broke(peer, *error),
            false => self.messages.watchdog.link_broke(peer, *error),
        }
        Ok(())
    }

    /// Tells the coordinator that the program is done with this world, although requests are left.
    pub fn report_dropped(&self) {
        let comm = &self.endpoint.comm;
        comm.report(ToCoordinator::Dropped(comm.key, self.collectives.finished));
    }

    /// The system has refused `attempt`, which reads on from "cannot".
    pub fn fail_for_lack_of(&mut self, attempt: &str, cause: &std::io::Error) -> Failed {
        let fault = Fault::unable_to(self.endpoint.comm.job_rank(), attempt, cause);
        self.fail(Tell::World, self.collectives.finished + 1, fault, "")
    }

    /// Fails the job, because a started request has panicked in the user's `AsMut`, `Drop` or `serde` code.
    #[cold]
    pub fn fail_after_panic(&mut self) -> Failed {
        let fault = Fault::Died { rank: self.endpoint.comm.job_rank(), how: Death::Panicked };
        self.fail(Tell::Job, 0, fault, "")
    }

    /// Fails the world, and every request with it.
    #[cold]
    pub fn fail(&mut self, tell: Tell, from: u64, fault: Fault, during: &str) -> Failed {
        let comm = &self.endpoint.comm;
        // That this rank has run out of descriptors is a verdict of its own control thread, which the others lack.
        let is_own =
            tell == Tell::Nobody && matches!(fault, Fault::Unable { rank, .. } if rank == comm.job_rank());
        comm.fail(if is_own { Tell::World } else { tell }, from, fault, during);
        self.abandon()
    }

    /// Ends every request with the world's error. Hanging up ends the peers' waits even if there is no
    /// coordinator to tell them why.
    pub fn abandon(&mut self) -> Failed {
        self.endpoint.links.hang_up(None);
        self.collectives.abandon();
        let mut drop_requests = || {
            self.messages.abandon();
            self.started.clear();
            while self.queue.pop().is_some() {}
        };
        // A buffer's `Drop` may panic, and the rest must still be dropped.
        while catch_unwind(AssertUnwindSafe(&mut drop_requests)).is_err() {}
        Failed
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.report_counts(None);
        let (comm, finished) = (&self.endpoint.comm, self.collectives.finished);
        comm.report(ToCoordinator::Left(comm.key, finished));
        let goodbye = comm.error.get().is_none().then(|| Header::goodbye(finished));
        self.endpoint.links.hang_up(goodbye.as_ref());
    }
}
