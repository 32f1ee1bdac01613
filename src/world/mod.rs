//! The public calls.

use std::{fmt, sync::Arc};

pub use self::{buckets::Buckets, gathered::Gathered, pending::Pending};
use self::{eager::Eager, engine::Engine, lent::Lent, messages::Office, pending::Awaiting};
use crate::{
    Config, Error, Result,
    client::comm::Comm,
    job::fault::Fault,
    schedule::tuning::Tuning,
    signature::{Kind, Signature},
    telemetry::{ControlCall, stats::CallStats},
    text::MAX_TEXT,
    transport::wait::{Mode, give_turn},
};

mod arguments;
mod background;
pub mod blocking;
mod blocks;
mod buckets;
mod collectives;
mod eager;
mod elastic;
mod engine;
mod gathered;
mod groups;
mod job;
mod lent;
mod messages;
mod pending;
mod spawn;
#[cfg(test)]
mod tests;
mod values;

/// Calls that never have to wait still give an async caller's runtime a turn this often.
const CALLS_PER_TURN: u32 = 512;

/// The ranks of a job, as one of them sees it.
///
/// Every rank must make the same collective calls in the same order. A call returns `Ok` only if all
/// did; otherwise every rank gets an [`Error`](crate::Error) that names the ranks at fault. After an
/// error the call's output is unspecified, and the world returns that error from every collective.
///
/// The futures work on any runtime, and the caller's task does the work.
/// [`blocking::World`] has the same calls without `await`.
///
/// # Cancel safety
///
/// Dropping a call before its first poll has no effect. Dropping it later breaks the world with
/// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), here and on the other ranks.
pub struct World {
    comm: Arc<Comm>,
    mode: Mode,
    calls: u32,
    engine: Lent<Engine>,
    /// While the engine is lent, how many collectives have been called.
    promised: u64,
    office: Option<Office>,
    /// The call that has begun and not ended, if it is a message or is waiting for the engine.
    posting: Option<Signature>,
    /// Where blocks start, kept between calls so that they allocate nothing.
    starts: Vec<usize>,
}

impl World {
    /// Joins the job that started this process, and returns once all its ranks have.
    ///
    /// A process that no launcher started gets a world of one.
    pub async fn init() -> Result<Self> {
        Self::init_with(Config::new()).await
    }

    /// [`init`](Self::init) with settings of your own.
    pub async fn init_with(config: Config) -> Result<Self> {
        Self::join(config, None).await
    }

    /// Only tests pass `tuning`.
    pub(crate) async fn join(config: Config, tuning: Option<Tuning>) -> Result<Self> {
        Self::seated(Comm::join(&config.checked()?).await?, tuning, Mode::Async)
    }

    fn seated(comm: Comm, tuning: Option<Tuning>, mode: Mode) -> Result<Self> {
        Ok(Self::around(Box::new(Engine::new(Arc::new(comm), tuning)?), mode))
    }

    fn around(mut engine: Box<Engine>, mode: Mode) -> Self {
        engine.set_mode(mode);
        let (comm, engine) = (engine.comm.clone(), Lent::new(engine));
        Self { comm, mode, engine, calls: 0, promised: 0, office: None, posting: None, starts: Vec::new() }
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.comm.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.comm.size()
    }

    /// This rank's number among the world's ranks on this host.
    pub fn local_rank(&self) -> usize {
        self.comm.local_ranks().take_while(|&rank| rank < self.rank()).count()
    }

    /// The number of the world's ranks on this host.
    pub fn local_size(&self) -> usize {
        self.comm.local_ranks().count()
    }

