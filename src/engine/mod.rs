//! Carries out a world's requests: its collectives, sends and receives.
//!
//! One loop ([`driver`]) advances them all, and has one way to [`wait`]. It runs on the caller's thread during a call,
//! and otherwise, while started requests are left, on the world's [`progress`] thread. The world reaches it through a
//! [`Handle`].

mod callbacks;
mod collectives;
mod driver;
mod endpoint;
mod executor;
mod handle;
mod lists;
mod loans;
mod memory;
mod messages;
mod pending;
mod placement;
mod progress;
mod queue;
mod ready;
mod reviews;
mod stall;
mod state;
mod wait;
mod work;

pub(crate) use handle::Handle;
pub(crate) use lists::Lists;
pub(crate) use loans::Loans;
#[cfg(fuzzing)]
pub use messages::fuzz::messages as fuzz_messages;
pub(crate) use messages::{Envelope, Exchange, FromAny, Pattern, Typed};
pub use pending::Pending;
pub(crate) use queue::Started;
pub(crate) use wait::Mode;
pub(crate) use work::{Note, Work};
