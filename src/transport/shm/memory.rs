//! Typed views of the memory that ranks share.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering},
};

use super::{
    RING,
    mailbox::{Side, Sides},
};
use crate::sys::{self, Mapping};

/// The mailbox of one link.
pub(crate) struct MailboxMemory {
    mapping: Mapping,
    ours: usize,
}

impl MailboxMemory {
    pub const SIZE: usize = size_of::<[Side; 2]>();

    /// The rank that dialled writes one side, and the rank that answered the other.
    pub fn map(file: impl AsFd, dialled: bool) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::shared(file, Self::SIZE, true)?, ours: dialled.into() })
    }

    #[inline]
    pub fn sides(&self) -> Sides<'_> {
        // SAFETY: the mapping is page-aligned and of this size, and a `Side` is nothing but atomics.
        let both = unsafe { &*self.mapping.start().cast::<[Side; 2]>() };
        Sides { ours: &both[self.ours & 1], theirs: &both[!self.ours & 1] }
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
