//! Trains a small network to read handwritten digits, data-parallel.
//!
//! ```text
//! cargo run --release --example train -- -n 4
//! ```
//!
//! Every rank holds the whole model and takes a share of each batch. The batches do not depend on
//! the number of ranks, so neither does the loss curve, apart from rounding.

mod digits;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use rankwise::Op;
use rankwise::blocking::World;

use digits::{Random, model};

const BATCH: usize = 64;
const LEARNING_RATE: f32 = 0.2;

/// Trains a small network to read handwritten digits, data-parallel.
#[derive(Parser)]
struct Args {
    /// Ranks to start. Under a launcher, the launcher decides.
    #[arg(short = 'n', long, default_value_t = 1)]
    ranks: usize,
    /// Passes over the training images.
    #[arg(long, default_value_t = 20)]
    epochs: usize,
}

fn train(args: &Args) -> rankwise::Result<()> {
    rankwise::launch::replicate(args.ranks)?;
    let mut world = World::init()?;
    let (rank, size) = (world.rank(), world.size());
    let (mut train, test) = digits::load();

    // One rank chooses the first weights, as it would load a checkpoint.
    let mut weights = vec![0.0; model::WEIGHTS];
    if rank == 0 {
        println!("training {} weights on {} images, {size} rank(s)", weights.len(), train.len());
        weights = model::initial_weights(&mut Random(1));
    }
    world.broadcast(&mut weights, 0)?;

    let mut gradient = vec![0.0; weights.len()];
    let mut velocity = vec![0.0; weights.len()];
    let mut order = Random(2);
    world.barrier()?; // The clock starts when every rank is ready.
    let start = Instant::now();

    for epoch in 0..args.epochs {
        let rate = LEARNING_RATE * (1.0 - epoch as f32 / args.epochs as f32);
        let mut loss = 0.0;
        order.shuffle(&mut train);
        for batch in train.chunks(BATCH) {
            loss += model::gradient(&weights, digits::shard(batch, rank, size), &mut gradient);
            // Shares can differ in length, so this is a sum over images, not a mean over ranks.
            world.allreduce(&mut gradient, Op::Sum)?;
            model::descend(&mut weights, &mut velocity, &gradient, batch.len(), rate);
        }
        let loss = world.allreduce_one(loss, Op::Sum)? / train.len() as f32;
        if rank == 0 {
            println!("epoch {:2}/{}  loss {loss:.5}", epoch + 1, args.epochs);
        }
    }
    let took = start.elapsed();

    // Every rank got the same bits from every allreduce, so the copies have not drifted.
    let checksums = world.allgather(&[model::checksum(&weights)])?;
    assert!(checksums.iter().all(|&checksum| checksum == checksums[0]), "the weights differ: {checksums:x?}");

    // The test images do not divide evenly among the ranks either.
    let mine: Vec<u8> =
        digits::shard(&test, rank, size).iter().map(|sample| model::predict(&weights, sample)).collect();
    let predictions = world.allgatherv(&mine)?;
    if rank == 0 {
        println!("trained in {took:.2?}; testing on {} held-out images", test.len());
        println!("weights checksum: {:016x}", checksums[0]);
        println!("test accuracy: {:.3}", model::accuracy(predictions.as_slice(), &test));
    }
    world.close()
}

fn main() -> ExitCode {
    match train(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("train: {error}");
            ExitCode::FAILURE
        }
    }
}
