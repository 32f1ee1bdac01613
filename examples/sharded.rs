//! The training of `train.rs` with a sharded optimiser, as in ZeRO.
//!
//! ```text
//! rankwise run -n 4 target/debug/examples/sharded [EPOCHS]
//! ```
//!
//! Each rank keeps the optimiser's state for one block of the weights. It receives that block of the summed
//! gradient, updates that block, and shares it. The weights end with the same bits as those of `train.rs`.

pub mod digits;

use rankwise::Op;
use rankwise::blocking::World;

use digits::{Random, model};

const BATCH: usize = 64;
const LEARNING_RATE: f32 = 0.2;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let epochs = std::env::args().nth(1).map_or(Ok(20), |epochs| epochs.parse::<usize>())?;
    let mut world = World::init()?;
    let (rank, size) = (world.rank(), world.size());
    let (mut train, _) = digits::load();
    let mut weights = model::initial_weights(&mut Random(1));

    // The weights need not divide evenly among the ranks.
    let counts: Vec<usize> = (0..size).map(|rank| digits::shard(&weights, rank, size).len()).collect();
    let start: usize = counts[..rank].iter().sum();
    let mut gradient = vec![0.0; weights.len()];
    let mut our_gradient = vec![0.0; counts[rank]];
    let mut our_velocity = vec![0.0; counts[rank]];
    if rank == 0 {
        println!("optimiser state by rank: {counts:?}");
    }

    let mut order = Random(2);
    for epoch in 0..epochs {
        let rate = LEARNING_RATE * (1.0 - epoch as f32 / epochs as f32);
        let mut loss = 0.0;
        order.shuffle(&mut train);
        for batch in train.chunks(BATCH) {
            loss += model::gradient(&weights, digits::shard(batch, rank, size), &mut gradient);
            world.reduce_scatterv(&gradient, &counts, &mut our_gradient, Op::Sum)?;
            model::descend(&mut weights[start..], &mut our_velocity, &our_gradient, batch.len(), rate);
            world.allgatherv_in_place(&mut weights, &counts)?;
        }
        let loss = world.allreduce_one(loss, Op::Sum)? / train.len() as f32;
        if rank == 0 {
            println!("epoch {:2}/{epochs}  loss {loss:.5}", epoch + 1);
        }
    }
    if rank == 0 {
        println!("weights checksum: {:016x}", model::checksum(&weights));
    }
    Ok(world.close()?)
}
