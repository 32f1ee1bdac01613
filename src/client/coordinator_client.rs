//! The control thread: it talks to the meeting point and answers the doors, whatever user code is doing.

use std::{
    collections::VecDeque,
    future::pending,
    io,
    sync::{Arc, atomic::Ordering, mpsc as blocking},
    time::Duration,
};

use tokio::{
    io::BufReader,
    net::tcp::{OwnedReadHalf, OwnedWriteHalf},
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{MissedTickBehavior, sleep, timeout},
};

use super::{
    dialling::{self, Caller},
    joining::{self, Acceptors},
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
    net::codec,
    sys,
    text::{escape, seconds},
};

const TICK: Duration = Duration::from_millis(250);
/// How long rank 0 keeps telling latecomers why the job could not start.
const LAST_CALL: Duration = Duration::from_millis(500);

type Answer = oneshot::Sender<Result<Membership>>;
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
                client.welcome = Some(answer);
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

struct Client {
    process: Arc<Process>,
    identity: Identity,
    host: Option<Server>,
    writer: OwnedWriteHalf,
    orders: mpsc::UnboundedReceiver<ToRank>,
    /// Whether the meeting point is still there.
    connected: bool,
    /// How it was lost.
    loss: Option<Fault>,
    /// Who waits in `init` or `shrink`.
    welcome: Option<Answer>,
    /// Callers who wait for an echo, oldest first.
    echoes: VecDeque<blocking::Sender<()>>,
    /// The meeting point's limit on silence, and its silence so far.
    dead_after: Option<Duration>,
    silence: Duration,
}

impl Client {
    async fn open(
        mut config: Config,
        mut identity: Identity,
        mut card: PeerInfo,
        commands: mpsc::UnboundedSender<Command>,
    ) -> Result<(Self, Acceptors)> {
        let (mut secret, host) = joining::prepare(&config, &mut identity).await?;
        let (stream, doors, meeting_ip) =
            joining::reach_meeting(&config, &mut identity, &mut secret, &mut card).await?;

        config.program = config.program.or_else(|| identity.courier.as_ref()?.program.get().copied());
        let meeting_port = stream.peer_addr().map_or(0, |addr| addr.port());
        let (reader, writer) = stream.into_split();
        let (arrivals, orders) = mpsc::unbounded_channel();
        tokio::spawn(read_orders(reader, arrivals));
        let coordinator = (meeting_ip, meeting_port).into();
        let process = Arc::new(Process::new(identity.rank, config, secret, card, coordinator, commands));
        let (dead_after, silence) = (None, Duration::ZERO);
        Ok((
            Self {
                process,
                identity,
                host,
                writer,
                orders,
                connected: true,
                loss: None,
                welcome: None,
                echoes: VecDeque::new(),
                dead_after,
                silence,
            },
            doors,
        ))
    }

    async fn serve(
        mut self,
        Acceptors { mut tcp, mut local }: Acceptors,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) {
        let mut clock = tokio::time::interval(TICK);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut answers = JoinSet::new();
        let waiting = loop {
            let knock = async {
                tokio::select! {
                    knock = tcp.try_next() => knock.map(|(stream, purpose)| (Caller::Tcp(stream), purpose)),
                    knock = async { match &mut local { Some(door) => door.try_next().await, None => pending().await } } => {
                        knock.map(|(socket, purpose)| (Caller::Local(socket), purpose))
                    }
                }
            };
            tokio::select! {
                order = self.orders.recv(), if self.connected => match order {
                    Some(order) => self.obey(order).await,
                    None => self.lose_meeting(Death::Vanished),
                },
                command = commands.recv() => match command {
                    Some(Command::Report(report, written)) => {
                        self.report(&report).await;
                        // The meeting point ends with this process, so it must have passed the report on.
                        if let Some(written) = written.filter(|_| self.host.is_some()) {
                            self.echoes.push_back(written);
                            self.report(&ToCoordinator::Echo).await;
                        }
                    }
                    Some(Command::Shrink(welcome)) => self.apply(welcome).await,
                    Some(Command::Leave(waiting)) => break waiting,
                    None => break None,
                },
                knock = knock => match knock {
                    Ok((caller, purpose)) => drop(answers.spawn(dialling::answer(self.process.clone(), caller, purpose))),
                    Err(cause) => self.cannot_accept(&cause).await,
                },
                Some(answered) = answers.join_next() => if let Ok(Err(cause)) = answered {
                    self.cannot_accept(&cause).await;
                },
                _ = clock.tick(), if self.connected => {
                    self.process.registry.sample();
                    // Ticks are counted, not timed, so that our own suspension is no silence.
                    self.silence += TICK;
                    if let Some(limit) = self.dead_after.filter(|&limit| self.silence > limit.saturating_add((limit / 5).min(4 * TICK) + TICK)) {
                        self.lose_meeting(Death::Silent(limit));
                    }
                }
            }
        };
        if self.process.registry.recording.load(Ordering::Relaxed) {
            self.report(&ToCoordinator::Stats(None, self.process.registry.read())).await;
        }
        self.report(&ToCoordinator::Goodbye).await;
        drop((tcp, local));
        self.end_meeting(waiting.is_some(), commands).await;
    }

