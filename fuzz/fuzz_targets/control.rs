//! Control messages, through their decoder into the coordinator.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&first, mut rest)) = bytes.split_first() else { return };
    let events = Vec::from_iter(std::iter::from_fn(|| {
        let (&what, &len) = (rest.split_off_first()?, rest.split_off_first()?);
        Some((what, rest.split_off(..rest.len().min(len.into()))?))
    }));
    rankwise::fuzz::control(first % 2 == 0, first / 2 % 8, &events);
});
