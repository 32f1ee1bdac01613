//! Trains the digits network as a pipeline of two stages, with one layer on each rank.
//!
//! ```text
//! rankwise run -n 2 target/debug/examples/pipeline
//! ```
//!
//! A batch goes through in micro-batches. While rank 1 works on one, rank 0 computes the activations of the
//! next. Then both send at once: those activations go forward, and rank 1's slopes go back. Started alone, the
//! program trains without a pipeline, and ends with the same weights, bit for bit.

pub mod digits;

use rankwise::Result;
use rankwise::blocking::World;

use digits::model::{self, HIDDEN, HIDDEN_WEIGHTS};
use digits::{Random, Sample};

const EPOCHS: usize = 5;
const BATCH: usize = 64;
const MICRO_BATCH: usize = 16;
const LEARNING_RATE: f32 = 0.5;
const TAG: u32 = 0;

/// A number for each hidden unit, for each sample of a micro-batch.
type Rows = Vec<[f32; HIDDEN]>;

/// Sends `rows` to the other stage while it receives a row for each of `samples`.
fn swap(world: &mut World, rows: &Rows, samples: &[Sample]) -> Result<Rows> {
    let (other, mut theirs) = (1 - world.rank(), vec![[0.0; HIDDEN]; samples.len()]);
    world.send_recv(rows.as_flattened(), other, theirs.as_flattened_mut(), other, TAG)?;
    Ok(theirs)
}

/// Adds a batch's gradient for the hidden layer.
fn first_stage(world: &mut World, layer: &[f32], batch: &[Sample], gradient: &mut [f32]) -> Result<()> {
    // The pipeline fills with nothing to receive, and drains with nothing to send.
    let mut previous: &[Sample] = &[];
    for samples in batch.chunks(MICRO_BATCH).chain([&[][..]]) {
        let hidden =
            samples.iter().map(|sample| model::activate(model::forward(layer, &sample.pixels))).collect();
        for (sample, slopes) in previous.iter().zip(swap(world, &hidden, previous)?) {
            model::add_gradient(gradient, &sample.pixels, &slopes);
        }
        previous = samples;
    }
    Ok(())
}

/// Adds a batch's gradient for the output layer, and returns the batch's loss.
fn second_stage(world: &mut World, layer: &[f32], batch: &[Sample], gradient: &mut [f32]) -> Result<f32> {
    let (mut total, mut slopes) = (0.0, Rows::new());
    for samples in batch.chunks(MICRO_BATCH).chain([&[][..]]) {
        let activations = swap(world, &slopes, samples)?;
        slopes.clear();
        for (sample, hidden) in samples.iter().zip(&activations) {
            let (loss, score_slopes) = model::cross_entropy(model::forward(layer, hidden), sample.digit);
            model::add_gradient(gradient, hidden, &score_slopes);
            slopes.push(model::backward(layer, hidden, &score_slopes));
            total += loss;
        }
    }
    Ok(total)
}

fn main() -> Result<()> {
    let mut world = World::init()?;
    let (rank, size) = (world.rank(), world.size());
    let all = model::initial_weights(&mut Random(1));
    let mut weights = match (rank, size) {
        (_, 1) => all,
        (0, 2) => all[..HIDDEN_WEIGHTS].to_vec(),
        (1, 2) => all[HIDDEN_WEIGHTS..].to_vec(),
        _ => {
            world.abort("this pipeline has two stages, so start it with -n 2");
            return world.close();
        }
    };
    let is_last = rank + 1 == size;

    let (mut train, test) = digits::load();
    let mut order = Random(2);
    for epoch in 0..EPOCHS {
        let mut loss = 0.0;
        order.shuffle(&mut train);
        for batch in train.chunks(BATCH) {
            let mut gradient = vec![0.0; weights.len()];
            match (rank, size) {
                (_, 1) => loss += model::gradient(&weights, batch, &mut gradient),
                (0, _) => first_stage(&mut world, &weights, batch, &mut gradient)?,
                _ => loss += second_stage(&mut world, &weights, batch, &mut gradient)?,
            }
            for (weight, gradient) in weights.iter_mut().zip(gradient) {
                *weight -= LEARNING_RATE * gradient / batch.len() as f32;
            }
        }
        if is_last {
            println!("epoch {}/{EPOCHS}  loss {:.5}", epoch + 1, loss / train.len() as f32);
        }
    }

    if let Some(layers) = world.gatherv(&weights, size - 1)? {
        let predictions: Vec<u8> =
            test.iter().map(|sample| model::predict(layers.as_slice(), sample)).collect();
        println!("weights checksum: {:016x}", model::checksum(layers.as_slice()));
        println!("test accuracy: {:.3}", model::accuracy(&predictions, &test));
    }
    world.close()
}