    /// Fails the job in this rank's name. The peer sees only a link that closes, and user code may be busy.
    async fn cannot_accept(&mut self, cause: &io::Error) {
        let why = format!("cannot accept a link: {}", sys::explain(cause));
        let fault = Fault::Unable { rank: self.process.rank, why };
        if !self.connected {
            self.process.fail(&fault);
        }
        self.report(&ToCoordinator::Failed(fault)).await;
    }

    async fn apply(&mut self, welcome: Answer) {
        self.welcome = Some(welcome);
        match &self.loss {
            _ if !self.identity.launched => self.answer_init(Err(Error::config(NOT_ELASTIC))),
            Some(fault) => self.fail_init(&fault.clone()),
            None => self.report(&ToCoordinator::Shrink).await,
        }
    }

    async fn obey(&mut self, order: ToRank) {
        self.silence = Duration::ZERO;
        match order {
            ToRank::Beat(limit) => {
                self.dead_after = Some(limit);
                self.report(&ToCoordinator::Beat).await;
            }
            ToRank::Welcome { generation, members, peer_table } => {
                let inbox = self.process.begin_generation(generation);
                self.answer_init(Ok(Membership {
                    generation,
                    members,
                    peer_table: Arc::new(peer_table),
                    inbox,
                }));
            }
            ToRank::Refused(mut refusal) => {
                refusal.message = escape(&refusal.message);
                if self.host.is_some() {
                    sleep(LAST_CALL).await;
                }
                self.answer_init(Err(refusal.into_error()));
            }
            ToRank::Broken { world, from, fault } => {
                self.process.inbox(world).inspect(|inbox| inbox.post_verdict(from, fault));
            }
            ToRank::Ended { world, from, fault } => {
                self.process.inbox(world).inspect(|inbox| inbox.post_end(from, fault));
            }
            ToRank::Poll { record, asked } => {
                self.process.registry.recording.store(record, Ordering::Relaxed);
                self.report(&ToCoordinator::Stats(
                    Some([asked, crate::telemetry::now()]),
                    self.process.registry.read(),
                ))
                .await;
            }
            ToRank::Failed(fault) => self.process.fail(&fault),
            ToRank::Warning(warning) => tracing::warn!(target: "rankwise", "{}", escape(&warning)),
            ToRank::Echo => drop(self.echoes.pop_front()),
            ToRank::Closing => {
                self.connected = false;
                self.fail_init(&Fault::Left { ranks: vec![0], after: 0 });
                self.process.set_closed(Closed::Cleanly);
            }
        }
    }

    async fn report(&mut self, report: &ToCoordinator) {
        if self.connected {
            // A failed write shows as the end of the orders. A stuck one means that nobody has read for long.
            let limit = self.dead_after.unwrap_or(Duration::MAX).min(self.process.config.timeout);
            if timeout(limit, codec::write(&mut self.writer, report)).await.is_err() {
                self.lose_meeting(Death::Silent(limit));
            }
        }
    }

    fn lose_meeting(&mut self, how: Death) {
        self.connected = false;
        let fault = match (self.identity.launched, how) {
            (true, Death::Silent(limit)) => {
                Fault::LauncherLost(format!("it sent no heartbeat for {}", seconds(limit)))
            }
            (true, _) => Fault::LauncherLost("it hung up".into()),
            (false, how) => Fault::Died { rank: 0, how },
        };
        self.fail_init(&fault);
        self.loss = Some(fault.clone());
        match fault {
            // Rank 0 may only have exited after its last call.
            Fault::Died { how: Death::Vanished, .. } => self.process.set_closed(Closed::Abruptly),
            _ => self.process.fail(&fault),
        }
    }

    fn fail_init(&mut self, fault: &Fault) {
        let names = RankNames { peer_table: &PeerTable::default(), members: &[0] };
        let call = if *self.process.generation.borrow() == 0 { "init" } else { "shrink" };
        self.answer_init(Err(fault.details(names, call).into_error()));
    }

    fn answer_init(&mut self, outcome: Result<Membership>) {
        if let Some(welcome) = self.welcome.take() {
            let _ = welcome.send(outcome);
        }
    }

    /// If this rank hosts the meeting point, closes it: after the others have left if `linger`, unless that call is dropped.
    async fn end_meeting(mut self, linger: bool, mut commands: mpsc::UnboundedReceiver<Command>) {
        let Some(host) = self.host else { return };
        // The meeting point hangs up once it has read our goodbye, and so all before it.
        while self.connected && self.orders.recv().await.is_some() {}
        if linger {
            tokio::select! {
                _ = timeout(self.process.config.timeout, host.close(true)) => {}
                _ = commands.recv() => {}
            }
        }
        host.close(false).await;
    }
}

async fn read_orders(reader: OwnedReadHalf, arrivals: mpsc::UnboundedSender<ToRank>) {
    let mut reader = BufReader::with_capacity(1024, reader);
    while let Ok(order) = codec::read(&mut reader).await {
        let _ = arrivals.send(order);
    }
}
