//! The one way to wait: spin, then give the core away between looks, then sleep on sockets.

use std::{
    future::{Future, poll_fn},
    io,
    os::fd::BorrowedFd,
    pin::pin,
    task::Poll,
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::{io::Interest, runtime::Handle};

use super::Want;

/// Looks before the clock is first read. They cover a peer that is a cache miss away.
const QUICK_LOOKS: u32 = 128;
/// How long a rank with a core of its own keeps it.
const KEEP_CORE: Duration = Duration::from_micros(30);
/// How long a rank looks before it sleeps. It covers the usual skew between ranks in a training step.
/// It holds in the background too, where each look yields to the caller: with 200 µs there, overlapping on
/// busy cores cost up to 20% in `benches/overlap.rs`.
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// How long an async caller's runtime goes without a turn.
const TURN: Duration = Duration::from_micros(100);

/// What a stuck caller should do before it looks again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pause {
    /// Nothing more.
    Over,
    /// Give the async runtime a turn.
    Turn,
    Sleep,
}

/// Who is waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// A task, for which a sleep is a pending future.
    Async,
    /// The caller's thread.
    Blocking,
    /// A thread of ours, while the caller may be computing.
    Background,
}

pub(crate) struct Waiter {
    pub mode: Mode,
    /// Ranks outnumber cores, so the peer that we wait for probably needs ours.
    crowded: bool,
    looks: u32,
    since: Option<Instant>,
    awake: Duration,
    last_turn: Duration,
}

impl Waiter {
    pub fn new(crowded: bool) -> Self {
        Self {
            mode: Mode::Async,
            crowded,
            looks: 0,
            since: None,
            awake: Duration::ZERO,
            last_turn: Duration::ZERO,
        }
    }

    /// Something moved: the next wait starts afresh.
    #[inline]
    pub fn reset(&mut self) {
        self.looks = 0;
        self.since = None;
    }

    /// Counts a look in vain, and returns whether to look again at once.
    #[inline]
    pub fn is_fresh(&mut self) -> bool {
        self.looks = self.looks.saturating_add(1);
        self.looks <= QUICK_LOOKS && !self.crowded
    }

    /// Lets a moment pass. Peers that sleep on something we have done must be woken first.
    pub fn pause(&mut self) -> Pause {
        let now = Instant::now();
        if self.since.is_none() {
            self.last_turn = Duration::ZERO;
        }
        self.awake = now - *self.since.get_or_insert(now);
        if self.awake >= STAY_AWAKE {
            Pause::Sleep
        } else if self.mode == Mode::Async && self.awake >= self.last_turn + TURN {
            self.last_turn = self.awake;
            Pause::Turn
        } else {
            if self.crowded || self.awake >= KEEP_CORE {
                thread::yield_now()
            } else {
                std::hint::spin_loop()
            }
            Pause::Over
        }
    }

    /// Sleeps until one of `sockets`, which are distinct, is ready, or for at most `limit`. It may end early.
    pub async fn sleep(
        &self,
        sockets: &[(BorrowedFd<'_>, Want)],
        limit: Duration,
        runtime: &Handle,
    ) -> io::Result<()> {
        if self.mode != Mode::Async {
            sleep_in_poll(sockets, limit)
        } else {
            sleep_in(runtime, sockets, limit).await
        }
    }
}

fn sleep_in_poll(sockets: &[(BorrowedFd<'_>, Want)], limit: Duration) -> io::Result<()> {
    let entry = |&(socket, want): &(_, Want)| {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, want.frame);
        flags.set(PollFlags::OUT, want.room);
        PollFd::from_borrowed_fd(socket, flags)
    };
    let mut entries: Vec<PollFd<'_>> = sockets.iter().map(entry).collect();
    match rustix::event::poll(&mut entries, Timespec::try_from(limit).ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Registers the sockets with our own runtime, so that the caller's needs no I/O driver, and for this
/// sleep only, since a registered socket wakes that runtime's thread on every packet.
async fn sleep_in(runtime: &Handle, sockets: &[(BorrowedFd<'_>, Want)], limit: Duration) -> io::Result<()> {
    let register = |&(socket, want): &(_, Want)| {
        let interest = match (want.frame, want.room) {
            (true, true) => Interest::READABLE | Interest::WRITABLE,
            (false, true) => Interest::WRITABLE,
            (_, false) => Interest::READABLE,
        };
        crate::sys::watch(socket, interest).map(|socket| (socket, want))
    };
    let (registered, alarm) = {
        let _context = runtime.enter();
        (sockets.iter().map(register).collect::<io::Result<Vec<_>>>()?, tokio::time::sleep(limit))
    };
    let mut alarm = pin!(alarm);
    let any_ready = poll_fn(|cx| {
        let ready = registered.iter().any(|(socket, want)| {
            want.frame && socket.poll_read_ready(cx).is_ready()
                || want.room && socket.poll_write_ready(cx).is_ready()
        });
        if ready { Poll::Ready(()) } else { alarm.as_mut().poll(cx) }
    });
    tokio::task::unconstrained(any_ready).await;
    Ok(())
}

/// Lets the caller's runtime, whichever it is, run its other tasks.
pub(crate) async fn give_turn() {
    tokio::task::yield_now().await;
}
