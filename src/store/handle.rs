//! A [`Machine`] that threads and tasks share. It needs no runtime.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{
    Failure, Name, Operation, Pairs, Reply, Request,
    machine::{Action, Machine, Peer},
};
use crate::sys::lock;

/// What a cache asks of the next store up.
pub(crate) type Requests = UnboundedReceiver<Request>;

#[derive(Clone, Default)]
pub(crate) struct Store(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    machine: Machine,
    peers: HashMap<Peer, UnboundedSender<Reply>>,
    last_peer: Peer,
    up: Option<UnboundedSender<Request>>,
}

/// One peer's requests. Dropping it disconnects that peer.
pub(super) struct Session {
    store: Store,
    peer: Peer,
}

impl Store {
    pub fn origin(size: usize) -> Self {
        Self(Arc::new(Mutex::new(State { machine: Machine::origin(size), ..State::default() })))
    }

    pub fn cache() -> (Self, Requests) {
        let store = Self::default();
        let requests = store.upstream();
        (store, requests)
    }

    /// Whoever takes the requests gives the replies to [`on_reply`](Self::on_reply).
    pub fn upstream(&self) -> Requests {
        let (up, requests) = unbounded_channel();
        lock(&self.0).up = Some(up);
        requests
    }

    pub fn on_reply(&self, reply: Reply) {
        self.change(|machine| machine.on_reply(reply));
    }

    pub fn tick(&self, elapsed: Duration, failure_of: impl Fn(usize) -> Option<Failure>) {
        self.change(|machine| machine.tick(elapsed, failure_of));
    }

    /// The job has a newcomer of this number.
    pub fn add_rank(&self, rank: usize) {
        self.change(|machine| machine.add_rank(rank));
    }

    pub fn close(&self, failure: Failure) {
        self.change(|machine| machine.close(failure));
    }

    /// The value, if it is here.
    pub fn peek(&self, name: &Name) -> Option<Bytes> {
        lock(&self.0).machine.value(name).cloned()
    }

    /// Returns the values that were asked for. Only the origin sets a limit on the wait.
    pub async fn ask(&self, operation: Operation) -> Result<Pairs, Failure> {
        let (session, mut replies) = self.connect();
        session.request(Request(0, operation));
        let mut pairs = Vec::new();
        loop {
            match replies.recv().await.expect("the store keeps the sender while the session lasts") {
                Reply::Value(name, value) => pairs.push((name, value)),
                Reply::Done(_, outcome) => return outcome.map(|()| pairs),
            }
        }
    }

    pub(super) fn connect(&self) -> (Session, UnboundedReceiver<Reply>) {
        let (sender, replies) = unbounded_channel();
        let mut state = lock(&self.0);
        state.last_peer += 1;
        let peer = state.last_peer;
        state.peers.insert(peer, sender);
        (Session { store: self.clone(), peer }, replies)
    }

    fn change(&self, change: impl FnOnce(&mut Machine)) {
        let State { machine, peers, up, .. } = &mut *lock(&self.0);
        change(machine);
        let mut actions = machine.take_actions();
        while !actions.is_empty() {
            for action in actions {
                match action {
                    Action::Reply(peer, reply) => {
                        if let Some(peer) = peers.get(&peer) {
                            let _ = peer.send(reply);
                        }
                    }
                    Action::Forward(request @ Request(id, _)) => {
                        if up.as_ref().is_none_or(|up| up.send(request).is_err()) {
                            let gone = Failure::Closed("the store that has this value is gone".into());
                            machine.on_reply(Reply::Done(id, Err(gone)));
                        }
                    }
                }
            }
            actions = machine.take_actions();
        }
    }
}

impl Session {
    pub fn request(&self, request: Request) {
        self.store.change(|machine| machine.request(self.peer, request));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut state = lock(&self.store.0);
        state.peers.remove(&self.peer);
        state.machine.disconnect(self.peer);
    }
}
