//! A rank's side of the coordinator: heartbeats, opening links, reporting a stall and learning a verdict.
//!
//! A rank's state is one [`process::Process`], and a [`comm::Comm`] for each of its worlds. A control
//! thread runs the [`coordinator_client`] for as long as a world holds a [`handle::ProcessHandle`].

pub(crate) mod comm;
mod coordinator_client;
mod dialling;
pub(crate) mod handle;
pub(crate) mod inbox;
pub(crate) mod job_info;
mod joining;
pub(crate) mod process;
pub(crate) mod recovery;
mod routes;
pub(crate) mod snapshot;
pub(crate) mod watchdog;
