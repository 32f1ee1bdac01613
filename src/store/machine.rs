//! The store's origin or a cache of it: a state machine with no I/O and no clock.

use std::{collections::HashMap, mem::take, time::Duration};

use bytes::Bytes;

use super::{Arrival, Failure, Name, Operation, Reply, Request};
use crate::{job::WorldKey, ordered::Map};

/// The most that a job may put, counting [`OVERHEAD`] for each pair.
const MAX_TOTAL: usize = 256 << 20;
const OVERHEAD: usize = 128;

/// Whoever asks: a cache further down, or a call.
pub(super) type Peer = u64;

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Reply(Peer, Reply),
    /// For the next store up. An origin's is that of the parent job.
    Forward(Request),
}

/// Where an answer goes: the peer, and its number for the request.
#[derive(Clone, Copy)]
struct ReplyTo(Peer, u64);

#[derive(Default)]
pub(super) struct Machine {
    /// The job's size at launch, at the origin.
    origin: Option<usize>,
    /// One more than the highest number that a rank has had.
    numbers: usize,
    values: HashMap<Name, Bytes>,
    /// This job's names in the order in which they arrived, and how far each peer has collected them.
    log: Vec<Name>,
    collected: HashMap<Peer, usize>,
    total: usize,
    /// Who waits for each value that is not here yet.
    pending_gets: HashMap<Name, Vec<ReplyTo>>,
    /// What has been forwarded, by our number for it.
    forwarded: HashMap<u64, (ReplyTo, Operation)>,
    last_forwarded: u64,
    fences: Map<WorldKey, Fence>,
    closed: Option<Failure>,
    actions: Vec<Action>,
}

struct Fence {
    members: Vec<usize>,
    arrived: Map<usize, FenceWait>,
}

struct FenceWait {
    reply_to: ReplyTo,
    collect: bool,
    timeout: Duration,
    /// Counted from the first tick, part of which passed before the arrival.
    waited: Option<Duration>,
}

impl Machine {
    pub fn origin(size: usize) -> Self {
        Self { origin: Some(size), numbers: size, ..Self::default() }
    }

    pub fn add_rank(&mut self, rank: usize) {
        self.numbers = self.numbers.max(rank + 1);
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        take(&mut self.actions)
    }

    pub fn value(&self, name: &Name) -> Option<&Bytes> {
        self.values.get(name)
    }

    pub fn request(&mut self, peer: Peer, Request(id, operation): Request) {
        let reply_to = ReplyTo(peer, id);
        if let Operation::Get(name) = &operation
            && let Some(value) = self.values.get(name)
        {
            return self.reply_with(reply_to, name.clone(), value.clone());
        }
        if let Some(failure) = self.closed.clone() {
            return self.answer(reply_to, Err(failure));
        }
        match (operation, self.origin) {
            (Operation::Get(name), Some(size)) if !name.in_parent && name.rank >= self.numbers => {
                self.refuse(reply_to, format!("there is no rank {} in a job of {size}", name.rank));
            }
            (Operation::Get(name), origin) => {
                if !self.pending_gets.contains_key(&name) && (origin.is_none() || name.in_parent) {
                    self.forward(reply_to, Operation::Get(name.clone()));
                }
                self.pending_gets.entry(name).or_default().push(reply_to);
            }
            (operation, None) => self.forward(reply_to, operation),
            (Operation::Put(name, value), Some(_)) => self.put(reply_to, name, value),
            (Operation::Fence(arrival), Some(size)) => self.arrive(reply_to, arrival, size),
            (Operation::Collect, Some(_)) => self.succeed(reply_to, true),
        }
    }

    /// A reply from the next store up.
    pub fn on_reply(&mut self, reply: Reply) {
        let (id, outcome) = match reply {
            Reply::Value(name, value) => return self.insert(name, value),
            Reply::Done(id, outcome) => (id, outcome),
        };
        let Some((reply_to, operation)) = self.forwarded.remove(&id) else { return };
        match (operation, outcome) {
            (Operation::Get(_), Ok(())) => {}
            (Operation::Get(name), Err(failure)) => self.fail_gets(&name, &failure),
            (_, Err(failure)) => self.answer(reply_to, Err(failure)),
            (Operation::Put(name, value), Ok(())) => {
                self.insert(name, value);
                self.succeed(reply_to, false);
            }
            (Operation::Fence(arrival), Ok(())) => self.succeed(reply_to, arrival.collect),
            (Operation::Collect, Ok(())) => self.succeed(reply_to, true),
        }
    }

    /// `peer` wants no more answers. Its arrival at a fence stands.
    pub fn disconnect(&mut self, peer: Peer) {
        self.collected.remove(&peer);
        for waiting in self.pending_gets.values_mut() {
            waiting.retain(|reply_to| reply_to.0 != peer);
        }
    }

    /// Fails the origin's waits that have timed out, or that need a rank for which `failure_of` gives a failure.
    pub fn tick(&mut self, elapsed: Duration, failure_of: impl Fn(usize) -> Option<Failure>) {
        let ours = self.pending_gets.keys().filter(|name| !name.in_parent);
        for (name, failure) in
            Vec::from_iter(ours.filter_map(|name| Some((name.clone(), failure_of(name.rank)?))))
        {
            self.fail_gets(&name, &failure);
        }
        for (world, mut fence) in take(&mut self.fences).into_entries() {
            if let Some(failure) = fence.age(elapsed, &failure_of) {
                self.fail_fence(&fence, &failure);
            } else {
                self.fences.insert(world, fence);
            }
        }
    }

