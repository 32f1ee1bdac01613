//! Moving frames between ranks, over TCP or shared memory.
//!
//! Nothing on a link blocks. Each operation does what it can, says how far it got ([`Progress`]) and is
//! called again with the same arguments until it is done.

pub(crate) mod backlog;
pub(crate) mod copy;
pub(crate) mod frame;
pub(crate) mod links;
mod progress;
pub(crate) mod shm;
pub(crate) mod stripes;
pub(crate) mod tcp;

pub(crate) use progress::{LinkError, Progress, Want};
