//! What an admission costs: `cargo bench --bench admit`.
//!
//! Eight ranks admit a ninth, which is then killed and replaced, again and again. The stall is the longest time that
//! a member takes from calling `admit` to finishing an allreduce in the larger world. `admit` with nobody waiting is
//! then timed against a barrier.

use std::{
    env,
    thread::sleep,
    time::{Duration, Instant},
};

use rankwise::{
    Op, Result,
    blocking::World,
    launch::{Job, Program},
};
use rustix::process::{Signal, getpid, kill_process};

const MEMBERS: usize = 8;
const ADMISSIONS: usize = 21;
const CALLS: u32 = 2000;

/// Returns the stall in milliseconds. A newcomer has just been admitted, and joins in at the allreduce.
fn admit_one(world: &mut World) -> Result<f64> {
    let mut began = None;
    while world.size() == MEMBERS {
        sleep(Duration::from_millis(20));
        world.barrier()?;
        began = Some(Instant::now());
        world.admit()?;
    }
    world.allreduce(&mut [0.0f32; 256], Op::Sum)?;
    world.allreduce_one(began.map_or(0.0, |began| began.elapsed().as_secs_f64() * 1e3), Op::Max)
}

fn time(world: &mut World, call: fn(&mut World) -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    for _ in 0..CALLS {
        call(world)?;
    }
    Ok(began.elapsed().as_secs_f64())
}

fn rank(transport: &str) -> Result<()> {
    let mut world = World::init()?;
    let mut stalls = Vec::new();
    // The first round is that of the job as it was launched, and admits nobody.
    for _ in 0..=ADMISSIONS {
        stalls.push(admit_one(&mut world)?);
        if world.barrier().is_ok() && world.rank() == MEMBERS {
            let _ = kill_process(getpid(), Signal::KILL);
        }
        while world.barrier().is_ok() {}
        world.shrink()?;
    }
    let mut ratios = Vec::new();
    for _ in 0..9 {
        ratios.push(time(&mut world, |world| world.admit().map(drop))? / time(&mut world, World::barrier)?);
    }
    if world.rank() == 0 {
        let stalls = &mut stalls[1..];
        stalls.sort_by(f64::total_cmp);
        ratios.sort_by(f64::total_cmp);
        let (median, worst, ratio) = (stalls[ADMISSIONS / 2], stalls[ADMISSIONS - 1], ratios[4]);
        println!(
            "{transport}: admit to first allreduce {median:.1} ms, at worst {worst:.1} ms; with nobody waiting {ratio:.2}x a barrier"
        );
    }
    world.close()
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    if let [_, flag, transport] = &Vec::from_iter(env::args())[..]
        && flag == "--rank"
    {
        return Ok(rank(transport)?);
    }
    for transport in ["shm", "tcp"] {
        let program = Program::new(env::current_exe()?)
            .args(["--rank", transport])
            .env("RANKWISE_TRANSPORT", transport);
        assert_eq!(Job::new().program(program.ranks(MEMBERS + 1)).respawn(ADMISSIONS as u32).run()?, 0);
    }
    Ok(())
}
