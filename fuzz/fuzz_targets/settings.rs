//! The `RANKWISE_*` variables, addresses among them.

#![no_main]

use std::{env, ffi::OsStr, os::unix::ffi::OsStrExt};

const NAMES: [&str; 8] = ["RANK", "SIZE", "ADDR", "TIMEOUT", "DEAD_AFTER", "TRANSPORT", "PORT_RANGE", "JOB"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut values = bytes.split(|&byte| byte == 0);
    for name in NAMES {
        let value = OsStr::from_bytes(values.next().unwrap_or_default());
        // SAFETY: no other thread uses the environment.
        unsafe { env::set_var(format!("RANKWISE_{name}"), value) };
    }
    rankwise::fuzz::settings();
});
