//! Where the control thread leaves things for a world: new links, and verdicts.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{
    job::fault::Fault,
    sys::{Bell, lock},
    transport::{
        links::Link,
        shm::{RING, memory::RingFile},
    },
};

/// The lane of the links that collectives use.
pub(crate) const COLLECTIVES: u16 = 0;

/// The ring of a link that carries messages.
const MAIL_RING: usize = 512 << 10;

/// The lane of the link that carries messages from one rank to another.
pub(crate) fn mail_lane(from: usize, to: usize) -> u16 {
    1 + u16::from(from > to)
}

pub(crate) struct Inbox {
    /// The first collective that a verdict breaks. Every call reads it, and takes no lock.
    broken_from: AtomicU64,
    mail: Mutex<Mail>,
}

#[derive(Default)]
struct Mail {
    fault: Option<Fault>,
    /// The first verdict that breaks messages too.
    firm: Option<Fault>,
    /// By lane and job rank: a link, or why there is none.
    links: HashMap<(u16, usize), Result<Link, String>>,
    ring: Option<Arc<RingFile>>,
    bells: Vec<Weak<Bell>>,
}

impl Inbox {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { broken_from: AtomicU64::new(u64::MAX), mail: Mutex::default() })
    }

    /// A bell that rings whenever something arrives.
    pub fn bell(&self) -> io::Result<Arc<Bell>> {
        let bell = Arc::new(Bell::new()?);
        lock(&self.mail).bells.push(Arc::downgrade(&bell));
        Ok(bell)
    }

    pub fn ring_bells(&self) {
        lock(&self.mail).bells.retain(|bell| bell.upgrade().map(|bell| bell.ring()).is_some());
    }

    /// Breaks collectives from number `from` on. A later verdict may reach further back, but the first cause stands.
    pub fn post_verdict(&self, from: u64, fault: Fault) {
        lock(&self.mail).firm.get_or_insert_with(|| fault.clone());
        self.post_end(from, fault);
    }

    /// Breaks collectives from number `from` on, and leaves messages alone.
    pub fn post_end(&self, from: u64, fault: Fault) {
        lock(&self.mail).fault.get_or_insert(fault);
        self.broken_from.fetch_min(from, Ordering::Release);
        self.ring_bells();
    }

    #[inline]
    pub fn verdict(&self, number: u64) -> Option<Fault> {
        if number < self.broken_from.load(Ordering::Acquire) { None } else { self.fault() }
    }

    #[cold]
    fn fault(&self) -> Option<Fault> {
        lock(&self.mail).fault.clone()
    }

    /// The verdict for a message.
    pub fn firm_verdict(&self) -> Option<Fault> {
        if self.broken_from.load(Ordering::Acquire) == u64::MAX {
            None
        } else {
            lock(&self.mail).firm.clone()
        }
    }

    pub fn post_link(&self, lane: u16, peer: usize, link: Result<Link, String>) {
        lock(&self.mail).links.insert((lane, peer), link);
        self.ring_bells();
    }

    pub fn take_link(&self, lane: u16, peer: usize) -> Option<Result<Link, String>> {
        lock(&self.mail).links.remove(&(lane, peer))
    }

    /// Our ring for a new link. Collectives share one. Each link for messages has its own, so that a
    /// slow receiver holds up no other, and only the end that dialled writes to it.
    pub fn ring(&self, lane: u16, dialled: bool) -> io::Result<Arc<RingFile>> {
        if lane != COLLECTIVES {
            return RingFile::create(if dialled { MAIL_RING } else { 1 });
        }
        let mut mail = lock(&self.mail);
        let ring = mail.ring.clone().map_or_else(|| RingFile::create(RING), Ok)?;
        Ok(mail.ring.insert(ring).clone())
    }
}
