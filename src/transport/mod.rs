//! Moving frames between ranks, over TCP or shared memory, and waiting for them.
//!
//! Nothing on a link blocks. Each operation does what it can, says how far it got ([`Step`]) and is
//! called again with the same arguments until it is done.

use std::io;

pub(crate) mod door;
pub(crate) mod frame;
pub(crate) mod handshake;
pub(crate) mod links;
pub(crate) mod net;
pub(crate) mod shm;
pub(crate) mod tcp;
pub(crate) mod wait;

/// How far an operation on a link got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Stuck,
    Moved,
    Done,
}

/// Why an operation on a link can never finish.
#[derive(Debug)]
pub(crate) enum Break {
    /// The peer sent another frame than the one expected: it is in a different call, or said goodbye.
    Unexpected(frame::Header),
    /// The link is gone.
    Closed(io::Error),
}

impl Break {
    fn hung_up() -> Self {
        Self::Closed(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer hung up"))
    }
}

/// What a stuck operation needs from its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Want {
    /// A frame to read.
    pub frame: bool,
    /// Room to write.
    pub room: bool,
}
