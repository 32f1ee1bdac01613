//! burn's training loop with the collectives added, as a strategy for `SupervisedTraining`.

use std::path::Path;
use std::sync::{Arc, mpsc};

use burn::data::dataloader::{DataLoader, Progress};
use burn::train::checkpoint::FileCheckpointer;
use burn::train::renderer::CliMetricsRenderer;
use burn::train::{
    CustomLearningStrategy, EventProcessorTraining, InferenceStep, Interrupter, Learner, LearnerEvent,
    LearnerModel, LearningResult, SupervisedLearningStrategy, SupervisedTraining,
    SupervisedTrainingEventProcessor, TrainLoader, TrainStep, TrainingComponents, TrainingItem,
    TrainingStrategy, ValidLoader,
};
use rankwise::Op;

use super::checkpoint::SharedCheckpointer;
use super::metrics::{Gather, Shares};
use super::weights::{self, GradientSums};
use super::{Ranks, Result, data};

/// The methods of `SupervisedTraining` that need the ranks.
pub trait Distribute<M: LearnerModel> {
    /// Replaces `with_default_checkpointers`, with the same files. Rank 0 reads them for all ranks.
    fn with_shared_checkpointers(self, ranks: &Ranks, directory: impl AsRef<Path>) -> Self;

    /// Replaces `launch`. All ranks get the same model, and an error on one rank is an error on all.
    fn launch_on(self, ranks: &Ranks, learner: Learner<M>) -> Result<LearningResult<M>>;
}

impl<M> Distribute<M> for SupervisedTraining<M>
where
    M: LearnerModel + TrainStep<Output: Gather> + InferenceStep<Output: Gather>,
{
    fn with_shared_checkpointers(self, ranks: &Ranks, directory: impl AsRef<Path>) -> Self {
        let directory = directory.as_ref().join("checkpoint");
        let files = |name| SharedCheckpointer(ranks.clone(), FileCheckpointer::new(&directory, name));
        self.with_custom_checkpointers(files("model"), files("optim"), files("scheduler"))
    }

    #[allow(clippy::arc_with_non_send_sync, reason = "burn asks for an `Arc`")]
    fn launch_on(mut self, ranks: &Ranks, learner: Learner<M>) -> Result<LearningResult<M>> {
        let (errors, error) = mpsc::channel();
        let strategy = DataParallel { ranks: ranks.clone(), errors };
        let strategy: CustomLearningStrategy<M> = if ranks.rank == 0 {
            Arc::new(strategy)
        } else {
            self = self.with_application_logger(None).renderer(Box::new(CliMetricsRenderer::new()));
            Arc::new(Silent(strategy))
        };
        let result = self.with_training_strategy(TrainingStrategy::Custom(strategy)).launch(learner);
        if let Ok(error) = error.try_recv() {
            return Err(error);
        }
        if let Some(error) = result.error {
            return ranks.abort_on_error(Err(error.into()));
        }
        ranks.world().barrier()?;
        Ok(result)
    }
}

type Events<M> = SupervisedTrainingEventProcessor<M>;

struct DataParallel {
    ranks: Ranks,
    /// burn's own error type has no place for rankwise's.
    errors: mpsc::Sender<Box<dyn std::error::Error>>,
}

impl DataParallel {
    fn run<M>(
        &self,
        parts: &mut TrainingComponents<M>,
        learner: &mut Learner<M>,
        (train, valid): (TrainLoader<M>, ValidLoader<M>),
        first_epoch: usize,
    ) -> Result<()>
    where
        M: LearnerModel + TrainStep<Output: Gather> + InferenceStep<Output: Gather>,
    {
        let TrainingComponents { event_processor: events, event_store, interrupter, .. } = parts;
        let ranks = &self.ranks;
        let mut device = learner.model().devices()[0].clone();
        if !device.is_autodiff() {
            device = device.autodiff();
        }
        learner.fork(&device);
        weights::broadcast(ranks, learner)?;
        let (train, valid) = (train.to_device(&device), valid.to_device(&device.inner()));
        // Each iterator advances the shuffle, so a resumed run gets the batches of an uninterrupted one.
        for _ in 1..first_epoch {
            drop((train.iter(), valid.iter()));
        }

        let reports = ranks.rank == 0;
        let report_train =
            |events: &mut Events<M>, event| if reports { events.process_train(event) } else { Ok(()) };
        let report_valid =
            |events: &mut Events<M>, event| if reports { events.process_valid(event) } else { Ok(()) };
        let accumulation = parts.grad_accumulation.unwrap_or(1);
        for epoch in first_epoch..=parts.num_epochs {
            let mut sums = GradientSums::default();
            report_train(
                events,
                LearnerEvent::StartSplit { epoch_number: epoch, total_items: train.num_items() },
            )?;
            self.each_batch(&*train, interrupter, |batch, shares, progress, iteration| {
                let output = learner.train_step(batch);
                sums.add(&learner.model(), output.grads, shares.weight());
                if iteration.is_multiple_of(accumulation) || progress.is_completed() {
                    learner.lr_step();
                    learner.optimizer_step(sums.reduce(ranks, &learner.model())?);
                }
                let output = output.item.gather(shares)?;
                let item = TrainingItem::new(output, progress, Some(iteration), Some(learner.lr_current()));
                Ok(report_train(events, LearnerEvent::ProcessedItem(item))?)
            })?;
            report_train(events, LearnerEvent::EndSplit(epoch))?;
            // The trained weights are already equal, but batch norm's running statistics are not.
            weights::broadcast(ranks, learner)?;
            if self.should_stop(interrupter)? {
                break;
            }

            let model = learner.model().valid();
            report_valid(
                events,
                LearnerEvent::StartSplit { epoch_number: epoch, total_items: valid.num_items() },
            )?;
            self.each_batch(&*valid, interrupter, |batch, shares, progress, iteration| {
                let output = InferenceStep::step(&model, batch).gather(shares)?;
                let item = TrainingItem::new(output, progress, Some(iteration), None);
                Ok(report_valid(events, LearnerEvent::ProcessedItem(item))?)
            })?;
            report_valid(events, LearnerEvent::EndSplit(epoch))?;
            report_train(events, LearnerEvent::EndEpoch(epoch))?;
            events.flush()?;
            if self.should_stop(interrupter)? {
                break;
            }

            if reports && let Some(checkpointer) = &mut parts.checkpointer {
                checkpointer.checkpoint(learner, epoch, event_store);
            }
            let early_stopping = parts.early_stopping.as_mut();
            if self.any(reports && early_stopping.is_some_and(|rule| rule.should_stop(epoch, event_store)))? {
                break;
            }
        }
        Ok(())
    }

