//! A small convolutional network for handwritten digits. Nothing here uses rankwise.

#[path = "../../digits/mod.rs"]
pub mod digits;

use burn::data::{dataloader::batcher::Batcher, dataset::InMemDataset};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{Linear, LinearConfig, loss::CrossEntropyLossConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::train::{ClassificationOutput, InferenceStep, TrainOutput, TrainStep};

use digits::{PIXELS, model::DIGITS};

const CHANNELS: usize = 8;

/// The pixels, and the digit that they show.
pub type Image = ([f32; PIXELS], u8);

/// The training set and the validation set.
pub fn datasets() -> (InMemDataset<Image>, InMemDataset<Image>) {
    let dataset = |samples: Vec<digits::Sample>| {
        InMemDataset::new(samples.iter().map(|sample| (sample.pixels, sample.digit)).collect())
    };
    let (train, valid) = digits::load();
    (dataset(train), dataset(valid))
}

#[derive(Clone, Debug)]
pub struct Batch {
    images: Tensor<4>,
    digits: Tensor<1, Int>,
}

pub struct ImageBatcher;

impl Batcher<Image, Batch> for ImageBatcher {
    fn batch(&self, items: Vec<Image>, device: &Device) -> Batch {
        let pixels = Vec::from_iter(items.iter().flat_map(|(pixels, _)| *pixels));
        let digits = Vec::from_iter(items.iter().map(|(_, digit)| i32::from(*digit)));
        Batch {
            images: Tensor::from_data(TensorData::new(pixels, [items.len(), 1, 8, 8]), device),
            digits: Tensor::from_data(TensorData::new(digits, [items.len()]), device),
        }
    }
}

#[derive(Module, Debug)]
pub struct Cnn {
    convolution: Conv2d,
    output: Linear,
}

impl Cnn {
    pub fn new(device: &Device) -> Self {
        Self {
            convolution: Conv2dConfig::new([1, CHANNELS], [4, 4]).with_stride([2, 2]).init(device),
            output: LinearConfig::new(CHANNELS * 3 * 3, DIGITS).init(device),
        }
    }

    fn classify(&self, batch: Batch) -> ClassificationOutput {
        let features = gelu(self.convolution.forward(batch.images));
        let logits = self.output.forward(features.flatten::<2>(1, 3));
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        ClassificationOutput::new(loss.forward(logits.clone(), batch.digits.clone()), logits, batch.digits)
    }
}

impl TrainStep for Cnn {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(batch);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Cnn {
    type Input = Batch;
    type Output = ClassificationOutput;

    fn step(&self, batch: Batch) -> ClassificationOutput {
        self.classify(batch)
    }
}
