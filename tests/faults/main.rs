//! Jobs of real processes in which something goes wrong. Each must end in the exact result or the right error.

#![cfg(target_os = "linux")]

mod chaos;
#[path = "../common/mod.rs"]
pub mod common;
mod connections;
mod deadlocks;
mod delivery;
mod encryption;
mod faults;
mod harness;
mod mistakes;
mod resources;
mod scope;
mod sites;
mod soak;
mod started;
mod strangers;
mod waiting;
