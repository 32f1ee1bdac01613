//! How frames pass between two ranks, a cache line each, and the protocol for sleeping on them.
//!
//! Each rank has a *queue* of slots that it alone writes. The two also share two *ping-pong* slots: whoever has
//! read one holds it, and sends its own next frame in it. Lines that were just read are already in the sender's
//! cache, whereas those of a queue must first be fetched back from the reader. So an exchange by ping-pong moves each
//! line once instead of twice. A rank that holds no ping-pong slot uses its queue.
//!
//! A link for messages also has a long *overflow* queue, used only while the short one is full. Each use starts
//! at its first slot, so its pages are touched only as far as a burst of messages reaches.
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
pub struct Slot([AtomicU64; 8]);

impl Slot {
    #[inline(always)]
    fn write(&self, words: Words, stamp: u64) {
        (1..words.len()).for_each(|at| self.0[at].store(words[at], Ordering::Relaxed));
        self.0[0].store(words[0] | stamp << STAMP_SHIFT, Ordering::Release);
    }

    #[inline]
    fn has_stamp(&self, stamp: u64) -> bool {
        self.0[0].load(Ordering::Acquire) >> STAMP_SHIFT == stamp
    }

    #[inline(always)]
    fn read(&self) -> Words {
        let mut words = [0; 8];
        (0..words.len()).for_each(|at| words[at] = self.0[at].load(Ordering::Relaxed));
        words[0] &= (1 << STAMP_SHIFT) - 1;
        words
    }
}

/// On its own pair of cache lines, since CPUs fetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Padded<T>(T);

/// What one rank writes, and the ping-pong slot that it holds at first. It starts as zeroes.
#[derive(Default)]
#[repr(C)]
pub struct Side {
    queue: [Slot; DEPTH],
    ping_pong: Padded<Slot>,
    /// How many slots of the other side's queues this rank has finished with.
    released: Padded<AtomicU64>,
    /// Odd while this rank sleeps, and different for each sleep.
    sleep: Padded<AtomicU64>,
}

/// The two sides, as one rank sees them.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub ours: &'a Side,
    pub theirs: &'a Side,
    /// Empty in a direction that has no overflow queue.
    pub our_overflow: &'a [Slot],
    pub their_overflow: &'a [Slot],
}

impl<'a> Sides<'a> {
    #[inline]
    fn ping_pong(self, ping_pong: PingPong) -> &'a Slot {
        &if ping_pong == PingPong::Ours { self.ours } else { self.theirs }.ping_pong.0
    }
}

/// A ping-pong slot, named for the side that held it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PingPong {
    Ours,
    Theirs,
}

/// How a frame travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Queue,
    Overflow,
    PingPong(PingPong),
}

/// The frames so far in one direction.
#[derive(Clone, Copy, Default)]
struct Counts {
    queue: u64,
    ping_pongs: u64,
    /// In the queue and the overflow queue together.
    queued: u64,
    /// In the overflow queue since the last one in the queue.
    overflow: usize,
}

impl Counts {
    #[inline]
    fn count(&mut self, way: Way) {
        match way {
            Way::PingPong(_) => self.ping_pongs += 1,
            Way::Queue => (self.queue, self.queued, self.overflow) = (self.queue + 1, self.queued + 1, 0),
            Way::Overflow => (self.queued, self.overflow) = (self.queued + 1, self.overflow + 1),
        }
    }

    /// The stamps of the next frame, in the queue or in a ping-pong slot. The high byte tells it from what was in
    /// that slot before, and the low byte keeps it behind the frames that went the other way.
    #[inline]
    fn stamps(self) -> (u64, u64) {
        let stamp = |same: u64, other: u64| ((same + 1) & 0xff) << 8 | other & 0xff;
        (stamp(self.queue, self.ping_pongs), stamp(self.ping_pongs, self.queue))
    }
}

/// One rank's private state.
#[derive(Default)]
pub struct Mailbox {
    posted: Counts,
    released: Counts,
    /// The peer's `released`, as last read. It is read only when room runs out, to spare a cache miss.
    peer_released: u64,
    /// The same, as of the last [`park`](Self::park) for room.
    parked_at: u64,
    sleep: u64,
    /// The peer's last sleep that we ended.
    rung: u64,
}

impl Mailbox {
    /// How many slots of either queue were ever posted.
    #[inline]
    pub fn queued(&self) -> u64 {
        self.posted.queued
    }

    /// Whether the peer has finished with the first `count` queued slots, and with whatever they point to.
    #[inline]
    pub fn has_released(&mut self, sides: Sides<'_>, count: u64) -> bool {
        if self.peer_released < count {
            self.peer_released = sides.theirs.released.0.load(Ordering::Acquire);
        }
        self.peer_released >= count
    }

    /// The queue that has a free slot. The short one is used again only when the overflow queue has been emptied.
    #[inline]
    pub fn room(&mut self, sides: Sides<'_>) -> Option<Way> {
        let depth = if self.posted.overflow == 0 { DEPTH } else { 1 };
        let mut has_fewer_than =
            |slots: usize| self.has_released(sides, (self.posted.queued + 1).saturating_sub(slots as u64));
        if has_fewer_than(depth) {
            Some(Way::Queue)
        } else {
            has_fewer_than(sides.our_overflow.len()).then_some(Way::Overflow)
        }
    }

