//! Frames through shared memory.
//!
//! Each link has a [`mailbox`] for headers and payloads of up to 32 bytes. A larger payload for one peer
//! goes in one of that link's trays. If the sender holds none, or has several peers for the payload, it
//! goes into the sender's [`ring`], which all its neighbours map. Either way it is read or reduced from
//! there. The link's Unix socket is the doorbell, and its closing tells of the peer's end.

use std::{
    io,
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, atomic},
};

use rustix::{io::Errno, net::RecvFlags};

use self::{
    mailbox::{Mailbox, Way},
    memory::{MailboxMemory, RingFile, RingReader},
    ring::Ring,
};
use super::{
    Break, Step, Want,
    copy::{Cache, copy},
    frame::{Header, Kind},
};
use crate::sys;

pub(crate) mod attach;
pub(crate) mod mailbox;
pub(crate) mod memory;
pub(crate) mod ring;
mod stores;

/// Slots in each queue of a mailbox.
const DEPTH: usize = 32;
/// The bytes in the ring of a world's collectives. No ring is larger, and each is a power of two.
pub(crate) const RING: usize = 1 << 20;
/// Payloads in a ring start at multiples of this, so that no two share a cache line.
pub(crate) const ALIGN: usize = 64;
/// The largest payload that travels in its slot.
pub(crate) const INLINE: usize = 32;

/// The bytes in each tray of a rank with that many `neighbours`: together they are at most a ring.
pub(crate) fn tray_size(neighbours: usize) -> usize {
    RING / neighbours.max(4).next_power_of_two()
}

pub(crate) struct ShmLink {
    socket: UnixStream,
    memory: MailboxMemory,
    mailbox: Mailbox,
    our_ring: Arc<RingFile>,
    /// Its number among the rings of the [`Links`](super::links::Links) that this link is in.
    pub(super) ring: usize,
    their_ring: RingReader,
    /// How the frame being held came, and the second half of its slot: the payload, or its offset in the peer's ring.
    way: Way,
    held: [u64; 4],
    /// The socket has closed, so what is in the mailbox is all that will ever come.
    closed: bool,
}

impl ShmLink {
    fn new(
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

    /// The ring that this link's peer reads, unless another link has already yielded it.
    pub fn claim_ring(&self) -> Option<Ring> {
        self.our_ring.claim().map(Ring::new)
    }

    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.mailbox.has_room(self.memory.sides())
    }

    #[inline]
    pub fn has_released(&mut self, count: u64) -> bool {
        self.mailbox.has_released(self.memory.sides(), count)
    }

    /// Posts a frame of at most [`INLINE`] bytes, unless there is no room.
    #[inline(always)]
    pub fn post_inline(&mut self, header: &Header, payload: &[u8]) -> bool {
        let mut body = [0u64; 4];
        if !payload.is_empty() {
            bytemuck::bytes_of_mut(&mut body)[..payload.len()].copy_from_slice(payload);
        }
        let way = self.mailbox.tray().map(Way::Tray).or_else(|| self.has_room().then_some(Way::Queue));
        way.map(|way| self.post(way, header, body)).is_some()
    }

    /// Posts a longer frame, if we hold a tray that it fits.
    #[inline(always)]
    pub fn post_in_tray(&mut self, header: &Header, payload: &[u8]) -> bool {
        let Some(tray) = self.mailbox.tray() else { return false };
        let Some(room) = self.memory.tray_mut(tray, payload.len()) else { return false };
        copy(room, payload, Cache::Keep);
        self.post(Way::Tray(tray), header, [0; 4]);
        true
    }

    /// Posts a frame whose payload is in our ring, and returns how many have been queued. There must be room.
    #[inline]
    pub fn post_staged(&mut self, header: &Header, offset: usize) -> u64 {
        self.post(Way::Queue, header, [offset as u64, 0, 0, 0]);
        self.mailbox.queued()
    }

    #[inline(always)]
    fn post(&mut self, way: Way, header: &Header, [d, e, f, g]: [u64; 4]) {
        let [a, b, c] = header.label;
        let first = u64::from(header.len) | u64::from(header.kind.0) << 32;
        self.mailbox.post(self.memory.sides(), way, [first, a, b, c, d, e, f, g]);
    }

    /// A loop this tight sees a frame sooner than its caller's would.
    #[inline]
    pub fn watch(&self) {
        let sides = self.memory.sides();
        let _ = (0..32).any(|_| self.mailbox.has_frame(sides));
    }

    /// The next frame's header, if it has come.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Header>, Break> {
        let Some((way, [first, a, b, c, body @ ..])) = self.mailbox.peek(self.memory.sides()) else {
            return self.stuck().map(|_| None);
        };
        (self.way, self.held) = (way, body);
        Ok(Some(Header { len: first as u32, kind: Kind((first >> 32) as u32), label: [a, b, c] }))
    }

    /// Accepts a frame with exactly the header `expected`, whose payload stays where it is until [`release`](Self::release).
    #[inline(always)]
    pub fn hold(&mut self, expected: &Header) -> Result<Step, Break> {
        match self.peek()? {
            None => Ok(Step::Stuck),
            Some(header) if header != *expected => Err(Break::Unexpected(header)),
            Some(header) if self.payload(header.len as usize).is_some() => Ok(Step::Done),
            Some(_) => Err(Break::Closed(io::Error::other("the peer pointed outside its shared memory"))),
        }
    }

    #[inline]
    pub fn held(&self, len: usize) -> &[u8] {
        self.payload(len).unwrap_or_default()
    }

    #[inline]
    fn payload(&self, len: usize) -> Option<&[u8]> {
        bytemuck::bytes_of(&self.held).get(..len).or_else(|| match self.way {
            Way::Tray(tray) => self.memory.tray(tray, len),
            Way::Queue => self.their_ring.slice(self.held[0], len),
        })
    }

    /// Returns whether the peer may be waiting for this.
    #[inline]
    pub fn release(&mut self) -> bool {
        self.mailbox.release(self.memory.sides(), self.way);
        self.way == Way::Queue
    }

    /// What to say when the peer has not done its part: wait, unless it never will.
    #[inline]
    pub fn stuck(&self) -> Result<Step, Break> {
        if self.closed { Err(Break::hung_up()) } else { Ok(Step::Stuck) }
    }

    /// Wakes the peer if it sleeps. [`mailbox::settle`] comes first.
    #[inline]
    pub fn ring_if_asleep(&mut self) {
        if self.mailbox.must_ring(self.memory.sides()) {
            // A full socket is a doorbell that already rings, and a closed one has nobody to wake.
            let _ = rustix::io::retry_on_intr(|| rustix::net::send(&self.socket, &[0], sys::SEND));
        }
    }

    /// Announces a sleep, and returns whether what we want has come meanwhile.
    pub fn doze(&mut self, want: Want) -> bool {
        self.mailbox.doze(self.memory.sides(), want.frame, want.room)
    }

    pub fn wake(&mut self) {
        self.mailbox.wake(self.memory.sides());
        match rustix::net::recv(&self.socket, &mut [0; 64], RecvFlags::empty()) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            Ok((0, _)) | Err(_) => self.closed = true,
        }
    }

    /// Tells the peer that nothing more will come, after `last` if there is room for it.
    pub fn hang_up(&mut self, last: Option<&Header>) {
        if let Some(header) = last {
            self.post_inline(header, &[]);
        }
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

impl AsFd for ShmLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
