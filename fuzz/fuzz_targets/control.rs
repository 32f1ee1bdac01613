//! Control messages, through their decoder into the coordinator.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&first, rest)) = bytes.split_first() else { return };
    rankwise::fuzz::control(first % 2 == 0, first / 2 % 8, &rankwise::fuzz::events(rest));
});
