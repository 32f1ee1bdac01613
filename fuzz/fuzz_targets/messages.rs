//! A peer's frames and a rank's own calls, into the matching of messages.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rankwise::fuzz::messages(bytes.as_chunks().0));
