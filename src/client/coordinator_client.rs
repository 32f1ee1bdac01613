//! The coordinator's client. It runs on the control thread, where it talks to the coordinator and
//! accepts links from other ranks, whatever user code is doing.

use std::{
    collections::VecDeque,
    io,
    ops::ControlFlow,
    sync::{Arc, OnceLock, atomic::Ordering, mpsc as blocking},
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{MissedTickBehavior, sleep, timeout},
};

use super::{
    dialling,
    job_info::is_anyone_waiting,
    joining::{self, Acceptors, Reached},
    process::{Closed, Command, Membership, Process},
};
use crate::{
    Config, Error, Result,
    bootstrap::identity::Identity,
    coordinator::{
        NOT_ELASTIC,
        protocol::{ToCoordinator, ToRank},
        server::Server,
    },
    job::{
        fault::{Death, Fault},
        peers::{PeerInfo, PeerTable, RankNames},
    },
    net::{
        Connection,
        connection::{Lost, Outgoing},
        heartbeat::Heartbeat,
    },
    sys::{self, Tasks},
    telemetry,
    text::{escape, seconds},
};

/// How often call statistics are sampled, and the coordinator's silence is checked.
const TICK: Duration = Duration::from_millis(250);
/// How long rank 0 keeps telling late ranks why the job could not start.
const REFUSE_FOR: Duration = Duration::from_millis(500);

type MembershipSender = oneshot::Sender<Result<Membership>>;
/// The process once it has reached the coordinator, and the first membership once all ranks have.
type Joined = (Arc<Process>, oneshot::Receiver<Result<Membership>>);

/// The body of the control thread.
pub(super) fn run(
    config: Config,
    identity: Identity,
    info: PeerInfo,
    (sender, mut commands): (mpsc::UnboundedSender<Command>, mpsc::UnboundedReceiver<Command>),
    reply: oneshot::Sender<Result<Joined>>,
) {
    let runtime = match sys::runtime() {
        Ok(runtime) => runtime,
        Err(error) => {
            let _ = reply.send(Err(error));
            return;
        }
    };
    runtime.block_on(async {
        let opened = tokio::select! {
            opened = Client::open(config, identity, info, sender) => opened,
            _ = commands.recv() => return,
        };
        match opened {
            Ok((mut client, acceptors)) => {
                let (answer, first) = oneshot::channel();
                client.waiting = Some(answer);
                let _ = reply.send(Ok((client.process.clone(), first)));
                client.serve(acceptors, commands).await;
            }
            Err(error) => {
                let _ = reply.send(Err(error));
            }
        }
    });
    // A name lookup may still be running, and cannot be cancelled.
    runtime.shutdown_background();
}

/// A message for the coordinator. Its sender, if it has one, tells a caller that it has been written.
struct Queued {
    message: ToCoordinator,
    _written: Option<blocking::Sender<()>>,
}

impl Outgoing for Queued {
    fn frame(&self) -> io::Result<Bytes> {
        self.message.frame()
    }
}

struct Client {
    process: Arc<Process>,
    /// Whether one of our launchers hosts the coordinator. If not, rank 0 does.
    launched: bool,
    /// The coordinator, if this rank hosts it.
    server: Option<Server>,
    /// `None` once the coordinator is gone.
    outgoing: Option<mpsc::UnboundedSender<Queued>>,
    incoming: mpsc::UnboundedReceiver<Result<ToRank, Lost>>,
    /// Why the coordinator is gone, unless it closed cleanly.
    loss: Option<Fault>,
    /// The caller that waits in `init` or `shrink`.
    waiting: Option<MembershipSender>,
    /// The caller that waits in `admit`.
    admitting: Option<oneshot::Sender<Membership>>,
    /// Callers that wait for an echo, oldest first.
    echoes: VecDeque<blocking::Sender<()>>,
    /// The job's limit on silence, which the coordinator's first heartbeat brings.
    dead_after: watch::Sender<Duration>,
    /// The process of rank 0, if that hosts the coordinator on this host.
    coordinator_pid: Arc<OnceLock<u32>>,
}

/// Runs `connection` in a task, and returns the queues to and from it.
fn start(
    connection: Connection,
    dead_after: watch::Receiver<Duration>,
    coordinator_pid: Arc<OnceLock<u32>>,
) -> (mpsc::UnboundedSender<Queued>, mpsc::UnboundedReceiver<Result<ToRank, Lost>>) {
    let (outgoing, mut queue) = mpsc::unbounded_channel();
    let (arrivals, incoming) = mpsc::unbounded_channel();
    let heartbeat = Heartbeat::expect(TICK, move || {
        // The silence may have begun just before the coordinator's next heartbeat was due.
        let limit = *dead_after.borrow();
        Some(limit.saturating_add((limit / 5).min(4 * TICK) + TICK))
    })
    .unless(move || coordinator_pid.get().is_some_and(|&pid| sys::process::is_traced(pid)));
    sys::spawn(async move {
        let deliver = |message| {
            let _ = arrivals.send(Ok(message));
            ControlFlow::Continue(())
        };
        if let Err(lost) = connection.run(&mut queue, Some(heartbeat), deliver).await {
            let _ = arrivals.send(Err(lost));
        }
    });
    (outgoing, incoming)
}

