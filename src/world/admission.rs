//! Letting newcomers into a running job.

use super::World;
use crate::{
    Op, Result,
    client::{
        comm::{Comm, Tell},
        handle::ProcessHandle,
    },
    engine::Work,
    job::fault::Fault,
    reduce::{Reducer, type_of},
    schedule::{Collective, Widths},
    signature::{Kind, Signature},
    telemetry::ControlCall,
};

impl World {
    /// Lets in the processes that wait in `init` to join the job, and returns their ranks, which follow the present
    /// ones. It is a collective of the world from `init`. With nobody waiting it costs about a barrier.
    ///
    /// Newcomers come from `rankwise run --respawn K` or `--max-ranks N`. Their `init` returns when this does, so
    /// the next call here must be the first one there. Subgroups go on as they were, without the newcomers.
    ///
    /// Nobody is let in while a message of this world has yet to be received, or a receive is posted: it could not
    /// carry over to the larger world.
    ///
    /// # Errors
    ///
    /// As for any collective. If a rank dies meanwhile, some may get the larger world and fail in its first call.
    /// All then [`shrink`](Self::shrink) as usual, and the newcomers are either in that world or still waiting.
    #[inline]
    #[track_caller]
    pub fn admit(&mut self) -> impl Future<Output = Result<Vec<usize>>> {
        self.engine.note_caller();
        async move {
            self.check_from_init("admit")?;
            match (self.agree_to_admit().await?, &self.comm.process) {
                (Some(call), Some(process)) => Box::pin(self.grow(process.clone(), call)).await,
                _ => Ok(Vec::new()),
            }
        }
    }

    /// Whether this process joined a running job, so that its `init` returned through the others' [`admit`](Self::admit).
    ///
    /// Its [`job_rank`](Self::job_rank) is then one that the job has never used before.
    pub fn is_newcomer(&self) -> bool {
        self.comm.job_rank() >= self.comm.peer_table.0.launched()
    }

    /// Makes the collective, and returns its signature if all are to ask the coordinator for a larger world.
    async fn agree_to_admit(&mut self) -> Result<Option<Signature>> {
        self.engine.wait_for_started().await?;
        let (call, element) = (Signature::new(Kind::Admit), type_of::<i64>());
        let reducer = self.engine.begin(call, Reducer::new(element, Op::Sum, self.size()))?;
        let call = self.engine.signature();
        let knows_of_newcomers = self.comm.process.as_ref().is_some_and(|process| process.has_newcomers());
        let (unreceived, has_requests) = self.engine.open_messages();
        let mut sums = [knows_of_newcomers.into(), unreceived, has_requests.into()];
        let collective = Collective::Allreduce { len: size_of_val(&sums), widths: Widths::of(element) };
        self.engine.finish(&mut Work::new(collective, &[], &mut sums[..]).reducing(reducer)).await?;
        match sums {
            [0, ..] => Ok(None),
            [_, 0, 0] => Ok(Some(call)),
            _ => {
                if self.rank() == 0 {
                    self.comm.postponed.call_once(|| {
                        tracing::warn!(target: "rankwise", "admit lets nobody in while a message has yet to be received, or a receive is posted");
                    });
                }
                Ok(None)
            }
        }
    }

    async fn grow(&mut self, process: ProcessHandle, call: Signature) -> Result<Vec<usize>> {
        /// The others may be in the larger world already, so a failure of this one alone would not reach them.
        struct CancelOnDrop<'a>(&'a Comm, Signature);

        impl Drop for CancelOnDrop<'_> {
            fn drop(&mut self) {
                let Self(comm, call) = *self;
                comm.fail(Tell::Job, 0, Fault::Cancelled { rank: comm.job_rank(), call }, &call.title());
            }
        }

        let _shown = self.show(ControlCall::Admit, None, self.engine.site());
        let guard = CancelOnDrop(&self.comm, call);
        let answer = process.admit(self.timeout()).await;
        std::mem::forget(guard);
        let Some(membership) = answer else {
            return match self.comm.inbox.verdict(call.number) {
                Some(verdict) => Err(self.engine.fail_with(Tell::Nobody, verdict, Some(call))),
                None => Ok(Vec::new()),
            };
        };
        let before = self.size();
        self.replace_comm(Comm::admitted(process, membership, self.comm.job.clone(), self.timeout())?)?;
        Ok((before..self.size()).collect())
    }
}
