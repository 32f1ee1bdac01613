//! A rank's links to its peers, each on its own transport, behind one set of operations.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use bytes::BytesMut;

use super::{
    Break, Step, Want,
    copy::{Cache, copy},
    frame::Header,
    shm::{
        INLINE, ShmLink, mailbox,
        ring::{Loan, Ring},
    },
    tcp::TcpLink,
};
use crate::sys::{self, Splicer};

/// Shorter payloads are copied to a socket faster than their pages are handed to it.
const WORTH_SPLICING: usize = 32 << 10;

pub(crate) enum Link {
    Tcp(TcpLink),
    Shm(ShmLink),
}

/// A [`Break`], and the peer on whose link it happened.
#[derive(Debug)]
pub(crate) struct Broken {
    pub peer: usize,
    pub how: Break,
}

/// What the sender knows of a payload, which may spare copies of it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Payload {
    /// The next send has it too, so one copy in the ring serves both.
    pub shared: bool,
    /// It stays as it is until the peer has received it, so a socket needs no copy.
    pub steady: bool,
}

/// Operations on a link that is not open yet are stuck.
pub(crate) struct Links {
    links: Vec<Option<Box<Link>>>,
    /// Links that were opened with the same ring share one.
    rings: Vec<Ring>,
    /// Where the payload of the last send lies in the ring.
    staged: Option<u64>,
    payload: Payload,
    /// It exists only during a call, since the system limits what a user's pipes may hold. `Some(None)` if it was refused.
    splicer: Option<Option<Splicer>>,
    /// The peer whose reading a stuck send needs, if that is not the send's own peer.
    in_the_way: Option<usize>,
    /// Shared-memory peers for whom we have posted or released since the last [`flush`](Self::flush).
    touched: Vec<usize>,
    pool: Vec<BytesMut>,
}

impl Links {
    pub fn new(peers: usize) -> Self {
        let links = std::iter::repeat_with(|| None).take(peers).collect();
        Self {
            links,
            rings: Vec::new(),
            staged: None,
            payload: Payload::default(),
            splicer: None,
            in_the_way: None,
            touched: Vec::new(),
            pool: Vec::new(),
        }
    }

    #[inline]
    pub fn is_open(&self, peer: usize) -> bool {
        self.links[peer].is_some()
    }

    pub fn install(&mut self, peer: usize, mut link: Link) {
        if let Link::Shm(link) = &mut link {
            self.rings.extend(link.claim_ring());
            link.ring = self.rings.len() - 1;
        }
        self.links[peer] = Some(Box::new(link));
    }

    /// Says that the next send has another payload than the last.
    #[inline]
    pub fn next_payload(&mut self, payload: Payload) {
        (self.staged, self.payload) = (None, payload);
    }

    /// Frees what was needed for steady payloads.
    pub fn end_steady_sends(&mut self) {
        self.splicer = None;
    }

    /// Sends a frame. One send must be done before the next begins.
    #[inline(always)]
    pub fn send(&mut self, peer: usize, header: &Header, payload: &[u8]) -> Result<Step, Broken> {
        self.in_the_way = None;
        if let Some(Link::Shm(link)) = self.links[peer].as_deref_mut()
            && match payload.len() {
                ..=INLINE => link.post_inline(header, payload),
                _ => !self.payload.shared && link.post_in_tray(header, payload),
            }
        {
            self.touched.push(peer);
            return Ok(Step::Done);
        }
        // Only a copy is lent, so that the header can stay in registers above.
        self.send_slowly(peer, &{ *header }, payload)
    }

    #[inline(never)]
    fn send_slowly(&mut self, peer: usize, header: &Header, payload: &[u8]) -> Result<Step, Broken> {
        match self.links[peer].as_deref_mut() {
            None => Ok(Step::Stuck),
            Some(Link::Tcp(link)) => {
                let splices = self.payload.steady && payload.len() >= WORTH_SPLICING;
                match splices.then(|| self.splicer.get_or_insert_with(Splicer::new).as_mut()).flatten() {
                    Some(splicer) => link.send_uncopied(header, payload, splicer).map_err(on(peer)),
                    None => link.send(header, payload).map_err(on(peer)),
                }
            }
            Some(Link::Shm(link)) => {
                if payload.len() <= INLINE || !link.has_room() {
                    return link.stuck().map_err(on(peer));
                }
                self.send_through_ring(peer, header, payload)
            }
        }
    }

    fn send_through_ring(&mut self, peer: usize, header: &Header, payload: &[u8]) -> Result<Step, Broken> {
        let ring = &mut self.rings[shm(&mut self.links, peer).ring];
        let repaid = |loan: &Loan| shm(&mut self.links, loan.peer).has_released(loan.count);
        let position = match self.staged.map_or_else(|| ring.stage(payload, repaid), Ok) {
            Ok(position) => position,
            Err(loan) => {
                self.in_the_way = Some(loan.peer);
                return shm(&mut self.links, loan.peer).stuck().map_err(on(loan.peer));
            }
        };
        self.staged = Some(position);
        let count = shm(&mut self.links, peer).post_staged(header, ring.offset(position));
        ring.lend(Loan { peer, count, position });
        self.touched.push(peer);
        Ok(Step::Done)
    }

