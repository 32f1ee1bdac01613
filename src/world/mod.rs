//! The public calls.

mod abort;
mod admission;
mod agreement;
mod arguments;
pub mod blocking;
mod blocks;
mod buckets;
mod collectives;
mod elastic;
mod gathered;
mod groups;
mod job;
mod lifecycle;
mod lists;
mod many;
mod messages;
mod reduce;
mod scan;
mod scope;
mod spawn;
mod started;
mod started_forms;
mod state;
mod steps;
mod store;
#[cfg(test)]
mod tests;
mod values;

pub use self::{
    abort::AbortHandle,
    buckets::{Buckets, TensorId},
    gathered::Gathered,
    lifecycle::World,
    scope::Scope,
    steps::StepStart,
};
