//! Who is in the job, and who is at fault when it fails.
//!
//! Every rank keeps one connection to the [`meeting`] point, from a thread of its own ([`member`]).
//! Each of its worlds has a [`seat`] there. A call that is stuck says so through its [`vigil`], and
//! the meeting point, which alone sees the whole job, answers with a verdict: a [`fault`].

pub(crate) mod call;
mod dialling;
pub(crate) mod fault;
#[cfg(fuzzing)]
pub mod fuzz;
pub(crate) mod host;
mod identity;
pub(crate) mod inbox;
mod joining;
mod launchers;
pub(crate) mod meeting;
pub(crate) mod member;
pub(crate) mod message;
pub(crate) mod roster;
pub(crate) mod seat;
mod session;
pub(crate) mod shared;
pub(crate) mod store;
pub(crate) mod tenancy;
pub(crate) mod vigil;
mod watch;
pub(crate) mod wire;

pub(crate) use launchers::is_rank;
