//! A process's membership of its job: the control thread, as the worlds see it.

use std::{
    ops::RangeInclusive,
    sync::{Arc, Mutex, mpsc as blocking},
    thread,
    time::Duration,
};

use tokio::sync::{mpsc, oneshot};

use super::{inbox::Inbox, session, shared::Shared};
use crate::{
    Config, Error, ErrorKind, Result,
    bootstrap::identity::Identity,
    coordinator::protocol::ToCoordinator,
    job::peers::{PeerInfo, PeerTable},
    sys::{self, lock},
    transport::shm::attach,
};

/// The longest that a caller waits for the control thread to put its last words into a socket.
const FLUSH: Duration = Duration::from_secs(2);

/// All of a process's worlds share one. When the last lets go, the process leaves the job.
pub(crate) struct Process {
    pub shared: Arc<Shared>,
    line: Line,
}

/// The caller's end of the control thread.
struct Line {
    commands: mpsc::UnboundedSender<Command>,
    /// Disconnects when the thread has closed its sockets.
    ended: Mutex<blocking::Receiver<()>>,
}

pub(super) enum Command {
    /// The sender, if any, is dropped once the report is written.
    ToCoordinator(ToCoordinator, Option<blocking::Sender<()>>),
    Shrink(oneshot::Sender<Result<Admission>>),
    /// With a sender, rank 0 first serves until all have left.
    Leave(Option<oneshot::Sender<()>>),
}

/// A place in one generation of the job.
pub(crate) struct Admission {
    pub shared: Arc<Shared>,
    pub generation: u32,
    pub members: Vec<usize>,
    pub peer_table: Arc<PeerTable>,
    pub inbox: Arc<Inbox>,
}

/// A request for an [`Admission`].
pub(crate) struct Application(oneshot::Receiver<Result<Admission>>);

impl Application {
    /// Cancel safe.
    pub async fn outcome(&mut self) -> Result<Admission> {
        (&mut self.0)
            .await
            .map_err(|_| Error::new(ErrorKind::Io, "the control thread stopped unexpectedly"))?
    }
}

impl Process {
    /// Joins the job that `config` describes, if it describes one.
    pub async fn join(config: &Config) -> Result<Option<(Self, Admission)>> {
        let mut config = config.clone();
        let Some(identity) = Identity::discover(&mut config)? else { return Ok(None) };
        sys::require_descriptors(descriptors(&identity))?;

        let (commands, queue) = mpsc::unbounded_channel();
        let (welcome, welcomed) = oneshot::channel();
        let (running, ended) = blocking::channel();
        let card = PeerInfo::ours(&config);
        let subscriber = subscriber();
        let run = move || {
            let _subscriber = subscriber.as_ref().map(tracing::dispatcher::set_default);
            session::run(config, identity, card, queue, welcome);
            drop::<blocking::Sender<()>>(running);
        };
        thread::Builder::new()
            .name("rankwise".into())
            .spawn(run)
            .map_err(|cause| Error::io("start a thread", cause))?;

        let line = Line { commands, ended: Mutex::new(ended) };
        let admission = Application(welcomed).outcome().await?;
        Ok(Some((Self { shared: admission.shared.clone(), line }, admission)))
    }

    /// Asks for a place among the survivors.
    pub fn apply(&self) -> Application {
        let (welcome, welcomed) = oneshot::channel();
        let _ = self.line.commands.send(Command::Shrink(welcome));
        Application(welcomed)
    }

    pub fn report(&self, report: ToCoordinator) {
        let _ = self.line.commands.send(Command::ToCoordinator(report, None));
    }

    /// Returns when the report is in the kernel, since the process may exit at once.
    pub fn report_now(&self, report: ToCoordinator) {
        let (writing, written) = blocking::channel();
        let _ = self.line.commands.send(Command::ToCoordinator(report, Some(writing)));
        let _ = written.recv_timeout(FLUSH);
    }

    /// Leaves the job. A rank that hosts the meeting point stays until the others have left.
    pub async fn close(self) {
        let (serving, served) = oneshot::channel();
        let _ = self.line.commands.send(Command::Leave(Some(serving)));
        let _ = served.await;
    }
}

/// The descriptors that a rank needs to start, and the most that the collectives of its first world can take.
fn descriptors(identity: &Identity) -> RangeInclusive<usize> {
    /// Lines to the meeting point and the store, two doors, a ring and a bell.
    const STANDING: usize = 6;
    /// For a large call over TCP.
    const PIPE: usize = 2;
    /// Links open when first needed, so a large job may start without room for all.
    const FIRST_LINKS: usize = 16;
    // Two listeners, and every rank's line.
    let meeting = if identity.hosts_meeting() { 2 + identity.size } else { 0 };
    // Files in passing leave room for `accept` too, which needs a free descriptor even to find nobody there.
    let own = sys::RUNTIME_DESCRIPTORS + STANDING + PIPE + attach::PASSING + meeting;
    let links = identity.size - 1;
    own + links.min(FIRST_LINKS)..=own + links
}

/// The caller's `tracing` subscriber, for a thread of ours: it may be set for the caller's thread only.
pub(crate) fn subscriber() -> Option<tracing::Dispatch> {
    tracing::dispatcher::get_default(|current| {
        (!current.is::<tracing::subscriber::NoSubscriber>()).then(|| current.clone())
    })
}

impl Drop for Line {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Leave(None));
        let _ = lock(&self.ended).recv_timeout(FLUSH);
    }
}
