//! A rank's links to its peers, each on its own transport, behind one set of operations.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use bytes::BytesMut;

use super::{
    LinkError, Progress, Want,
    copy::{Cache, copy},
    frame::Header,
    shm::{
        INLINE, ShmLink, mailbox,
        ring::{Full, Ring, Unread},
    },
    stripes::Stripes,
};
use crate::sys::Splicer;

/// Shorter payloads are copied to a socket faster than their pages are handed to it.
const WORTH_SPLICING: usize = 32 << 10;

pub(crate) enum Link {
    Tcp(Stripes),
    Shm(ShmLink),
    /// It could not be opened, for this reason.
    Failed(String),
}

/// An error, and the number of the link on which it happened.
#[derive(Debug)]
pub(crate) struct BrokenLink {
    pub link: usize,
    /// Boxed, so that a result fits in registers.
    pub error: Box<LinkError>,
}

impl BrokenLink {
    #[cold]
    pub fn new(link: usize, error: LinkError) -> Self {
        Self { link, error: Box::new(error) }
    }
}

/// What the sender knows of a payload, which may spare copies of it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Payload {
    /// The next send has it too, so one copy in the ring serves both.
    pub shared: bool,
    /// No reply would bring a ping-pong slot back.
    pub one_way: bool,
    /// It stays as it is until the peer has received it, so a socket needs no copy.
    pub zero_copy: bool,
    /// Where an earlier send has put it in the ring.
    pub staged: Option<u64>,
}

/// Links go by numbers of the caller's choosing. Operations on one that is not open yet are stuck.
pub(crate) struct Links {
    links: Vec<Option<Box<Link>>>,
    /// Links that were opened with the same ring share one.
    rings: Vec<Ring>,
    /// It exists only during a call, since the system limits what a user's pipes may hold. `Some(None)` if it was refused.
    splicer: Option<Option<Splicer>>,
    /// What each operation that was stuck is waiting for. The caller clears it.
    pub stuck: Vec<(usize, Want)>,
    /// Whether one of those needs a link that is not open. The caller clears this too.
    pub missing: bool,
    /// Shared-memory links on which we have posted or released since the last [`flush`](Self::flush).
    touched: Vec<usize>,
    pool: Vec<BytesMut>,
}

impl Links {
    pub fn new(count: usize) -> Self {
        let links = std::iter::repeat_with(|| None).take(count).collect();
        let (rings, stuck, touched, pool) = Default::default();
        Self { links, rings, splicer: None, stuck, missing: false, touched, pool }
    }

    pub fn count(&self) -> usize {
        self.links.len()
    }

    #[inline]
    pub fn is_open(&self, link: usize) -> bool {
        self.links[link].is_some()
    }

    #[inline]
    pub fn is_tcp(&self, link: usize) -> bool {
        matches!(self.links[link].as_deref(), Some(Link::Tcp(_)))
    }

    #[inline]
    pub fn is_shm(&self, link: usize) -> bool {
        matches!(self.links[link].as_deref(), Some(Link::Shm(_)))
    }

    /// Whether the link is in shared memory, and neither of its ping-pong slots is with us.
    #[inline]
    pub fn has_passed_on_slots(&self, link: usize) -> bool {
        matches!(self.links[link].as_deref(), Some(Link::Shm(shm)) if shm.has_passed_on_slots())
    }

    pub fn install(&mut self, number: usize, mut link: Link) {
        if let Link::Shm(link) = &mut link {
            self.rings.extend(link.our_ring.claim().map(Ring::new));
            link.ring =
                self.rings.iter().rposition(|ring| ring.is(&link.our_ring)).expect("one world has each ring");
        }
        self.links[number] = Some(Box::new(link));
    }

    /// Frees what zero-copy sends have needed.
    #[inline]
    pub fn end_zero_copy(&mut self) {
        self.splicer = None;
    }

    /// Sends a frame. It must be done before the next send on that link begins, and before any other that is
    /// zero-copy or uses the same ring.
    #[inline(always)]
    pub fn send(
        &mut self,
        link: usize,
        header: &Header,
        bytes: &[u8],
        payload: &mut Payload,
    ) -> Result<Progress, BrokenLink> {
        if let Some(Link::Shm(shm)) = self.links[link].as_deref_mut()
            && match bytes.len() {
                ..=INLINE => shm.post_inline(header, bytes, !payload.one_way),
                _ => !payload.shared && shm.post_ping_pong(header, bytes),
            }
        {
            self.touched.push(link);
            return Ok(Progress::Done);
        }
        // Only a copy is lent, so that the header can stay in registers above.
        self.send_slowly(link, &{ *header }, bytes, payload)
    }