    /// The peer that a stuck send to `peer` is waiting for.
    pub fn holding_up_send(&self, peer: usize) -> usize {
        self.in_the_way.unwrap_or(peer)
    }

    /// Spins for a moment, or until a frame has come through shared memory.
    #[inline]
    pub fn watch(&self, peer: usize) {
        if let Some(Link::Shm(link)) = self.links[peer].as_deref() {
            link.watch();
        }
    }

    /// The next frame's header, if it has come.
    pub fn peek(&mut self, peer: usize) -> Result<Option<Header>, Broken> {
        match self.links[peer].as_deref_mut() {
            None => Ok(None),
            Some(Link::Tcp(link)) => link.peek().map_err(on(peer)),
            Some(Link::Shm(link)) => link.peek().map_err(on(peer)),
        }
    }

    /// Receives a frame with exactly the header `expected`; `payload` has that header's length.
    #[inline(always)]
    pub fn receive(
        &mut self,
        peer: usize,
        expected: &Header,
        payload: &mut [u8],
        cache: Cache,
    ) -> Result<Step, Broken> {
        match self.links[peer].as_deref_mut() {
            None => Ok(Step::Stuck),
            Some(Link::Tcp(link)) => link.receive(&{ *expected }, payload).map_err(on(peer)),
            Some(Link::Shm(link)) => {
                let step = link.hold(expected).map_err(on(peer))?;
                if step == Step::Done {
                    copy(payload, link.held(payload.len()), cache);
                    release(link, peer, &mut self.touched);
                }
                Ok(step)
            }
        }
    }

    /// Receives a frame and leaves its payload with the link, to be read through [`held`](Self::held).
    #[inline(always)]
    pub fn hold(&mut self, peer: usize, expected: &Header) -> Result<Step, Broken> {
        match self.links[peer].as_deref_mut() {
            None => Ok(Step::Stuck),
            Some(Link::Tcp(link)) => link.hold(&{ *expected }, &mut self.pool).map_err(on(peer)),
            Some(Link::Shm(link)) => link.hold(expected).map_err(on(peer)),
        }
    }

    #[inline]
    pub fn held(&self, peer: usize, len: usize) -> &[u8] {
        match self.links[peer].as_deref() {
            None => &[],
            Some(Link::Tcp(link)) => link.held(len),
            Some(Link::Shm(link)) => link.held(len),
        }
    }

    #[inline(always)]
    pub fn release(&mut self, peer: usize) {
        match self.links[peer].as_deref_mut() {
            None => {}
            Some(Link::Tcp(link)) => link.release(&mut self.pool),
            Some(Link::Shm(link)) => release(link, peer, &mut self.touched),
        }
    }

    /// Wakes the peers that sleep on something we have done. It is due before we wait at length, or return.
    #[inline(always)]
    pub fn flush(&mut self) {
        if !self.touched.is_empty() {
            mailbox::settle();
            for &peer in &self.touched {
                shm(&mut self.links, peer).ring_if_asleep();
            }
            self.touched.clear();
        }
    }

    /// Announces a sleep to `peer`, and returns whether what we want has come meanwhile.
    pub fn doze(&mut self, peer: usize, want: Want) -> bool {
        match self.links[peer].as_deref_mut() {
            Some(Link::Shm(link)) => link.doze(want),
            _ => false,
        }
    }

    /// The socket to sleep on for `want`, and what to wait for on it.
    pub fn socket(&self, peer: usize, want: Want) -> Option<(BorrowedFd<'_>, Want)> {
        match self.links[peer].as_deref()? {
            Link::Tcp(link) => Some((link.as_fd(), want)),
            Link::Shm(link) => Some((link.as_fd(), Want { frame: true, room: false })),
        }
    }

    /// Ends what [`doze`](Self::doze) began.
    pub fn wake(&mut self, peer: usize) {
        if let Some(Link::Shm(link)) = self.links[peer].as_deref_mut() {
            link.wake();
        }
    }

    /// How long the network has swallowed everything sent to `peer`.
    pub fn unanswered_for(&self, peer: usize) -> Duration {
        match self.links[peer].as_deref() {
            Some(Link::Tcp(link)) => sys::unanswered_for(link.as_fd()),
            _ => Duration::ZERO,
        }
    }

    /// Tells every peer that nothing more will come, without waiting for any.
    pub fn hang_up(&mut self, last: Option<&Header>) {
        self.end_steady_sends();
        for link in self.links.iter_mut().flatten() {
            match &mut **link {
                Link::Tcp(link) => link.hang_up(last),
                Link::Shm(link) => link.hang_up(last),
            }
        }
    }
}

#[inline(always)]
fn release(link: &mut ShmLink, peer: usize, touched: &mut Vec<usize>) {
    if link.release() {
        touched.push(peer);
    }
}

fn on(peer: usize) -> impl Fn(Break) -> Broken {
    move |how| Broken { peer, how }
}

#[inline]
fn shm(links: &mut [Option<Box<Link>>], peer: usize) -> &mut ShmLink {
    match links[peer].as_deref_mut() {
        Some(Link::Shm(link)) => link,
        _ => unreachable!("only shared-memory links borrow from the ring or have doorbells"),
    }
}