impl Client {
    async fn open(
        mut config: Config,
        mut identity: Identity,
        mut info: PeerInfo,
        commands: mpsc::UnboundedSender<Command>,
    ) -> Result<(Self, Acceptors)> {
        let (mut secret, server) = joining::prepare(&config, &mut identity).await?;
        let Reached { connection, address, acceptors } =
            joining::reach_coordinator(&config, &mut identity, &mut secret, &mut info).await?;
        config.program = config.program.or_else(|| identity.bootstrap.as_ref()?.program.get().copied());
        let dead_after = watch::Sender::new(Duration::MAX);
        let coordinator_pid = Arc::new(OnceLock::new());
        let (outgoing, incoming) = start(connection, dead_after.subscribe(), coordinator_pid.clone());
        let client = Self {
            process: Arc::new(Process::new(&identity, config, secret, info, address, commands)),
            launched: identity.launched,
            server,
            outgoing: Some(outgoing),
            incoming,
            loss: None,
            waiting: None,
            admitting: None,
            echoes: VecDeque::new(),
            dead_after,
            coordinator_pid,
        };
        Ok((client, acceptors))
    }

    async fn serve(mut self, mut acceptors: Acceptors, mut commands: mpsc::UnboundedReceiver<Command>) {
        let mut clock = tokio::time::interval(TICK);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut links = Tasks::new();
        let lingering = loop {
            tokio::select! {
                Some(received) = self.incoming.recv(), if self.outgoing.is_some() => match received {
                    Ok(message) => self.handle(message).await,
                    Err(lost) => self.lose_coordinator(&lost),
                },
                Some(command) = commands.recv() => match command {
                    Command::Report(message, None) => self.send(*message),
                    Command::Report(message, Some(written)) => self.send_and_confirm(*message, written),
                    Command::Shrink(limit, caller) => self.shrink(limit, caller),
                    Command::Admit(limit, caller) => {
                        self.admitting = self.outgoing.is_some().then_some(caller);
                        self.send(ToCoordinator::Admit(limit));
                    }
                    Command::Leave(lingering) => break lingering,
                },
                accepted = acceptors.next() => match accepted {
                    Ok((socket, purpose)) => {
                        links.spawn(dialling::answer(self.process.clone(), socket, purpose));
                    }
                    Err(cause) => self.cannot_accept(&cause),
                },
                Some(answered) = links.join_next() => if let Ok(Err(cause)) = answered {
                    self.cannot_accept(&cause);
                },
                _ = clock.tick(), if self.outgoing.is_some() => self.process.registry.sample(),
            }
        };
        self.say_goodbye().await;
        drop(acceptors);
        let Some(server) = self.server else { return };
        if lingering.is_some() {
            tokio::select! {
                _ = timeout(self.process.config.timeout, server.close(true)) => {}
                // The caller has dropped its `close`.
                _ = commands.recv() => {}
            }
        }
        server.close(false).await;
    }

    fn send(&self, message: ToCoordinator) {
        if let Some(outgoing) = &self.outgoing {
            let _ = outgoing.send(Queued { message, _written: None });
        }
    }

    /// Sends `message`, and drops `written` once this process can exit without losing it.
    fn send_and_confirm(&mut self, message: ToCoordinator, written: blocking::Sender<()>) {
        let Some(outgoing) = &self.outgoing else { return };
        if self.server.is_none() {
            let _ = outgoing.send(Queued { message, _written: Some(written) });
        } else {
            // The coordinator ends with this process, so it must also have passed the message on.
            self.send(message);
            self.send(ToCoordinator::Echo);
            self.echoes.push_back(written);
        }
    }

    /// Returns once the goodbye is written or, if this rank hosts the coordinator, once that has read it and hung up.
    async fn say_goodbye(&mut self) {
        if self.outgoing.is_none() {
            return;
        }
        if self.process.registry.recording.load(Ordering::Relaxed) {
            self.send(ToCoordinator::Stats(None, self.process.registry.read()));
        }
        self.send(ToCoordinator::Goodbye);
        if self.server.is_none() {
            self.outgoing = None;
        }
        let ended = async { while self.incoming.recv().await.is_some() {} };
        let _ = timeout(self.process.config.timeout, ended).await;
    }

