//! The job's key-value store.
//!
//! Its *origin* is at the coordinator. Each host's agent and each rank has a *cache*, which asks the
//! next one up for what it lacks, once. A key is put only once, so no copy is ever stale. All are the
//! same [`machine`], each behind a [`Store`], and [`link`]s join them.

mod failure;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod handle;
pub(crate) mod link;
mod machine;
mod protocol;
#[cfg(test)]
mod tests;

pub(crate) use failure::{Failure, put_action};
pub(crate) use handle::{Requests, Store};
pub(crate) use protocol::{Arrival, Name, Operation, Pairs, Reply, Request, only_value};
