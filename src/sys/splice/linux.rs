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

/// What the pipe holds, if the user's limit on pipes permits.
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
        let blocked = BlockedSigpipe::begin();
        let sent = splice(&self.reader, None, socket, None, self.queued, SpliceFlags::NONBLOCK);
        self.queued -= sent.unwrap_or(0);
        if self.queued > 0 && sent != Err(Errno::AGAIN) {
            blocked.swallow();
        }
        Some(sent)
    }
}

/// Blocks SIGPIPE in this thread, since `splice` has no `MSG_NOSIGNAL`.
struct BlockedSigpipe {
    sigpipe: libc::sigset_t,
    before: libc::sigset_t,
}

impl BlockedSigpipe {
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

impl Drop for BlockedSigpipe {
    fn drop(&mut self) {
        // SAFETY: the call only reads the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, ptr::null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Read,
        net::{Shutdown, TcpListener, TcpStream},
        os::fd::AsFd,
    };

    use super::*;

    fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let far = listener.accept().unwrap().0;
        far.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        (near, far)
    }

    #[test]
    fn bytes_arrive_and_a_closed_socket_raises_no_signal() {
        let ((near, mut far), mut splicer) = (pair(), Splicer::new().unwrap());
        let (sent, mut received) = (Vec::from_iter((0..9000).map(|at| (at % 251) as u8)), [0; 9000]);
        assert_eq!(splicer.send(near.as_fd(), &sent), Some(Ok(9000)));
        far.read_exact(&mut received).unwrap();
        assert_eq!(sent, received);

        // A signal that is blocked stays pending, even though Rust programs ignore this one.
        let _blocked = BlockedSigpipe::begin();
        near.shutdown(Shutdown::Write).unwrap();
        assert_eq!(splicer.send(near.as_fd(), &sent), Some(Err(Errno::PIPE)));
        // SAFETY: the set is plain integers, and ours.
        let pending = unsafe {
            let mut pending = zeroed();
            libc::sigpending(&mut pending);
            libc::sigismember(&pending, libc::SIGPIPE)
        };
        assert_eq!(pending, 0);
    }
}
