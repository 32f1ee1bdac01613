//! Starts the control thread when a process joins its job, and stops it when the last world is gone.

use std::{
    ops::{Deref, RangeInclusive},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc as blocking,
    },
    thread,
};

use tokio::sync::{mpsc, oneshot};

use super::{
    coordinator_client, dialling, joining,
    process::{Command, FLUSH, Membership, Process, control_thread_stopped, subscriber},
};
use crate::{
    Config, Error, Result,
    bootstrap::{agree_on_attempt, caller_store::CallerStore, identity::Identity},
    config::misspelt,
    job::peers::PeerInfo,
    sys::{self, lock},
    transport::shm::attach,
};

/// A world's hold on its [`Process`]. When the last one goes, the process leaves the job.
///
/// Tasks on the control thread take a plain `Arc<Process>` from [`share`](Self::share), so they do not delay that.
#[derive(Clone)]
pub(crate) struct ProcessHandle {
    process: Arc<Process>,
    thread: Arc<ControlThread>,
}

/// Stops the thread when dropped.
struct ControlThread {
    commands: mpsc::UnboundedSender<Command>,
    /// Disconnects when the thread has closed its sockets.
    stopped: Mutex<blocking::Receiver<()>>,
    hosts_coordinator: bool,
    /// Whether the coordinator must serve until the other ranks have left.
    linger: AtomicBool,
}

impl ProcessHandle {
    /// Joins the job that `config` describes, if it describes one.
    pub async fn join(config: &Config, store: Option<CallerStore>) -> Result<Option<(Self, Membership)>> {
        let mut config = config.clone();
        if config.detect_launcher {
            for warning in misspelt(std::env::vars_os().map(|(name, _)| name)) {
                tracing::warn!(target: "rankwise", "{warning}");
            }
        }
        let Some(identity) = Identity::discover(&mut config, store)? else { return Ok(None) };
        sys::require_descriptors(descriptors(&identity, &config))?;

        let (commands, queue) = mpsc::unbounded_channel();
        let (reply, joined) = oneshot::channel();
        let (running, stopped) = blocking::channel::<()>();
        let (info, hosts_coordinator) = (PeerInfo::ours(&config), identity.hosts_coordinator());
        let (subscriber, channel) = (subscriber(), (commands.clone(), queue));
        let run = move || {
            let _subscriber = subscriber.as_ref().map(tracing::dispatcher::set_default);
            coordinator_client::run(config, identity, info, channel, reply);
            drop(running);
        };
        sys::spawn_thread("rankwise", Box::new(run)).map_err(|cause| Error::io("start a thread", cause))?;

        let (stopped, linger) = (Mutex::new(stopped), AtomicBool::new(false));
        let thread = Arc::new(ControlThread { commands, stopped, hosts_coordinator, linger });
        let (process, first) = joined.await.map_err(|_| control_thread_stopped())??;
        let membership = first.await.map_err(|_| control_thread_stopped())??;
        agree_on_attempt(membership.peer_table.0.values().filter_map(|info| info.attempt));
        Ok(Some((Self { process, thread }, membership)))
    }

    pub fn share(&self) -> Arc<Process> {
        self.process.clone()
    }

    /// Makes a rank that hosts the coordinator serve until the others have left, however its last world goes.
    /// If that world is dropped, the drop blocks meanwhile.
    pub fn linger(&self) {
        self.thread.linger.store(self.thread.hosts_coordinator, Ordering::Relaxed);
    }

    /// Leaves the job if this is the last handle, and otherwise returns at once. A rank that hosts the
    /// coordinator waits until the others have left, or until this future is dropped.
    pub async fn close(self) {
        let Some(thread) = Arc::into_inner(self.thread) else { return };
        thread.linger.store(false, Ordering::Relaxed);
        let (serving, served) = oneshot::channel();
        let _ = thread.commands.send(Command::Leave(Some(serving)));
        let _ = served.await;
    }
}

impl Deref for ProcessHandle {
    type Target = Process;

    #[inline]
    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        if *self.linger.get_mut() && !thread::panicking() {
            let _ = self.commands.send(Command::Leave(Some(oneshot::channel().0)));
            // The thread itself gives up after the job's timeout.
            let _ = lock(&self.stopped).recv();
        } else {
            let _ = self.commands.send(Command::Leave(None));
            let _ = lock(&self.stopped).recv_timeout(FLUSH);
        }
    }
}

/// The descriptors that a rank needs to start, and the most that the collectives of its first world can take.
fn descriptors(identity: &Identity, config: &Config) -> RangeInclusive<usize> {
    /// Connections to the coordinator and the store, two listeners, a shared-memory ring and a wake-up socket.
    const STANDING: usize = 6;
    /// For a large call over TCP.
    const PIPE: usize = 2;
    /// Links open when first needed, so a large job may start without room for all.
    const FIRST_LINKS: usize = 16;
    // Two listeners, perhaps a marker, and every rank's connection.
    let listeners = 2 + usize::from(joining::uses_marker(identity));
    let coordinator = if identity.hosts_coordinator() { listeners + identity.size } else { 0 };
    // Descriptors in flight leave room for `accept` too, which needs a free one even when nobody is connecting.
    let own = sys::RUNTIME_DESCRIPTORS + STANDING + PIPE + attach::PASSING + coordinator;
    let links = identity.size - 1;
    let connections = match config.connections {
        Some(connections) => connections,
        None if identity.loopback().is_some() => 1,
        None => dialling::most_connections(identity.size),
    };
    own + links.min(FIRST_LINKS)..=own + links * connections
}
