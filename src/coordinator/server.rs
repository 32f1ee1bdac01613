//! Runs a [`Coordinator`] on sockets and a clock, for the launcher, for rank 0 and for the test kit.

use std::{collections::HashMap, ops::ControlFlow, time::Duration};

use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    time::{Instant, MissedTickBehavior},
};

use super::{
    Action, Coordinator, Notice, Rules,
    observers::Observers,
    protocol::{Join, ToCoordinator, ToRank},
};
use crate::{
    Error, Result,
    config::Secret,
    error::Details,
    job::fault::{Death, Ending, Fault},
    net::{Connection, acceptor::Acceptor, codec, connection::Encoded, handshake::Purpose, socket},
    store::{Store, link},
    sys::{Tasks, process},
    telemetry::{
        now,
        observer::{self, Answer, Question},
    },
};

const TICK: Duration = Duration::from_millis(100);

/// The coordinator stops when this is dropped.
pub(crate) struct Server {
    events: mpsc::UnboundedSender<Event>,
    observers: observer::QuerySender,
    _tasks: Tasks,
}

enum Event {
    Connected(Connection),
    Join(Join, oneshot::Sender<JoinOutcome>),
    Received(usize, ToCoordinator),
    Disconnected(usize),
    Ended(usize, Ending),
    Traced(usize),
    Invite(usize),
    Forget(usize),
    /// The sender is dropped once the coordinator has closed.
    Close {
        linger: bool,
        done: oneshot::Sender<()>,
    },
}

enum JoinOutcome {
    /// With the queue of what to send to the rank.
    Admitted(mpsc::UnboundedReceiver<Encoded>),
    Refused(Details),
    /// The process belongs to the next job at this address. Left with no answer, it tries again.
    TooEarly,
}

impl Server {
    /// Must be called inside a tokio runtime.
    pub fn start(
        listeners: Vec<std::net::TcpListener>,
        secret: Secret,
        rules: Rules,
    ) -> Result<(Self, mpsc::UnboundedReceiver<Notice>)> {
        Self::with_store(listeners, secret, Store::origin(rules.size), rules)
    }

    /// [`start`](Self::start), for a store that the caller uses too.
    pub fn with_store(
        listeners: Vec<std::net::TcpListener>,
        secret: Secret,
        store: Store,
        rules: Rules,
    ) -> Result<(Self, mpsc::UnboundedReceiver<Notice>)> {
        let (events, inbox) = mpsc::unbounded_channel();
        let (notices, notified) = mpsc::unbounded_channel();
        let mut tasks = Tasks::new();
        let (observers, questions) = mpsc::unbounded_channel();
        let address = listeners
            .first()
            .and_then(|listener| listener.local_addr().ok())
            .map_or_else(String::new, observer::address);
        tasks.spawn(observer::serve_locally(address.clone(), observers.clone()));
        for listener in listeners {
            let listener =
                TcpListener::from_std(listener).map_err(|cause| Error::io("host the coordinator", cause))?;
            tasks.spawn(accept(
                Acceptor::new(listener, secret.clone()).sparing_direct(),
                store.clone(),
                rules.dead_after,
                observers.clone(),
                events.clone(),
            ));
        }
        let driver = Driver {
            observers: Observers::new(address, rules.size),
            coordinator: Coordinator::new(rules),
            store,
            queues: HashMap::new(),
            notices,
        };
        tasks.spawn(driver.serve(events.clone(), inbox, questions));
        Ok((Self { events, observers, _tasks: tasks }, notified))
    }

    pub fn ended(&self, rank: usize, ending: Ending) {
        let _ = self.events.send(Event::Ended(rank, ending));
    }

    /// See [`Coordinator::invite`]. Call it before the process starts.
    pub fn invite(&self, rank: usize) {
        let _ = self.events.send(Event::Invite(rank));
    }

    /// See [`Coordinator::forget`].
    pub fn forget(&self, rank: usize) {
        let _ = self.events.send(Event::Forget(rank));
    }

    /// Answers [`Notice::Overdue`]: a debugger has this rank.
    pub fn traced(&self, rank: usize) {
        let _ = self.events.send(Event::Traced(rank));
    }

