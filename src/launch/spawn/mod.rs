//! A job that a rank starts. Its supervisor runs on a thread of that rank's process, so it needs no
//! launcher above it, and the [guard](crate::sys::process::ProcessGuard) ends it if that process dies.

pub(super) mod child;
pub(super) mod plan;
pub(super) mod recorder;
