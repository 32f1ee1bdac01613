//! Large states, which follow a shrink without copies in memory.

use std::process;

use rankwise::blocking::World;
use serde::{Deserialize, Serialize, Serializer};

use crate::{
    elastic::{die, run_this_test},
    harness::{Sandbox, in_rank, status_field, this_test},
};

/// The most memory that this process has had, in MiB.
fn peak() -> usize {
    status_field(process::id(), "VmHWM").unwrap().trim_end_matches(" kB").parse::<usize>().unwrap() >> 10
}

/// A world in which rank 0 has died, and the others have noticed.
fn after_a_death() -> World {
    let mut world = World::init().unwrap();
    if world.barrier().is_ok() && world.rank() == 0 {
        die();
    }
    assert!(world.barrier().unwrap_err().is_recoverable());
    world
}

/// Bytes that differ by rank and by position, and are quick to make in a debug build.
fn bytes(rank: usize, len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter((0..251).map(|at| (at + rank) as u8)).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

#[test]
fn sync_state_copies_several_pieces_in_place() {
    const LEN: usize = (130 << 20) + 5;
    if in_rank() {
        let mut world = after_a_death();
        let (mut step, mut state) = (u64::from(world.rank() == 2), bytes(world.rank(), LEN));
        world.shrink().unwrap();
        let before = peak();
        world.sync_state(&mut step, &mut [&mut state]).unwrap();
        assert!(peak() < before + 16, "{} MiB, from {before}", peak());
        return assert!(step == 1 && state == bytes(2, LEN));
    }
    for transport in ["shm", "tcp"] {
        run_this_test(&format!("-n 4 --min-ranks 3 -x RANKWISE_TRANSPORT={transport}")).expect(0, &[]);
    }
}

#[test]
fn recover_does_not_touch_the_state_of_level_ranks() {
    #[derive(Deserialize)]
    struct Untouchable(usize);

    impl Serialize for Untouchable {
        fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            panic!("the state is being encoded")
        }
    }
    if in_rank() {
        let mut world = after_a_death();
        let (rank, mut step) = (world.rank(), 5);
        let mut state = Untouchable(rank);
        assert_eq!(world.recover(&mut step, &mut state).unwrap(), [0]);
        return assert_eq!((step, state.0), (5, rank));
    }
    run_this_test("-n 3 --min-ranks 2").expect(0, &[]);
}

/// Recovers a state of so many strings of 1 MiB, which rank 2 lacks.
fn recover_mebibytes(count: usize) {
    if !in_rank() {
        let sandbox = Sandbox::new();
        let job = sandbox.start(sandbox.run("-n 3 --min-ranks 2").args(this_test()).arg("--include-ignored"));
        return assert_eq!(job.wait().lines().iter().filter(|line| line.contains("1 passed")).count(), 2);
    }
    let mut world = after_a_death();
    let part = |rank: usize, at: usize| format!("{:04}", rank + at).repeat(1 << 18);
    let mut step = u64::from(world.rank() == 1);
    let mut state = Vec::from_iter((0..count).map(|at| part(world.rank(), at)));
    let before = peak();
    world.recover(&mut step, &mut state).unwrap();
    assert!(peak() < before + count + 24, "{} MiB, from {before}", peak());
    assert!(step == 1 && state.into_iter().eq((0..count).map(|at| part(1, at))));
}

#[test]
fn recover_decodes_a_large_state_in_place() {
    recover_mebibytes(70);
}

#[test]
#[ignore = "full tier: needs 4.2 GiB"]
fn recover_takes_a_state_of_over_a_gibibyte() {
    recover_mebibytes(1055);
}
