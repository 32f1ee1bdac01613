//! Trains the digits model while ranks are killed.
//!
//! ```text
//! cargo run --release --example elastic -- -n 6 --kills 3
//! ```
//!
//! A batch is shared among whichever ranks there are, so a death costs one step and changes nothing else.

mod digits;

use std::{env, process::ExitCode};

use clap::Parser;
use rankwise::{
    ErrorKind, Op,
    blocking::World,
    launch::{Job, Program},
};
use rustix::process::{Signal, getpid, kill_process};

use digits::{Random, Sample, model};

const BATCH: usize = 64;
const STEPS: u64 = 460;
const LEARNING_RATE: f32 = 0.2;

/// Trains the digits model while ranks are killed.
#[derive(Parser)]
struct Args {
    /// Ranks to start. Under `rankwise run --min-ranks M`, the launcher decides.
    #[arg(short = 'n', long, default_value_t = 6)]
    ranks: usize,
    /// How many ranks get SIGKILL along the way, starting with rank 0.
    #[arg(long, default_value_t = 3)]
    kills: usize,
}

/// The weights and their velocities: all that a step changes.
type State = (Vec<f32>, Vec<f32>);

/// Changes `state` only if it succeeds.
fn take_step(
    world: &mut World,
    train: &[Sample],
    step: u64,
    (weights, velocity): &mut State,
) -> rankwise::Result<()> {
    // The batch depends on the step alone, so a rank that catches up needs no other state.
    let start = (Random(step).fraction() * (train.len() - BATCH) as f64) as usize;
    let mut gradient = vec![0.0; weights.len()];
    model::gradient(
        weights,
        digits::shard(&train[start..][..BATCH], world.rank(), world.size()),
        &mut gradient,
    );
    world.allreduce(&mut gradient, Op::Sum)?;
    let rate = LEARNING_RATE * (1.0 - step as f32 / STEPS as f32);
    model::descend(weights, velocity, &gradient, BATCH, rate);
    Ok(())
}

fn train(args: &Args) -> rankwise::Result<()> {
    let mut world = World::init()?;
    let (mut train, test) = digits::load();
    Random(2).shuffle(&mut train);
    let job_rank = world.job_rank(world.rank());
    let last_step =
        if job_rank < args.kills { STEPS * (job_rank as u64 + 1) / (args.kills as u64 + 1) } else { STEPS };

    let (mut step, mut state) = (0, (model::initial_weights(&mut Random(1)), vec![0.0; model::WEIGHTS]));
    while step < STEPS {
        if step >= last_step {
            kill_process(getpid(), Signal::KILL).expect("a process can kill itself");
        }
        match take_step(&mut world, &train, step, &mut state) {
            Ok(()) => step += 1,
            Err(error) if error.kind() == ErrorKind::RankLost => {
                world.recover(&mut step, &mut state)?;
                if world.rank() == 0 {
                    println!("step {step}: {} ranks go on", world.size());
                }
            }
            Err(error) => return Err(error),
        }
    }

    // No rank is killed this late. Where one may be, end the loop with a barrier, as `docs/elastic.md` does.
    let (weights, _) = state;
    let checksums = world.allgather(&[model::checksum(&weights)])?;
    assert!(checksums.iter().all(|&checksum| checksum == checksums[0]), "the weights differ: {checksums:x?}");
    if world.rank() == 0 {
        let predictions = Vec::from_iter(test.iter().map(|sample| model::predict(&weights, sample)));
        println!("test accuracy: {:.3}", model::accuracy(&predictions, &test));
    }
    world.close()
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let args = Args::parse();
    if env::var_os("RANKWISE_RANK").is_some() {
        train(&args)?;
        return Ok(ExitCode::SUCCESS);
    }
    let program = Program::new(env::current_exe()?).args(env::args_os().skip(1)).ranks(args.ranks);
    Ok(ExitCode::from(Job::new().program(program).min_ranks(1).run()? as u8))
}
