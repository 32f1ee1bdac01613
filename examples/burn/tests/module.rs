//! The module's hard cases, with ranks as threads and a model of a few weights.

mod common;
#[path = "../src/distributed/mod.rs"]
mod distributed;

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use burn::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn::data::dataset::{Dataset, DatasetError};
use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, loss::CrossEntropyLossConfig};
use burn::optim::{SgdConfig, momentum::MomentumConfig};
use burn::prelude::*;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, MetricEarlyStoppingStrategy, StoppingCondition,
    SupervisedTraining, TrainLoader, TrainOutput, TrainStep,
};
use rankwise::testing;
use tempfile::tempdir;

use common::{assert_close, metric, weights};
use distributed::{Distribute, Ranks};

/// In batches of 4, so that the last batch leaves all ranks but the first with nothing.
const ITEMS: usize = 13;
const BATCH: usize = 4;
const EPOCHS: usize = 3;
/// The one item that uses `Net::rare`.
const RARE: usize = 5;

/// The numbers up to `len`. It records which were loaded.
#[derive(Clone, Default)]
struct Numbers {
    len: usize,
    unreadable: bool,
    loaded: Arc<Mutex<Vec<usize>>>,
}

fn numbers(len: usize) -> Numbers {
    Numbers { len, ..Numbers::default() }
}

impl Dataset<usize> for Numbers {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        if self.unreadable {
            return Err(DatasetError::new(io::Error::other("the disk is gone")));
        }
        self.loaded.lock().unwrap().push(index);
        Ok(index)
    }

    fn len(&self) -> usize {
        self.len
    }
}

struct Unchanged;

impl Batcher<usize, Vec<usize>> for Unchanged {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        items
    }
}

#[derive(Module, Debug)]
struct Net {
    dense: Param<Tensor<2>>,
    rare: Param<Tensor<2>>,
    frozen: Param<Tensor<2>>,
    norm: Option<BatchNorm>,
    /// Columns of zeros after the reported logits.
    padding: usize,
}

fn device() -> Device {
    Device::flex().autodiff()
}

fn matrix(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f32, device: &Device) -> Tensor<2> {
    let values = Vec::from_iter((0..rows * columns).map(|at| value(at / columns, at % columns)));
    Tensor::from_data(TensorData::new(values, [rows, columns]), device)
}

impl Net {
    /// Its weights differ from rank to rank.
    fn new(rank: usize) -> Self {
        let param = |rows| {
            let value = |row, column| ((rank + rows + 3 * row + 2 * column) as f32).cos();
            Param::from_tensor(matrix(rows, 3, value, &device()))
        };
        Self {
            dense: param(2),
            rare: param(1),
            frozen: param(1).set_require_grad(false),
            norm: None,
            padding: 0,
        }
    }

    fn classify(&self, items: Vec<usize>) -> ClassificationOutput {
        let (len, device) = (items.len(), self.dense.val().device());
        let inputs = matrix(len, 2, |row, column| ((2 * items[row] + column) as f32).sin(), &device);
        let mut logits = inputs.matmul(self.dense.val()) + self.frozen.val();
        if items.contains(&RARE) {
            logits =
                logits + matrix(len, 1, |row, _| f32::from(items[row] == RARE), &device) * self.rare.val();
        }
        if let Some(norm) = &self.norm {
            logits = norm.forward(logits);
        }
        let classes = Vec::from_iter(items.iter().map(|item| (item / 2 % 3) as i32));
        let classes = Tensor::<1, Int>::from_data(TensorData::new(classes, [len]), &device);
        let loss = CrossEntropyLossConfig::new().init(&device).forward(logits.clone(), classes.clone());
        if self.padding > 0 {
            logits = Tensor::cat(vec![logits, Tensor::zeros([len, self.padding], &device)], 1);
        }
        ClassificationOutput::new(loss, logits, classes)
    }

    /// Momentum tells a missing gradient from one of zeros, and unlike Adam, SGD shows a wrong scale.
    fn learner(self, rate: f64) -> Learner<Self> {
        Learner::new(self, SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init(), rate)
    }
}

impl TrainStep for Net {
    type Input = Vec<usize>;
    type Output = ClassificationOutput;

