//! Frames through shared memory.
//!
//! Each link has a [`mailbox`] for headers and payloads of up to 32 bytes. A larger payload for one peer
//! goes in one of that link's ping-pong buffers. If the sender holds none, or has several peers for the payload, it
//! goes into the sender's [`ring`], which all its neighbours map. Either way it is read or reduced from
//! there. The link's Unix socket is the doorbell, and its closing tells of the peer's end.

use std::sync::atomic;

pub(crate) mod attach;
mod layout;
mod link;
pub(crate) mod mailbox;
pub(crate) mod memory;
pub(crate) mod ring;
mod write_mode;

use layout::DEPTH;
pub(crate) use layout::{ALIGN, INLINE, Layout, OVERFLOW, RING};
pub(crate) use link::ShmLink;
