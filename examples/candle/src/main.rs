//! Data-parallel training with candle: `cargo run -- 4` in this folder starts four ranks.
//!
//! candle has no hook in its backward pass, so the gradients are reduced after it, and nothing overlaps.
//! Rank 0 then repeats the training alone, and checks that it arrives at the same weights.

#[path = "../../digits/mod.rs"]
pub mod digits;

use std::cell::RefCell;

use candle_core::{CpuStorage, DType, Device, Error, InplaceOp1, Layout, Module, Result, Tensor, Var, bail};
use candle_nn::{Optimizer, SGD, Sequential, VarBuilder, VarMap};
use rankwise::Op;
use rankwise::blocking::World;

use digits::model::{DIGITS, HIDDEN};
use digits::{PIXELS, Random, Sample};

const EPOCHS: usize = 5;
const BATCH: usize = 64;
const LEARNING_RATE: f64 = 0.5;

/// Runs `call` on the memory of a contiguous `f32` tensor on the CPU, with no copy.
fn in_place(tensor: &Tensor, call: impl FnMut(&mut [f32]) -> rankwise::Result<()>) -> Result<()> {
    struct Call<F>(RefCell<F>);

    impl<F: FnMut(&mut [f32]) -> rankwise::Result<()>> InplaceOp1 for Call<F> {
        fn name(&self) -> &'static str {
            "rankwise"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            let (CpuStorage::F32(data), Some((start, end))) = (storage, layout.contiguous_offsets()) else {
                bail!("expected a contiguous f32 tensor")
            };
            self.0.borrow_mut()(&mut data[start..end]).map_err(Error::wrap)
        }
    }

    tensor.inplace_op1(&Call(RefCell::new(call)))
}

/// The network, and its variables in an order that all ranks share.
fn network() -> Result<(Sequential, Vec<Var>)> {
    let map = VarMap::new();
    let builder = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
    let network = candle_nn::seq()
        .add(candle_nn::linear(PIXELS, HIDDEN, builder.pp("hidden"))?)
        .add_fn(Tensor::relu)
        .add(candle_nn::linear(HIDDEN, DIGITS, builder.pp("output"))?);
    // A `VarMap` is a hash map, whose order differs from one process to the next.
    let mut named = Vec::from_iter(map.data().lock().expect("no other thread has it").clone());
    named.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok((network, named.into_iter().map(|(_, var)| var).collect()))
}

fn tensors(samples: &[Sample]) -> Result<(Tensor, Tensor)> {
    let pixels = Tensor::from_iter(samples.iter().flat_map(|sample| sample.pixels), &Device::Cpu)?;
    let digits = Tensor::from_iter(samples.iter().map(|sample| u32::from(sample.digit)), &Device::Cpu)?;
    Ok((pixels.reshape((samples.len(), PIXELS))?, digits))
}

/// Returns the trained weights, and their accuracy on the test images.
fn train(world: &mut World) -> Result<(Vec<f32>, f64)> {
    let (rank, size) = (world.rank(), world.size());
    let (network, vars) = network()?;
    let mut random = Random(1);
    for var in &vars {
        // candle's own random numbers take no seed on the CPU, so rank 0 draws weights that a second run can repeat.
        in_place(var, |weights| {
            if rank == 0 {
                weights.fill_with(|| (random.fraction() as f32 - 0.5) * 0.4);
            }
            world.broadcast(weights, 0)
        })?;
    }

    let mut optimiser = SGD::new(vars.clone(), LEARNING_RATE)?;
    let (mut train, test) = digits::load();
    let mut order = Random(2);
    for _ in 0..EPOCHS {
        order.shuffle(&mut train);
        for batch in train.chunks_exact(BATCH) {
            let ours = digits::shard(batch, rank, size);
            let (pixels, digits) = tensors(ours)?;
            // Shares can differ in length, so each rank's mean loss counts by its share.
            let share = ours.len() as f64 / BATCH as f64;
            let loss = (candle_nn::loss::cross_entropy(&network.forward(&pixels)?, &digits)? * share)?;
            let mut gradients = loss.backward()?;
            for var in &vars {
                let gradient =
                    gradients.get(var).expect("the loss depends on every variable").contiguous()?;
                in_place(&gradient, |gradient| world.allreduce(gradient, Op::Sum))?;
                gradients.insert(var, gradient);
            }
            optimiser.step(&gradients)?;
        }
    }

    let predictions = network.forward(&tensors(&test)?.0)?.argmax(1)?.to_dtype(DType::U8)?.to_vec1()?;
    let weights: Result<Vec<Vec<f32>>> = vars.iter().map(|var| var.flatten_all()?.to_vec1()).collect();
    Ok((weights?.concat(), digits::model::accuracy(&predictions, &test)))
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    rankwise::launch::replicate(std::env::args().nth(1).map_or(Ok(2), |ranks| ranks.parse())?)?;
    let mut world = World::init()?;
    if world.size() > BATCH {
        return Err(format!("a batch of {BATCH} images cannot feed {} ranks", world.size()).into());
    }
    let (weights, accuracy) = train(&mut world)?;
    let checksums = world.allgather(&[digits::model::checksum(&weights)])?;
    assert!(checksums.iter().all(|&checksum| checksum == checksums[0]), "the weights differ: {checksums:x?}");

    let mut alone = world.split(world.rank(), 0)?;
    if world.rank() == 0 {
        let (expected, accuracy_alone) = train(&mut alone)?;
        let distance = weights.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
        let distance = distance.expect("there are weights");
        println!("test accuracy: {accuracy:.3} on {} rank(s), {accuracy_alone:.3} on one", world.size());
        println!("largest difference in a weight: {distance:.1e}");
        assert!(accuracy > 0.9 && distance < 1e-3);
    }
    drop(alone);
    Ok(world.close()?)
}
