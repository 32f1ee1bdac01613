//! Runs a [`Coordinator`] on sockets and a clock, for the launcher, for rank 0 and for the test kit.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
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
    job::fault::Ending,
    net::{acceptor::Acceptor, codec, handshake::Purpose},
    store::{Hub, link},
    telemetry::{
        now,
        observer::{self, Answer, Question},
    },
};

const TICK: Duration = Duration::from_millis(100);

/// The meeting point stops when this is dropped.
pub(crate) struct Server {
    events: mpsc::UnboundedSender<Event>,
    observers: observer::QuerySender,
    _tasks: JoinSet<()>,
}

enum Event {
    Connected(TcpStream),
    /// The answer is a queue of orders, and whether the process was admitted.
    Join(Join, oneshot::Sender<(mpsc::UnboundedReceiver<Bytes>, bool)>),
    Heard(usize, ToCoordinator),
    Disconnected(usize),
    Ended(usize, Ending),
    /// The sender is dropped once the meeting has closed.
    Close {
        linger: bool,
        done: oneshot::Sender<()>,
    },
}

impl Server {
    /// Must be called inside a tokio runtime.
    pub fn start(
        listeners: Vec<std::net::TcpListener>,
        secret: Secret,
        rules: Rules,
    ) -> Result<(Self, mpsc::UnboundedReceiver<Notice>)> {
        Self::with_store(listeners, secret, Hub::origin(rules.size), rules)
    }

    /// [`start`](Self::start), for a store that the caller uses too.
    pub fn with_store(
        listeners: Vec<std::net::TcpListener>,
        secret: Secret,
        store: Hub,
        rules: Rules,
    ) -> Result<(Self, mpsc::UnboundedReceiver<Notice>)> {
        let (events, inbox) = mpsc::unbounded_channel();
        let (notices, board) = mpsc::unbounded_channel();
        let mut tasks = JoinSet::new();
        let (observers, questions) = mpsc::unbounded_channel();
        let address = listeners
            .first()
            .and_then(|listener| listener.local_addr().ok())
            .map_or_else(String::new, observer::address);
        tasks.spawn(observer::serve_locally(address.clone(), observers.clone()));
        for listener in listeners {
            let listener = TcpListener::from_std(listener)
                .map_err(|cause| Error::io("host the meeting point", cause))?;
            tasks.spawn(admit(
                Acceptor::new(listener, secret.clone()),
                store.clone(),
                observers.clone(),
                events.clone(),
            ));
        }
        let desk = Desk {
            watch: Observers::new(address, rules.size),
            meeting: Coordinator::new(rules),
            store,
            lines: HashMap::new(),
            notices,
        };
        tasks.spawn(desk.serve(events.clone(), inbox, questions));
        Ok((Self { events, observers, _tasks: tasks }, board))
    }

    pub fn ended(&self, rank: usize, ending: Ending) {
        let _ = self.events.send(Event::Ended(rank, ending));
    }

    /// Asks as an observer would.
    pub async fn ask(&self, question: Question) -> Option<Answer> {
        let (reply, answer) = oneshot::channel();
        self.observers.send((question, reply)).ok()?;
        answer.await.ok()
    }

    /// Ends the meeting in good order: at once, or with `linger` when all have left or the job has failed.
    pub async fn close(&self, linger: bool) {
        let (done, closed) = oneshot::channel();
        let _ = self.events.send(Event::Close { linger, done });
        let _ = closed.await;
    }
}

async fn admit(
    mut door: Acceptor,
    store: Hub,
    observers: observer::QuerySender,
    events: mpsc::UnboundedSender<Event>,
) {
    let mut guests = JoinSet::new();
    loop {
        match door.next().await {
            (stream, Purpose::Coordinator) => drop(events.send(Event::Connected(stream))),
            (stream, Purpose::Store) => drop(guests.spawn(link::serve(store.clone(), stream))),
            (stream, Purpose::Observer) => drop(guests.spawn(observer::serve(stream, observers.clone()))),
            _ => {}
        }
        while guests.try_join_next().is_some() {}
    }
}

/// The meeting, and a line to each rank.
struct Desk {
    meeting: Coordinator,
    watch: Observers,
    store: Hub,
    lines: HashMap<usize, mpsc::UnboundedSender<Bytes>>,
    notices: mpsc::UnboundedSender<Notice>,
}

