//! loom runs the shared-memory mailbox, as it stands, through the interleavings and stale reads that
//! its orderings allow.

use loom::{
    cell::UnsafeCell,
    sync::{Arc, Condvar, Mutex, atomic},
    thread,
};
use mailbox::{Mailbox, PingPong, Side, Sides, Slot, Way, Words};

#[expect(clippy::modulo_one)]
#[path = "../../src/transport/shm/mailbox.rs"]
mod mailbox;

/// One slot, so that the second frame reuses it.
const DEPTH: usize = 1;

#[derive(Default)]
struct Memory {
    sides: [Side; 2],
    /// Side 0's overflow queue, if the model has one.
    overflow: Vec<Slot>,
    overflow_payloads: [UnsafeCell<u64>; 2],
    bells: [(Mutex<bool>, Condvar); 2],
    /// Payloads: plain memory, on which loom reports any race.
    rings: [UnsafeCell<u64>; 2],
    ping_pongs: [UnsafeCell<u64>; 2],
}

/// One rank, which uses its mailbox as a link does.
struct End {
    memory: Arc<Memory>,
    side: usize,
    mailbox: Mailbox,
}

impl End {
    fn with<T>(&mut self, step: impl FnOnce(&mut Mailbox, Sides<'_>) -> T) -> T {
        let sides = &self.memory.sides;
        let [our_overflow, their_overflow] =
            [0, 1].map(|side| if side == self.side { &self.memory.overflow[..] } else { &[] });
        step(
            &mut self.mailbox,
            Sides { ours: &sides[self.side], theirs: &sides[1 - self.side], our_overflow, their_overflow },
        )
    }

    fn flush(&mut self) {
        mailbox::fence_before_ringing();
        if self.with(Mailbox::must_ring) {
            let (rung, bell) = &self.memory.bells[1 - self.side];
            *rung.lock().unwrap() = true;
            bell.notify_one();
        }
    }

    /// A wake-up that is lost leaves it here, which loom reports as a deadlock.
    fn sleep(&mut self, frame: bool, room: bool) {
        if !self.with(|mailbox, sides| mailbox.park(sides, frame, room)) {
            let (rung, bell) = &self.memory.bells[self.side];
            let mut rung = rung.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = bell.wait(rung).unwrap();
            }
        }
        self.with(Mailbox::unpark);
    }

    /// Posts in a ping-pong slot if `by_ping_pong` and it holds one.
    fn try_post(&mut self, number: u64, by_ping_pong: bool) -> bool {
        let way = self.mailbox.ping_pong().filter(|_| by_ping_pong).map(Way::PingPong);
        let way = way.or_else(|| self.with(Mailbox::room));
        if let Some(way) = way {
            // SAFETY: loom fails the model if this races.
            self.payload(way, self.side, number).with_mut(|payload| unsafe { *payload = number });
            self.with(|mailbox, sides| mailbox.post(sides, way, frame(number)));
        }
        way.is_some()
    }

    fn try_take(&mut self, number: u64) -> bool {
        let Some((way, words)) = self.with(|mailbox, sides| mailbox.peek(sides)) else { return false };
        assert_eq!(words, frame(number));
        // SAFETY: as above.
        assert_eq!(self.payload(way, 1 - self.side, number).with(|payload| unsafe { *payload }), number);
        self.with(|mailbox, sides| mailbox.release(sides, way));
        true
    }

    fn payload(&self, way: Way, sender: usize, number: u64) -> &UnsafeCell<u64> {
        match way {
            Way::Overflow => &self.memory.overflow_payloads[number as usize % 2],
            Way::Queue => &self.memory.rings[sender],
            Way::PingPong(ping_pong) => {
                &self.memory.ping_pongs[self.side ^ usize::from(ping_pong == PingPong::Theirs)]
            }
        }
    }

    fn send(&mut self, number: u64, by_ping_pong: bool) {
        while !self.try_post(number, by_ping_pong) {
            self.sleep(false, true);
        }
        self.flush();
    }

    fn receive(&mut self, number: u64) {
        while !self.try_take(number) {
            self.sleep(true, false);
        }
        self.flush();
    }
}

/// Never sleeps, so no fence hides a weak ordering.
fn spin(mut done: impl FnMut() -> bool) {
    while !done() {
        thread::yield_now();
    }
}

fn frame(number: u64) -> Words {
    std::array::from_fn(|at| number * 100 + at as u64)
}

/// With no bound on `preemptions`, the search is exhaustive.
fn model(preemptions: Option<usize>, one: fn(End), other: fn(End)) {
    model_with_overflow(0, preemptions, one, other);
}

fn model_with_overflow(slots: usize, preemptions: Option<usize>, one: fn(End), other: fn(End)) {
    let mut search = loom::model::Builder::new();
    search.preemption_bound = search.preemption_bound.or(preemptions);
    search.check(move || {
        let memory =
            Arc::new(Memory { overflow: (0..slots).map(|_| Slot::default()).collect(), ..Memory::default() });
        let [first, second] =
            [0, 1].map(|side| End { memory: memory.clone(), side, mailbox: Mailbox::default() });
        let thread = thread::spawn(move || other(second));
        one(first);
        thread.join().unwrap();
    });
}

#[test]
fn slot_and_payload_are_whole_when_seen_and_reused_only_when_released() {
    model(
        None,
        |mut end| {
            (1..=2).for_each(|number| spin(|| end.try_post(number, false)));
            assert_eq!(end.mailbox.queued(), 2);
        },
        |mut end| (1..=2).for_each(|number| spin(|| end.try_take(number))),
    );
}

#[test]
fn ping_pong_slot_is_written_only_by_the_rank_that_holds_it() {
    fn exchange(mut end: End) {
        for round in 0..3 {
            assert!(end.try_post(10 * round + end.side as u64, true));
            spin(|| end.try_take(10 * round + 1 - end.side as u64));
        }
        assert_eq!(end.mailbox.queued(), 0);
    }
    model(Some(2), exchange, exchange);
}

#[test]
fn frames_keep_their_order_whichever_way_they_go() {
    let take = |mut end: End| (1..=2).for_each(|number| spin(|| end.try_take(number)));
    model(None, |mut end| assert!(end.try_post(1, true) && end.try_post(2, false)), take);
    model(None, |mut end| assert!(end.try_post(1, false) && end.try_post(2, true)), take);
}

#[test]
fn frames_keep_their_order_into_the_overflow_queue_and_out_of_it() {
    model_with_overflow(
        2,
        Some(3),
        |mut end| {
            assert!(end.try_post(1, false) && end.try_post(2, false));
            assert!(end.mailbox.overflowed() <= 1);
            (3..=5).for_each(|number| spin(|| end.try_post(number, number == 5)));
        },
        |mut end| (1..=5).for_each(|number| spin(|| end.try_take(number))),
    );
}

#[test]
fn reader_that_sleeps_is_woken_by_a_post() {
    model(None, |mut end| end.send(1, false), |mut end| end.receive(1));
    model(None, |mut end| end.send(1, true), |mut end| end.receive(1));
}

#[test]
fn writer_and_reader_wake_each_other_through_several_sleeps() {
    model(
        Some(3),
        |mut end| (1..=2).for_each(|number| end.send(number, false)),
        |mut end| (1..=2).for_each(|number| end.receive(number)),
    );
}

#[test]
fn ranks_that_exchange_frames_never_both_sleep() {
    fn exchange(mut end: End) {
        end.send(1, true);
        end.receive(1);
    }
    model(None, exchange, exchange);
}
