//! Joins the ranks' outputs of a step, so that any of burn's metrics is that of the whole batch.

use burn::tensor::{Tensor, TensorData, kind::Basic};
use burn::train::{ClassificationOutput, MultiLabelClassificationOutput, RegressionOutput, SequenceOutput};
use rankwise::Op;

use super::{Ranks, Result};

/// A step's output. Implement this for an output type of your own.
pub trait Gather: Sized {
    /// Passes each field through a method of `shares`.
    fn gather(self, shares: &Shares) -> Result<Self>;
}

/// How one batch is divided among the ranks.
pub struct Shares<'a> {
    pub(super) ranks: &'a Ranks,
    /// The items in each rank's share.
    pub(super) counts: Vec<usize>,
}

impl Shares<'_> {
    /// The mean over the batch's items, given the mean over this rank's.
    pub fn mean(&self, tensor: Tensor<1>) -> Result<Tensor<1>> {
        let mean = tensor.clone().mean().try_into_scalar::<f64>()?;
        let part = self.weight().map_or(0.0, |weight| weight * mean);
        Ok(Tensor::from_data([self.ranks.world().allreduce_one(part, Op::Sum)?], &tensor.device()))
    }

    /// On rank 0, all ranks' rows in the batch's order. The other ranks keep their own.
    pub fn rows<const D: usize, K: Basic>(&self, tensor: Tensor<D, K>) -> Result<Tensor<D, K>> {
        let (mut world, mut shape) = (self.ranks.world(), tensor.dims());
        let shapes = world.allgather(&shape)?;
        if let Some(other) = shapes.chunks(D).find(|other| other[1..] != shape[1..]) {
            let advice = "pad them to a fixed length";
            return Err(format!("cannot join outputs of shapes {shape:?} and {other:?}: {advice}").into());
        }
        let data = tensor.to_data();
        let ours = if self.weight().is_some() { data.as_bytes() } else { &[] };
        let Some(all) = world.gatherv(ours, 0)? else { return Ok(tensor) };
        let senders = shapes.chunks(D).zip(&self.counts).filter(|&(_, &count)| count > 0);
        shape[0] = senders.map(|(shape, _)| shape[0]).sum();
        let all = TensorData::from_bytes_vec(all.into_vec(), shape, data.dtype());
        Ok(Tensor::from_data(all, (&tensor.device(), tensor.dtype())))
    }

    /// This rank's fraction of the batch, unless its share is empty.
    pub(super) fn weight(&self) -> Option<f64> {
        let ours = self.counts[self.ranks.rank];
        (ours > 0).then(|| ours as f64 / self.counts.iter().sum::<usize>() as f64)
    }
}

impl Gather for ClassificationOutput {
    fn gather(self, shares: &Shares) -> Result<Self> {
        Ok(Self::new(shares.mean(self.loss)?, shares.rows(self.output)?, shares.rows(self.targets)?))
    }
}

impl Gather for MultiLabelClassificationOutput {
    fn gather(self, shares: &Shares) -> Result<Self> {
        Ok(Self::new(shares.mean(self.loss)?, shares.rows(self.output)?, shares.rows(self.targets)?))
    }
}

impl Gather for RegressionOutput {
    fn gather(self, shares: &Shares) -> Result<Self> {
        Ok(Self::new(shares.mean(self.loss)?, shares.rows(self.output)?, shares.rows(self.targets)?))
    }
}

impl Gather for SequenceOutput {
    fn gather(self, shares: &Shares) -> Result<Self> {
        let (loss, logits) = (shares.mean(self.loss)?, shares.rows(self.logits)?);
        let predictions = self.predictions.map(|tensor| shares.rows(tensor)).transpose()?;
        Ok(Self::new(loss, logits, predictions, shares.rows(self.targets)?))
    }
}
