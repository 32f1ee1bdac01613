//! The federated server and client, over real sockets, and against XGBoost itself.

mod calls;
mod command;
mod failures;
mod harness;
mod tls;
mod xgboost;
