//! Here every send is a copy. `linux.rs` documents each item.

use std::os::fd::BorrowedFd;

use rustix::{io::Errno, net::SendFlags};

pub const MORE: SendFlags = SendFlags::empty();

pub enum Splicer {}

impl Splicer {
    pub fn new() -> Option<Self> {
        None
    }

    pub fn send(&mut self, _socket: BorrowedFd<'_>, _bytes: &[u8]) -> Option<Result<usize, Errno>> {
        match *self {}
    }
}
