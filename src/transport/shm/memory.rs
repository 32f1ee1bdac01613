//! Typed views of the memory that ranks share.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering},
};

use super::{
    layout::{Layout, MESSAGE_PING_PONG, OVERFLOW, RING},
    mailbox::{PingPong, Side, Sides, Slot},
};
use crate::sys::{self, Mapping};

/// The mailbox of one link. After it come each side's overflow queue, if any, and each side's ping-pong buffer.
pub(crate) struct MailboxMemory {
    mapping: Mapping,
    /// Which side is ours: 0 or 1.
    side: usize,
    /// Where our side starts, and the other.
    side_starts: [usize; 2],
    overflow_slots: usize,
    ping_pong_size: usize,
    /// How much of each ping-pong buffer has memory.
    ping_pong_reserved: usize,
}

impl MailboxMemory {
    const HEAD: usize = size_of::<[Side; 2]>();
    /// The overflow slots that get their memory at a time.
    const BATCH: usize = 32;

    /// A new mailbox's file.
    pub fn create(layout: Layout) -> io::Result<OwnedFd> {
        match layout {
            Layout::Collectives(size) => sys::shared_file(Self::HEAD + 2 * size, Self::HEAD + 2 * size),
            Layout::Messages => sys::shared_file(
                Self::HEAD + 2 * (OVERFLOW * size_of::<Slot>() + MESSAGE_PING_PONG),
                Self::HEAD,
            ),
        }
    }

    /// The rank that dialled has the first side. Unless the link is for `messages`, the file gives the size of the
    /// ping-pong buffers.
    pub fn map(file: impl AsFd, messages: bool, dialled: bool) -> io::Result<Self> {
        let half = (rustix::fs::fstat(&file)?.st_size as usize).saturating_sub(Self::HEAD) / 2;
        let (overflow_slots, ping_pong_size) =
            if messages { (OVERFLOW, MESSAGE_PING_PONG) } else { (0, half.min(RING)) };
        let mapping = Mapping::shared(
            file,
            Self::HEAD + 2 * (overflow_slots * size_of::<Slot>() + ping_pong_size),
            true,
        )?;
        let side = usize::from(!dialled);
        let ping_pong_reserved = if messages { 0 } else { ping_pong_size };
        let this = Self {
            mapping,
            side,
            side_starts: [side * size_of::<Side>(), (1 - side) * size_of::<Side>()],
            overflow_slots,
            ping_pong_size,
            ping_pong_reserved,
        };
        if messages {
            // We poll this slot.
            let first = this.overflow_start(1 - this.side);
            sys::reserve(&this.mapping, first..first + size_of::<Slot>())?;
        }
        Ok(this)
    }

    #[inline]
    fn overflow_start(&self, side: usize) -> usize {
        Self::HEAD + side * self.overflow_slots * size_of::<Slot>()
    }

    #[inline]
    fn ping_pong_start(&self, side: usize) -> usize {
        self.overflow_start(2) + side * self.ping_pong_size
    }

    #[inline]
    pub fn sides(&self) -> Sides<'_> {
        let start = self.mapping.start();
        // SAFETY: the mapping is page-aligned and long enough, and a `Side` is nothing but atomics.
        let side = |side| unsafe { &*start.add(self.side_starts[side]).cast::<Side>() };
        // SAFETY: the same holds of the slots that follow the sides.
        let overflow = |side| unsafe {
            std::slice::from_raw_parts(start.add(self.overflow_start(side)).cast(), self.overflow_slots)
        };
        let (ours, theirs) = (self.side, self.side ^ 1);
        Sides {
            ours: side(0),
            theirs: side(1),
            our_overflow: overflow(ours),
            their_overflow: overflow(theirs),
        }
    }

    /// Gets memory for overflow slot number `next`, and for the one after it, which the reader will poll.
    pub fn reserve_overflow(&self, next: usize) -> io::Result<()> {
        if !next.is_multiple_of(Self::BATCH) {
            return Ok(());
        }
        let at = |slot: usize| self.overflow_start(self.side) + slot.min(OVERFLOW) * size_of::<Slot>();
        sys::reserve(&self.mapping, at(next)..at(next + Self::BATCH + 1))
    }

    /// The buffer of a ping-pong slot that has come to us, unless it is shorter than `len`.
    #[inline]
    pub fn ping_pong(&self, slot: PingPong, len: usize) -> Option<&[u8]> {
        // SAFETY: the range is inside the mapping. The peer leaves it alone until we post that slot,
        // which takes `&mut` of the link that this borrows.
        (len <= self.ping_pong_size)
            .then(|| unsafe { std::slice::from_raw_parts(self.ping_pong_buffer(slot), len) })
    }

    /// The buffer of a ping-pong slot that we hold.
    #[inline]
    pub fn ping_pong_mut(&mut self, slot: PingPong, len: usize) -> Option<&mut [u8]> {
        let fits = len <= self.ping_pong_reserved || self.reserve_ping_pong(len);
        // SAFETY: as above.
        fits.then(|| unsafe { std::slice::from_raw_parts_mut(self.ping_pong_buffer(slot), len) })
    }

    #[cold]
    fn reserve_ping_pong(&mut self, len: usize) -> bool {
        let size = len.next_power_of_two();
        let reserve = |side| {
            sys::reserve(&self.mapping, self.ping_pong_start(side)..self.ping_pong_start(side) + size).is_ok()
        };
        let reserved = size <= self.ping_pong_size && reserve(0) && reserve(1);
        if reserved {
            self.ping_pong_reserved = size;
        }
        reserved
    }

    #[inline]
    fn ping_pong_buffer(&self, slot: PingPong) -> *mut u8 {
        self.mapping
            .start()
            .wrapping_add(self.ping_pong_start(self.side ^ usize::from(slot == PingPong::Theirs)))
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
