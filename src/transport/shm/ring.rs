//! Space in a rank's ring. A payload is copied in once, however many neighbours read it.

use std::collections::VecDeque;

use super::{ALIGN, memory::RingWriter, stores::Stores};

/// A payload that `peer` may be reading until it has released `count` slots.
#[derive(Clone, Copy)]
pub(crate) struct Loan {
    pub peer: usize,
    pub count: u64,
    /// Where the payload starts. Positions never wrap; offsets are positions modulo the ring's size.
    pub position: u64,
}

pub(crate) struct Ring {
    memory: RingWriter,
    stores: Stores,
    head: u64,
    loans: VecDeque<Loan>,
}

impl Ring {
    /// Past this many loans the repaid ones are cleared, so that a warm send never allocates.
    const LOANS: usize = 1024;

    pub fn new(memory: RingWriter) -> Self {
        Self { memory, stores: Stores::new(), head: 0, loans: VecDeque::with_capacity(Self::LOANS) }
    }

    /// Copies `payload` in and returns its position, or else the loan that is in the way.
    #[inline]
    pub fn stage(&mut self, payload: &[u8], mut repaid: impl FnMut(&Loan) -> bool) -> Result<u64, Loan> {
        let (size, len) = (self.memory.size() as u64, payload.len().next_multiple_of(ALIGN) as u64);
        let start = if self.offset(self.head) as u64 + len > size {
            self.head.next_multiple_of(size)
        } else {
            self.head
        };
        while let Some(oldest) = self.loans.front() {
            let in_the_way = start + len - oldest.position > size;
            if (in_the_way || self.loans.len() >= Self::LOANS / 2) && repaid(oldest) {
                self.loans.pop_front();
            } else if in_the_way {
                return Err(*oldest);
            } else {
                break;
            }
        }
        let offset = self.offset(start);
        self.stores.copy(self.memory.slice(offset, payload.len()), payload);
        self.head = start + len;
        Ok(start)
    }

    #[inline]
    pub fn lend(&mut self, loan: Loan) {
        self.loans.push_back(loan);
    }

    #[inline]
    pub fn offset(&self, position: u64) -> usize {
        position as usize & (self.memory.size() - 1)
    }
}
