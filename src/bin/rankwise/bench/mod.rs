//! `rankwise bench`: times the public API by the method in `benches/peers/README.md`.

mod api;
mod args;
mod report;
mod workload;

use std::time::Instant;

use rankwise::half::{bf16, f16};
use rankwise::{Config, Op};

use api::{AnyWorld, Result, call};
pub use args::Args;
use args::{ElementName, Transport};
use report::Printer;
use workload::{Float, Operation, Workload};

const BATCHES: usize = 5;
const BATCH_SECONDS: f64 = 0.03;
const MAX_CALLS: u32 = 100_000;

/// Starts the ranks, unless this is one already, and runs the sweep in each.
pub fn run(args: &Args) -> Result<()> {
    rankwise::launch::replicate(args.ranks)?;
    let config = match args.transport {
        None => Config::new(),
        Some(Transport::Auto) => Config::new().transport(rankwise::Transport::Auto),
        Some(Transport::Shm) => Config::new().transport(rankwise::Transport::Shm),
        Some(Transport::Tcp) => Config::new().transport(rankwise::Transport::Tcp),
    };
    args.api.run(async {
        let mut world = AnyWorld::init(args.api, config).await?;
        match args.element {
            ElementName::F32 => sweep::<f32>(&mut world, args).await?,
            ElementName::F16 => sweep::<f16>(&mut world, args).await?,
            ElementName::Bf16 => sweep::<bf16>(&mut world, args).await?,
        }
        Ok(call!(world, close())?)
    })
}

async fn sweep<T: Float>(world: &mut AnyWorld, args: &Args) -> Result<()> {
    let (rank, ranks) = world.place();
    let printer = (rank == 0).then(|| Printer::start(args, ranks)).transpose()?;
    for &operation in &args.ops {
        for &bytes in if operation == Operation::Barrier { &[0][..] } else { &args.bytes } {
            let mut workload = Workload::<T>::new(operation, bytes, rank, ranks)?;
            let seconds = median_seconds(world, &mut workload).await?;
            workload.check(world).await?;
            if let Some(printer) = &printer {
                printer.row(operation, bytes, seconds)?;
            }
        }
    }
    Ok(())
}

/// The time of one call, in the median batch.
async fn median_seconds<T: Float>(world: &mut AnyWorld, workload: &mut Workload<T>) -> Result<f64> {
    batch(world, workload, 2).await?;
    let mut calls = 1;
    while calls < MAX_CALLS && batch(world, workload, calls).await? < BATCH_SECONDS {
        calls *= 2;
    }
    let mut seconds = [0.0; BATCHES];
    for seconds in &mut seconds {
        *seconds = batch(world, workload, calls).await? / f64::from(calls);
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[BATCHES / 2])
}

/// Seconds that the slowest rank took for `calls` calls.
async fn batch<T: Float>(world: &mut AnyWorld, workload: &mut Workload<T>, calls: u32) -> Result<f64> {
    call!(world, barrier())?;
    let start = Instant::now();
    for _ in 0..calls {
        workload.call(world).await?;
    }
    let took = start.elapsed().as_secs_f64();
    Ok(call!(world, allreduce_one(took, Op::Max))?)
}
