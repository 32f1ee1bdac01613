//! The launcher's standard input, for a rank 0 that cannot simply inherit it.

use std::{
    io::{self, IsTerminal},
    sync::mpsc,
    thread,
    time::Duration,
};

use bytes::Bytes;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};

use super::protocol::CHUNK;
use crate::sys::{self, process};

/// No event tells a process that it has the terminal again.
const FOREGROUND_CHECK: Duration = Duration::from_millis(200);

/// Whether the input is our terminal, and belongs to another job for now.
pub(super) fn in_background() -> bool {
    let input = io::stdin();
    input.is_terminal()
        && rustix::termios::tcgetpgrp(input).is_ok_and(|owner| owner != rustix::process::getpgrp())
}

/// Hands the input to `send`, ending with an empty chunk. After each chunk it waits for an acknowledgement on
/// the returned channel.
pub(super) fn relay(send: impl Fn(Bytes) + Send + 'static) -> io::Result<mpsc::Sender<()>> {
    let (taken, acknowledgements) = mpsc::channel();
    let read = move || {
        process::block_signals();
        let (input, mut chunk) = (io::stdin(), vec![0; CHUNK]);
        loop {
            match rustix::io::read(&input, &mut chunk[..]) {
                Ok(read @ 1..) => {
                    send(Bytes::copy_from_slice(&chunk[..read]));
                    if acknowledgements.recv().is_err() {
                        return;
                    }
                }
                Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&input, PollFlags::IN)], None),
                Err(Errno::IO) if in_background() => thread::sleep(FOREGROUND_CHECK),
                Ok(_) | Err(_) => return send(Bytes::new()),
            }
        }
    };
    sys::spawn_thread("input", Box::new(read))?;
    Ok(taken)
}
