//! The state of a rank's process, which its worlds and its control thread share.

use std::{
    collections::HashMap,
    future::poll_fn,
    net::SocketAddr,
    pin::Pin,
    sync::{
        Arc, Mutex, Once, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc as blocking,
    },
    task::{Poll, ready},
    time::Duration,
};

use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot, watch},
};

use super::{inbox::Inbox, routes::Routes, snapshot::Views};
use crate::{
    Config, Error, ErrorKind, Result,
    bootstrap::identity::Identity,
    config::Secret,
    coordinator::protocol::ToCoordinator,
    job::{
        WorldId,
        fault::Fault,
        peers::{PeerInfo, PeerTable},
    },
    sys::lock,
    telemetry::stats::Registry,
    transport::shm::attach::InFlightLimit,
};

/// The longest that a caller waits for the control thread to write to the coordinator.
pub(super) const FLUSH: Duration = Duration::from_secs(2);

pub(crate) struct Process {
    /// This process's rank in the job.
    pub rank: usize,
    /// The most ranks that the job has had.
    pub(super) job_size: AtomicUsize,
    /// Whether the coordinator last said that a newcomer waits.
    pub(super) newcomers: AtomicBool,
    pub config: Config,
    /// The control thread's runtime.
    pub runtime: Handle,
    pub registry: Arc<Registry>,
    pub(super) views: Views,
    /// The name of the world from `init`, which it keeps when its members change.
    pub(super) world_name: Mutex<Option<String>>,
    pub(super) secret: Secret,
    /// This process's entry in the peer table.
    pub(super) info: PeerInfo,
    pub(super) coordinator: SocketAddr,
    pub(super) routes: Routes,
    pub(super) generation: watch::Sender<u32>,
    /// Guards the one warning that a link could not use shared memory.
    pub(super) fell_back: Once,
    pub(super) in_flight: InFlightLimit,
    commands: mpsc::UnboundedSender<Command>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    inboxes: HashMap<WorldId, Weak<Inbox>>,
    /// What broke every world of this generation.
    failure: Option<Fault>,
    closed: Option<Closed>,
    /// The answer to a `shrink` that has begun and not ended.
    shrinking: Option<oneshot::Receiver<Result<Membership>>>,
}

/// How the coordinator went away with rank 0, which hosted it. From then on each rank diagnoses its own stalls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Closed {
    Cleanly,
    Abruptly,
}

/// The ranks of one generation of the job, as `init`, `shrink` and `admit` learn them.
pub(crate) struct Membership {
    pub generation: u32,
    pub members: Vec<usize>,
    pub peer_table: Arc<PeerTable>,
    /// The inbox of the generation's first world.
    pub inbox: Arc<Inbox>,
}

/// What the worlds ask of the control thread.
pub(super) enum Command {
    /// The sender, if any, is dropped once the message is written.
    Report(Box<ToCoordinator>, Option<blocking::Sender<()>>),
    Shrink(Duration, oneshot::Sender<Result<Membership>>),
    /// The sender is dropped if nobody is admitted.
    Admit(Duration, oneshot::Sender<Membership>),
    /// With a sender, a rank that hosts the coordinator serves until the others have left, then drops it.
    Leave(Option<oneshot::Sender<()>>),
}

impl Process {
    /// Must be called on the control thread.
    pub(super) fn new(
        Identity { rank, size, .. }: &Identity,
        config: Config,
        secret: Secret,
        info: PeerInfo,
        coordinator: SocketAddr,
        commands: mpsc::UnboundedSender<Command>,
    ) -> Self {
        Self {
            rank: *rank,
            job_size: AtomicUsize::new(*size),
            newcomers: AtomicBool::new(false),
            config,
            runtime: Handle::current(),
            registry: Arc::default(),
            views: Views::default(),
            world_name: Mutex::default(),
            secret,
            info,
            coordinator,
            routes: Routes::default(),
            generation: watch::Sender::new(0),
            fell_back: Once::new(),
            in_flight: InFlightLimit::default(),
            commands,
            state: Mutex::default(),
        }
    }

