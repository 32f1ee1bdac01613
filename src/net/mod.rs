//! Authenticated connections: sockets, the handshake, encryption, accepting, dialling, and the [`Connection`] that
//! carries everything but the data links between ranks.

pub(crate) mod acceptor;
pub(crate) mod codec;
pub(crate) mod connection;
mod encrypted;
pub(crate) mod handshake;
pub(crate) mod heartbeat;
pub(crate) mod interfaces;
pub(crate) mod noise;
pub(crate) mod pacing;
pub(crate) mod policy;
mod purpose;
pub(crate) mod record;
pub(crate) mod retry;
pub(crate) mod socket;
pub(crate) mod spare;

pub(crate) use connection::Connection;
