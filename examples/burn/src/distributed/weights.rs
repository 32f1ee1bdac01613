//! Broadcasts a model's weights, and averages its gradients.
//!
//! Each process draws its own `ParamId`s, so tensors are matched by their place in the module.

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn::tensor::kind::Basic;
use burn::train::{Learner, LearnerModel};
use rankwise::Op;

use super::{Ranks, Result};

/// Replaces each tensor of the model with rank 0's. The `ParamId`s stay, since the optimiser refers to them.
pub fn broadcast<M: LearnerModel>(ranks: &Ranks, learner: &mut Learner<M>) -> Result<()> {
    // This applies batch norm's last update, which would otherwise overwrite rank 0's statistics.
    learner.model().valid();
    let mut mapper = Broadcast { ranks, outcome: Ok(()) };
    let model = learner.model().map(&mut mapper);
    mapper.outcome?;
    learner.load_model(model.into_record());
    Ok(())
}

struct Broadcast<'a> {
    ranks: &'a Ranks,
    outcome: Result<()>,
}

impl Broadcast<'_> {
    fn tensor<const D: usize, K: Basic>(&mut self, tensor: Tensor<D, K>) -> Tensor<D, K> {
        if self.outcome.is_err() {
            return tensor;
        }
        let mut data = tensor.to_data();
        let error = match self.ranks.world().broadcast_value(&mut data, 0) {
            Err(error) => error.into(),
            Ok(()) if *data.shape() != tensor.shape() => {
                let (ours, theirs) = (tensor.dims(), data.shape().as_slice());
                format!("the models differ: a tensor has shape {ours:?}, but {theirs:?} on rank 0").into()
            }
            Ok(()) => return Tensor::from_data(data, (&tensor.device(), tensor.dtype())),
        };
        self.outcome = Err(error);
        tensor
    }
}

impl ModuleMapper for Broadcast<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| self.tensor(tensor))
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        param.map(|tensor| self.tensor(tensor))
    }

    fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
        param.map(|tensor| self.tensor(tensor))
    }
}

/// The weighted sum of gradients since the last step: a buffer for each trained parameter, in the module's order.
///
/// A buffer's last element counts the gradients in it. A parameter that no rank used must get none, not zeros.
#[derive(Default)]
pub struct GradientSums(Vec<Vec<f32>>);

impl GradientSums {
    /// Adds this rank's gradients of one batch. They have no `weight` if its share was empty.
    pub fn add(&mut self, model: &impl Module, gradients: GradientsParams, weight: Option<f64>) {
        struct Add<'a>(&'a mut Vec<Vec<f32>>, usize, GradientsParams, Option<f64>);

        impl ModuleVisitor for Add<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                let Self(sums, index, gradients, weight) = self;
                if !param.is_require_grad() {
                    return;
                }
                if *index == sums.len() {
                    sums.push(vec![0.0; param.lazy_shape().num_elements() + 1]);
                }
                if let (Some(gradient), Some(weight)) = (gradients.remove::<D>(param.id), *weight) {
                    let data = gradient.into_data().convert::<f32>();
                    let values = data.as_slice::<f32>().expect("it was converted");
                    for (sum, value) in sums[*index].iter_mut().zip(values) {
                        *sum += weight as f32 * value;
                    }
                    sums[*index][values.len()] += 1.0;
                }
                *index += 1;
            }
        }

        model.visit(&mut Add(&mut self.0, 0, gradients, weight));
    }

    /// Sums over the ranks, and starts again from zero.
    pub fn reduce(&mut self, ranks: &Ranks, model: &impl Module) -> Result<GradientsParams> {
        struct Register(std::vec::IntoIter<Vec<f32>>, GradientsParams);

        impl ModuleVisitor for Register {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if param.is_require_grad()
                    && let Some(mut sum) = self.0.next()
                    && sum.pop() != Some(0.0)
                {
                    let weights = param.val();
                    let data = TensorData::new(sum, weights.shape());
                    let gradient = Tensor::<D>::from_data(data, (&weights.device().inner(), weights.dtype()));
                    self.1.register(param.id, gradient);
                }
            }
        }

        ranks.world().allreduce_many(&mut self.0, Op::Sum)?;
        let mut register = Register(std::mem::take(&mut self.0).into_iter(), GradientsParams::new());
        model.visit(&mut register);
        Ok(register.1)
    }
}