    /// The number that this world's `rank` had when the job was launched.
    ///
    /// # Panics
    ///
    /// If `rank` is not in the world.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.comm.members[rank]
    }

    /// Fails the whole job. Every rank's current or next call, this rank's too, returns
    /// [`ErrorKind::Aborted`](crate::ErrorKind::Aborted) with the first 2,000 characters of `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        if !self.comm.fork.in_child() {
            let reason = reason.to_string().chars().take(MAX_TEXT + 1).collect();
            self.comm.fail_job(Fault::Aborted { rank: self.comm.job_rank(), reason });
        }
    }

    /// Waits for the calls that were started, says goodbye, and returns the error that broke the world, if one did, or else any rank's abort.
    ///
    /// Dropping a world says goodbye too. The difference is at rank 0 of a job with no launcher of
    /// ours, which hosts the coordinator: `close` keeps that serving until the other ranks have left.
    /// If a subgroup is still in use, closing the world from `init` returns at once, and the last world
    /// to be closed or dropped does the waiting.
    pub async fn close(mut self) -> Result<()> {
        let settled = async {
            self.settle().await?;
            self.flush_messages().await?;
            self.check()
        };
        let outcome = settled.await.and_then(|()| match self.comm.inbox.verdict(0) {
            Some(fault @ Fault::Aborted { .. }) => Err(self.comm.error(&fault, "close")),
            _ => Ok(()),
        });
        let (process, from_init) = (self.comm.process.clone(), self.comm.key.id.number == 0);
        drop(self);
        if let Some(process) = process {
            if from_init {
                process.linger();
            }
            process.close().await;
        }
        outcome
    }
}

/// What the calls share.
impl World {
    /// Gets the engine back from any collectives in the background. Every collective starts with it.
    #[inline(always)]
    fn settle(&mut self) -> Eager<impl Future<Output = Result<()>>> {
        self.calls = self.calls.wrapping_add(1);
        if self.engine.at_home().is_some()
            && self.posting.is_none()
            && !self.calls.is_multiple_of(CALLS_PER_TURN)
        {
            Eager::DONE
        } else {
            Eager::later(|| self.reclaim())
        }
    }

    async fn reclaim(&mut self) -> Result<()> {
        self.check()?;
        let _awaiting = Awaiting::new(&self.comm.awaited);
        self.posting = Some(Signature::new(Kind::Start));
        let guard = Guard(self);
        if guard.0.mode == Mode::Async && guard.0.calls.is_multiple_of(CALLS_PER_TURN) {
            give_turn().await;
        }
        let outcome = guard.0.engine.reclaim().await;
        guard.0.posting = None;
        outcome?;
        guard.0.engine.get().set_mode(guard.0.mode);
        Ok(())
    }

    /// Fails if the world is broken, as it is when an earlier call was left midway.
    fn check(&mut self) -> Result<()> {
        self.comm.check()?;
        self.engine.at_home().into_iter().for_each(Engine::cancel);
        if let Some(call) = self.posting.take() {
            self.confess(Fault::Cancelled { rank: self.comm.job_rank(), call }, &call);
        }
        self.comm.check()
    }

    fn collectives_begun(&mut self) -> u64 {
        self.engine.at_home().map_or(self.promised, |engine| engine.finished())
    }

    /// Breaks the world for all, outside a collective, through a fault of this rank's.
    fn confess(&mut self, fault: Fault, call: &Signature) -> Error {
        // Collectives that are queued in the background will now never begin, so nobody may wait in them.
        let from = self.engine.at_home().map_or(0, |engine| engine.finished() + 1);
        self.comm.confess(from, fault.clone());
        let error = self.comm.fail(from, &fault, call);
        self.abandon_messages(&error);
        error
    }

    /// Breaks the world because the system has denied this rank something.
    fn give_up(&mut self, error: &Error) -> Error {
        self.confess(
            Fault::Unable { rank: self.comm.job_rank(), why: error.to_string() },
            &Signature::new(Kind::Start),
        )
    }

    /// Shows `rankwise status` a wait for the meeting point, and for `peer`, until the result is dropped.
    fn show(&self, aside: ControlCall, peer: Option<usize>) -> Option<Arc<CallStats>> {
        let stats = self.comm.process.as_ref()?.registry.stats(aside as u64, peer.is_none());
        peer.inspect(|&job_rank| stats.wait_for(job_rank));
        Some(stats)
    }

    fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        self.engine.at_home().into_iter().for_each(|engine| engine.set_mode(mode));
    }
}

/// Breaks the world if the caller drops the future of the call in `posting`.
struct Guard<'a>(&'a mut World);

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let _ = self.0.check();
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if self.comm.fork.in_child() {
            // The sockets and the memory are the parent's too, and its threads are not here.
            self.engine.forget();
            std::mem::forget((self.office.take(), self.comm.clone()));
        } else {
            self.comm.fail_job_if_panicking();
            let _ = self.check();
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
