//! A rank's side of the coordinator: heartbeats, opening links, reporting a stall and learning a verdict.
//!
//! A [`process`] keeps one connection to the coordinator, on its control thread. Each of its worlds has a [`comm`].

pub(crate) mod comm;
mod dialling;
pub(crate) mod inbox;
pub(crate) mod job_info;
mod joining;
pub(crate) mod process;
mod session;
pub(crate) mod shared;
pub(crate) mod watchdog;
