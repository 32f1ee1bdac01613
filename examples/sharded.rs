//! The training of `train.rs` with sharded weights, as in ZeRO and FSDP.
//!
//! ```text
//! rankwise run -n 4 target/debug/examples/sharded [EPOCHS]
//! ```
//!
//! Each rank keeps one block of each layer, and the optimiser's state for it. In a step it gathers the next layer
//! while it computes with this one, and sums this layer's gradient while it computes that of the layer below.
//! The weights end with the same bits as those of `train.rs`.

pub mod digits;

use rankwise::Op;
use rankwise::blocking::World;

use digits::model::{self, DIGITS, HIDDEN_WEIGHTS};
use digits::{Random, Sample};

const BATCH: usize = 64;
const LEARNING_RATE: f32 = 0.2;

/// This rank's block of a layer.
struct Block {
    /// The length of every rank's block. They need not be equal.
    counts: Vec<usize>,
    weights: Vec<f32>,
    gradient: Vec<f32>,
    velocity: Vec<f32>,
}

impl Block {
    fn new(layer: &[f32], rank: usize, size: usize) -> Self {
        let counts: Vec<usize> = (0..size).map(|rank| digits::shard(layer, rank, size).len()).collect();
        let zeros = vec![0.0; counts[rank]];
        Self {
            counts,
            weights: digits::shard(layer, rank, size).to_vec(),
            gradient: zeros.clone(),
            velocity: zeros,
        }
    }
}

/// Sets each block's gradient to the sum over all ranks' `samples`, and returns the loss of ours.
fn gradients(
    world: &mut World,
    [lower, upper]: &mut [Block; 2],
    samples: &[Sample],
) -> rankwise::Result<f32> {
    // Whole layers exist only during a step.
    let (mut weights, mut gradient) = (vec![0.0; model::WEIGHTS], vec![0.0; model::WEIGHTS]);
    let (lower_weights, upper_weights) = weights.split_at_mut(HIDDEN_WEIGHTS);
    let (lower_gradient, upper_gradient) = gradient.split_at_mut(HIDDEN_WEIGHTS);

    world.scope(|scope| {
        let first = scope.start_allgatherv_into(&lower.weights, &lower.counts, lower_weights);
        let second = scope.start_allgatherv_into(&upper.weights, &upper.counts, upper_weights);

        // The upper layer arrives while the lower one computes.
        let (_, layer) = first.wait()?;
        let hidden: Vec<_> =
            samples.iter().map(|sample| model::activate(model::forward(layer, &sample.pixels))).collect();

        let (_, layer) = second.wait()?;
        let (mut total, mut slopes) = (0.0, Vec::new());
        for (sample, hidden) in samples.iter().zip(&hidden) {
            let (loss, score_slopes) =
                model::cross_entropy(model::forward::<DIGITS>(layer, hidden), sample.digit);
            model::add_gradient(upper_gradient, hidden, &score_slopes);
            slopes.push(model::backward(layer, hidden, &score_slopes));
            total += loss;
        }

        // The upper layer's gradient is summed while the lower one's is computed. The scope waits for both.
        drop(scope.start_reduce_scatterv(upper_gradient, &upper.counts, &mut upper.gradient, Op::Sum));
        for (sample, slopes) in samples.iter().zip(&slopes) {
            model::add_gradient(lower_gradient, &sample.pixels, slopes);
        }
        drop(scope.start_reduce_scatterv(lower_gradient, &lower.counts, &mut lower.gradient, Op::Sum));
        Ok(total)
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let epochs = std::env::args().nth(1).map_or(Ok(20), |epochs| epochs.parse::<usize>())?;
    let mut world = World::init()?;
    let (rank, size) = (world.rank(), world.size());
    let (mut train, _) = digits::load();

    let weights = model::initial_weights(&mut Random(1));
    world.check_same(&[&weights])?; // Every rank has drawn them from the same seed.
    let (lower, upper) = weights.split_at(HIDDEN_WEIGHTS);
    let mut blocks = [lower, upper].map(|layer| Block::new(layer, rank, size));
    drop(weights);
    if rank == 0 {
        println!("weights by layer and rank: {:?} {:?}", blocks[0].counts, blocks[1].counts);
    }

    let mut order = Random(2);
    for epoch in 0..epochs {
        let rate = LEARNING_RATE * (1.0 - epoch as f32 / epochs as f32);
        let mut loss = 0.0;
        order.shuffle(&mut train);
        for batch in train.chunks(BATCH) {
            loss += gradients(&mut world, &mut blocks, digits::shard(batch, rank, size))?;
            for block in &mut blocks {
                model::descend(&mut block.weights, &mut block.velocity, &block.gradient, batch.len(), rate);
            }
        }
        let loss = world.allreduce_one(loss, Op::Sum)? / train.len() as f32;
        if rank == 0 {
            println!("epoch {:2}/{epochs}  loss {loss:.5}", epoch + 1);
        }
    }

    let mut weights = Vec::new();
    for block in &blocks {
        if let Some(layer) = world.gatherv(&block.weights, 0)? {
            weights.extend(layer.into_vec());
        }
    }
    if rank == 0 {
        println!("weights checksum: {:016x}", model::checksum(&weights));
    }
    Ok(world.close()?)
}
