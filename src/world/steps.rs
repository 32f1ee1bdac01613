//! The part of a training loop that follows changes of membership.

use std::panic::Location;

use super::{World, collectives::gather};
use crate::{
    Element, Error, ErrorKind, Result,
    coordinator::protocol::ToCoordinator,
    engine::Note,
    job::fault::Fault,
    schedule::Blocks,
    signature::{Kind, Signature},
    sys::{self, Site},
};

/// What [`World::begin_step`] has found. All ranks that stay get the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "a rank that has left must stop"]
pub enum StepStart {
    /// The world is that of the last step.
    SameWorld,
    /// This is the first step of a world. Make its subgroups and buckets, and divide the data among its ranks.
    NewWorld,
    /// This rank was asked to leave, and is out of the job. Its step and its state are fit to be saved.
    Left,
}

impl World {
    /// Gets the world from `init` ready for a step of training, whatever has happened since the last.
    ///
    /// It [shrinks](Self::shrink) if a call on any of this rank's worlds has returned a
    /// [recoverable](Error::is_recoverable) error, [admits](Self::admit) newcomers,
    /// [brings all to one step and state](Self::sync_state), and lets go of the ranks that
    /// [want to leave](Self::leave_on_sigterm). It starts again if a rank is lost meanwhile. When nothing has changed it costs two small collectives.
    ///
    /// Every rank calls it before each step and once after the last, and a newcomer makes it its first collective.
    /// A step must change `step` and `state` together, after its last call has succeeded.
    ///
    /// ```
    /// use rankwise::{Op, StepStart, blocking::World};
    ///
    /// let mut world = World::init()?;
    /// let (mut step, mut weights) = (0, [0.0f32]);
    /// while world.begin_step(&mut step, &mut [&mut weights])? != StepStart::Left && step < 100 {
    ///     match world.allreduce_one(weights[0] - 1.0, Op::Mean) {
    ///         Ok(slope) => (step, weights[0]) = (step + 1, weights[0] - 0.1 * slope),
    ///         Err(error) if error.is_recoverable() => {}
    ///         Err(error) => return Err(error),
    ///     }
    /// }
    /// world.close()?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Any error is final: too few ranks are left, this one has been evicted, or the job cannot shrink. Ranks whose
    /// steps differ although no call has failed have a mismatch.
    #[inline]
    #[track_caller]
    pub fn begin_step<T: Element>(
        &mut self,
        step: &mut u64,
        state: &mut [impl AsMut<[T]>],
    ) -> impl Future<Output = Result<StepStart>> {
        let site = Some(Location::caller());
        async move {
            let mut slices = Vec::from_iter(state.iter_mut().map(AsMut::as_mut));
            let start = self.prepare_step(step, &mut slices, site).await;
            self.engine.hold_site(None);
            start
        }
    }

    /// Has this rank leave the job at its next [`begin_step`](Self::begin_step), which then returns
    /// [`StepStart::Left`]. The others go on from that step, and repeat no work. It is no collective.
    pub fn request_leave(&self) {
        // The parent's threads may have held the lock.
        if !self.comm.fork.in_child() {
            self.comm.job.recovery.request_leave();
        }
    }

    /// Makes SIGTERM a [`request_leave`](Self::request_leave), for the rest of this process's life.
    ///
    /// The signal then no longer ends the process. A handler that the program has installed still runs.
    pub fn leave_on_sigterm(&self) -> Result<()> {
        sys::catch_sigterm().map_err(|cause| Error::io("catch SIGTERM", cause))
    }

    fn wants_to_leave(&self) -> bool {
        sys::has_had_sigterm() || self.comm.job.recovery.is_leave_requested()
    }

    /// A newcomer enters this loop where the members are after admitting it.
    async fn prepare_step<T: Element>(
        &mut self,
        step: &mut u64,
        slices: &mut [&mut [T]],
        site: Site,
    ) -> Result<StepStart> {
        self.check_from_init("begin a step")?;
        let mut start = StepStart::SameWorld;
        loop {
            if let Some(fault) = self.comm.job.recovery.interruption() {
                // Until a world is in step, this rank may have the only copy of the state.
                let may_leave = self.is_in_step;
                if may_leave && self.wants_to_leave() {
                    return Ok(self.leave_job());
                }
                match Box::pin(self.shrink_at(site)).await {
                    Ok(_) => {}
                    // A signal to the whole job reaches some ranks a moment after the others.
                    Err(_) if may_leave && self.wants_to_leave() => return Ok(self.leave_job()),
                    Err(error) if error.kind() == ErrorKind::Config => {
                        self.comm.check()?;
                        return Err(self.comm.error(&fault, ""));
                    }
                    Err(error) => return Err(error),
                }
            }
            if !self.is_in_step {
                start = StepStart::NewWorld;
            }
            self.engine.hold_site(site);
            match self.try_to_keep_world(step, slices).await {
                Ok(true) => return Ok(start),
                Ok(false) => {}
                Err(error) if error.is_recoverable() && self.comm.job.recovery.interruption().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Brings all ranks in step, and returns whether the world stays as it is: nobody leaves, and nobody comes.
    async fn try_to_keep_world<T: Element>(
        &mut self,
        step: &mut u64,
        slices: &mut [&mut [T]],
    ) -> Result<bool> {
        if !self.is_in_step {
            Box::pin(self.sync_slices(step, slices)).await?;
            self.is_in_step = true;
        }
        // Newcomers go first, so that they can get the state and make up the numbers before anybody leaves.
        if !self.admit().await?.is_empty() {
            return Ok(false);
        }
        let ranks = self.gather_leavers(*step).await?;
        if ranks.is_empty() {
            return Ok(true);
        }
        self.comm.job.recovery.note(self.comm.key.id.generation, &Fault::Leaving { ranks });
        Ok(false)
    }

    /// The job ranks of those that want to leave.
    async fn gather_leavers(&mut self, step: u64) -> Result<Vec<usize>> {
        self.engine.wait_for_started().await?;
        self.engine.begin(Signature::new(Kind::BeginStep).digest([step]), Ok(()))?;
        let (ours, mut wishes, note) =
            ([u8::from(self.wants_to_leave())], vec![0; self.size()], format!("step {step}"));
        self.engine
            .finish(&mut gather(Some(&ours), &mut wishes, Blocks::Equal(1)).noting(Note::Text(&note)))
            .await?;
        Ok(self
            .comm
            .members
            .iter()
            .zip(wishes)
            .filter(|(_, wish)| *wish != 0)
            .map(|(&member, _)| member)
            .collect())
    }

    /// Says goodbye now, so that the others do not wait while this rank saves its state.
    fn leave_job(&mut self) -> StepStart {
        self.comm.job.recovery.set_left();
        if let Some(process) = &self.comm.process {
            process.fail(&Fault::Leaving { ranks: vec![process.rank] });
            process.report_now(ToCoordinator::Goodbye);
        }
        StepStart::Left
    }
}
