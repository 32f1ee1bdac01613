//! Work that is left until the process exits.
#![allow(unsafe_code)]

use std::sync::OnceLock;

static HOOK: OnceLock<fn(i32)> = OnceLock::new();

/// Calls `hook` with the status when this process exits. Only glibc tells the status, so elsewhere it is always 0.
/// There is room for one hook: later calls do nothing.
pub(crate) fn at_exit(hook: fn(i32)) {
    if HOOK.set(hook).is_ok() {
        register();
    }
}

fn run_hook(status: i32) {
    if let Some(hook) = HOOK.get() {
        hook(status);
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu", not(rankwise_portable)))]
fn register() {
    use std::ffi::{c_int, c_void};

    unsafe extern "C" {
        fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        run_hook(status);
    }
    // SAFETY: the declaration is glibc's, and the function ignores its argument.
    unsafe { on_exit(exiting, std::ptr::null_mut()) };
}

#[cfg(not(all(target_os = "linux", target_env = "gnu", not(rankwise_portable))))]
fn register() {
    extern "C" fn exiting() {
        run_hook(0);
    }
    // SAFETY: the function takes no argument, and is safe to call at any time.
    unsafe { libc::atexit(exiting) };
}
