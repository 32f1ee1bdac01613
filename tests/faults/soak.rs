//! A long job neither grows nor leaks.

use crate::{
    chaos::schedule::{Call, Random},
    harness::{Setup, each, os, part, sleep_ms},
};

const CALLS: usize = 1_000_000;
const SAMPLES: usize = 100;

#[test]
#[ignore = "full tier: needs a million calls"]
fn million_mixed_calls_keep_memory_and_descriptors_flat() {
    let part = part(|me| {
        let (mut world, mut random) = (me.init()?, Random(1));
        for sample in 0..SAMPLES {
            for at in 0..CALLS / SAMPLES {
                Call::random(&mut random, 3, if at % 200 == 0 { 19 } else { 8 }).make(&mut world, at)?;
            }
            // A wait that is long enough to be reported.
            if sample % 3 == me.rank {
                sleep_ms(110);
            }
            me.say(
                &format!("sample-{sample}"),
                format_args!("{} {}", os::private_memory(), os::descriptors()),
            );
        }
        // No rank leaves before all have counted.
        world.barrier()?;
        world.close()
    });
    each(Setup::by_hand(), |setup| {
        // Above this, buffers go back to the system when freed, so that the allocator's caching does not count.
        let mut job = part.job(setup, 3).env("MALLOC_MMAP_THRESHOLD_", 32 << 10).start();
        for rank in 0..3 {
            let samples = Vec::from_iter((0..SAMPLES).map(|sample| {
                let text = job.heard(rank, &format!("sample-{sample}")).text;
                let (memory, descriptors) = text.split_once(' ').unwrap();
                (memory.parse::<usize>().unwrap(), descriptors.parse::<usize>().unwrap())
            }));
            let (warm, last) = (samples[SAMPLES / 10], samples[SAMPLES - 1]);
            println!("{setup:?}, rank {rank}: (KiB, descriptors) {warm:?} when warm, {last:?} at the end");
            // A leak of one byte a call would show.
            assert!(last.0 < warm.0 + 768);
            assert!(samples[SAMPLES / 10..].iter().all(|sample| sample.1 == warm.1));
        }
        job.succeeds();
    });
}
