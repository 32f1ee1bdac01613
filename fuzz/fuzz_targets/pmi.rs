//! A rank's lines, to the launcher's PMI server.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rankwise::fuzz::pmi(bytes));
