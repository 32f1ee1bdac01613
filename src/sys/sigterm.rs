//! Noting SIGTERM instead of dying of it.
#![allow(unsafe_code)]

use std::{
    io,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

static IS_CAUGHT: Mutex<bool> = Mutex::new(false);
static HAS_COME: AtomicBool = AtomicBool::new(false);

/// Catches SIGTERM for the rest of this process's life. A handler that the program has installed still runs.
pub(crate) fn catch_sigterm() -> io::Result<()> {
    let mut is_caught = IS_CAUGHT.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    if !*is_caught {
        // SAFETY: the handler only stores to an atomic, which is safe in a signal handler and cannot panic.
        unsafe { signal_hook_registry::register(libc::SIGTERM, || HAS_COME.store(true, Ordering::Relaxed)) }?;
        *is_caught = true;
    }
    Ok(())
}

/// Whether SIGTERM has been caught.
pub(crate) fn has_had_sigterm() -> bool {
    HAS_COME.load(Ordering::Relaxed)
}
