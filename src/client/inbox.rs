//! Where the control thread leaves new links and verdicts for a world.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use crate::{
    job::fault::Fault,
    net::handshake::LinkId,
    sys::{Bell, lock},
    transport::{
        links::Link,
        shm::{RING, memory::RingFile},
        tcp::TcpLink,
    },
};

/// Which of a rank's links to one peer. Messages have a link for each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Collectives,
    Outgoing,
    Incoming,
}

pub(crate) struct Inbox {
    /// The first collective that a verdict breaks. Every call reads it, and takes no lock.
    broken_from: AtomicU64,
    has_links: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    fault: Option<Fault>,
    /// The first verdict that breaks messages too.
    message_fault: Option<Fault>,
    /// Each with its peer's job rank.
    links: Vec<(Lane, usize, Link)>,
    /// The connections of links that still lack some, by peer and by whether they are for messages.
    incomplete: HashMap<(u32, bool), Vec<Option<TcpLink>>>,
    ring: Option<Arc<RingFile>>,
    bell: Weak<Bell>,
}

impl Inbox {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            broken_from: AtomicU64::new(u64::MAX),
            has_links: false.into(),
            state: Mutex::default(),
        })
    }

    /// Makes the bell that rings whenever something arrives.
    pub fn make_bell(&self) -> io::Result<Arc<Bell>> {
        let bell = Arc::new(Bell::new()?);
        lock(&self.state).bell = Arc::downgrade(&bell);
        Ok(bell)
    }

    pub fn ring_bell(&self) {
        if let Some(bell) = lock(&self.state).bell.upgrade() {
            bell.ring();
        }
    }

    /// Breaks messages, and collectives from number `from` on. A later verdict may reach further back, but the
    /// first cause stands.
    pub fn post_verdict(&self, from: u64, fault: Fault) {
        lock(&self.state).message_fault.get_or_insert_with(|| fault.clone());
        self.post_end(from, fault);
    }

    /// Breaks collectives from number `from` on, and leaves messages alone.
    pub fn post_end(&self, from: u64, fault: Fault) {
        lock(&self.state).fault.get_or_insert(fault);
        self.broken_from.fetch_min(from, Ordering::Release);
        self.ring_bell();
    }

    /// The verdict for the collective of this number.
    #[inline]
    pub fn verdict(&self, number: u64) -> Option<Fault> {
        if number < self.broken_from.load(Ordering::Acquire) { None } else { self.fault() }
    }

    #[cold]
    fn fault(&self) -> Option<Fault> {
        lock(&self.state).fault.clone()
    }

    #[inline(always)]
    pub fn message_verdict(&self) -> Option<Fault> {
        if self.broken_from.load(Ordering::Acquire) == u64::MAX {
            None
        } else {
            lock(&self.state).message_fault.clone()
        }
    }

    /// Keeps a connection that a peer has opened. Returns all those of its link, in order, once they are here.
    pub fn add_connection(&self, id: LinkId, connection: TcpLink) -> Option<Vec<TcpLink>> {
        let (mut state, key) = (lock(&self.state), (id.from, id.messages));
        let connections = state.incomplete.entry(key).or_default();
        connections.resize_with(id.connections.into(), || None);
        *connections.get_mut(usize::from(id.connection))? = Some(connection);
        if connections.iter().any(Option::is_none) {
            return None;
        }
        state.incomplete.remove(&key).map(|connections| connections.into_iter().flatten().collect())
    }

    pub fn post_link(&self, lane: Lane, peer: usize, link: Link) {
        lock(&self.state).links.push((lane, peer, link));
        self.has_links.store(true, Ordering::Release);
        self.ring_bell();
    }

    #[inline]
    pub fn has_links(&self) -> bool {
        self.has_links.load(Ordering::Acquire)
    }

    pub fn take_links(&self) -> Vec<(Lane, usize, Link)> {
        self.has_links.store(false, Ordering::SeqCst);
        std::mem::take(&mut lock(&self.state).links)
    }

    /// Our ring for a new link. Collectives share one. Each link for messages has its own, so that a
    /// slow receiver holds up no other, and it starts at one page.
    pub fn ring(&self, lane: Lane) -> io::Result<Arc<RingFile>> {
        if lane != Lane::Collectives {
            return RingFile::create(4096);
        }
        let mut state = lock(&self.state);
        let ring = state.ring.clone().map_or_else(|| RingFile::create(RING), Ok)?;
        Ok(state.ring.insert(ring).clone())
    }
}
