//! What an operation on a link returns.

use std::io;

use super::frame::Header;
use crate::net::record::Damage;

/// How far an operation on a link got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    Stuck,
    Moved,
    Done,
}

/// Why an operation on a link can never finish.
#[derive(Debug)]
pub(crate) enum LinkError {
    /// The peer sent another frame than the one expected: it is in a different call, or said goodbye.
    Unexpected(Header),
    /// The link is gone.
    Closed(io::Error),
    /// An encrypted record is not the one that the peer sent. Only the link can be at fault.
    Damaged,
    /// The system has no memory for this rank's payload.
    NoMemory(io::Error),
}

impl LinkError {
    /// Whether something that the peer has sent is known to be lost.
    pub fn has_lost_data(&self) -> bool {
        matches!(self, Self::Damaged) || matches!(self, Self::Closed(cause) if Damage::of(cause).is_some())
    }

    pub(super) fn hung_up() -> Self {
        Self::Closed(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer hung up"))
    }
}

/// What a stuck operation needs from its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Want {
    /// A frame to read.
    Frame,
    /// Room to write.
    Room,
}
