//! The public calls.

mod abort;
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
mod messages;
mod spawn;
mod started;
#[cfg(test)]
mod tests;
mod values;

pub use self::{abort::AbortHandle, buckets::Buckets, gathered::Gathered, lifecycle::World};
