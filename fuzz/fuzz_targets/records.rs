//! Damaged records, in pieces, through their reader.

#![no_main]

/// The lengths of the writes, the changes to the stream, and the lengths of the pieces and of the reads.
type Stream = (Vec<u16>, Vec<(u8, u16, u16)>, Vec<(u16, u16)>);

libfuzzer_sys::fuzz_target!(|stream: Stream| {
    let (lens, damage, reads) = stream;
    rankwise::fuzz::records(&lens, &damage, &reads);
});
