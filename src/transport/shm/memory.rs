//! Typed views of the memory that ranks share.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering},
};

use super::{
    ALIGN, RING,
    mailbox::{Side, Sides, Tray},
};
use crate::sys::{self, Mapping};

/// The mailbox of one link, and after it the payload of each tray.
pub(crate) struct MailboxMemory {
    mapping: Mapping,
    /// Where each side starts.
    ours: usize,
    theirs: usize,
    tray_size: usize,
}

impl MailboxMemory {
    const HEAD: usize = size_of::<[Side; 2]>();

    /// The size of the file, for trays of at least `tray_size` bytes.
    pub fn size(tray_size: usize) -> usize {
        Self::HEAD + 2 * tray_size.next_multiple_of(ALIGN)
    }

    /// The rank that dialled has one side, and the rank that answered the other.
    pub fn map(file: impl AsFd, dialled: bool) -> io::Result<Self> {
        let tray_size =
            ((rustix::fs::fstat(&file)?.st_size as usize).saturating_sub(Self::HEAD) / 2).min(RING);
        let [ours, theirs] = [dialled, !dialled].map(|second| usize::from(second) * size_of::<Side>());
        Ok(Self { mapping: Mapping::shared(file, Self::size(tray_size), true)?, ours, theirs, tray_size })
    }

    #[inline]
    pub fn sides(&self) -> Sides<'_> {
        // SAFETY: the mapping is page-aligned and long enough, and a `Side` is nothing but atomics.
        let side = |start| unsafe { &*self.mapping.start().add(start).cast::<Side>() };
        Sides { ours: side(self.ours), theirs: side(self.theirs) }
    }

    /// The payload of a tray that has come to us, unless trays are shorter than `len`.
    #[inline]
    pub fn tray(&self, tray: Tray, len: usize) -> Option<&[u8]> {
        // SAFETY: the range is inside the mapping. The peer leaves it alone until we post that tray,
        // which takes `&mut` of the link that this borrows.
        self.tray_start(tray, len).map(|start| unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// Room in a tray that we hold.
    #[inline]
    pub fn tray_mut(&mut self, tray: Tray, len: usize) -> Option<&mut [u8]> {
        // SAFETY: as above.
        self.tray_start(tray, len).map(|start| unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    #[inline]
    fn tray_start(&self, tray: Tray, len: usize) -> Option<*mut u8> {
        let side = usize::from(if tray == Tray::Ours { self.ours } else { self.theirs } != 0);
        (len <= self.tray_size).then(|| self.mapping.start().wrapping_add(Self::HEAD + side * self.tray_size))
    }
}

/// The memory into which this rank copies payloads for its neighbours to read.
pub(crate) struct RingFile {
    file: OwnedFd,
    mapping: Mapping,
    claimed: AtomicBool,
}

impl RingFile {
    pub fn create(size: usize) -> io::Result<Arc<Self>> {
        let file = sys::shared_file(size)?;
        let mapping = Mapping::shared(&file, size, true)?;
        Ok(Arc::new(Self { file, mapping, claimed: AtomicBool::new(false) }))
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
    #[inline]
    pub fn size(&self) -> usize {
        self.0.mapping.size()
    }

    /// A range that no neighbour is reading.
    #[inline]
    pub fn slice(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset <= self.size() && len <= self.size() - offset);
        // SAFETY: the range is inside the mapping, of which this is the only writer. Neighbours read
        // it through mappings of their own, and only once the mailbox has announced it.
        unsafe { std::slice::from_raw_parts_mut(self.0.mapping.start().add(offset), len) }
    }
}

/// A neighbour's ring, mapped read-only.
pub(crate) struct RingReader(Mapping);

impl RingReader {
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        let size = rustix::fs::fstat(&file)?.st_size as usize;
        Mapping::shared(file, size.min(RING), false).map(Self)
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
