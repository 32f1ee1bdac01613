//! Lending a descriptor to tokio for a while.

#![allow(unsafe_code)]

use std::{io, os::fd::BorrowedFd};

use tokio::io::{Interest, unix::AsyncFd};

/// Registers `fd` with the current runtime until the result is dropped.
pub(crate) fn watch(fd: BorrowedFd<'_>, interest: Interest) -> io::Result<AsyncFd<BorrowedFd<'_>>> {
    // SAFETY: the borrow keeps the descriptor open for as long as the `AsyncFd` exists.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
