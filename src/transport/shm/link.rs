//! One link through shared memory.

use std::{
    io,
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::Arc,
};

use rustix::{io::Errno, net::RecvFlags};

use super::{
    mailbox::{Mailbox, Way},
    memory::{MailboxMemory, RingFile, RingReader},
};
use crate::sys;
use crate::transport::{
    LinkError, Progress, Want,
    copy::{Cache, copy},
    frame::{Header, Kind},
};

pub(crate) struct ShmLink {
    socket: UnixStream,
    memory: MailboxMemory,
    mailbox: Mailbox,
    pub our_ring: Arc<RingFile>,
    /// Its number among the rings of the [`Links`](crate::transport::links::Links) that this link is in.
    pub ring: usize,
    their_ring: RingReader,
    /// How the frame being held came, and the second half of its slot: the payload, or its offset in the peer's ring.
    way: Way,
    held: [u64; 4],
    /// The socket has closed, so what is in the mailbox is all that will ever come.
    closed: bool,
}

impl ShmLink {
    pub(super) fn new(
        socket: UnixStream,
        memory: MailboxMemory,
        our_ring: Arc<RingFile>,
        their_ring: RingReader,
    ) -> Self {
        Self {
            socket,
            memory,
            mailbox: Mailbox::default(),
            our_ring,
            their_ring,
            way: Way::Queue,
            held: [0; 4],
            closed: false,
            ring: 0,
        }
    }

    /// The queue that has a free slot.
    #[inline]
    pub fn room(&mut self) -> Result<Option<Way>, LinkError> {
        let way = self.mailbox.room(self.memory.sides());
        if way == Some(Way::Overflow) {
            self.memory.reserve_overflow(self.mailbox.overflowed()).map_err(LinkError::NoMemory)?;
        }
        Ok(way)
    }

    #[inline]
    pub fn has_released(&mut self, count: u64) -> bool {
        self.mailbox.has_released(self.memory.sides(), count)
    }

    #[inline]
    pub fn has_passed_on_slots(&self) -> bool {
        !self.mailbox.holds_ping_pong()
    }

    /// Posts a frame of at most [`INLINE`](super::INLINE) bytes, unless there is no room.
    #[inline(always)]
    pub fn post_inline(&mut self, header: &Header, payload: &[u8], ping_pong: bool) -> bool {
        let body = to_words(payload);
        let way = self
            .mailbox
            .ping_pong()
            .filter(|_| ping_pong)
            .map(Way::PingPong)
            .or_else(|| self.room().ok().flatten());
        way.map(|way| self.post(way, header, body)).is_some()
    }

    /// Posts a longer frame, if we hold a ping-pong buffer that it fits.
    #[inline(always)]
    pub fn post_ping_pong(&mut self, header: &Header, payload: &[u8]) -> bool {
        let Some(ping_pong) = self.mailbox.ping_pong() else { return false };
        let Some(room) = self.memory.ping_pong_mut(ping_pong, payload.len()) else { return false };
        copy(room, payload, Cache::Keep);
        self.post(Way::PingPong(ping_pong), header, [0; 4]);
        true
    }

    /// Posts a frame whose payload is in our ring, and returns how many have been queued.
    #[inline]
    pub fn post_staged(&mut self, way: Way, header: &Header, offset: usize) -> u64 {
        self.post(way, header, [offset as u64, 0, 0, 0]);
        self.mailbox.queued()
    }

    #[inline(always)]
    fn post(&mut self, way: Way, header: &Header, [d, e, f, g]: [u64; 4]) {
        let [a, b, c] = header.label;
        let first = u64::from(header.len) | u64::from(header.kind.0) << 32;
        self.mailbox.post(self.memory.sides(), way, [first, a, b, c, d, e, f, g]);
    }

    /// Polls for a moment. A loop this tight sees a frame sooner than its caller's would.
    #[inline(always)]
    pub fn spin(&self) {
        let sides = self.memory.sides();
        let _ = (0..32).any(|_| self.mailbox.has_frame(sides));
    }

    /// The next frame's header, if it has come.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        let Some((way, [first, a, b, c, body @ ..])) = self.mailbox.peek(self.memory.sides()) else {
            return self.stuck().map(|_| None);
        };
        (self.way, self.held) = (way, body);
        Ok(Some(Header { len: first as u32, kind: Kind((first >> 32) as u32), label: [a, b, c] }))
    }

    /// Accepts a frame with exactly the header `expected`, whose payload stays where it is until [`release`](Self::release).
    #[inline(always)]
    pub fn hold(&mut self, expected: &Header) -> Result<Progress, LinkError> {
        match self.peek()? {
            None => Ok(Progress::Stuck),
            Some(header) if header != *expected => Err(LinkError::Unexpected(header)),
            Some(header) if self.payload(header.len as usize).is_some() => Ok(Progress::Done),
            Some(_) => Err(LinkError::Closed(io::Error::other("the peer pointed outside its shared memory"))),
        }
    }

    #[inline(always)]
    pub fn held(&self, len: usize) -> &[u8] {
        self.payload(len).unwrap_or_default()
    }

    #[inline(always)]
    fn payload(&self, len: usize) -> Option<&[u8]> {
        bytemuck::bytes_of(&self.held).get(..len).or_else(|| match self.way {
            Way::PingPong(ping_pong) => self.memory.ping_pong(ping_pong, len),
            Way::Queue | Way::Overflow => self.their_ring.slice(self.held[0], len),
        })
    }

    /// Returns whether the peer may be waiting for this.
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        self.mailbox.release(self.memory.sides(), self.way);
        !matches!(self.way, Way::PingPong(_))
    }

    /// What to say when the peer has not done its part: wait, unless it never will.
    #[inline]
    pub fn stuck(&self) -> Result<Progress, LinkError> {
        if self.closed { Err(LinkError::hung_up()) } else { Ok(Progress::Stuck) }
    }

    /// Wakes the peer if it sleeps. [`super::mailbox::fence_before_ringing`] comes first.
    #[inline]
    pub fn ring_if_asleep(&mut self) {
        if self.mailbox.must_ring(self.memory.sides()) {
            // A full socket is a doorbell that already rings, and a closed one has nobody to wake.
            let _ = rustix::io::retry_on_intr(|| rustix::net::send(&self.socket, &[0], sys::SEND));
        }
    }

    /// Announces a sleep, and returns whether what we want has come meanwhile.
    pub fn park(&mut self, want: Want) -> bool {
        self.mailbox.park(self.memory.sides(), want == Want::Frame, want == Want::Room)
    }

    pub fn unpark(&mut self) {
        self.mailbox.unpark(self.memory.sides());
        match rustix::net::recv(&self.socket, &mut [0; 64], RecvFlags::empty()) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            Ok((0, _)) | Err(_) => self.closed = true,
        }
    }

    /// Tells the peer that nothing more will come, after `last` if there is room for it.
    pub fn hang_up(&mut self, last: Option<&Header>) {
        if let Some(header) = last {
            self.post_inline(header, &[], true);
        }
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

/// Four words that start with `bytes`. A copy through memory would stall the loads that follow it.
#[inline(always)]
fn to_words(bytes: &[u8]) -> [u64; 4] {
    let (whole, rest) = bytes.as_chunks();
    let last = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)).to_le();
    let word = |at: usize| whole.get(at).map_or(last, |&word| u64::from_ne_bytes(word));
    [word(0), word(1), word(2), word(3)]
}

impl AsFd for ShmLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
