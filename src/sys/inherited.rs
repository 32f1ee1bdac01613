//! What this process has from those that started it.
#![allow(unsafe_code)]

use std::{
    fs, io,
    os::{
        fd::{FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
};

use rustix::net::{SocketType, sockopt::socket_type};

/// A copy of the stream socket that was left open for us as descriptor `number`.
pub(crate) fn inherited_socket(number: RawFd) -> io::Result<UnixStream> {
    // SAFETY: the call touches no memory, and fails if the descriptor is not open.
    let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) };
    if copy < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the copy is new, so nothing else owns it.
    let copy = unsafe { OwnedFd::from_raw_fd(copy) };
    match socket_type(&copy)? {
        SocketType::STREAM => Ok(copy.into()),
        _ => Err(io::Error::other("it is not a stream")),
    }
}

/// A process above this one.
pub(crate) struct Ancestor {
    /// Its command line, or what it has put in its place.
    pub title: String,
    /// The environment that it began with, as `NAME=value` ended by zero bytes, unless that is hidden.
    pub environment: Option<Vec<u8>>,
}

/// Our parent, its parent and so on, as far as the system shows them, which without `/proc` is nowhere.
pub(crate) fn ancestors() -> impl Iterator<Item = Ancestor> {
    let parent = |pid: &u32| {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The program's name comes first, in brackets, and may hold anything.
        String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent).map_while(|pid| {
        let title = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).ok()?).into_owned();
        Some(Ancestor { title, environment: fs::read(format!("/proc/{pid}/environ")).ok() })
    })
}

/// The paths of this process's control groups, one on each line, if the system has such.
pub(crate) fn control_groups() -> String {
    fs::read_to_string("/proc/self/cgroup").unwrap_or_default()
}
