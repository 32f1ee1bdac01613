//! Finds this process's rank and its job's coordinator, under any launcher.
//!
//! Another launcher gives the rank and the size in variables of its own. Rank 0 then hosts the coordinator, and
//! where the launcher can carry a message, the [`exchange`] takes its address and the secret to the other ranks.

mod ancestry;
mod attempt;
pub(crate) mod caller_store;
mod detect;
mod exchange;
pub(crate) mod identity;
mod launcher;
pub(crate) mod meeting;
mod nesting;
mod pmi;
#[cfg(test)]
mod tests;
mod torch_store;
mod variables;

pub(crate) use attempt::{agree_on_attempt, attempt};
pub(crate) use detect::Role;
pub(crate) use variables::{TORCH_MARKER, inherited_torch_store};
