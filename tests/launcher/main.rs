//! The launcher, with real processes. Other hosts are agents on this one, behind a stand-in for ssh.
#![cfg(all(feature = "cli", target_os = "linux"))]

#[path = "../common/churn.rs"]
mod churn;
#[path = "../common/mod.rs"]
pub mod common;
mod debugging;
mod elastic;
mod elastic_chaos;
mod endings;
mod environment;
mod growing;
mod harness;
mod hosts;
mod inherited;
mod live;
mod memory;
mod options;
mod output;
mod placement;
mod pmi;
mod programs;
mod recovery;
mod service;
mod service_limits;
mod spawn;
mod state;
mod steps;
mod store;
mod terminal;
