//! Keeping BBR off the links within a host. They meet no congestion, and its timers make a large call a fifth slower.
//!
//! Once BBR has run on a connection, Linux paces that whatever algorithm follows. So where BBR is the default, every
//! link begins with Reno, and one that turns out to leave the host then gets BBR.

use std::{io, os::fd::AsFd, sync::OnceLock};

use socket2::{SockAddr, SockRef};

use crate::sys::{congestion_control, set_congestion_control};

/// The one algorithm that every kernel has and every user may choose.
const UNPACED: &[u8] = b"reno";

/// The system's name for BBR, once that has been replaced.
static DEFERRED: OnceLock<Vec<u8>> = OnceLock::new();

/// For a listener, or a socket that has yet to connect.
pub(crate) fn defer(socket: &impl AsFd) {
    let socket = SockRef::from(socket);
    let algorithm = congestion_control(&socket);
    // Others stay. DCTCP, for one, must take part in TCP's handshake.
    if algorithm.starts_with(b"bbr") {
        DEFERRED.get_or_init(|| algorithm);
        set_congestion_control(&socket, UNPACED);
    }
}

/// Undoes [`defer`], unless the connection stays within this host or its route names an algorithm.
pub(crate) fn resume_across_hosts(stream: &impl AsFd) {
    let socket = SockRef::from(stream);
    let ip = |addr: io::Result<SockAddr>| Some(addr.ok()?.as_socket()?.ip());
    if let Some(algorithm) = DEFERRED.get()
        && ip(socket.peer_addr()) != ip(socket.local_addr())
        && congestion_control(&socket) == UNPACED
    {
        set_congestion_control(&socket, algorithm);
    }
}
