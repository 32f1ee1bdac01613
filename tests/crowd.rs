//! 256 ranks open every link under a soft limit of 1,024 descriptors.
//!
//! Such a job swamps a small machine, so these tests have a program of their own, and take turns.

#![cfg(feature = "cli")]

mod command;

use std::{
    env,
    net::Ipv4Addr,
    process::{self, Command},
    sync::{Mutex, PoisonError},
};

use rankwise::{Op, blocking::World};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

const SIZE: usize = 256;

const LAUNCHED: &str = r#"exec "$RANKWISE" run -n "$SIZE" "$@""#;
const BY_HAND: &str = r#"
    for rank in $(seq 0 $((SIZE - 1))); do
        RANKWISE_RANK=$rank RANKWISE_SIZE=$SIZE RANKWISE_ADDR=$ADDR "$@" &
    done
    wait"#;

fn rank() -> rankwise::Result<()> {
    // Without its powers, root has the limit on descriptors in flight that other users have.
    let powerless = CapabilitySets { effective: CapabilitySet::empty(), ..capabilities(None).unwrap() };
    set_capabilities(None, powerless).unwrap();
    let mut world = World::init()?;
    let rank = world.rank();

    for len in [1, 100_000] {
        let mut sums = Vec::from_iter((1..=len).map(|at| (rank + 1) * at));
        world.allreduce(&mut sums, Op::Sum)?;
        assert!(sums.into_iter().eq((1..=len).map(|at| SIZE * (SIZE + 1) / 2 * at)));
    }
    let block = |from: usize, to: usize| [from * SIZE + to; 40];
    let all_for = |to| (0..SIZE).flat_map(move |from| block(from, to));
    assert!(world.allgather(&block(rank, 0))?.into_iter().eq(all_for(0)));
    let ours = Vec::from_iter((0..SIZE).flat_map(|to| block(rank, to)));
    let mut theirs = vec![0; ours.len()];
    world.alltoall(&ours, &mut theirs)?;
    assert!(theirs.into_iter().eq(all_for(rank)));
    world.close()
}

/// Runs `script`, whose arguments are a command that runs this program as a rank.
fn crowd(script: &str, transport: &str) {
    if env::var_os("RANKWISE_RANK").is_some() {
        rank().unwrap();
        println!("\nall is well");
        process::exit(0);
    }
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // No other job has this address: it holds our process id, and the kernel hands out no such port.
    let addr = format!("{}:10000", Ipv4Addr::from_bits(127 << 24 | 1 << 22 | process::id()));
    let mut shell = Command::new("timeout");
    shell.args(["500", "sh", "-c", &format!("ulimit -S -n 1024\n{script}"), "sh"]);
    shell.arg(env::current_exe().unwrap()).args(["launched_in_shared_memory", "--ignored", "--nocapture"]);
    shell.env("RANKWISE", env!("CARGO_BIN_EXE_rankwise")).env("SIZE", SIZE.to_string()).env("ADDR", addr);
    let output = command::succeed(shell.env("RANKWISE_TRANSPORT", transport));
    assert_eq!(output.matches("all is well").count(), SIZE);
}

#[test]
#[ignore = "full tier: needs 256 processes with 32,640 links"]
fn launched_in_shared_memory() {
    crowd(LAUNCHED, "shm");
}

#[test]
#[ignore = "full tier: needs 256 processes with 32,640 links"]
fn launched_over_tcp() {
    crowd(LAUNCHED, "tcp");
}

#[test]
#[ignore = "full tier: needs 256 processes with 32,640 links"]
fn hosted_by_rank_0_in_shared_memory() {
    crowd(BY_HAND, "shm");
}

#[test]
#[ignore = "full tier: needs 256 processes with 32,640 links"]
fn hosted_by_rank_0_over_tcp() {
    crowd(BY_HAND, "tcp");
}
