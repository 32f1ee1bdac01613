//! Any Unix: process groups alone, so a descendant that leaves its rank's group is not found.

use std::io;

use rustix::process::{Pid, setsid};

pub(super) fn leave_terminal() -> io::Result<()> {
    Ok(setsid().map(drop)?)
}

pub(super) fn die_with(_parent: Pid) -> io::Result<()> {
    Ok(())
}

pub(crate) fn adopts_orphans() -> bool {
    false
}

pub(crate) fn reap_orphans() {}

pub(super) fn name_watcher() {}

/// Leaves the closing to the caller.
///
/// # Safety
/// Always safe here.
pub(super) unsafe fn close_from(_first: u32) -> bool {
    false
}

pub(super) fn kill_marked(_mark: &[u8]) {}

pub(crate) fn is_traced(_pid: u32) -> bool {
    false
}

/// The CPUs that a process may run on.
pub(crate) struct Cpus;

impl Cpus {
    pub fn new(_cpus: &[usize]) -> Self {
        Self
    }

    pub(super) fn bind(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

pub(crate) fn domains(_level: &str) -> io::Result<Vec<Vec<usize>>> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system cannot bind processes"))
}
