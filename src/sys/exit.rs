//! Work that is left until the process exits.
#![allow(unsafe_code)]

use std::sync::OnceLock;

static HOOK: OnceLock<fn()> = OnceLock::new();

/// Runs `hook` if this process exits with status 0. Only glibc tells the status, so elsewhere it runs at any exit.
/// There is room for one hook: later calls do nothing.
pub(crate) fn on_successful_exit(hook: fn()) {
    if HOOK.set(hook).is_ok() {
        register();
    }
}

extern "C" fn run_hook() {
    if let Some(hook) = HOOK.get() {
        hook();
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu", not(rankwise_portable)))]
fn register() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        if status == 0 {
            run_hook();
        }
    }
    // SAFETY: the declaration is glibc's, and the function ignores its argument.
    unsafe { on_exit(exiting, std::ptr::null_mut()) };
}

#[cfg(not(all(target_os = "linux", target_env = "gnu", not(rankwise_portable))))]
fn register() {
    // SAFETY: the function takes no argument, and is safe to call at any time.
    unsafe { libc::atexit(run_hook) };
}
