//! A queue of cache lines in each direction between two ranks, and the protocol for sleeping on it.
//!
//! A slot's first word carries its sequence number, so a reader finds a frame, its header and a
//! small payload with one cache miss. Every word has one writer. This file has no `unsafe`, and takes
//! its atomics and `DEPTH` from the parent module, so that loom can check it as it stands.

use super::{
    DEPTH,
    atomic::{AtomicU64, Ordering, fence},
};

/// What a slot carries. The top byte of the first word is the mailbox's own.
pub type Words = [u64; 8];

const STAMP_SHIFT: u32 = 56;

#[derive(Default)]
#[repr(C, align(64))]
struct Slot([AtomicU64; 8]);

/// A word on its own pair of cache lines, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Lone(AtomicU64);

/// All that one rank writes. It starts as zeroes.
#[derive(Default)]
#[repr(C)]
pub struct Side {
    slots: [Slot; DEPTH],
    /// How many of the other side's slots this rank has finished with.
    released: Lone,
    /// Odd while this rank sleeps, and different for each sleep.
    nap: Lone,
}

/// The two sides, as one rank sees them.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub ours: &'a Side,
    pub theirs: &'a Side,
}

/// One rank's private state.
#[derive(Default)]
pub struct Mailbox {
    posted: u64,
    released: u64,
    /// The peer's `released`, as last read. It is read only when room runs out, to spare a cache miss.
    peer_released: u64,
    nap: u64,
    /// The peer's last sleep that we ended.
    rung: u64,
}

/// Tells slot number `index` from the one that was in its place before.
fn stamp(index: u64) -> u64 {
    (index + 1) & 0xff
}

impl Mailbox {
    /// How many slots were ever posted.
    pub fn posted(&self) -> u64 {
        self.posted
    }

    /// Whether the peer has finished with the first `count` slots, and with whatever they point to.
    #[inline]
    pub fn has_released(&mut self, sides: Sides<'_>, count: u64) -> bool {
        if self.peer_released < count {
            self.peer_released = sides.theirs.released.0.load(Ordering::Acquire);
        }
        self.peer_released >= count
    }

    #[inline]
    pub fn has_room(&mut self, sides: Sides<'_>) -> bool {
        self.has_released(sides, (self.posted + 1).saturating_sub(DEPTH as u64))
    }

    /// Publishes a slot. There must be room.
    #[inline]
    pub fn post(&mut self, sides: Sides<'_>, words: Words) {
        let slot = &sides.ours.slots[self.posted as usize % DEPTH].0;
        for at in 1..words.len() {
            slot[at].store(words[at], Ordering::Relaxed);
        }
        slot[0].store(words[0] | stamp(self.posted) << STAMP_SHIFT, Ordering::Release);
        self.posted += 1;
    }

    /// The oldest slot not yet released.
    #[inline]
    pub fn peek(&self, sides: Sides<'_>) -> Option<Words> {
        let slot = &sides.theirs.slots[self.released as usize % DEPTH].0;
        let first = slot[0].load(Ordering::Acquire);
        (first >> STAMP_SHIFT == stamp(self.released)).then(|| {
            std::array::from_fn(|at| match at {
                0 => first & ((1 << STAMP_SHIFT) - 1),
                _ => slot[at].load(Ordering::Relaxed),
            })
        })
    }

    #[inline]
    pub fn release(&mut self, sides: Sides<'_>) {
        self.released += 1;
        sides.ours.released.0.store(self.released, Ordering::Release);
    }

    /// Announces a sleep, then looks again. Returns whether the peer has posted (if `frame`) or has
    /// released more (if `room`); if not, it is sure to ring when it does.
    pub fn doze(&mut self, sides: Sides<'_>, frame: bool, room: bool) -> bool {
        self.nap = (self.nap + 1) | 1;
        sides.ours.nap.0.store(self.nap, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        frame && self.peek(sides).is_some() || room && self.has_released(sides, self.peer_released + 1)
    }

    pub fn wake(&mut self, sides: Sides<'_>) {
        self.nap = (self.nap + 1) & !1;
        sides.ours.nap.0.store(self.nap, Ordering::Relaxed);
    }

    /// Whether the peer's doorbell must ring for what we have posted or released. [`settle`] comes first.
    #[inline]
    pub fn must_ring(&mut self, sides: Sides<'_>) -> bool {
        let nap = sides.theirs.nap.0.load(Ordering::Relaxed);
        nap % 2 == 1 && std::mem::replace(&mut self.rung, nap) != nap
    }
}

/// Orders our posts and releases before our look at who sleeps. One call serves any number of mailboxes.
#[inline]
pub fn settle() {
    fence(Ordering::SeqCst);
}
