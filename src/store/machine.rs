//! The store's origin or a cache of it: a state machine with no I/O and no clock.

use std::{
    collections::{BTreeMap, HashMap},
    mem::take,
    time::Duration,
};

use bytes::Bytes;

use super::{Arrival, Ask, Failure, MAX_TOTAL, Name, OVERHEAD, Reply, Request};
use crate::job::WorldKey;

/// Whoever asks: a cache further down, or a call.
pub(super) type Peer = u64;

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Reply(Peer, Reply),
    /// For the next store up. An origin's is that of the parent job.
    Ask(Request),
}

/// Where an answer goes: the peer, and its number for the request.
#[derive(Clone, Copy)]
struct Ticket(Peer, u64);

#[derive(Default)]
pub(super) struct Machine {
    /// The job's size, at the origin.
    origin: Option<usize>,
    values: HashMap<Name, Bytes>,
    /// This job's names in the order learnt, and how far each peer has collected them.
    log: Vec<Name>,
    collected: HashMap<Peer, usize>,
    total: usize,
    wanted: HashMap<Name, Vec<Ticket>>,
    /// What has been passed up, by our number for it.
    passed: HashMap<u64, (Ticket, Ask)>,
    last_passed: u64,
    fences: BTreeMap<WorldKey, Fence>,
    closed: Option<Failure>,
    actions: Vec<Action>,
}

struct Fence {
    members: Vec<usize>,
    arrived: BTreeMap<usize, Waiter>,
}

struct Waiter {
    ticket: Ticket,
    collect: bool,
    timeout: Duration,
    /// Counted from the first tick, part of which passed before the arrival.
    waited: Option<Duration>,
}

impl Machine {
    pub fn origin(size: usize) -> Self {
        Self { origin: Some(size), ..Self::default() }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        take(&mut self.actions)
    }

    pub fn value(&self, name: &Name) -> Option<&Bytes> {
        self.values.get(name)
    }

    pub fn request(&mut self, peer: Peer, Request(id, ask): Request) {
        let ticket = Ticket(peer, id);
        if let Ask::Get(name) = &ask
            && let Some(value) = self.values.get(name)
        {
            return self.give(ticket, name.clone(), value.clone());
        }
        if let Some(failure) = self.closed.clone() {
            return self.answer(ticket, Err(failure));
        }
        match (ask, self.origin) {
            (Ask::Get(name), Some(size)) if !name.in_parent && name.rank >= size => {
                self.refuse(ticket, format!("there is no rank {} in a job of {size}", name.rank));
            }
            (Ask::Get(name), origin) => {
                if !self.wanted.contains_key(&name) && (origin.is_none() || name.in_parent) {
                    self.pass(ticket, Ask::Get(name.clone()));
                }
                self.wanted.entry(name).or_default().push(ticket);
            }
            (ask, None) => self.pass(ticket, ask),
            (Ask::Put(name, value), Some(_)) => self.put(ticket, name, value),
            (Ask::Fence(arrival), Some(size)) => self.arrive(ticket, arrival, size),
            (Ask::Collect, Some(_)) => self.succeed(ticket, true),
        }
    }

    /// A reply from the next store up.
    pub fn heard(&mut self, reply: Reply) {
        let (id, outcome) = match reply {
            Reply::Value(name, value) => return self.learn(name, value),
            Reply::Done(id, outcome) => (id, outcome),
        };
        let Some((ticket, ask)) = self.passed.remove(&id) else { return };
        match (ask, outcome) {
            (Ask::Get(_), Ok(())) => {}
            (Ask::Get(name), Err(failure)) => self.disappoint(&name, &failure),
            (_, Err(failure)) => self.answer(ticket, Err(failure)),
            (Ask::Put(name, value), Ok(())) => {
                self.learn(name, value);
                self.succeed(ticket, false);
            }
            (Ask::Fence(arrival), Ok(())) => self.succeed(ticket, arrival.collect),
            (Ask::Collect, Ok(())) => self.succeed(ticket, true),
        }
    }

    /// `peer` wants no more answers. Its arrival at a fence stands.
    pub fn left(&mut self, peer: Peer) {
        self.collected.remove(&peer);
        self.wanted.values_mut().for_each(|tickets| tickets.retain(|ticket| ticket.0 != peer));
    }

    /// Ends the origin's waits that are hopeless. `fate` tells of a rank that has ended.
    pub fn tick(&mut self, elapsed: Duration, fate: impl Fn(usize) -> Option<Failure>) {
        let ours = self.wanted.keys().filter(|name| !name.in_parent);
        for (name, failure) in Vec::from_iter(ours.filter_map(|name| Some((name.clone(), fate(name.rank)?))))
        {
            self.disappoint(&name, &failure);
        }
        for (world, mut fence) in take(&mut self.fences) {
            match fence.age(elapsed, &fate) {
                Some(failure) => self.break_up(fence, &failure),
                None => drop(self.fences.insert(world, fence)),
            }
        }
    }

