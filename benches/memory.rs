//! What ranks keep in memory, on Linux: `cargo bench --bench memory [large|idle]`.
//!
//! `large`: two ranks sum 100 MiB and 1 GiB of `f32` in turns. A rank's need is its peak resident size, with
//! shared pages and program text, less the buffer. Times are medians of the slower rank's.
//!
//! `idle`: 256 ranks read their sizes between calls. The resident size counts in full every page that a rank
//! shares with others, and the proportional size counts its share. Each figure is the largest of any rank.

use std::{env, fs, time::Instant};

use rankwise::{
    Op,
    blocking::World,
    launch::{Job, Program},
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const MIB: usize = 1 << 20;
const TURNS: usize = 5;

/// The most MiB that any rank has in `field` of `/proc/self/<file>`.
fn largest(world: &mut World, file: &str, field: &str) -> Result<f64> {
    let text = fs::read_to_string(format!("/proc/self/{file}"))?;
    let kib = text.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).ok_or(field)?;
    Ok(world.allreduce_one(kib.trim().parse::<f64>()? / 1024.0, Op::Max)?)
}

fn large(world: &mut World) -> Result<String> {
    let mut buffer = vec![1.0f32; 1024 * MIB / 4];
    let mut times = [100, 1024].map(|mib| (mib * MIB / 4, Vec::new()));
    for _ in 0..TURNS {
        for (len, times) in &mut times {
            world.barrier()?;
            let began = Instant::now();
            world.allreduce(&mut buffer[..*len], Op::Sum)?;
            times.push(world.allreduce_one(began.elapsed().as_secs_f64() * 1e3, Op::Max)?);
        }
    }
    assert_eq!([buffer[0], buffer[buffer.len() - 1]], [2 * TURNS, TURNS].map(|sums| (1 << sums) as f32));
    let [small, large] = times.map(|(_, mut times)| {
        times.sort_by(f64::total_cmp);
        times[TURNS / 2]
    });
    let beyond = largest(world, "status", "VmHWM:")? - 1024.0;
    let ratio = large / small;
    Ok(format!("1 GiB needs {beyond:.1} MiB more, and takes {large:.0} ms, {ratio:.1}x the time of 100 MiB"))
}

fn idle(world: &mut World) -> Result<String> {
    let mut report = format!("MiB in a rank of {}, resident and proportional", world.size());
    let mut note = |world: &mut World, after: &str| -> Result<()> {
        let [resident, share] = ["Rss:", "Pss:"].map(|field| largest(world, "smaps_rollup", field));
        report += &format!("\n  {:5.1} {:5.1}  after {after}", resident?, share?);
        Ok(())
    };
    world.barrier()?;
    note(world, "a barrier")?;
    world.allreduce(&mut vec![1.0f32; MIB], Op::Sum)?;
    note(world, "an allreduce of 4 MiB")?;
    let len = 1024 * world.size();
    world.alltoall(&vec![1u8; len], &mut vec![0; len])?;
    note(world, "an alltoall of 1 KiB blocks, which opens every link")?;
    Ok(report)
}

fn main() -> Result<()> {
    let args = Vec::from_iter(env::args().skip(1).filter(|arg| arg != "--bench"));
    if let [flag, case, transport] = &args[..]
        && flag == "--rank"
    {
        let mut world = World::init()?;
        let report = if case == "large" { large(&mut world)? } else { idle(&mut world)? };
        if world.rank() == 0 {
            println!("{transport}: {report}");
        }
        return Ok(world.close()?);
    }
    let cases = match args.first().map(String::as_str) {
        None => &[("large", 2), ("idle", 256)][..],
        Some("large") => &[("large", 2)],
        Some("idle") => &[("idle", 256)],
        Some(other) => return Err(format!("there is no case `{other}`, only `large` and `idle`").into()),
    };
    for &(case, ranks) in cases {
        for transport in ["shm", "tcp"] {
            let program = Program::new(env::current_exe()?).args(["--rank", case, transport]).ranks(ranks);
            assert_eq!(Job::new().program(program.env("RANKWISE_TRANSPORT", transport)).run()?, 0);
        }
    }
    Ok(())
}