    /// Calls `step` with each batch, its shares, the progress and its number, until any rank is interrupted.
    fn each_batch<B>(
        &self,
        loader: &dyn DataLoader<B>,
        interrupter: &Interrupter,
        mut step: impl FnMut(B, &Shares, Progress, usize) -> Result<()>,
    ) -> Result<()> {
        let lengths = self.ranks.world().allgather(&[loader.num_items()])?;
        if lengths.iter().any(|&length| length != lengths[0]) {
            return Err(
                format!("every rank needs the whole dataset, but their lengths are {lengths:?}").into()
            );
        }
        let (mut batches, mut done, mut iteration) = (loader.iter(), 0, 0);
        while done < lengths[0] && !self.should_stop(interrupter)? {
            let batch = batches.next().ok_or("the data loader ended early")??;
            let progress = batches.progress();
            let ours = data::share(progress.items_processed - done, self.ranks.rank, self.ranks.size).len();
            // With several workers, batches come in any order, so a rank cannot work out the others' shares.
            let counts = self.ranks.world().allgather(&[ours])?;
            (done, iteration) = (progress.items_processed, iteration + 1);
            step(batch, &Shares { ranks: &self.ranks, counts }, progress, iteration)?;
        }
        Ok(())
    }

    /// Whether any rank has been interrupted, in which case all are.
    fn should_stop(&self, interrupter: &Interrupter) -> Result<bool> {
        if let Some(error) = interrupter.error() {
            return Err(error.into());
        }
        let stop = self.any(interrupter.should_stop())?;
        if stop {
            interrupter.stop(None);
        }
        Ok(stop)
    }

    fn any(&self, ours: bool) -> Result<bool> {
        Ok(self.ranks.world().allreduce_one(u8::from(ours), Op::Max)? == 1)
    }
}

impl<M> SupervisedLearningStrategy<M> for DataParallel
where
    M: LearnerModel + TrainStep<Output: Gather> + InferenceStep<Output: Gather>,
{
    fn fit(
        &self,
        mut parts: TrainingComponents<M>,
        mut learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, Events<M>) {
        let result = self.run(&mut parts, &mut learner, (train, valid), first_epoch);
        if let Err(error) = self.ranks.abort_on_error(result) {
            self.errors.send(error).expect("launch_on is waiting");
        }
        (learner.model(), parts.event_processor)
    }
}

/// A strategy without burn's opening message and summary, for the ranks after the first.
struct Silent<S>(S);

impl<M: LearnerModel, S: SupervisedLearningStrategy<M>> SupervisedLearningStrategy<M> for Silent<S> {
    fn train(
        &self,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        parts: TrainingComponents<M>,
    ) -> LearningResult<M> {
        let (interrupter, first_epoch) = (parts.interrupter.clone(), parts.checkpoint.unwrap_or(0) + 1);
        let (model, events) = self.fit(parts, learner, train, valid, first_epoch);
        let (interrupted, error) = (interrupter.interruption(), interrupter.error());
        LearningResult { model: model.valid(), renderer: events.renderer(), interrupted, error }
    }

    fn fit(
        &self,
        parts: TrainingComponents<M>,
        learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, Events<M>) {
        self.0.fit(parts, learner, train, valid, first_epoch)
    }
}