    /// How many frames in a row have gone into the overflow queue.
    #[inline]
    pub fn overflowed(&self) -> usize {
        self.posted.overflow
    }

    /// The ping-pong slot that we have held longest, if we hold any and no frame in it could overtake the overflow queue.
    #[inline]
    pub fn ping_pong(&self) -> Option<PingPong> {
        let next = if self.posted.ping_pongs.is_multiple_of(2) { PingPong::Ours } else { PingPong::Theirs };
        (self.holds_ping_pong() && self.posted.overflow == 0).then_some(next)
    }

    #[inline]
    pub fn holds_ping_pong(&self) -> bool {
        self.posted.ping_pongs <= self.released.ping_pongs
    }

    /// Publishes a frame: where there is [`room`](Self::room), or in the [`ping_pong`](Self::ping_pong) slot.
    #[inline(always)]
    pub fn post(&mut self, sides: Sides<'_>, way: Way, words: Words) {
        let (in_queue, in_ping_pong) = self.posted.stamps();
        match way {
            Way::Queue => {
                sides.ours.queue[self.posted.queue as usize % DEPTH].write(words, in_queue);
            }
            Way::Overflow => {
                sides.our_overflow[self.posted.overflow % sides.our_overflow.len()].write(words, 1)
            }
            Way::PingPong(ping_pong) => {
                sides.ping_pong(ping_pong).write(words, in_ping_pong);
            }
        }
        self.posted.count(way);
    }

    /// The oldest frame not yet released.
    #[inline(always)]
    pub fn peek(&self, sides: Sides<'_>) -> Option<(Way, Words)> {
        self.find(sides).map(|(way, slot)| (way, slot.read()))
    }

    #[inline(always)]
    pub fn has_frame(&self, sides: Sides<'_>) -> bool {
        self.find(sides).is_some()
    }

    #[inline(always)]
    fn find<'a>(&self, sides: Sides<'a>) -> Option<(Way, &'a Slot)> {
        if let Some(found) = self.find_in_short_ways(sides) {
            return Some(found);
        }
        let slot = self.next_overflow(sides).filter(|slot| slot.has_stamp(1))?;
        // Once an overflow slot has been seen, so can all the frames before it.
        self.find_in_short_ways(sides).or(Some((Way::Overflow, slot)))
    }

    #[inline(always)]
    fn find_in_short_ways<'a>(&self, sides: Sides<'a>) -> Option<(Way, &'a Slot)> {
        let (in_queue, in_ping_pong) = self.released.stamps();
        let ping_pong =
            if self.released.ping_pongs.is_multiple_of(2) { PingPong::Theirs } else { PingPong::Ours };
        let slot = &sides.theirs.queue[self.released.queue as usize % DEPTH];
        if sides.ping_pong(ping_pong).has_stamp(in_ping_pong) {
            Some((Way::PingPong(ping_pong), sides.ping_pong(ping_pong)))
        } else {
            slot.has_stamp(in_queue).then_some((Way::Queue, slot))
        }
    }

    #[inline]
    fn next_overflow<'a>(&self, sides: Sides<'a>) -> Option<&'a Slot> {
        Some(&sides.their_overflow[self.released.overflow.checked_rem(sides.their_overflow.len())?])
    }

    /// Finishes with the frame that [`peek`](Self::peek) found. Its slot is now free, or ours if it is a ping-pong slot.
    #[inline(always)]
    pub fn release(&mut self, sides: Sides<'_>, way: Way) {
        if way == Way::Overflow
            && let Some(slot) = self.next_overflow(sides)
        {
            slot.0[0].store(0, Ordering::Relaxed);
        }
        self.released.count(way);
        if !matches!(way, Way::PingPong(_)) {
            sides.ours.released.0.store(self.released.queued, Ordering::Release);
        }
    }

    /// Announces a sleep, then looks again. Returns whether the peer has posted (if `frame`) or has
    /// released more since the last such look (if `room`); if not, it is sure to ring when it does.
    pub fn park(&mut self, sides: Sides<'_>, frame: bool, room: bool) -> bool {
        self.sleep = (self.sleep + 1) | 1;
        sides.ours.sleep.0.store(self.sleep, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        // `peer_released` is no baseline: it may have been read again since the caller was refused room.
        let has_more_room = room && self.has_released(sides, self.parked_at + 1);
        if has_more_room {
            self.parked_at = self.peer_released;
        }
        has_more_room || frame && self.has_frame(sides)
    }

    pub fn unpark(&mut self, sides: Sides<'_>) {
        self.sleep = (self.sleep + 1) & !1;
        sides.ours.sleep.0.store(self.sleep, Ordering::Relaxed);
    }

    /// Whether the peer's doorbell must ring for what we have posted or released. [`fence_before_ringing`] comes first.
    #[inline]
    pub fn must_ring(&mut self, sides: Sides<'_>) -> bool {
        let sleep = sides.theirs.sleep.0.load(Ordering::Relaxed);
        sleep % 2 == 1 && std::mem::replace(&mut self.rung, sleep) != sleep
    }
}

/// Orders our posts and releases before our look at who sleeps. One call serves any number of mailboxes.
#[inline]
pub fn fence_before_ringing() {
    fence(Ordering::SeqCst);
}
