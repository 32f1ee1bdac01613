//! Authenticated connections: sockets, the handshake, accepting, dialling, and the [`Connection`] that
//! carries everything but the data links between ranks.

pub(crate) mod acceptor;
pub(crate) mod codec;
pub(crate) mod connection;
pub(crate) mod handshake;
pub(crate) mod heartbeat;
pub(crate) mod interfaces;
pub(crate) mod retry;
pub(crate) mod socket;
pub(crate) mod spare;

pub(crate) use connection::Connection;
