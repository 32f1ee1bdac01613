//! A stranger's bytes, to both ends of the handshake.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rankwise::fuzz::handshake(bytes));
