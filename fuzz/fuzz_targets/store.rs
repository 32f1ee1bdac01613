//! Requests, replies and ticks, into the store's origin and a cache of it.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rankwise::fuzz::store(&rankwise::fuzz::events(bytes)));
