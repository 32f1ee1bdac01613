//! What a death costs: `cargo bench --bench shrink`.
//!
//! Eight ranks reduce in a loop until one of them reads the clock and sends itself SIGKILL. The figure is the
//! time until the last survivor has finished an allreduce in the new world. Small allreduces are then timed
//! there, and in a job that starts with seven ranks.

use std::{
    env, fs,
    time::{Duration, Instant},
};

use rankwise::{
    Op,
    blocking::World,
    launch::{Job, Program},
};
use rustix::{
    process::{Signal, getpid, kill_process},
    time::{ClockId, clock_gettime},
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RANKS: usize = 8;
const CALLS: u32 = 2000;

/// A clock that all processes share.
fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().expect("the clock is past zero")
}

/// Ranks leave their figures in `dir`.
fn rank(dir: &str, victim: usize) -> Result<()> {
    let mut world = World::init()?;
    let mut gradient = [0.0f32; 256];
    let mut resumed = Duration::ZERO;
    if world.size() == RANKS {
        for call in 0.. {
            if call == 100 && world.rank() == victim {
                fs::write(format!("{dir}/killed"), now().as_secs_f64().to_string())?;
                kill_process(getpid(), Signal::KILL)?;
            }
            if world.allreduce(&mut gradient, Op::Sum).is_err() {
                break;
            }
        }
        world.shrink()?;
        world.allreduce(&mut gradient, Op::Sum)?;
        resumed = now();
    }
    let resumed = world.allreduce_one(resumed.as_secs_f64(), Op::Max)?;
    let began = Instant::now();
    for _ in 0..CALLS {
        world.allreduce(&mut gradient, Op::Sum)?;
    }
    if world.rank() == 0 {
        fs::write(format!("{dir}/call"), (began.elapsed() / CALLS).as_secs_f64().to_string())?;
        fs::write(format!("{dir}/resumed"), resumed.to_string())?;
    }
    Ok(world.close()?)
}

fn main() -> Result<()> {
    if let [_, flag, dir, victim] = &Vec::from_iter(env::args())[..]
        && flag == "--rank"
    {
        return rank(dir, victim.parse()?);
    }
    let dir = tempfile::tempdir()?;
    let read = |name| Result::<f64>::Ok(fs::read_to_string(dir.path().join(name))?.parse()?);
    for transport in ["shm", "tcp"] {
        let run = |ranks, victim: usize| {
            let args = ["--rank".into(), dir.path().into(), std::ffi::OsString::from(victim.to_string())];
            let program = Program::new(env::current_exe()?).args(args).env("RANKWISE_TRANSPORT", transport);
            assert_eq!(Job::new().program(program.ranks(ranks)).min_ranks(RANKS - 1).run()?, 0);
            read("call")
        };
        let (mut pauses, mut ratios) = (Vec::new(), Vec::new());
        for victim in 0..RANKS {
            let fresh = run(RANKS - 1, victim)?;
            ratios.push(run(RANKS, victim)? / fresh);
            pauses.push((read("resumed")? - read("killed")?) * 1e3);
        }
        pauses.sort_by(f64::total_cmp);
        ratios.sort_by(f64::total_cmp);
        let (median, worst, ratio) = (pauses[RANKS / 2], pauses[RANKS - 1], ratios[RANKS / 2]);
        println!(
            "{transport}: kill to first allreduce {median:.1} ms, at worst {worst:.1} ms; calls take {ratio:.2}x a fresh world's"
        );
    }
    Ok(())
}