impl Desk {
    async fn serve(
        mut self,
        events: mpsc::UnboundedSender<Event>,
        mut inbox: mpsc::UnboundedReceiver<Event>,
        mut questions: mpsc::UnboundedReceiver<(Question, oneshot::Sender<Answer>)>,
    ) {
        let mut conversations = JoinSet::new();
        let mut clock = tokio::time::interval(TICK);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_tick = Instant::now();
        let mut closers = Vec::new();
        let mut linger = true;
        while closers.is_empty() || linger && !self.meeting.is_over() {
            tokio::select! {
                _ = clock.tick() => {
                    // Time during which we did not run is not held against anyone.
                    let before = std::mem::replace(&mut last_tick, Instant::now());
                    let elapsed = (last_tick - before).min(2 * TICK);
                    self.meeting.tick(elapsed);
                    self.store.tick(elapsed, |rank| self.meeting.store_failure(rank));
                    if self.watch.aggregator.recording {
                        self.poll();
                    }
                }
                Some((question, reply)) = questions.recv() => {
                    self.watch.ask(question, reply);
                    self.poll();
                }
                Some(_) = conversations.join_next() => {}
                Some(event) = inbox.recv() => match event {
                    Event::Connected(stream) => drop(conversations.spawn(converse(stream, events.clone()))),
                    Event::Join(join, answer) => drop(answer.send(self.join(join))),
                    Event::Heard(rank, ToCoordinator::Stats(times, reading)) => {
                        self.watch.aggregator.update(rank, times.map(|[asked, theirs]| [asked, theirs, now()]), reading);
                    }
                    Event::Heard(rank, report) => self.meeting.receive(rank, report),
                    Event::Ended(rank, ending) => self.meeting.ended(rank, ending),
                    Event::Disconnected(rank) => {
                        self.lines.remove(&rank);
                        self.watch.aggregator.mark_ended(rank);
                        self.meeting.disconnected(rank);
                    }
                    Event::Close { linger: asked, done } => {
                        linger &= asked;
                        closers.push(done);
                    }
                },
            }
            self.act();
        }
        self.meeting.close();
        self.act();
        self.lines.clear();
        // One turn puts every queued order into its socket.
        tokio::task::yield_now().await;
    }

    fn join(&mut self, join: Join) -> (mpsc::UnboundedReceiver<Bytes>, bool) {
        let (line, orders) = mpsc::unbounded_channel();
        let (rank, host, pid) = (join.rank, join.info.host.clone(), join.info.pid);
        if self.meeting.is_for_next_job(rank) {
            // Left with no answer, it tries again.
            return (orders, false);
        }
        let outcome = self.meeting.join(join);
        let admitted = outcome.is_ok();
        match outcome {
            Ok(()) => {
                self.lines.insert(rank, line);
                self.watch.aggregator.add_rank(rank, &host, pid);
                if self.watch.aggregator.recording {
                    self.tell(&[rank], &self.watch.poll());
                }
            }
            Err(refusal) => drop(codec::encode(&ToRank::Refused(refusal)).map(|bytes| line.send(bytes))),
        }
        (orders, admitted)
    }

    fn poll(&mut self) {
        self.tell(&Vec::from_iter(self.lines.keys().copied()), &self.watch.poll());
    }

    fn act(&mut self) {
        self.watch.answer();
        for action in self.meeting.take_actions() {
            match action {
                Action::Send(ranks, order) => self.tell(&ranks, &order),
                Action::Notify(notice) => {
                    if let Notice::Shrunk(members) = &notice {
                        self.watch.keep_only(members);
                    }
                    let _ = self.notices.send(notice);
                }
            }
        }
    }

    fn tell(&mut self, ranks: &[usize], order: &ToRank) {
        match codec::encode(order) {
            Ok(bytes) => ranks
                .iter()
                .filter_map(|rank| self.lines.get(rank))
                .for_each(|line| drop(line.send(bytes.clone()))),
            // Hanging up gives them an error, where silence would leave them waiting.
            Err(_) => ranks.iter().for_each(|rank| drop(self.lines.remove(rank))),
        }
    }
}

/// Carries one rank's reports in and its orders out, until it says goodbye or hangs up.
async fn converse(mut stream: TcpStream, events: mpsc::UnboundedSender<Event>) -> Option<()> {
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::with_capacity(1024, reader);
    let join: Join = codec::read(&mut reader).await.ok()?;
    let rank = join.rank;
    let (answer, answered) = oneshot::channel();
    events.send(Event::Join(join, answer)).ok()?;
    let (mut orders, admitted) = answered.await.ok()?;
    if !admitted {
        return writer.write_all(&orders.recv().await?).await.ok();
    }
    let speak = async {
        while let Some(order) = orders.recv().await {
            // The rank's last words are still worth reading after a write has failed.
            let _ = writer.write_all(&order).await;
        }
    };
    let listen = async {
        while let Ok(report) = codec::read(&mut reader).await {
            let last = matches!(report, ToCoordinator::Goodbye);
            if events.send(Event::Heard(rank, report)).is_err() || last {
                break;
            }
        }
    };
    tokio::select! {
        () = speak => {}
        () = listen => {}
    }
    events.send(Event::Disconnected(rank)).ok()
}