    /// From now on only values that are here can be had. The first cause counts.
    pub fn close(&mut self, failure: Failure) {
        let failure = self.closed.get_or_insert(failure).clone();
        for id in Vec::from_iter(self.passed.keys().copied()) {
            self.heard(Reply::Done(id, Err(failure.clone())));
        }
        for name in Vec::from_iter(self.wanted.keys().cloned()) {
            self.disappoint(&name, &failure);
        }
        take(&mut self.fences).into_values().for_each(|fence| self.break_up(fence, &failure));
    }

    fn put(&mut self, ticket: Ticket, name: Name, value: Bytes) {
        let total = self.total + name.key.len() + value.len() + OVERHEAD;
        if self.values.contains_key(&name) {
            self.refuse(
                ticket,
                format!("this rank has put `{}` already, and a key is put only once", name.key),
            );
        } else if total > MAX_TOTAL {
            self.refuse(
                ticket,
                format!("`{}` would take the job's store past its limit of {MAX_TOTAL} bytes", name.key),
            );
        } else {
            self.total = total;
            self.learn(name, value);
            self.succeed(ticket, false);
        }
    }

    fn learn(&mut self, name: Name, value: Bytes) {
        if self.values.contains_key(&name) {
            return;
        }
        for ticket in self.wanted.remove(&name).unwrap_or_default() {
            self.give(ticket, name.clone(), value.clone());
        }
        if !name.in_parent {
            self.log.push(name.clone());
        }
        self.values.insert(name, value);
    }

    fn arrive(&mut self, ticket: Ticket, arrival: Arrival, size: usize) {
        let Arrival { world, members, rank, timeout, collect } = arrival;
        if members.iter().flatten().any(|&member| member >= size) {
            return self.refuse(ticket, format!("a fence names a rank outside the job's {size}"));
        }
        let mut fence = self.fences.remove(&world).unwrap_or_else(|| Fence {
            members: members.unwrap_or_else(|| (0..size).collect()),
            arrived: BTreeMap::new(),
        });
        if let Some(earlier) = fence.arrived.insert(rank, Waiter { ticket, collect, timeout, waited: None }) {
            self.refuse(earlier.ticket, "a later fence has taken this one's place".into());
        }
        if fence.arrived.len() < fence.members.len() {
            self.fences.insert(world, fence);
        } else {
            fence.arrived.into_values().for_each(|waiter| self.succeed(waiter.ticket, waiter.collect));
        }
    }

    fn break_up(&mut self, fence: Fence, failure: &Failure) {
        fence.arrived.into_values().for_each(|waiter| self.answer(waiter.ticket, Err(failure.clone())));
    }

    fn disappoint(&mut self, name: &Name, failure: &Failure) {
        for ticket in self.wanted.remove(name).unwrap_or_default() {
            self.answer(ticket, Err(failure.clone()));
        }
    }

    fn pass(&mut self, ticket: Ticket, ask: Ask) {
        self.last_passed += 1;
        self.passed.insert(self.last_passed, (ticket, ask.clone()));
        self.actions.push(Action::Ask(Request(self.last_passed, ask)));
    }

    fn give(&mut self, ticket: Ticket, name: Name, value: Bytes) {
        self.actions.push(Action::Reply(ticket.0, Reply::Value(name, value)));
        self.answer(ticket, Ok(()));
    }

    /// With `collect`, the peer first gets what it has not collected before.
    fn succeed(&mut self, ticket: Ticket, collect: bool) {
        if collect {
            let from = self.collected.insert(ticket.0, self.log.len()).unwrap_or(0);
            let values =
                self.log[from..].iter().map(|name| Reply::Value(name.clone(), self.values[name].clone()));
            self.actions.extend(values.map(|value| Action::Reply(ticket.0, value)));
        }
        self.answer(ticket, Ok(()));
    }

    fn refuse(&mut self, ticket: Ticket, why: String) {
        self.answer(ticket, Err(Failure::Refused(why)));
    }

    fn answer(&mut self, Ticket(peer, id): Ticket, outcome: Result<(), Failure>) {
        self.actions.push(Action::Reply(peer, Reply::Done(id, outcome)));
    }
}

impl Fence {
    /// The first timeout ends it for all who have arrived, so that they name the same ranks.
    fn age(&mut self, elapsed: Duration, fate: impl Fn(usize) -> Option<Failure>) -> Option<Failure> {
        for waiter in self.arrived.values_mut() {
            waiter.waited = Some(waiter.waited.map_or(Duration::ZERO, |waited| waited + elapsed));
        }
        let missing = self.members.iter().copied().filter(|rank| !self.arrived.contains_key(rank));
        missing.clone().find_map(fate).or_else(|| {
            let expired = self.arrived.values().find(|waiter| waiter.waited >= Some(waiter.timeout))?;
            Some(Failure::Late(missing.collect(), expired.timeout))
        })
    }
}
