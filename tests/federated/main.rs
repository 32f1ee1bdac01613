//! The federated server and client, over real sockets, and against XGBoost itself.

mod calls;
mod command;
#[path = "../common/mod.rs"]
pub mod common;
mod failures;
mod harness;
mod tls;
mod xgboost;
