//! The public calls.

use std::{fmt, sync::Arc};

use self::engine::Engine;
pub use self::gathered::Gathered;
use crate::{
    Config, Result,
    collective::table::Switches,
    control::{
        fault::{Death, Fault},
        seat::Seat,
    },
    text::MAX_TEXT,
};

mod arguments;
pub mod blocking;
mod collectives;
mod engine;
mod gathered;
#[cfg(test)]
mod tests;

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
    seat: Arc<Seat>,
    engine: NotInChild<Box<Engine>>,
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

    /// Only tests pass `switches`.
    pub(crate) async fn join(config: Config, switches: Option<Switches>) -> Result<Self> {
        Self::seated(Seat::join(&config.checked()?).await?, switches)
    }

    fn seated(seat: Seat, switches: Option<Switches>) -> Result<Self> {
        let seat = Arc::new(seat);
        Ok(Self {
            engine: NotInChild(Some(Box::new(Engine::new(seat.clone(), switches)?))),
            seat,
            starts: Vec::new(),
        })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.seat.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.seat.size()
    }

    /// This rank's number among the world's ranks on this host.
    pub fn local_rank(&self) -> usize {
        self.seat.local_ranks().take_while(|&rank| rank < self.rank()).count()
    }

    /// The number of the world's ranks on this host.
    pub fn local_size(&self) -> usize {
        self.seat.local_ranks().count()
    }

    /// The number that this world's `rank` had when the job was launched.
    ///
    /// # Panics
    ///
    /// If `rank` is not in the world.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.seat.members[rank]
    }

    /// Fails the whole job. Every rank's current or next call, this rank's too, returns
    /// [`ErrorKind::Aborted`](crate::ErrorKind::Aborted) with the first 2,000 characters of `reason`.
    pub fn abort(&self, reason: impl fmt::Display) {
        if !self.seat.fork.in_child() {
            let reason = reason.to_string().chars().take(MAX_TEXT + 1).collect();
            self.seat.fail_job(Fault::Aborted { rank: self.seat.job_rank(), reason });
        }
    }

    /// Says goodbye, and returns the error that broke the world, if one did, or else any rank's abort.
    ///
    /// Dropping a world says goodbye too. The difference is at rank 0 of a job with no launcher of
    /// ours: there `close` keeps the meeting point open until the other ranks have left.
    pub async fn close(mut self) -> Result<()> {
        let outcome = self.engine.check().and_then(|()| match self.seat.inbox.verdict(0) {
            Some(fault @ Fault::Aborted { .. }) => Err(self.seat.error(&fault, "close")),
            _ => Ok(()),
        });
        let member = self.seat.member.clone();
        drop(self);
        if let Some(member) = member.and_then(Arc::into_inner) {
            member.close().await;
        }
        outcome
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if self.seat.fork.in_child() {
            // The sockets and the memory are the parent's too, and its threads are not here. The engine holds them all.
            std::mem::forget(self.engine.0.take());
        } else if std::thread::panicking() {
            self.seat.fail_job(Fault::Died { rank: self.seat.job_rank(), how: Death::Panicked });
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

/// A value that is there until a forked child drops its world.
struct NotInChild<T>(Option<T>);

impl<T> std::ops::Deref for NotInChild<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes it")
    }
}

impl<T> std::ops::DerefMut for NotInChild<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` takes it")
    }
}
