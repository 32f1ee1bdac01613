//! Point-to-point messages.
//!
//! A message within the eager limit goes at once, and the receiver keeps it in its unexpected queue until a
//! receive asks for it. For any other the sender says *ready to send*, the matching receive answers *clear to send*,
//! and the data then goes straight into its buffer. *Credits* tell the sender what has been received.
//!
//! A send ends only when its last byte is in the link, and a link has room for the eager limit whatever the receiver
//! is doing. So no thread has to outlive a sender for its messages to arrive.
//!
//! Each direction has a link of its own, dialled by the sender, and answers travel on the opposite one.
//! So a sender's socket never holds unread bytes, and closing it cannot discard a message on its way.
//! Shared memory has no such risk, so there the higher rank switches to the lower one's link once both are open,
//! and an exchange uses that link's ping-pong buffers.

mod envelope;
#[cfg(fuzzing)]
pub(super) mod fuzz;
mod incoming;
mod outgoing;
mod peer;
mod peers;
mod request;
mod silence;
mod sites;
mod stall;

pub(crate) use envelope::{Envelope, Pattern};
pub(super) use peers::Messages;
pub(crate) use request::{Exchange, FromAny, RecvBuffer, SendBuffer, StartedMessage, Typed};
pub(super) use stall::Waiting;
