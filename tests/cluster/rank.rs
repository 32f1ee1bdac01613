//! What the ranks run.

use rankwise::{Op, Result, blocking::World};

use crate::harness::Ended;

/// Sums `len` numbers that differ by rank and by position, and checks the result.
pub fn sum(world: &mut World, len: usize) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let mut values = Vec::from_iter((0..len).map(|at| (rank + at % 1000) as f32));
    world.allreduce(&mut values, Op::Sum)?;
    let expected = |at| (size * (size - 1) / 2 + size * (at % 1000)) as f32;
    assert!(values.iter().enumerate().all(|(at, value)| *value == expected(at)));
    Ok(())
}

/// Makes a small and a large sum, and says where it ran.
pub fn greet() -> Result<()> {
    let mut world = World::init()?;
    sum(&mut world, 3)?;
    sum(&mut world, 100_000)?;
    // Every pair of ranks has had to find each other.
    let (mut theirs, ours) = (vec![0; world.size()], vec![world.rank(); world.size()]);
    world.alltoall(&ours, &mut theirs)?;
    assert!(theirs.into_iter().eq(0..world.size()));
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let line = format!("rank {}/{} is {} on {name}\n", world.rank(), world.size(), world.local_rank());
    print!("{line}");
    world.close()
}

/// Checks that [`greet`] succeeded with one rank on each of the hosts that the letters of `hosts` name.
#[track_caller]
pub fn expect_greetings(ended: &[Ended], hosts: &str) {
    ended.iter().for_each(|ended| ended.expect(0, &[]));
    let mut lines = Vec::from_iter(ended.iter().flat_map(|ended| ended.out.lines()));
    lines.retain(|line| line.starts_with("rank "));
    lines.sort_unstable();
    let expected = hosts.char_indices().map(|(rank, host)| {
        format!("rank {rank}/{} is {} on {host}", hosts.len(), hosts[..rank].matches(host).count())
    });
    assert_eq!(lines, Vec::from_iter(expected), "{ended:#?}");
}

/// Tells [`Cluster::await_ranks`](crate::harness::Cluster::await_ranks).
pub fn announce(world: &World) {
    std::fs::write(format!("up{}", world.rank()), "").unwrap();
}

/// Makes large sums until one fails.
pub fn sum_until_error() -> Result<()> {
    let mut world = World::init()?;
    sum(&mut world, 1 << 18)?;
    announce(&world);
    let mut zeros = vec![0_f32; 1 << 18];
    loop {
        world.allreduce(&mut zeros, Op::Sum)?;
    }
}
