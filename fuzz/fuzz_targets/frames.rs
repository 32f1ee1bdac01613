//! Damaged frames, in pieces, through a TCP link.

#![no_main]

/// The frames' lengths, the bits to flip, how much of the end is missing, and the pieces' lengths.
type Stream = (Vec<u16>, Vec<(u32, u8)>, u16, Vec<u16>);

libfuzzer_sys::fuzz_target!(|stream: Stream| {
    let (lens, damage, missing, pieces) = stream;
    rankwise::fuzz::frames(&lens, &damage, missing, &pieces);
});
