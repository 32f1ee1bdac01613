//! Decides when ranks start, when they are stopped, and with what status the job ends.
//!
//! [`attempts`] is the loop. It hands what arrives to [`events`] and [`stopping`], which change the [`state`].
//! In an elastic job, [`nodes`] takes in hosts and [`newcomers`] starts ranks while it runs.

pub(super) mod attempts;
mod events;
mod newcomers;
mod nodes;
mod state;
mod stopping;