    fn step(&self, items: Vec<usize>) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(items);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Net {
    type Input = Vec<usize>;
    type Output = ClassificationOutput;

    fn step(&self, items: Vec<usize>) -> ClassificationOutput {
        self.classify(items)
    }
}

fn training(directory: &Path, train: TrainLoader<Net>, valid: TrainLoader<Net>) -> SupervisedTraining<Net> {
    SupervisedTraining::new(directory, train, valid)
        .metrics((AccuracyMetric::new(), LossMetric::new()))
        .with_application_logger(None)
        .num_epochs(EPOCHS)
}

fn sharded(ranks: &Ranks, directory: &Path, train: Numbers) -> SupervisedTraining<Net> {
    let loader = || ranks.loader(Unchanged).batch_size(BATCH);
    training(directory, loader().shuffle(1).build(train), loader().build(numbers(ITEMS)))
}

/// Calls `rank` with each rank's number, and a directory that they share.
fn run<R: Send>(size: usize, rank: impl Fn(&Ranks, usize, &Path) -> R + Sync) -> Vec<R> {
    let directory = tempdir().unwrap();
    testing::run(size, |world| {
        let number = world.rank();
        rank(&Ranks::new(world), number, directory.path())
    })
}

#[track_caller]
fn assert_all_fail(message: &str, rank: impl Fn(&Ranks, usize, &Path) -> distributed::Result<()> + Sync) {
    for error in run(3, |ranks, number, directory| rank(ranks, number, directory).unwrap_err().to_string()) {
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn empty_shares_unused_weights_and_accumulation_match_burns_own_loop() {
    let outcome = |model: &Net, directory: &Path| {
        [weights(model), metric(directory, "Loss"), metric(directory, "Accuracy")].concat()
    };
    for accumulation in [1, 3] {
        let directory = tempdir().unwrap();
        let loader = || DataLoaderBuilder::new(Unchanged).batch_size(BATCH);
        let (train, valid) = (loader().shuffle(1).build(numbers(ITEMS)), loader().build(numbers(ITEMS)));
        let alone = training(directory.path(), train, valid).grads_accumulation(accumulation);
        let expected = outcome(&alone.launch(Net::new(0).learner(0.1)).model, directory.path());
        for size in [1, 2, 3, 5] {
            let outcomes = run(size, |ranks, rank, directory| {
                let training = sharded(ranks, directory, numbers(ITEMS)).grads_accumulation(accumulation);
                outcome(&training.launch_on(ranks, Net::new(rank).learner(0.1)).unwrap().model, directory)
            });
            for actual in outcomes {
                assert_close("weights and metrics", &actual, &expected, 1e-5);
            }
        }
    }
}

#[test]
fn each_item_is_loaded_by_one_rank_in_an_epoch() {
    for workers in [0, 2] {
        let dataset = numbers(15);
        run(3, |ranks, rank, directory| {
            let loader = || ranks.loader(Unchanged).batch_size(BATCH).num_workers(workers);
            let (train, valid) = (loader().shuffle(1).build(dataset.clone()), loader().build(numbers(ITEMS)));
            training(directory, train, valid).launch_on(ranks, Net::new(rank).learner(0.1)).unwrap();
        });
        let mut loaded = dataset.loaded.lock().unwrap().clone();
        loaded.sort();
        assert_eq!(loaded, Vec::from_iter((0..15).flat_map(|item| [item; EPOCHS])));
    }
}

#[test]
fn all_ranks_end_with_the_same_batch_norm_statistics() {
    let norms = run(2, |ranks, rank, directory| {
        let net = Net { norm: Some(BatchNormConfig::new(3).init(&device())), ..Net::new(rank) };
        let result = sharded(ranks, directory, numbers(12)).launch_on(ranks, net.learner(0.1)).unwrap();
        let norm = result.model.norm.unwrap();
        [weights(&norm.running_mean), weights(&norm.running_var)]
    });
    assert_eq!(norms[0], norms[1]);
    assert_ne!(norms[0][0], [0.0; 3]);
}

#[test]
fn early_stopping_stops_all_ranks() {
    let epochs = run(3, |ranks, rank, directory| {
        let condition = StoppingCondition::NoImprovementSince { n_epochs: 1 };
        let (loss, lowest) = (LossMetric::new(), Direction::Lowest);
        let rule = MetricEarlyStoppingStrategy::new(&loss, Aggregate::Mean, lowest, Split::Valid, condition);
        let training = sharded(ranks, directory, numbers(ITEMS)).early_stopping(rule);
        training.launch_on(ranks, Net::new(rank).learner(0.0)).unwrap();
        metric(directory, "Loss").len() / 2
    });
    assert_eq!(epochs, [2; 3]);
}

#[test]
fn interrupting_one_rank_interrupts_all() {
    let models = run(3, |ranks, rank, directory| {
        let training = sharded(ranks, directory, numbers(ITEMS));
        if rank == 2 {
            training.interrupter().stop(None);
        }
        let result = training.launch_on(ranks, Net::new(rank).learner(0.1)).unwrap();
        assert!(result.interrupted.is_some());
        weights(&result.model)
    });
    assert_eq!(models, vec![weights(&Net::new(0)); 3]);
}

#[test]
fn one_ranks_dataset_error_reaches_all() {
    assert_all_fail("the disk is gone", |ranks, rank, directory| {
        let training = sharded(ranks, directory, Numbers { unreadable: rank == 1, ..numbers(ITEMS) });
        training.launch_on(ranks, Net::new(rank).learner(0.1)).map(drop)
    });
}

#[test]
fn failure_to_write_the_last_checkpoint_reaches_all() {
    assert_all_fail("Checkpoint error", |ranks, rank, directory| {
        let training = sharded(ranks, directory, numbers(ITEMS)).num_epochs(1);
        let training = training.with_shared_checkpointers(ranks, "/dev/null");
        training.launch_on(ranks, Net::new(rank).learner(0.1)).map(drop)
    });
}

#[test]
fn datasets_of_different_lengths_are_refused() {
    assert_all_fail("their lengths are [13, 14, 15]", |ranks, rank, directory| {
        let training = sharded(ranks, directory, numbers(ITEMS + rank));
        training.launch_on(ranks, Net::new(rank).learner(0.1)).map(drop)
    });
}

#[test]
fn models_of_different_shapes_are_refused() {
    assert_all_fail("has shape [3, 3], but [2, 3] on rank 0", |ranks, rank, directory| {
        let dense = Param::from_tensor(Tensor::zeros([2 + rank / 2, 3], &device()));
        let training = sharded(ranks, directory, numbers(ITEMS));
        training.launch_on(ranks, Net { dense, ..Net::new(rank) }.learner(0.1)).map(drop)
    });
}

#[test]
fn outputs_of_different_widths_are_refused() {
    assert_all_fail("pad them to a fixed length", |ranks, rank, directory| {
        let training = sharded(ranks, directory, numbers(ITEMS));
        training.launch_on(ranks, Net { padding: rank, ..Net::new(rank) }.learner(0.1)).map(drop)
    });
}