    /// From now on only values that are here can be had. The first cause counts.
    pub fn close(&mut self, failure: Failure) {
        let failure = self.closed.get_or_insert(failure).clone();
        for id in Vec::from_iter(self.forwarded.keys().copied()) {
            self.on_reply(Reply::Done(id, Err(failure.clone())));
        }
        for name in Vec::from_iter(self.pending_gets.keys().cloned()) {
            self.fail_gets(&name, &failure);
        }
        for (_, fence) in take(&mut self.fences).into_entries() {
            self.fail_fence(&fence, &failure);
        }
    }

    fn put(&mut self, reply_to: ReplyTo, name: Name, value: Bytes) {
        let total = self.total + name.key.len() + value.len() + OVERHEAD;
        if self.values.contains_key(&name) {
            self.refuse(
                reply_to,
                format!("this rank has put `{}` already, and a key is put only once", name.key),
            );
        } else if total > MAX_TOTAL {
            self.refuse(
                reply_to,
                format!("`{}` would take the job's store past its limit of {MAX_TOTAL} bytes", name.key),
            );
        } else {
            self.total = total;
            self.insert(name, value);
            self.succeed(reply_to, false);
        }
    }

    fn insert(&mut self, name: Name, value: Bytes) {
        if self.values.contains_key(&name) {
            return;
        }
        for reply_to in self.pending_gets.remove(&name).unwrap_or_default() {
            self.reply_with(reply_to, name.clone(), value.clone());
        }
        if !name.in_parent {
            self.log.push(name.clone());
        }
        self.values.insert(name, value);
    }

    fn arrive(&mut self, reply_to: ReplyTo, arrival: Arrival, size: usize) {
        let Arrival { world, members, rank, timeout, collect } = arrival;
        if members.iter().flatten().any(|&member| member >= self.numbers) {
            return self.refuse(reply_to, format!("a fence names a rank outside the job's {size}"));
        }
        let mut fence = self.fences.remove(&world).unwrap_or_else(|| Fence {
            members: members.unwrap_or_else(|| (0..size).collect()),
            arrived: Map::default(),
        });
        if let Some(earlier) =
            fence.arrived.insert(rank, FenceWait { reply_to, collect, timeout, waited: None })
        {
            self.refuse(earlier.reply_to, "a later fence has taken this one's place".into());
        }
        if fence.arrived.len() < fence.members.len() {
            self.fences.insert(world, fence);
        } else {
            for wait in fence.arrived.values() {
                self.succeed(wait.reply_to, wait.collect);
            }
        }
    }

    fn fail_fence(&mut self, fence: &Fence, failure: &Failure) {
        for wait in fence.arrived.values() {
            self.answer(wait.reply_to, Err(failure.clone()));
        }
    }

    fn fail_gets(&mut self, name: &Name, failure: &Failure) {
        for reply_to in self.pending_gets.remove(name).unwrap_or_default() {
            self.answer(reply_to, Err(failure.clone()));
        }
    }

    fn forward(&mut self, reply_to: ReplyTo, operation: Operation) {
        self.last_forwarded += 1;
        self.forwarded.insert(self.last_forwarded, (reply_to, operation.clone()));
        self.actions.push(Action::Forward(Request(self.last_forwarded, operation)));
    }

    fn reply_with(&mut self, reply_to: ReplyTo, name: Name, value: Bytes) {
        self.actions.push(Action::Reply(reply_to.0, Reply::Value(name, value)));
        self.answer(reply_to, Ok(()));
    }

    /// With `collect`, the peer first gets what it has not collected before.
    fn succeed(&mut self, reply_to: ReplyTo, collect: bool) {
        if collect {
            let from = self.collected.insert(reply_to.0, self.log.len()).unwrap_or(0);
            let values =
                self.log[from..].iter().map(|name| Reply::Value(name.clone(), self.values[name].clone()));
            self.actions.extend(values.map(|value| Action::Reply(reply_to.0, value)));
        }
        self.answer(reply_to, Ok(()));
    }

    fn refuse(&mut self, reply_to: ReplyTo, why: String) {
        self.answer(reply_to, Err(Failure::Refused(why)));
    }

    fn answer(&mut self, ReplyTo(peer, id): ReplyTo, outcome: Result<(), Failure>) {
        self.actions.push(Action::Reply(peer, Reply::Done(id, outcome)));
    }
}

impl Fence {
    /// The first timeout ends it for all who have arrived, so that they name the same ranks.
    fn age(&mut self, elapsed: Duration, failure_of: impl Fn(usize) -> Option<Failure>) -> Option<Failure> {
        for wait in self.arrived.values_mut() {
            wait.waited = Some(wait.waited.map_or(Duration::ZERO, |waited| waited + elapsed));
        }
        let missing = self.members.iter().copied().filter(|rank| !self.arrived.contains_key(rank));
        missing.clone().find_map(failure_of).or_else(|| {
            let expired = self.arrived.values().find(|wait| wait.waited >= Some(wait.timeout))?;
            Some(Failure::Late(missing.collect(), expired.timeout))
        })
    }
}