    /// Queues a message for the coordinator.
    pub fn report(&self, message: ToCoordinator) {
        let _ = self.commands.send(Command::Report(Box::new(message), None));
    }

    /// Like [`report`](Self::report), but returns when the message is in the kernel, since the process may exit at once.
    pub fn report_now(&self, message: ToCoordinator) {
        let (writing, written) = blocking::channel();
        let _ = self.commands.send(Command::Report(Box::new(message), Some(writing)));
        let _ = written.recv_timeout(FLUSH);
    }

    /// Asks to be in the next generation, of the survivors. Cancel safe: the next call waits for the same answer.
    pub async fn shrink(&self, timeout: Duration) -> Result<Membership> {
        poll_fn(|context| {
            let mut state = lock(&self.state);
            let answer = state.shrinking.get_or_insert_with(|| {
                let (reply, answer) = oneshot::channel();
                let _ = self.commands.send(Command::Shrink(timeout, reply));
                answer
            });
            let outcome = ready!(Pin::new(answer).poll(context));
            state.shrinking = None;
            Poll::Ready(outcome.unwrap_or_else(|_| Err(control_thread_stopped())))
        })
        .await
    }

    /// Whether a newcomer is known to wait.
    pub fn has_newcomers(&self) -> bool {
        self.newcomers.load(Ordering::Relaxed)
    }

    /// Asks for the next generation, with the newcomers. If there is none, any verdict is in the world's inbox.
    pub async fn admit(&self, timeout: Duration) -> Option<Membership> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(Command::Admit(timeout, reply));
        answer.await.ok()
    }

    /// Opens a world's inbox. That must happen before any peer can know that the world exists.
    pub fn open_inbox(&self, world: WorldId) -> Arc<Inbox> {
        let inbox = Inbox::new();
        let mut state = lock(&self.state);
        state.inboxes.retain(|_, inbox| inbox.strong_count() > 0);
        state.inboxes.insert(world, Arc::downgrade(&inbox));
        if let Some(fault) = &state.failure {
            inbox.post_verdict(0, fault.clone());
        }
        inbox
    }

    pub(super) fn inbox(&self, world: WorldId) -> Option<Arc<Inbox>> {
        lock(&self.state).inboxes.get(&world)?.upgrade()
    }

    /// Starts a generation, and opens the inbox of its first world. If the last has only `grown`, its subgroups go on.
    pub(super) fn begin_generation(&self, generation: u32, grown: bool) -> Arc<Inbox> {
        if !grown {
            let mut state = lock(&self.state);
            // Links for the old worlds now find no inbox.
            state.inboxes.clear();
            state.failure = None;
        }
        let inbox = self.open_inbox(WorldId { generation, number: 0 });
        self.generation.send_replace(generation);
        inbox
    }

    /// Breaks every world of this process.
    pub fn fail(&self, fault: &Fault) {
        let mut state = lock(&self.state);
        state.failure.get_or_insert_with(|| fault.clone());
        for inbox in state.inboxes.values().filter_map(Weak::upgrade) {
            inbox.post_verdict(0, fault.clone());
        }
    }

    /// Breaks every world of every process.
    pub fn fail_job(&self, fault: Fault) {
        self.fail(&fault);
        self.report_now(ToCoordinator::Failed(fault));
    }

    /// Whether the coordinator is gone, and how.
    pub fn closed(&self) -> Option<Closed> {
        lock(&self.state).closed
    }

    pub(super) fn set_closed(&self, how: Closed) {
        let mut state = lock(&self.state);
        state.closed.get_or_insert(how);
        for inbox in state.inboxes.values().filter_map(Weak::upgrade) {
            inbox.ring_bell();
        }
    }
}

pub(super) fn control_thread_stopped() -> Error {
    Error::new(ErrorKind::Io, "the control thread stopped unexpectedly")
}

/// The caller's `tracing` subscriber, to install on a thread of ours: it may be set for the caller's thread only.
pub(crate) fn subscriber() -> Option<tracing::Dispatch> {
    tracing::dispatcher::get_default(|current| {
        (!current.is::<tracing::subscriber::NoSubscriber>()).then(|| current.clone())
    })
}
