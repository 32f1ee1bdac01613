//! A peer's bytes, as the calls or the replies of a service.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rankwise::fuzz::service(bytes));
