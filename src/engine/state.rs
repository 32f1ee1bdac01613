//! The engine's state, and what it does when nothing moves: report, sleep, or fail.

use std::{
    collections::VecDeque,
    os::fd::AsFd,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
    task::Waker,
    time::Instant,
};

use super::{
    collectives::Collectives,
    endpoint::Endpoint,
    messages::{Exchange, Messages, Waiting},
    queue::{Queue, Started, StartedCollective},
    wait::Backoff,
    work::Work,
};
use crate::{
    Error,
    client::{
        comm::{Comm, Tell},
        snapshot::Stuck,
        watchdog::Stall,
    },
    coordinator::protocol::{AwaitedBy, MessageCounts, Need, Peers, ToCoordinator},
    job::fault::{Death, Fault, at_site},
    schedule::plan::Plan,
    signature::Signature,
    sys::Bell,
    text::seconds,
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
    reported_counts: MessageCounts,
    /// What the next sleep waits for, if nothing has moved for long.
    stuck: Option<Stuck>,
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
    fn link_broke(&mut self, BrokenLink { link, error }: BrokenLink) -> Result<(), Failed> {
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

    /// Whether polling is of no use, since the next event will come from the control thread.
    #[inline]
    pub fn needs_control_thread(&self) -> bool {
        self.endpoint.links.missing
            || self.collectives.watchdog.is_broken()
            || self.messages.watchdog.is_broken()
    }

    /// Reports what has been stuck for long, and fails on a verdict. It comes before every sleep.
    ///
    /// While the caller's future is not being polled (`absent`), the reports that it made stay as they are, unless
    /// somebody waits for a started message.
    pub fn check(&mut self, exchange: Option<&Exchange<'_>>, absent: bool) -> Result<(), Failed> {
        self.find_dead_links()?;
        let in_messages = self.caller == Caller::Messages && !(absent && self.messages.is_awaited());
        let due = self.collectives.watchdog.is_due() || self.messages.watchdog.is_due();
        if due && !(absent && in_messages) {
            self.report_counts(exchange);
        }
        // The error is to name the caller's own call.
        if in_messages {
            self.check_messages(exchange, absent)?;
        }
        if self.collectives.underway {
            self.check_collective(absent && self.caller == Caller::Collective)?;
        }
        if !in_messages && self.messages.has_work() {
            self.check_messages(None, false)?;
        }
        let is_broken = self.collectives.watchdog.is_broken() || self.messages.watchdog.is_broken();
        self.stuck = (due && !is_broken).then(|| self.describe_stuck(exchange));
        Ok(())
    }

    fn describe_stuck(&self, exchange: Option<&Exchange<'_>>) -> Stuck {
        let comm = &self.endpoint.comm;
        let awaits = comm.view.stats.clock.awaits();
        let waiting = match exchange {
            Some(exchange) => Waiting::Caller(exchange),
            None if self.caller == Caller::AllStarted && self.messages.has_requests() => Waiting::ForAll,
            None => Waiting::Pendings,
        };
        let mut needs = self.messages.needs(comm, waiting);
        let awaited_by = self.collective_awaited_by();
        if self.collectives.underway && awaited_by != AwaitedBy::Nobody {
            let Stall { call, note, site, .. } = self.collectives.stall(&self.endpoint, awaited_by);
            needs.push(Need { call, note, site, peers: Peers::Collective });
        }
        let begun = self.started.len().max(self.collectives.underway.into());
        let collectives = self.collectives.finished + begun as u64;
        Stuck { awaits, collectives, counts: self.messages.counts(comm, exchange), needs }
    }

    fn collective_awaited_by(&self) -> AwaitedBy {
        match self.caller {
            Caller::Collective | Caller::StartedCollectives | Caller::AllStarted => AwaitedBy::Caller,
            _ if self.started.iter().any(StartedCollective::is_awaited) => AwaitedBy::Pending,
            _ => AwaitedBy::Nobody,
        }
    }

    /// Adds to the world's statistics what the loop has waited up to its last look at the clock.
    #[inline]
    pub fn count_waiting(&mut self) {
        let (time, streak) = self.backoff.take_waited();
        self.endpoint.comm.view.stats.clock.add(time, streak, self.caller != Caller::Nothing);
    }

    fn check_collective(&mut self, absent: bool) -> Result<(), Failed> {
        let is_due = self.collectives.watchdog.is_due() && !absent;
        let awaited_by = is_due.then(|| self.collective_awaited_by());
        let Self { collectives, endpoint, .. } = self;
        let mut own = None;
        if let Some(awaited_by) = awaited_by {
            let stall = collectives.stall(endpoint, awaited_by);
            own = collectives.watchdog.check(&endpoint.comm, stall).err();
        }
        let call = collectives.signature;
        let Some(mut fault) = endpoint.comm.inbox.verdict(call.number).or(own) else { return Ok(()) };
        if let Fault::PairMismatch { ends: [from, _], collective, sent, .. } = &mut fault
            && (*from, *collective) == (endpoint.comm.job_rank(), Some(call.number))
        {
            *sent += &at_site(&collectives.site());
        }
        Err(self.fail(Tell::Nobody, call.number, fault, &call.title()))
    }

    fn check_messages(&mut self, exchange: Option<&Exchange<'_>>, absent: bool) -> Result<(), Failed> {
        let waiting = match exchange {
            Some(exchange) => Waiting::Caller(exchange),
            None if absent => {
                let Some(verdict) = self.endpoint.comm.inbox.message_verdict() else { return Ok(()) };
                let call = self.suspended.map_or_else(String::new, |call| call.title());
                return Err(self.fail(Tell::Nobody, 0, verdict, &call));
            }
            None if self.caller == Caller::AllStarted => Waiting::ForAll,
            None => Waiting::Pendings,
        };
        let begun = self.collectives.finished + self.started.len() as u64;
        self.messages.check(&self.endpoint, waiting, begun).map_err(|failure| {
            let (tell, fault, call) = *failure;
            self.fail(tell, 0, fault, &call)
        })
    }

    /// A link that drops everything gives no error while data is on its way.
    fn find_dead_links(&mut self) -> Result<(), Failed> {
        let Endpoint { comm, links, .. } = &self.endpoint;
        let due = self.collectives.watchdog.is_due() || self.messages.watchdog.is_due();
        let Some(limit) = comm.process.as_ref().and_then(|process| process.config.dead_after).filter(|_| due)
        else {
            return Ok(());
        };
        let Some(&(link, _)) = links.stuck.iter().find(|&&(link, _)| links.unanswered_for(link) >= limit)
        else {
            return Ok(());
        };
        let cause = std::io::Error::other(format!("nothing has got through for {}", seconds(limit)));
        self.link_broke(BrokenLink::new(link, LinkError::Closed(cause)))
    }

    /// Tells the coordinator that the program is done with this world, although requests are left.
    pub fn report_dropped(&self) {
        let comm = &self.endpoint.comm;
        comm.report(ToCoordinator::Dropped(comm.key, self.collectives.finished));
    }

    fn report_counts(&mut self, exchange: Option<&Exchange<'_>>) {
        let comm = &self.endpoint.comm;
        let counts = self.messages.counts(comm, exchange);
        if counts != self.reported_counts {
            comm.report(ToCoordinator::MessageCounts(comm.key, counts.clone()));
            self.reported_counts = counts;
        }
    }

    /// Sleeps until what was stuck in the last poll may move, the bell rings, or it is time to [`check`](Self::check).
    pub fn sleep(&mut self) -> Result<(), Failed> {
        let has_messages = self.messages.has_work() || self.caller == Caller::Messages;
        let mut watchdogs = [
            self.collectives.underway.then_some(&mut self.collectives.watchdog),
            has_messages.then_some(&mut self.messages.watchdog),
        ];
        let limit =
            watchdogs.iter().flatten().map(|watchdog| watchdog.next_check()).min().unwrap_or_default();
        let began = Instant::now();
        let Endpoint { comm, links, .. } = &mut self.endpoint;
        let slept = comm.view.while_asleep(self.stuck.take(), || links.sleep(self.bell.as_fd(), limit));
        self.bell.clear();
        for watchdog in watchdogs.iter_mut().flatten() {
            watchdog.slept(began.elapsed());
        }
        self.backoff.look_at_clock();
        self.count_waiting();
        slept.map_err(|cause| self.fail_for_lack_of("wait", &cause))
    }

    /// The system has refused `attempt`, which reads on from "cannot".
    fn fail_for_lack_of(&mut self, attempt: &str, cause: &std::io::Error) -> Failed {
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
