//! Decides when ranks start, when they are stopped, and with what status the job ends.
//!
//! [`attempts`] is the loop. It hands what arrives to [`events`] and [`stopping`], which change the [`state`].

pub(super) mod attempts;
mod events;
mod state;
mod stopping;
