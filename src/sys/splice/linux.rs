//! Giving a socket references to the caller's pages, through a pipe, instead of copies of them.
//!
//! `MSG_ZEROCOPY` would need no pipe, but it does copy for a peer on the same host.

#![allow(unsafe_code)]

use std::{
    mem::zeroed,
    os::fd::{BorrowedFd, OwnedFd},
    ptr,
};

use rustix::{
    io::Errno,
    net::SendFlags,
    pipe::{IoSliceRaw, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, vmsplice},
};

/// The flag for a send that the next one continues.
pub const MORE: SendFlags = SendFlags::MORE;

/// What the pipe holds, if the user's allowance for pipes permits.
const CAPACITY: usize = 512 << 10;

pub struct Splicer {
    reader: OwnedFd,
    writer: OwnedFd,
    /// The bytes in the pipe.
    queued: usize,
}

impl Splicer {
    pub fn new() -> Option<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        fcntl_setpipe_size(&writer, CAPACITY).ok()?;
        Some(Self { reader, writer, queued: 0 })
    }

    /// Like `send`, but the peer gets what `bytes` hold when it reads them. Until all have gone, the next
    /// call must be for the rest. `None` if the system will not take these pages, which must then be copied.
    pub fn send(&mut self, socket: BorrowedFd<'_>, bytes: &[u8]) -> Option<Result<usize, Errno>> {
        if self.queued == 0 {
            // SAFETY: at a pipe's writing end the kernel only reads, and it holds the pages for as long as it does.
            self.queued =
                unsafe { vmsplice(&self.writer, &[IoSliceRaw::from_slice(bytes)], SpliceFlags::NONBLOCK) }
                    .ok()
                    .filter(|&taken| taken > 0)?;
        }
        let muffled = Muffled::begin();
        let sent = splice(&self.reader, None, socket, None, self.queued, SpliceFlags::NONBLOCK);
        self.queued -= sent.unwrap_or(0);
        if self.queued > 0 && sent != Err(Errno::AGAIN) {
            muffled.swallow();
        }
        Some(sent)
    }
}

/// Holds SIGPIPE back from this thread, since `splice` has no `MSG_NOSIGNAL`.
struct Muffled {
    sigpipe: libc::sigset_t,
    before: libc::sigset_t,
}

impl Muffled {
    fn begin() -> Self {
        // SAFETY: a set of signals is plain integers, and each call writes only to the set that it is given.
        unsafe {
            let (mut sigpipe, mut before) = (zeroed(), zeroed());
            libc::sigemptyset(&mut sigpipe);
            libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut before);
            Self { sigpipe, before }
        }
    }

    /// Discards the signal, if it has been raised.
    fn swallow(&self) {
        // SAFETY: the call only reads the set, and a timeout of zero.
        unsafe { libc::sigtimedwait(&self.sigpipe, ptr::null_mut(), &zeroed()) };
    }
}

impl Drop for Muffled {
    fn drop(&mut self) {
        // SAFETY: the call only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, ptr::null_mut()) };
    }
}
