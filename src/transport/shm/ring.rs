//! Space in a rank's ring. A payload is copied in once, however many neighbours read it.
//!
//! A ring starts empty and doubles whenever it is full, up to [`RING`], so its memory follows its use.

use std::{collections::VecDeque, io, sync::Arc};

use super::{
    layout::{ALIGN, RING},
    memory::{RingFile, RingWriter},
    write_mode::WriteMode,
};

/// A payload that the peer on `link` may be reading until it has released `count` slots.
#[derive(Clone, Copy)]
pub(crate) struct Unread {
    pub link: usize,
    pub count: u64,
    /// Where the payload starts. Positions never wrap; offsets are positions modulo the ring's size.
    pub position: u64,
}

/// Why a payload does not fit.
pub(crate) enum Full {
    /// The peer on this link must read first.
    Link(usize),
    NoMemory(io::Error),
}

pub(crate) struct Ring {
    memory: RingWriter,
    write_mode: WriteMode,
    /// 0 or a power of two.
    size: usize,
    head: u64,
    unread: VecDeque<Unread>,
}

impl Ring {
    /// Past this many entries those that have been read are cleared, so that the list stops growing.
    const TRACKED: usize = 512;

    pub fn new(memory: RingWriter) -> Self {
        Self { memory, write_mode: WriteMode::new(), size: 0, head: 0, unread: VecDeque::new() }
    }

    pub fn is(&self, file: &Arc<RingFile>) -> bool {
        self.memory.writes(file)
    }

    /// Copies `payload` in and returns its position.
    #[inline]
    pub fn stage(&mut self, payload: &[u8], mut is_read: impl FnMut(&Unread) -> bool) -> Result<u64, Full> {
        let len = payload.len().next_multiple_of(ALIGN);
        if len > self.size {
            self.grow(len)?;
        }
        let start = loop {
            match self.find_room(len, &mut is_read) {
                Ok(start) => break start,
                Err(link) if self.size == RING => return Err(Full::Link(link)),
                Err(_) => self.grow(len)?,
            }
        };
        let offset = self.offset(start);
        self.write_mode.copy(self.memory.slice(offset, payload.len()), payload);
        self.head = start + len as u64;
        Ok(start)
    }

    /// The next free position, or the link whose peer is in the way.
    #[inline]
    fn find_room(&mut self, len: usize, is_read: &mut impl FnMut(&Unread) -> bool) -> Result<u64, usize> {
        let wraps = self.offset(self.head) + len > self.size;
        let start = if wraps { self.head.next_multiple_of(self.size as u64) } else { self.head };
        while let Some(oldest) = self.unread.front() {
            let in_the_way = start + len as u64 - oldest.position > self.size as u64;
            if (in_the_way || self.unread.len() >= Self::TRACKED) && is_read(oldest) {
                self.unread.pop_front();
            } else if in_the_way {
                return Err(oldest.link);
            } else {
                break;
            }
        }
        Ok(start)
    }

    /// Writing goes on in the new part. All of the old part counts as unread until its last payload has been read.
    #[cold]
    fn grow(&mut self, len: usize) -> Result<(), Full> {
        let size = self.memory.reserve((self.size + len).next_power_of_two()).map_err(Full::NoMemory)?;
        for payload in &mut self.unread {
            payload.position = 0;
        }
        (self.head, self.size) = (self.size as u64, size);
        Ok(())
    }

    #[inline]
    pub fn track(&mut self, payload: Unread) {
        self.unread.push_back(payload);
    }

    #[inline]
    pub fn offset(&self, position: u64) -> usize {
        position as usize & (self.size - 1)
    }
}
