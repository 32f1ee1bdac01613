//! Authenticated connections: sockets, the handshake, accepting, dialling, and the encoding of control messages.

pub(crate) mod acceptor;
pub(crate) mod codec;
pub(crate) mod handshake;
pub(crate) mod retry;
pub(crate) mod socket;
