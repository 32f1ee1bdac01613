//! What gradient buckets cost and hide, for the 161 tensors of ResNet-50: `cargo bench --bench overlap`.
//!
//! It starts two ranks, unless a launcher has. `docs/performance.md` gives the method and the figures.

use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

use rankwise::{Buckets, Op, Result, blocking::World};

const ROUNDS: usize = 61;
const BUCKET_BYTES: usize = 4 << 20;

/// Names and lengths, in the order of the backward pass.
fn resnet_50() -> Vec<(String, usize)> {
    let mut tensors = Vec::new();
    let mut convolution = |name: String, inputs: usize, outputs: usize, side: usize| {
        let parts = [("weight", inputs * outputs * side * side), ("scale", outputs), ("shift", outputs)];
        tensors.extend(parts.map(|(part, len)| (format!("{name}.{part}"), len)));
    };
    convolution("stem".into(), 3, 64, 7);
    let mut inputs = 64;
    for (stage, (blocks, width)) in [(3, 64), (4, 128), (6, 256), (3, 512)].into_iter().enumerate() {
        for block in 0..blocks {
            let name = |part| format!("{stage}.{block}.{part}");
            convolution(name("narrow"), inputs, width, 1);
            convolution(name("middle"), width, width, 3);
            convolution(name("widen"), width, 4 * width, 1);
            if block == 0 {
                convolution(name("shortcut"), inputs, 4 * width, 1);
            }
            inputs = 4 * width;
        }
    }
    tensors.extend([("head.weight".into(), inputs * 1000), ("head.bias".into(), 1000)]);
    tensors.reverse();
    tensors
}

/// A fixed amount of arithmetic.
fn compute(steps: usize) {
    black_box((0..steps).fold(1u64, |state, _| black_box(state).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ 1));
}

struct Model {
    tensors: Vec<(String, usize)>,
    buckets: Buckets<f32>,
    flat: Vec<f32>,
}

impl Model {
    /// Computes `steps` per element of each tensor and marks it, idles, and finishes.
    fn bucketed(&mut self, world: &mut World, steps: f64, idle: Duration) -> Result<()> {
        for (name, len) in &self.tensors {
            compute((*len as f64 * steps) as usize);
            world.mark_ready(&mut self.buckets, name)?;
        }
        thread::sleep(idle);
        world.finish_buckets(&mut self.buckets)
    }

    /// Computes as much, and then makes one allreduce.
    fn flat(&mut self, world: &mut World, steps: f64) -> Result<()> {
        for (_, len) in self.tensors.iter() {
            compute((*len as f64 * steps) as usize);
        }
        world.allreduce(&mut self.flat, Op::Mean)
    }
}

/// The seconds that the slowest rank takes.
fn time(world: &mut World, work: impl FnOnce(&mut World) -> Result<()>) -> Result<f64> {
    world.barrier()?;
    let start = Instant::now();
    work(world)?;
    world.allreduce_one(start.elapsed().as_secs_f64(), Op::Max)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    rankwise::launch::replicate(2)?;
    let mut world = World::init()?;
    let (rank, size, tensors) = (world.rank(), world.size(), resnet_50());
    let len: usize = tensors.iter().map(|(_, len)| len).sum();
    assert_eq!((tensors.len(), len), (161, 25_557_032));
    let mut buckets = world.register_buckets(&tensors, Op::Mean, BUCKET_BYTES)?;
    for (name, _) in &tensors {
        buckets.get_mut(name)?.fill(rank as f32);
    }
    let mut model = Model { tensors, buckets, flat: vec![rank as f32; len] };
    let one_step_each = time(&mut world, |_| {
        compute(len);
        Ok(())
    })?;

    // Every round times all five, so that noise on the machine affects them alike.
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let flat = time(&mut world, |world| model.flat(world, 0.0))?;
        let bucketed = time(&mut world, |world| model.bucketed(world, 0.0, Duration::ZERO))?;
        let idle = time(&mut world, |world| model.bucketed(world, 0.0, Duration::from_secs_f64(bucketed)))?;
        let steps = bucketed / one_step_each;
        let in_turn = time(&mut world, |world| model.flat(world, steps))?;
        let overlapped = time(&mut world, |world| model.bucketed(world, steps, Duration::ZERO))?;
        rounds.push([flat, bucketed, bucketed / flat, 2.0 - idle / bucketed, overlapped / in_turn]);
    }

    let mean = (size - 1) as f32 / 2.0;
    for (name, _) in &model.tensors {
        assert!(model.buckets.get(name)?.iter().all(|value| (value - mean).abs() < 1e-3), "{name} is wrong");
    }
    if rank == 0 {
        let [flat, bucketed, cost, hidden, busy] =
            std::array::from_fn(|at| median(rounds.iter().map(|round| round[at]).collect()));
        println!("{size} ranks, {len} f32: flat {:.1} ms, bucketed {:.1} ms", flat * 1e3, bucketed * 1e3);
        println!("bucketed over flat:                 {cost:.2}");
        println!("share hidden behind an idle caller: {hidden:.2}");
        println!("overlapped over in turn, computing: {busy:.2}");
    }
    world.close()
}
