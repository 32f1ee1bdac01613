//! How frames pass between two ranks, a cache line each, and the protocol for sleeping on them.
//!
//! There are two ways. Each rank has a *queue* of slots that it alone writes. And the two share two
//! *trays*, which go back and forth: whoever has read a tray holds it, and sends its own next frame in it.
//! The lines of a tray that was just read are already in the sender's cache, whereas those of a queue must
//! first be won back from the reader. So an exchange by trays moves each line once instead of twice. A
//! rank that holds no tray, because its peer has had nothing to say, uses its queue.
//!
//! A slot's first word carries a stamp, so a reader finds a frame, its header and a small payload with
//! one cache miss. This file has no `unsafe`, and takes its atomics and `DEPTH` from the parent module,
//! so that loom can check it as it stands.

use super::{
    DEPTH,
    atomic::{AtomicU64, Ordering, fence},
};

/// What a slot carries. The top two bytes of the first word are the mailbox's own.
pub type Words = [u64; 8];

const STAMP_SHIFT: u32 = 48;

#[derive(Default)]
#[repr(C, align(64))]
struct Slot([AtomicU64; 8]);

impl Slot {
    #[inline(always)]
    fn write(&self, words: Words, stamp: u64) {
        (1..words.len()).for_each(|at| self.0[at].store(words[at], Ordering::Relaxed));
        self.0[0].store(words[0] | stamp << STAMP_SHIFT, Ordering::Release);
    }

    #[inline]
    fn bears(&self, stamp: u64) -> bool {
        self.0[0].load(Ordering::Acquire) >> STAMP_SHIFT == stamp
    }

    #[inline]
    fn read(&self) -> Words {
        let mut words = self.0.each_ref().map(|cell| cell.load(Ordering::Relaxed));
        words[0] &= (1 << STAMP_SHIFT) - 1;
        words
    }
}

/// On its own pair of cache lines, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Lone<T>(T);

/// What one rank writes, and the tray that it holds at first. It starts as zeroes.
#[derive(Default)]
#[repr(C)]
pub struct Side {
    queue: [Slot; DEPTH],
    tray: Lone<Slot>,
    /// How many slots of the other side's queue this rank has finished with.
    released: Lone<AtomicU64>,
    /// Odd while this rank sleeps, and different for each sleep.
    nap: Lone<AtomicU64>,
}

/// The two sides, as one rank sees them.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub ours: &'a Side,
    pub theirs: &'a Side,
}

impl<'a> Sides<'a> {
    #[inline]
    fn tray(self, tray: Tray) -> &'a Slot {
        &if tray == Tray::Ours { self.ours } else { self.theirs }.tray.0
    }
}

/// A tray, named for the side that held it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tray {
    Ours,
    Theirs,
}

/// How a frame travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Queue,
    Tray(Tray),
}

/// The frames so far in one direction.
#[derive(Clone, Copy, Default)]
struct Counts {
    queue: u64,
    trays: u64,
}

impl Counts {
    /// The stamps of the next frame, in the queue or in a tray. The high byte tells it from what was in
    /// that slot before, and the low byte keeps it behind the frames that went the other way.
    #[inline]
    fn stamps(self) -> (u64, u64) {
        let stamp = |same: u64, other: u64| ((same + 1) & 0xff) << 8 | other & 0xff;
        (stamp(self.queue, self.trays), stamp(self.trays, self.queue))
    }
}

/// One rank's private state.
#[derive(Default)]
pub struct Mailbox {
    posted: Counts,
    released: Counts,
    /// The peer's `released`, as last read. It is read only when room runs out, to spare a cache miss.
    peer_released: u64,
    nap: u64,
    /// The peer's last sleep that we ended.
    rung: u64,
}

impl Mailbox {
    /// How many slots of the queue were ever posted.
    pub fn queued(&self) -> u64 {
        self.posted.queue
    }

    /// Whether the peer has finished with the queue's first `count` slots, and with whatever they point to.
    #[inline]
    pub fn has_released(&mut self, sides: Sides<'_>, count: u64) -> bool {
        if self.peer_released < count {
            self.peer_released = sides.theirs.released.0.load(Ordering::Acquire);
        }
        self.peer_released >= count
    }

    /// Whether the queue has a free slot.
    #[inline]
    pub fn has_room(&mut self, sides: Sides<'_>) -> bool {
        self.has_released(sides, (self.posted.queue + 1).saturating_sub(DEPTH as u64))
    }

    /// The tray that we have held longest, if we hold any.
    #[inline]
    pub fn tray(&self) -> Option<Tray> {
        let next = if self.posted.trays.is_multiple_of(2) { Tray::Ours } else { Tray::Theirs };
        (self.posted.trays <= self.released.trays).then_some(next)
    }

    /// Publishes a frame: in the queue, which must have room, or in the [`tray`](Self::tray).
    #[inline]
    pub fn post(&mut self, sides: Sides<'_>, way: Way, words: Words) {
        let (in_queue, in_tray) = self.posted.stamps();
        match way {
            Way::Queue => {
                sides.ours.queue[self.posted.queue as usize % DEPTH].write(words, in_queue);
                self.posted.queue += 1;
            }
            Way::Tray(tray) => {
                sides.tray(tray).write(words, in_tray);
                self.posted.trays += 1;
            }
        }
    }

    /// The oldest frame not yet released.
    #[inline]
    pub fn peek(&self, sides: Sides<'_>) -> Option<(Way, Words)> {
        self.find(sides).map(|(way, slot)| (way, slot.read()))
    }

    #[inline]
    pub fn has_frame(&self, sides: Sides<'_>) -> bool {
        self.find(sides).is_some()
    }

    #[inline]
    fn find<'a>(&self, sides: Sides<'a>) -> Option<(Way, &'a Slot)> {
        let (in_queue, in_tray) = self.released.stamps();
        let tray = if self.released.trays.is_multiple_of(2) { Tray::Theirs } else { Tray::Ours };
        let slot = &sides.theirs.queue[self.released.queue as usize % DEPTH];
        if sides.tray(tray).bears(in_tray) {
            Some((Way::Tray(tray), sides.tray(tray)))
        } else {
            slot.bears(in_queue).then_some((Way::Queue, slot))
        }
    }

    /// Finishes with the frame that [`peek`](Self::peek) found. Its tray is now ours, or its slot is free.
    #[inline]
    pub fn release(&mut self, sides: Sides<'_>, way: Way) {
        if way == Way::Queue {
            self.released.queue += 1;
            sides.ours.released.0.store(self.released.queue, Ordering::Release);
        } else {
            self.released.trays += 1;
        }
    }

    /// Announces a sleep, then looks again. Returns whether the peer has posted (if `frame`) or has
    /// released more (if `room`); if not, it is sure to ring when it does.
    pub fn doze(&mut self, sides: Sides<'_>, frame: bool, room: bool) -> bool {
        self.nap = (self.nap + 1) | 1;
        sides.ours.nap.0.store(self.nap, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        frame && self.has_frame(sides) || room && self.has_released(sides, self.peer_released + 1)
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