    /// Fails the job in this rank's name. The peer sees only a link that closes, and user code may be busy.
    fn cannot_accept(&self, cause: &io::Error) {
        let fault = Fault::unable_to(self.process.rank, "accept a link", cause);
        match self.outgoing {
            Some(_) => self.send(ToCoordinator::Failed(fault)),
            None => self.process.fail(&fault),
        }
    }

    fn shrink(&mut self, limit: Duration, caller: MembershipSender) {
        self.waiting = Some(caller);
        match &self.loss {
            _ if !self.launched => self.answer_caller(Err(Error::config(NOT_ELASTIC))),
            Some(fault) => self.fail_caller(&fault.clone()),
            None => self.send(ToCoordinator::Shrink(limit)),
        }
    }

    async fn handle(&mut self, message: ToRank) {
        match message {
            ToRank::Beat(limit) => {
                self.dead_after.send_replace(limit);
                self.send(ToCoordinator::Beat);
            }
            ToRank::Welcome { generation, members, peer_table } => {
                if let Some(first) = peer_table.info(0)
                    && !self.launched
                    && first.host_id == self.process.info.host_id
                {
                    self.coordinator_pid.get_or_init(|| first.pid);
                }
                self.process.job_size.fetch_max(members.len(), Ordering::Relaxed);
                self.process.routes.keep_only(&peer_table);
                let inbox = self.process.begin_generation(generation, self.admitting.is_some());
                let membership = Membership { generation, members, peer_table: Arc::new(peer_table), inbox };
                match self.admitting.take() {
                    Some(caller) => _ = caller.send(membership),
                    None => self.answer_caller(Ok(membership)),
                }
            }
            ToRank::Newcomers(any) => self.process.newcomers.store(any, Ordering::Relaxed),
            ToRank::NobodyAdmitted => self.admitting = None,
            ToRank::Refused(mut refusal) => {
                refusal.message = escape(&refusal.message);
                if self.server.is_some() {
                    sleep(REFUSE_FOR).await;
                }
                self.answer_caller(Err(refusal.into_error()));
            }
            ToRank::Broken { world, from, fault } => {
                if let Some(inbox) = self.process.inbox(world) {
                    inbox.post_verdict(from, fault);
                }
            }
            ToRank::Ended { world, from, fault } => {
                if let Some(inbox) = self.process.inbox(world) {
                    inbox.post_end(from, fault);
                }
            }
            ToRank::Poll { record, asked } => {
                let registry = &self.process.registry;
                registry.recording.store(record, Ordering::Relaxed);
                self.send(ToCoordinator::Stats(Some([asked, telemetry::now()]), registry.read()));
            }
            ToRank::Inquire => {
                let snapshot = self.process.views.snapshot(&self.process.registry, is_anyone_waiting);
                self.send(ToCoordinator::Snapshot(snapshot));
            }
            ToRank::Probe(peers) => sys::spawn(dialling::report_unreachable(self.process.clone(), peers)),
            ToRank::Failed(fault) => self.process.fail(&fault),
            ToRank::Warning(warning) => tracing::warn!(target: "rankwise", "{}", escape(&warning)),
            ToRank::Echo => {
                self.echoes.pop_front();
            }
            ToRank::Closing => {
                self.outgoing = None;
                self.fail_caller(&Fault::Left { ranks: vec![0], after: 0 });
                self.process.set_closed(Closed::Cleanly);
                self.admitting = None;
            }
        }
    }

    fn lose_coordinator(&mut self, lost: &Lost) {
        self.outgoing = None;
        let limit = *self.dead_after.borrow();
        let fault = match (self.launched, lost, lost.damage()) {
            (_, _, Some(damage)) => Fault::Died { rank: self.process.rank, how: Death::Damaged(damage) },
            (true, Lost::Silent, _) => {
                Fault::LauncherLost(format!("it sent no heartbeat for {}", seconds(limit)))
            }
            (true, Lost::Io(_), _) => Fault::LauncherLost("it hung up".into()),
            (false, Lost::Silent, _) => Fault::Died { rank: 0, how: Death::Silent(limit) },
            (false, Lost::Io(_), _) => Fault::Died { rank: 0, how: Death::Vanished },
        };
        self.fail_caller(&fault);
        match fault {
            // Rank 0 may only have exited after its last call.
            Fault::Died { how: Death::Vanished, .. } => self.process.set_closed(Closed::Abruptly),
            _ => self.process.fail(&fault),
        }
        (self.loss, self.admitting) = (Some(fault), None);
    }

    fn fail_caller(&mut self, fault: &Fault) {
        let names = RankNames { peer_table: &PeerTable::default(), members: &[0] };
        let call = if *self.process.generation.borrow() == 0 { "init" } else { "shrink" };
        self.answer_caller(Err(fault.details(names, call).into_error()));
    }

    fn answer_caller(&mut self, outcome: Result<Membership>) {
        if let Some(caller) = self.waiting.take() {
            let _ = caller.send(outcome);
        }
    }
}
