//! The launcher's standard input, for a rank that cannot simply inherit it.

use std::{
    io::{self, IsTerminal},
    sync::mpsc::{self, TryRecvError},
    thread,
    time::Duration,
};

use bytes::Bytes;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

use super::protocol::CHUNK;
use crate::sys::{self, process};

/// No event tells a process that it has the terminal again.
const FOREGROUND_CHECK: Duration = Duration::from_millis(200);

/// How soon an idle relay sees that its attempt at the job is over.
const IDLE_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Whether the input is our terminal, and belongs to another job for now.
pub(super) fn in_background() -> bool {
    let input = io::stdin();
    input.is_terminal()
        && rustix::termios::tcgetpgrp(input).is_ok_and(|owner| owner != rustix::process::getpgrp())
}

/// Hands the input to `send`, ending with an empty chunk. After each chunk it waits for an acknowledgement on
/// the returned channel. Once that is dropped, it leaves the input to the next attempt.
pub(super) fn relay(send: impl Fn(Bytes) + Send + 'static) -> io::Result<mpsc::Sender<()>> {
    let (taken, acknowledgements) = mpsc::channel();
    let read = move || {
        process::block_signals();
        let (input, mut chunk) = (io::stdin(), vec![0; CHUNK]);
        loop {
            let ready = poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&IDLE_CHECK));
            if acknowledgements.try_recv() == Err(TryRecvError::Disconnected) {
                return;
            }
            if ready == Ok(0) {
                continue;
            }
            match rustix::io::read(&input, &mut chunk[..]) {
                Ok(read @ 1..) => {
                    send(Bytes::copy_from_slice(&chunk[..read]));
                    if acknowledgements.recv().is_err() {
                        return;
                    }
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(Errno::IO) if in_background() => thread::sleep(FOREGROUND_CHECK),
                Ok(_) | Err(_) => return send(Bytes::new()),
            }
        }
    };
    sys::spawn_thread("input", Box::new(read))?;
    Ok(taken)
}
