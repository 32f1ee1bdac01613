//! Trains the digits model while ranks are killed and replaced.
//!
//! ```text
//! cargo run --release --example elastic -- -n 6 --kills 3
//! ```
//!
//! A batch is shared among whichever ranks there are, so a death costs one step and changes nothing else.

mod digits;

use std::{
    env,
    process::ExitCode,
    thread::sleep,
    time::{Duration, Instant},
};

use clap::Parser;
use rankwise::{
    Op, StepStart,
    blocking::World,
    launch::{Job, Program},
};
use rustix::process::{Signal, getpid, kill_process};

use digits::{Random, Sample, model};

const BATCH: usize = 64;
const STEPS: u64 = 460;
const LEARNING_RATE: f32 = 0.2;
/// Training takes about as long as a process takes to start, so its last step waits this long for replacements.
const PATIENCE: Duration = Duration::from_secs(10);

/// Trains the digits model while ranks are killed and replaced.
#[derive(Parser)]
struct Args {
    /// Ranks to start. Under `rankwise run --respawn K`, the launcher decides.
    #[arg(short = 'n', long, default_value_t = 6)]
    ranks: usize,
    /// How many ranks get SIGKILL along the way, starting with rank 0.
    #[arg(long, default_value_t = 3)]
    kills: usize,
}

/// The weights and their velocities: all that a step changes.
type State = [Vec<f32>; 2];

/// Changes `state` only if it succeeds.
fn take_step(
    world: &mut World,
    train: &[Sample],
    step: u64,
    [weights, velocity]: &mut State,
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

/// Pauses, and returns whether to look for newcomers again. All ranks get the same answer.
fn wait_for_replacements(world: &mut World, since: Instant) -> rankwise::Result<bool> {
    let launched = env::var("RANKWISE_SIZE").ok().and_then(|size| size.parse().ok());
    if world.size() >= launched.unwrap_or(1) {
        return Ok(false);
    }
    sleep(Duration::from_millis(10));
    Ok(world.allreduce_one(u8::from(since.elapsed() < PATIENCE), Op::Min)? == 1)
}

fn train(args: &Args) -> rankwise::Result<()> {
    let (mut train, test) = digits::load();
    Random(2).shuffle(&mut train);
    let (mut step, mut state) = (0, [model::initial_weights(&mut Random(1)), vec![0.0; model::WEIGHTS]]);

    let mut world = World::init()?;
    world.leave_on_sigterm()?;
    let job_rank = world.job_rank(world.rank());
    let is_doomed = job_rank < args.kills && !world.is_newcomer();
    let fatal_step = is_doomed.then(|| STEPS * (job_rank as u64 + 1) / (args.kills as u64 + 1));
    let mut trained_at = None;
    loop {
        match world.begin_step(&mut step, &mut state)? {
            StepStart::NewWorld if world.rank() == 0 => println!("step {step}: {} ranks go on", world.size()),
            StepStart::NewWorld | StepStart::SameWorld => {}
            StepStart::Left => return world.close(),
        }
        if fatal_step.is_some_and(|fatal| step >= fatal) {
            kill_process(getpid(), Signal::KILL).expect("a process can kill itself");
        }
        let outcome = match step {
            ..STEPS => take_step(&mut world, &train, step, &mut state).map(|()| step += 1),
            _ => match wait_for_replacements(&mut world, *trained_at.get_or_insert_with(Instant::now)) {
                Ok(false) => break,
                outcome => outcome.map(drop),
            },
        };
        if let Err(error) = outcome
            && !error.is_recoverable()
        {
            return Err(error);
        }
    }

    // No rank is killed this late. Where one may be, leave out this call: it is no part of the loop.
    world.check_same(&state)?;
    if world.rank() == 0 {
        let predictions = Vec::from_iter(test.iter().map(|sample| model::predict(&state[0], sample)));
        println!("ranks at the end: {}", world.size());
        println!("weights checksum: {:016x}", model::checksum(&state[0]));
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
    let job = Job::new().program(program).min_ranks(1).respawn(args.kills.try_into()?);
    Ok(ExitCode::from(job.run()? as u8))
}