    #[inline(never)]
    fn send_slowly(
        &mut self,
        link: usize,
        header: &Header,
        bytes: &[u8],
        payload: &mut Payload,
    ) -> Result<Progress, BrokenLink> {
        let outcome = match self.links[link].as_deref_mut() {
            Some(Link::Tcp(tcp)) => {
                let splices = payload.zero_copy && bytes.len() >= WORTH_SPLICING;
                tcp.send(
                    header,
                    bytes,
                    splices.then(|| self.splicer.get_or_insert_with(Splicer::new).as_mut()).flatten(),
                )
            }
            Some(Link::Shm(shm)) => match shm.room() {
                Ok(Some(way)) if bytes.len() > INLINE => {
                    return self.send_through_ring(link, way, header, bytes, payload);
                }
                // A slot has come free since the first try, so the caller must not sleep.
                Ok(Some(_)) => Ok(Progress::Moved),
                Ok(None) => shm.stuck(),
                Err(error) => Err(error),
            },
            _ => self.unopened(link),
        };
        self.note(link, Want::Room, outcome)
    }

    fn send_through_ring(
        &mut self,
        link: usize,
        way: mailbox::Way,
        header: &Header,
        bytes: &[u8],
        payload: &mut Payload,
    ) -> Result<Progress, BrokenLink> {
        let ring = &mut self.rings[shm(&mut self.links, link).ring];
        let is_read = |unread: &Unread| shm(&mut self.links, unread.link).has_released(unread.count);
        let position = match payload.staged.map_or_else(|| ring.stage(bytes, is_read), Ok) {
            Ok(position) => position,
            Err(Full::NoMemory(cause)) => return Err(BrokenLink::new(link, LinkError::NoMemory(cause))),
            Err(Full::Link(reader)) => {
                let outcome = shm(&mut self.links, reader).stuck();
                return self.note(reader, Want::Room, outcome);
            }
        };
        payload.staged = Some(position);
        let count = shm(&mut self.links, link).post_staged(way, header, ring.offset(position));
        ring.track(Unread { link, count, position });
        self.touched.push(link);
        Ok(Progress::Done)
    }

    /// Whether all that is [`stuck`](Self::stuck) can be polled without a system call.
    #[inline]
    pub fn waits_on_memory(&self) -> bool {
        !self.stuck.iter().any(|&(link, _)| self.is_tcp(link))
    }

    /// Polls for a moment, or until the first frame that we wait for has come through shared memory.
    #[inline(always)]
    pub fn spin(&self) {
        if let Some(&(link, Want::Frame)) = self.stuck.first()
            && let Some(Link::Shm(shm)) = self.links[link].as_deref()
        {
            shm.spin();
        }
    }

    /// The next frame's header, if it has come. A link that is not open has none, and does not count as missing.
    #[inline(always)]
    pub fn peek(&mut self, link: usize) -> Result<Option<Header>, BrokenLink> {
        let header = match self.links[link].as_deref_mut() {
            Some(Link::Tcp(tcp)) => tcp.peek(),
            Some(Link::Shm(shm)) => shm.peek(),
            _ => Ok(None),
        };
        if let Ok(None) = header {
            self.stuck.push((link, Want::Frame));
        }
        header.map_err(|error| BrokenLink::new(link, error))
    }

    /// Receives a frame with exactly the header `expected`; `into` has that header's length.
    #[inline(always)]
    pub fn receive(
        &mut self,
        link: usize,
        expected: &Header,
        into: &mut [u8],
        cache: Cache,
    ) -> Result<Progress, BrokenLink> {
        let Some(Link::Shm(shm)) = self.links[link].as_deref_mut() else {
            return self.receive_slowly(link, &{ *expected }, Some(into));
        };
        match shm.hold(expected) {
            Ok(Progress::Done) => {}
            outcome => return self.note(link, Want::Frame, outcome),
        }
        if !into.is_empty() {
            copy(into, shm.held(into.len()), cache);
        }
        release(shm, link, &mut self.touched);
        Ok(Progress::Done)
    }

    /// With nothing to receive `into`, the link holds the payload.
    #[inline(never)]
    fn receive_slowly(
        &mut self,
        link: usize,
        expected: &Header,
        into: Option<&mut [u8]>,
    ) -> Result<Progress, BrokenLink> {
        let outcome = match (self.links[link].as_deref_mut(), into) {
            (Some(Link::Tcp(tcp)), Some(into)) => tcp.receive(expected, into),
            (Some(Link::Tcp(tcp)), None) => tcp.hold(expected, &mut self.pool),
            _ => self.unopened(link),
        };
        self.note(link, Want::Frame, outcome)
    }

    /// Receives a frame and leaves its payload with the link, to be read through [`held`](Self::held).
    #[inline(always)]
    pub fn hold(&mut self, link: usize, expected: &Header) -> Result<Progress, BrokenLink> {
        let Some(Link::Shm(shm)) = self.links[link].as_deref_mut() else {
            return self.receive_slowly(link, &{ *expected }, None);
        };
        match shm.hold(expected) {
            Ok(Progress::Done) => Ok(Progress::Done),
            outcome => self.note(link, Want::Frame, outcome),
        }
    }

