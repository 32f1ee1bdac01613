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

/// Replaces BBR. That stops all pacing only on a listener, or on a socket that has yet to connect.
pub(crate) fn defer(socket: &impl AsFd) {
    let socket = SockRef::from(socket);
    let algorithm = congestion_control(&socket);
    // Others stay. DCTCP, for one, must take part in TCP's handshake.
    if algorithm.starts_with(b"bbr") {
        DEFERRED.get_or_init(|| algorithm);
        set_congestion_control(&socket, UNPACED);
    }
}

/// For any connection. Within this host it leaves BBR, which helps somewhat even this late. Across hosts, [`defer`] is
/// undone, unless the route has named an algorithm.
pub(crate) fn settle(stream: &impl AsFd) {
    let socket = SockRef::from(stream);
    let ip = |addr: io::Result<SockAddr>| Some(addr.ok()?.as_socket()?.ip());
    if ip(socket.peer_addr()) == ip(socket.local_addr()) {
        defer(stream);
    } else if let Some(algorithm) = DEFERRED.get()
        && congestion_control(&socket) == UNPACED
    {
        set_congestion_control(&socket, algorithm);
    }
}
