//! Telling a forked child from its parent, with no system call.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use pyo3::{exceptions::PyRuntimeError, prelude::*};

static FORKS: AtomicU32 = AtomicU32::new(0);

pub fn watch() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only changes an atomic, and Python never unloads a module.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// The process that made something. A child has none of its threads, and must take none of its locks.
#[derive(Clone, Copy)]
pub struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        Self(FORKS.load(Relaxed))
    }

    pub fn check(self) -> PyResult<()> {
        if self.0 == FORKS.load(Relaxed) {
            return Ok(());
        }
        Err(PyRuntimeError::new_err("this group belongs to the parent process; a forked child cannot use it"))
    }
}