    #[inline(always)]
    pub fn held(&self, link: usize, len: usize) -> &[u8] {
        match self.links[link].as_deref() {
            Some(Link::Tcp(tcp)) => tcp.held(len),
            Some(Link::Shm(shm)) => shm.held(len),
            _ => &[],
        }
    }

    #[inline(always)]
    pub fn release(&mut self, link: usize) {
        match self.links[link].as_deref_mut() {
            Some(Link::Tcp(tcp)) => tcp.release(&mut self.pool),
            Some(Link::Shm(shm)) => release(shm, link, &mut self.touched),
            _ => {}
        }
    }

    #[cold]
    fn unopened(&mut self, link: usize) -> Result<Progress, LinkError> {
        if let Some(Link::Failed(why)) = self.links[link].as_deref() {
            return Err(LinkError::Closed(io::Error::other(why.clone())));
        }
        self.missing = true;
        Ok(Progress::Stuck)
    }

    #[inline(always)]
    fn note(
        &mut self,
        link: usize,
        want: Want,
        outcome: Result<Progress, LinkError>,
    ) -> Result<Progress, BrokenLink> {
        if let Ok(Progress::Stuck) = outcome {
            self.stuck.push((link, want));
        }
        outcome.map_err(|error| BrokenLink::new(link, error))
    }

    /// Wakes the peers that sleep on something we have done. It is due before we wait at length, or return.
    #[inline(always)]
    pub fn flush(&mut self) {
        if !self.touched.is_empty() {
            mailbox::fence_before_ringing();
            for &link in &self.touched {
                shm(&mut self.links, link).ring_if_asleep();
            }
            self.touched.clear();
        }
    }

    /// Sleeps until something that is [`stuck`](Self::stuck) can go on or `bell` is readable, for at most `limit`.
    pub fn sleep(&mut self, bell: BorrowedFd<'_>, limit: Duration) -> io::Result<()> {
        let mut arrived = false;
        for &(link, want) in &self.stuck {
            if let Some(Link::Shm(shm)) = self.links[link].as_deref_mut() {
                arrived |= shm.park(want);
            }
        }
        let mut sockets = vec![(bell, Want::Frame)];
        for &(link, want) in &self.stuck {
            match self.links[link].as_deref() {
                Some(Link::Tcp(tcp)) => sockets.push((tcp.socket(want), want)),
                Some(Link::Shm(shm)) => sockets.push((shm.as_fd(), Want::Frame)),
                _ => {}
            }
        }
        let slept = if arrived { Ok(()) } else { poll(sockets.into_iter(), limit) };
        for &(link, _) in &self.stuck {
            if let Some(Link::Shm(shm)) = self.links[link].as_deref_mut() {
                shm.unpark();
            }
        }
        slept
    }

    /// Says whether the engine will soon read more of a long message on `link`, so that no backlog is needed.
    #[inline]
    pub fn set_mid_message(&self, link: usize, mid_message: bool) {
        if let Some(Link::Tcp(tcp)) = self.links[link].as_deref() {
            tcp.set_mid_message(mid_message);
        }
    }

    /// How long the network has dropped everything sent on `link`.
    pub fn unanswered_for(&self, link: usize) -> Duration {
        match self.links[link].as_deref() {
            Some(Link::Tcp(tcp)) => tcp.unanswered_for(),
            _ => Duration::ZERO,
        }
    }

    /// Tells every peer that nothing more will come, without waiting for any.
    pub fn hang_up(&mut self, last: Option<&Header>) {
        self.end_zero_copy();
        for link in self.links.iter_mut().flatten() {
            match &mut **link {
                Link::Tcp(tcp) => tcp.hang_up(last),
                Link::Shm(shm) => shm.hang_up(last),
                Link::Failed(_) => {}
            }
        }
    }
}

fn poll<'a>(sockets: impl Iterator<Item = (BorrowedFd<'a>, Want)>, limit: Duration) -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, Timespec};
    let mut entries = Vec::from_iter(sockets.map(|(socket, want)| {
        PollFd::from_borrowed_fd(socket, if want == Want::Frame { PollFlags::IN } else { PollFlags::OUT })
    }));
    match rustix::event::poll(&mut entries, Timespec::try_from(limit).ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

#[inline(always)]
fn release(shm: &mut ShmLink, link: usize, touched: &mut Vec<usize>) {
    if shm.release() {
        touched.push(link);
    }
}

#[inline]
fn shm(links: &mut [Option<Box<Link>>], link: usize) -> &mut ShmLink {
    match links[link].as_deref_mut() {
        Some(Link::Shm(shm)) => shm,
        _ => unreachable!("only shared-memory links have rings and doorbells"),
    }
}
