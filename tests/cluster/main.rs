//! Jobs across hosts, and under other launchers. Hosts are network namespaces with a real `sshd`.
//! All of it is second tier: `cargo test --test cluster -- --ignored`, as root.
#![cfg(all(feature = "cli", target_os = "linux"))]

#[path = "../common/churn.rs"]
mod churn;
mod churn_across_hosts;
#[path = "../common/mod.rs"]
pub mod common;
mod elastic;
mod endings;
mod harness;
mod mpich;
mod networks;
mod rank;
mod routes;
mod schedulers;
mod starting;
