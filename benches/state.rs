//! What it costs to bring one rank up to date: `cargo bench --bench state`.
//!
//! The last rank is behind by a state of 2 GiB, or of `STATE_MIB`. `sync_state` takes turns with a broadcast of the
//! same buffer, and each figure is the median of the slowest rank's times.

use std::{env, time::Instant};

use rankwise::{
    Op,
    blocking::World,
    launch::{Job, Program},
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 5;

/// The seconds that the slowest rank takes for `call`.
fn time(world: &mut World, call: impl FnOnce(&mut World) -> rankwise::Result<()>) -> Result<f64> {
    world.barrier()?;
    let began = Instant::now();
    call(world)?;
    Ok(world.allreduce_one(began.elapsed().as_secs_f64(), Op::Max)?)
}

fn rank() -> Result<()> {
    let mebibytes: usize = env::var("STATE_MIB").map_or(Ok(2048), |text| text.parse())?;
    let mut world = World::init()?;
    let is_behind = world.rank() == world.size() - 1;
    let mut state = vec![1.0f32; mebibytes << 18];
    let (mut syncs, mut broadcasts) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        broadcasts.push(time(&mut world, |world| world.broadcast(&mut state, 0))?);
        state.fill(if is_behind { -1.0 } else { round as f32 });
        syncs
            .push(time(&mut world, |world| world.sync_state(&mut u64::from(!is_behind), &mut [&mut state]))?);
        assert!(state.iter().all(|&value| value == round as f32));
    }
    let level =
        time(&mut world, |world| (0..1000).try_for_each(|_| world.sync_state(&mut 1, &mut [&mut state])))?;
    let [sync, broadcast] = [syncs, broadcasts].map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2] * 1e3
    });
    if world.rank() == 0 {
        let (transport, size, ratio) = (env::var("RANKWISE_TRANSPORT")?, world.size(), sync / broadcast);
        println!(
            "{transport}, {size} ranks, {mebibytes} MiB: sync_state {sync:.0} ms, broadcast {broadcast:.0} ms, {ratio:.2}x; level {:.1} µs",
            level * 1e3
        );
    }
    Ok(world.close()?)
}

fn main() -> Result<()> {
    if env::var_os("RANKWISE_RANK").is_some() {
        return rank();
    }
    for (ranks, transport) in [(2, "shm"), (2, "tcp"), (3, "shm"), (3, "tcp")] {
        let program = Program::new(env::current_exe()?).env("RANKWISE_TRANSPORT", transport).ranks(ranks);
        assert_eq!(Job::new().program(program).run()?, 0);
    }
    Ok(())
}
