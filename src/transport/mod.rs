//! Moving frames between ranks, over TCP or shared memory, and waiting for them.
//!
//! Nothing on a link blocks. Each operation does what it can, says how far it got ([`Step`]) and is
//! called again with the same arguments until it is done.

pub(crate) mod copy;
pub(crate) mod frame;
pub(crate) mod links;
pub(crate) mod shm;
mod step;
pub(crate) mod tcp;
pub(crate) mod wait;

pub(crate) use step::{Break, Step, Want};