    /// Asks as an observer would.
    pub async fn ask(&self, question: Question) -> Option<Answer> {
        let (reply, answer) = oneshot::channel();
        self.observers.send((question, reply)).ok()?;
        answer.await.ok()
    }

    /// Tells the ranks and stops the coordinator: at once, or with `linger` when all have left or the job has failed.
    pub async fn close(&self, linger: bool) {
        let (done, closed) = oneshot::channel();
        let _ = self.events.send(Event::Close { linger, done });
        let _ = closed.await;
    }
}

async fn accept(
    mut acceptor: Acceptor,
    store: Store,
    dead_after: Option<Duration>,
    observers: observer::QuerySender,
    events: mpsc::UnboundedSender<Event>,
) {
    let mut tasks = Tasks::new();
    loop {
        let (stream, purpose) = acceptor.next().await;
        tasks.reap();
        match purpose {
            Purpose::Coordinator => {
                let _ = events.send(Event::Connected(stream.into()));
            }
            Purpose::Store => {
                // It has no heartbeats, so only keepalives close it when its host is gone.
                let _ = socket::tune(&*stream, dead_after, None);
                tasks.spawn(link::serve(store.clone(), stream.into()));
            }
            Purpose::Observer => {
                tasks.spawn(observer::serve(stream.into(), observers.clone()));
            }
            _ => {}
        }
    }
}

/// The coordinator, and the queue of each rank's connection.
struct Driver {
    coordinator: Coordinator,
    observers: Observers,
    store: Store,
    queues: HashMap<usize, mpsc::UnboundedSender<Encoded>>,
    notices: mpsc::UnboundedSender<Notice>,
}

impl Driver {
    async fn serve(
        mut self,
        events: mpsc::UnboundedSender<Event>,
        mut inbox: mpsc::UnboundedReceiver<Event>,
        mut questions: mpsc::UnboundedReceiver<(Question, oneshot::Sender<Answer>)>,
    ) {
        let mut connections = Tasks::new();
        let mut clock = tokio::time::interval(TICK);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_tick = Instant::now();
        let mut closers = Vec::new();
        let mut linger = true;
        while closers.is_empty() || linger && !self.coordinator.is_over() {
            tokio::select! {
                _ = clock.tick() => {
                    // Time during which we did not run is not held against anyone.
                    let before = std::mem::replace(&mut last_tick, Instant::now());
                    let elapsed = (last_tick - before).min(2 * TICK);
                    self.coordinator.tick(elapsed);
                    self.look_for_debuggers();
                    self.store.tick(elapsed, |rank| self.coordinator.store_failure(rank));
                    if self.observers.aggregator.recording {
                        self.poll();
                    }
                }
                Some((question, reply)) = questions.recv() => {
                    self.observers.ask(question, reply);
                    self.poll();
                }
                Some(_) = connections.join_next() => {}
                Some(event) = inbox.recv() => match event {
                    Event::Connected(connection) => {
                        let serve = serve_rank(connection, events.clone());
                        connections.spawn(async { serve.await; });
                    }
                    Event::Join(join, reply) => {
                        let _ = reply.send(self.join(join));
                    }
                    Event::Received(rank, ToCoordinator::Stats(times, reading)) => {
                        self.observers.aggregator.update(rank, times.map(|[asked, theirs]| [asked, theirs, now()]), reading);
                    }
                    Event::Received(rank, message) => self.coordinator.receive(rank, message),
                    Event::Ended(rank, ending) => self.coordinator.ended(rank, ending),
                    Event::Traced(rank) => self.coordinator.excuse(rank),
                    Event::Invite(rank) => self.invite(rank),
                    Event::Forget(rank) => self.forget(rank),
                    Event::Disconnected(rank) => self.disconnected(rank),
                    Event::Close { linger: asked, done } => {
                        linger &= asked;
                        closers.push(done);
                    }
                },
            }
            self.act();
        }
        self.coordinator.close();
        self.act();
        self.queues.clear();
        // One turn puts every queued message into its socket.
        tokio::task::yield_now().await;
    }

