//! loom runs the shared-memory mailbox, as it stands, through the interleavings and stale reads that
//! its orderings allow.

use loom::{
    cell::UnsafeCell,
    sync::{Arc, Condvar, Mutex, atomic},
    thread,
};
use mailbox::{Mailbox, Side, Sides, Words};

#[expect(clippy::modulo_one)]
#[path = "../src/transport/shm/mailbox.rs"]
mod mailbox;

/// One slot, so that the second frame reuses it.
const DEPTH: usize = 1;

#[derive(Default)]
struct Memory {
    sides: [Side; 2],
    bells: [(Mutex<bool>, Condvar); 2],
    /// Stands for the ring: plain memory, on which loom reports any race.
    payload: UnsafeCell<u64>,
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
        step(&mut self.mailbox, Sides { ours: &sides[self.side], theirs: &sides[1 - self.side] })
    }

    fn flush(&mut self) {
        mailbox::settle();
        if self.with(Mailbox::must_ring) {
            let (rung, bell) = &self.memory.bells[1 - self.side];
            *rung.lock().unwrap() = true;
            bell.notify_one();
        }
    }

    /// A wake-up that is lost leaves it here, which loom reports as a deadlock.
    fn sleep(&mut self, frame: bool, room: bool) {
        if !self.with(|mailbox, sides| mailbox.doze(sides, frame, room)) {
            let (rung, bell) = &self.memory.bells[self.side];
            let mut rung = rung.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = bell.wait(rung).unwrap();
            }
        }
        self.with(Mailbox::wake);
    }

    fn send(&mut self, number: u64) {
        while !self.with(Mailbox::has_room) {
            self.sleep(false, true);
        }
        self.with(|mailbox, sides| mailbox.post(sides, frame(number)));
        self.flush();
    }

    fn receive(&mut self, number: u64) {
        loop {
            match self.with(|mailbox, sides| mailbox.peek(sides)) {
                Some(words) => break assert_eq!(words, frame(number)),
                None => self.sleep(true, false),
            }
        }
        self.with(Mailbox::release);
        self.flush();
    }
}

fn frame(number: u64) -> Words {
    std::array::from_fn(|at| number * 100 + at as u64)
}

/// With no bound on `preemptions`, the search is exhaustive.
fn model(preemptions: Option<usize>, one: fn(End), other: fn(End)) {
    let mut search = loom::model::Builder::new();
    search.preemption_bound = search.preemption_bound.or(preemptions);
    search.check(move || {
        let memory = Arc::new(Memory::default());
        let [first, second] =
            [0, 1].map(|side| End { memory: memory.clone(), side, mailbox: Mailbox::default() });
        let thread = thread::spawn(move || other(second));
        one(first);
        thread.join().unwrap();
    });
}

/// Neither side sleeps, so no fence hides a weak ordering.
#[test]
fn slot_and_payload_are_whole_when_seen_and_reused_only_when_released() {
    model(
        None,
        |mut end| {
            for number in 1..=2 {
                while !end.with(Mailbox::has_room) {
                    thread::yield_now();
                }
                // SAFETY: loom fails the model if this races.
                end.memory.payload.with_mut(|payload| unsafe { *payload = number });
                end.with(|mailbox, sides| mailbox.post(sides, frame(number)));
                assert_eq!(end.mailbox.posted(), number);
            }
        },
        |mut end| {
            for number in 1..=2 {
                loop {
                    match end.with(|mailbox, sides| mailbox.peek(sides)) {
                        Some(words) => break assert_eq!(words, frame(number)),
                        None => thread::yield_now(),
                    }
                }
                // SAFETY: as above.
                assert_eq!(end.memory.payload.with(|payload| unsafe { *payload }), number);
                end.with(Mailbox::release);
            }
        },
    );
}

#[test]
fn reader_that_sleeps_is_woken_by_a_post() {
    model(None, |mut end| end.send(1), |mut end| end.receive(1));
}

#[test]
fn writer_and_reader_wake_each_other_through_several_sleeps() {
    model(
        Some(3),
        |mut end| (1..=2).for_each(|n| end.send(n)),
        |mut end| (1..=2).for_each(|n| end.receive(n)),
    );
}

#[test]
fn ranks_that_exchange_frames_never_both_sleep() {
    fn exchange(mut end: End) {
        end.send(1);
        end.receive(1);
    }
    model(None, exchange, exchange);
}
