//! The coordinator admits ranks, counts their heartbeats, and decides who is at fault.
//!
//! It is a state machine with no I/O and no clock. The [`server`] feeds it events and ticks, and carries out its
//! [`Action`]s. Time is the sum of ticks, so a suspended job does not age.

mod admission;
mod collectives;
mod deadlock;
mod debugged;
mod events;
mod eviction;
mod group;
mod inquiry;
mod link_check;
mod membership;
mod messages;
mod observers;
mod presence;
pub(crate) mod protocol;
pub(crate) mod server;
mod snapshots;
mod stall;
mod state;
#[cfg(test)]
mod tests;
mod work;

pub(crate) use membership::NOT_ELASTIC;
pub(crate) use state::{Action, Coordinator, Notice, Rules};
