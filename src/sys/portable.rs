//! What any Unix offers. `linux.rs` documents each item.

use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixDatagram,
    },
    time::Duration,
};

use rustix::net::{RecvFlags, SendFlags};

pub const SEND: SendFlags = SendFlags::empty();
pub const RECEIVE_FDS: RecvFlags = RecvFlags::empty();

pub struct Bell {
    button: UnixDatagram,
    chime: UnixDatagram,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        let (button, chime) = UnixDatagram::pair()?;
        button.set_nonblocking(true)?;
        chime.set_nonblocking(true)?;
        Ok(Self { button, chime })
    }

    pub fn ring(&self) {
        let _ = self.button.send(&[0]);
    }

    pub fn clear(&self) {
        while self.chime.recv(&mut [0]).is_ok() {}
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.chime.as_fd()
    }
}

pub struct ForkGuard(u32);

impl ForkGuard {
    pub fn new() -> Self {
        Self(std::process::id())
    }

    pub fn in_child(&self) -> bool {
        self.0 != std::process::id()
    }
}

pub fn reserve(_mapping: &super::Mapping, _range: std::ops::Range<usize>) -> io::Result<()> {
    Ok(())
}

pub fn shared_file(_len: usize, _reserved: usize) -> io::Result<OwnedFd> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "the shared-memory transport needs Linux"))
}

pub fn network_id() -> String {
    String::new()
}

pub fn abstract_sockets() -> Vec<String> {
    Vec::new()
}

pub fn current_cpu() -> Option<usize> {
    None
}

pub fn move_to(_cpu: usize) {}

pub fn allowed_cpus() -> Option<Vec<usize>> {
    None
}

pub fn congestion_control(_socket: &socket2::Socket) -> Vec<u8> {
    Vec::new()
}

pub fn set_congestion_control(_socket: &socket2::Socket, _name: &[u8]) {}

/// Unknown here: keepalives and `RANKWISE_TIMEOUT` end the wait instead.
pub fn unanswered_for(_socket: BorrowedFd<'_>) -> Duration {
    Duration::ZERO
}

/// Unknown here, so links get one connection unless `RANKWISE_CONNECTIONS` says otherwise.
pub fn round_trip(_socket: BorrowedFd<'_>) -> Duration {
    Duration::ZERO
}

pub fn is_limited_by_send_buffer(_socket: BorrowedFd<'_>) -> bool {
    false
}

pub fn limit_unsent(_socket: BorrowedFd<'_>, _time: Duration) -> usize {
    64 << 20
}