    fn join(&mut self, join: Join) -> JoinOutcome {
        let (rank, host, pid) = (join.rank, join.info.host.clone(), join.info.pid);
        if self.coordinator.is_for_next_job(rank) {
            return JoinOutcome::TooEarly;
        }
        if let Err(refusal) = self.coordinator.join(join) {
            return JoinOutcome::Refused(refusal);
        }
        let (queue, outgoing) = mpsc::unbounded_channel();
        self.queues.insert(rank, queue);
        self.observers.aggregator.add_rank(rank, &host, pid);
        if self.observers.aggregator.recording {
            self.send(&[rank], &self.observers.poll());
        }
        JoinOutcome::Admitted(outgoing)
    }

    fn disconnected(&mut self, rank: usize) {
        self.queues.remove(&rank);
        if self.coordinator.ranks.get(rank).is_some() {
            self.observers.aggregator.mark_ended(rank);
            self.coordinator.disconnected(rank);
        }
    }

    fn invite(&mut self, rank: usize) {
        self.coordinator.invite(rank);
        self.store.add_rank(rank);
    }

    /// Hangs up too, since the connection to a host that is out of reach may never end by itself.
    fn forget(&mut self, rank: usize) {
        if self.coordinator.forget(rank) {
            self.queues.remove(&rank);
            self.observers.aggregator.forget(rank);
        }
    }

    fn look_for_debuggers(&mut self) {
        for (rank, pid) in self.coordinator.overdue() {
            if self.coordinator.rules.supervised {
                let _ = self.notices.send(Notice::Overdue { rank, pid });
            } else if process::is_traced(pid) {
                self.coordinator.excuse(rank);
            }
        }
    }

    fn poll(&mut self) {
        self.send(&Vec::from_iter(self.queues.keys().copied()), &self.observers.poll());
    }

    fn act(&mut self) {
        self.observers.answer(|| self.coordinator.waiting_newcomers());
        for action in self.coordinator.take_actions() {
            match action {
                Action::Send(ranks, message) => self.send(&ranks, &message),
                Action::Notify(notice) => {
                    if let Notice::Shrunk(members) = &notice {
                        self.observers.keep_only(members, &self.coordinator.waiting_newcomers());
                    }
                    let _ = self.notices.send(notice);
                }
            }
        }
    }

    fn send(&mut self, ranks: &[usize], message: &ToRank) {
        let encoded = codec::encode(message).map(Encoded);
        for rank in ranks {
            match (&encoded, self.queues.get(rank)) {
                (Ok(encoded), Some(queue)) => {
                    let _ = queue.send(encoded.clone());
                }
                // Hanging up gives the rank an error, where silence would leave it waiting.
                _ => {
                    self.queues.remove(rank);
                }
            }
        }
    }
}

/// Runs one rank's connection, until the rank says goodbye or either end hangs up.
async fn serve_rank(mut connection: Connection, events: mpsc::UnboundedSender<Event>) -> Option<()> {
    let join: Join = connection.receive().await.ok()?;
    let rank = join.rank;
    let (reply, answer) = oneshot::channel();
    events.send(Event::Join(join, reply)).ok()?;
    let mut outgoing = match answer.await.ok()? {
        JoinOutcome::Admitted(outgoing) => outgoing,
        JoinOutcome::Refused(refusal) => return connection.send(&ToRank::Refused(refusal)).await.ok(),
        JoinOutcome::TooEarly => return None,
    };
    let deliver = |message| {
        let last = matches!(message, ToCoordinator::Goodbye);
        let delivered = events.send(Event::Received(rank, message)).is_ok();
        if delivered && !last { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    // The coordinator sends the heartbeats and judges silence itself, so that tests can do both in virtual time.
    let lost = connection.run(&mut outgoing, None, deliver).await.err();
    if let Some(damage) = lost.and_then(|lost| lost.damage()) {
        let fault = Fault::Died { rank, how: Death::Damaged(damage) };
        events.send(Event::Received(rank, ToCoordinator::Failed(fault))).ok()?;
    }
    events.send(Event::Disconnected(rank)).ok()
}
