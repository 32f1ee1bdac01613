//! Typed views of the memory that ranks share.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering},
};

use super::{
    layout::{Layout, OVERFLOW, RING},
    mailbox::{PingPong, Side, Sides, Slot},
};
use crate::sys::{self, Mapping};

/// The mailbox of one link, and after it two ping-pong buffers or an overflow queue.
pub(crate) struct MailboxMemory {
    mapping: Mapping,
    /// Where each side starts.
    ours: usize,
    theirs: usize,
    ping_pong_size: usize,
    /// The slots of each overflow queue.
    our_overflow: usize,
    their_overflow: usize,
}

impl MailboxMemory {
    const HEAD: usize = size_of::<[Side; 2]>();
    /// The overflow slots that get their memory at a time.
    const BATCH: usize = 32;

    /// A new mailbox's file.
    pub fn create(layout: Layout) -> io::Result<OwnedFd> {
        let (len, reserved) = match layout {
            Layout::PingPong(size) => (2 * size, 2 * size),
            Layout::Overflow => (OVERFLOW * size_of::<Slot>(), size_of::<Slot>()),
        };
        sys::shared_file(Self::HEAD + len, Self::HEAD + reserved)
    }

    /// The rank that dialled has one side, and the rank that answered the other. The file gives the size of
    /// the ping-pong buffers.
    pub fn map(file: impl AsFd, overflow: bool, dialled: bool) -> io::Result<Self> {
        let rest = (rustix::fs::fstat(&file)?.st_size as usize).saturating_sub(Self::HEAD);
        let (ping_pong_size, slots) = if overflow { (0, OVERFLOW) } else { ((rest / 2).min(RING), 0) };
        let mapping =
            Mapping::shared(file, Self::HEAD + 2 * ping_pong_size + slots * size_of::<Slot>(), true)?;
        let [ours, theirs] = [dialled, !dialled].map(|second| usize::from(second) * size_of::<Side>());
        let [our_overflow, their_overflow] = [dialled, !dialled].map(|sends| usize::from(sends) * slots);
        Ok(Self { mapping, ours, theirs, ping_pong_size, our_overflow, their_overflow })
    }

    #[inline]
    pub fn sides(&self) -> Sides<'_> {
        // SAFETY: the mapping is page-aligned and long enough, and a `Side` is nothing but atomics.
        let side = |start| unsafe { &*self.mapping.start().add(start).cast::<Side>() };
        // SAFETY: the same holds of the slots that follow the sides.
        let slots =
            |len| unsafe { std::slice::from_raw_parts(self.mapping.start().add(Self::HEAD).cast(), len) };
        Sides {
            ours: side(self.ours),
            theirs: side(self.theirs),
            our_overflow: slots(self.our_overflow),
            their_overflow: slots(self.their_overflow),
        }
    }

    /// Gets memory for overflow slot number `next`, and for the one after it, which the reader will poll.
    pub fn reserve_overflow(&self, next: usize) -> io::Result<()> {
        if !next.is_multiple_of(Self::BATCH) {
            return Ok(());
        }
        let at = |slot: usize| Self::HEAD + slot.min(OVERFLOW) * size_of::<Slot>();
        sys::reserve(&self.mapping, at(next)..at(next + Self::BATCH + 1))
    }

    /// The buffer of a ping-pong slot that has come to us, unless it is shorter than `len`.
    #[inline]
    pub fn ping_pong(&self, ping_pong: PingPong, len: usize) -> Option<&[u8]> {
        // SAFETY: the range is inside the mapping. The peer leaves it alone until we post that slot,
        // which takes `&mut` of the link that this borrows.
        self.ping_pong_start(ping_pong, len).map(|start| unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The buffer of a ping-pong slot that we hold.
    #[inline]
    pub fn ping_pong_mut(&mut self, ping_pong: PingPong, len: usize) -> Option<&mut [u8]> {
        // SAFETY: as above.
        self.ping_pong_start(ping_pong, len)
            .map(|start| unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    #[inline]
    fn ping_pong_start(&self, ping_pong: PingPong, len: usize) -> Option<*mut u8> {
        let side = usize::from(if ping_pong == PingPong::Ours { self.ours } else { self.theirs } != 0);
        (len <= self.ping_pong_size)
            .then(|| self.mapping.start().wrapping_add(Self::HEAD + side * self.ping_pong_size))
    }
}

/// The memory into which this rank copies payloads for its neighbours to read.
pub(crate) struct RingFile {
    file: OwnedFd,
    mapping: Mapping,
    /// The bytes that its writer uses at first.
    initial: usize,
    claimed: AtomicBool,
}

impl RingFile {
    /// It takes no memory until it is written.
    pub fn create(initial: usize) -> io::Result<Arc<Self>> {
        let file = sys::shared_file(RING, 0)?;
        let mapping = Mapping::shared(&file, RING, true)?;
        Ok(Arc::new(Self { file, mapping, initial, claimed: AtomicBool::new(false) }))
    }

    /// The right to write, for the first who asks.
    pub fn claim(self: &Arc<Self>) -> Option<RingWriter> {
        (!self.claimed.swap(true, Ordering::Relaxed)).then(|| RingWriter(self.clone()))
    }
}

impl AsFd for RingFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

pub(crate) struct RingWriter(Arc<RingFile>);

impl RingWriter {
    pub fn writes(&self, file: &Arc<RingFile>) -> bool {
        Arc::ptr_eq(&self.0, file)
    }

    /// Gets memory for at least `size` bytes, a power of two, and returns for how many.
    pub fn reserve(&self, size: usize) -> io::Result<usize> {
        let size = size.clamp(self.0.initial, RING);
        sys::reserve(&self.0.mapping, 0..size).map(|()| size)
    }

    /// A range that no neighbour is reading.
    #[inline]
    pub fn slice(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset <= RING && len <= RING - offset);
        // SAFETY: the range is inside the mapping, of which this is the only writer. Neighbours read
        // it through mappings of their own, and only once the mailbox has announced it.
        unsafe { std::slice::from_raw_parts_mut(self.0.mapping.start().add(offset), len) }
    }
}

/// A neighbour's ring, mapped read-only.
pub(crate) struct RingReader(Mapping);

impl RingReader {
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        Mapping::shared(file, RING, false).map(Self)
    }

    /// The payload that an unreleased slot points to, unless it lies outside the ring.
    #[inline]
    pub fn slice(&self, offset: u64, len: usize) -> Option<&[u8]> {
        let offset = usize::try_from(offset)
            .ok()
            .filter(|&offset| offset <= self.0.size() && len <= self.0.size() - offset)?;
        // SAFETY: the range is inside the mapping. Its owner leaves it alone until we release the slot,
        // which takes `&mut` of the link that this borrows.
        Some(unsafe { std::slice::from_raw_parts(self.0.start().add(offset), len) })
    }
}
