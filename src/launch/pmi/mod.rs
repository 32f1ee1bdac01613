//! A PMI-1 server, which is what a program that is linked with MPICH asks of its launcher.
//!
//! Each agent's [`server`] answers its own ranks. The supervisor's [`exchange`] counts ranks at a
//! barrier, and then hands every host what was put since the last, so a `get` never leaves its host.

pub(super) mod exchange;
#[cfg(fuzzing)]
pub(super) mod fuzz;
pub(super) mod messages;
pub(super) mod server;
