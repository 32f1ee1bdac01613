//! Collective algorithms. They do no I/O, and know no transport.
//!
//! An algorithm is a pure function from a step's number to what one rank sends, receives and combines in that
//! [`step`]. The [`selector`] chooses one for each [`Collective`], and returns it as a [`plan`].

mod adapted;
mod alltoall;
mod broadcast;
mod bruck;
mod chain;
mod collective;
mod direct;
mod direct_scan;
mod doubling_scan;
mod hierarchical;
mod hosts;
mod multicast;
mod piggyback;
pub(crate) mod plan;
mod radix;
mod reduce_scatter;
mod ring;
mod route;
mod scatter_allgather;
pub(crate) mod selector;
mod signature_exchange;
pub(crate) mod step;
mod subtrees;
#[cfg(test)]
pub(crate) mod tests;
mod tree;
pub(crate) mod tuning;

pub(crate) use collective::{Blocks, Collective, Widths};
