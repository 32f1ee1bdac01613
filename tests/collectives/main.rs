//! The results of every call, in real processes, on both transports.

mod agreement;
mod background;
mod blocks;
mod buckets;
#[path = "../command/mod.rs"]
mod command;
#[path = "../common/mod.rs"]
pub mod common;
mod datatypes;
mod everyone;
mod groups;
#[cfg(target_os = "linux")]
mod heap;
mod job;
mod kit;
mod lists;
mod messages;
mod model;
mod numbers;
mod pending;
mod receives;
mod scans;
mod scenarios;
mod scope;
mod send;
mod settings;
mod silent_peers;
mod state;
mod store_formed;
mod unattended;
mod values;
mod world;
