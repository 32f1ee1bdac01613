//! Trains a small CNN on handwritten digits. Arguments: `DIRECTORY EPOCHS [EPOCH_TO_RESUME_FROM]`.

mod distributed;
pub mod model;

use std::path::Path;

use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{Learner, SupervisedTraining};

use distributed::{Distribute, Ranks};
use model::{Cnn, ImageBatcher};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (directory, epochs, resume) = match arguments.as_slice() {
        [directory, epochs] => (Path::new(directory), epochs, None),
        [directory, epochs, resume] => (Path::new(directory), epochs, Some(resume)),
        _ => return Err("expected the arguments DIRECTORY EPOCHS [EPOCH_TO_RESUME_FROM]".into()),
    };
    let ranks = Ranks::init()?;
    let device = Device::flex().autodiff();
    device.seed(1);

    let (train, valid) = model::datasets();
    let train = ranks.loader(ImageBatcher).batch_size(64).shuffle(2).build(train);
    let valid = ranks.loader(ImageBatcher).batch_size(64).build(valid);
    let mut training = SupervisedTraining::new(directory, train, valid)
        .metrics((AccuracyMetric::new(), LossMetric::new()))
        .with_shared_checkpointers(&ranks, directory)
        .num_epochs(epochs.parse().map_err(|_| "EPOCHS must be a number")?)
        .summary();
    if let Some(epoch) = resume {
        training = training.checkpoint(epoch.parse().map_err(|_| "EPOCH_TO_RESUME_FROM must be a number")?);
    }

    let schedule = ExponentialLrSchedulerConfig::new(0.03, 0.99).init()?;
    let learner = Learner::new(Cnn::new(&device), AdamConfig::new().init(), schedule);
    let result = training.launch_on(&ranks, learner)?;
    if let Some(error) = result.error {
        return Err(error.into());
    }
    ranks.save_file(result.model, directory.join("model.bpk"))?;
    ranks.close()
}
