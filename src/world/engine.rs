//! The life of a world's collectives: numbering them, and breaking the world when one fails.

use std::sync::Arc;

use tracing::{Instrument, Span};

use super::{arguments, collectives::gather, eager::Eager};
use crate::{
    Element, Error, Result,
    client::comm::Comm,
    coordinator::protocol::ToCoordinator,
    job::fault::Fault,
    schedule::{
        Blocks,
        executor::{Executor, Note, Work},
        tuning::Tuning,
    },
    signature::{Kind, Signature},
    telemetry::stats::CallStats,
    transport::{frame::Header, wait::Mode},
};

/// A collective is [`begin`](Self::begin), any number of [`run`](Self::run), and [`finish`](Self::finish).
pub(super) struct Engine {
    pub comm: Arc<Comm>,
    executor: Executor,
    stats: Arc<CallStats>,
    /// How many collectives have finished.
    finished: u64,
    /// The latest call, and its span if anyone listens.
    call: Signature,
    span: Option<Span>,
    /// Whether that call has begun and not ended. If so when the next begins, its future was forgotten.
    underway: bool,
}

impl Engine {
    pub fn new(comm: Arc<Comm>, tuning: Option<Tuning>) -> Result<Self> {
        let executor = Executor::new(comm.clone(), tuning)?;
        let call = Signature::new(Kind::Barrier);
        Ok(Self { executor, stats: comm.stats(true), comm, finished: 0, call, span: None, underway: false })
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.executor.set_mode(mode);
    }

    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// Starts the next collective, given what came of checking its arguments.
    #[inline(always)]
    pub fn begin<T>(&mut self, mut call: Signature, arguments: Result<T, String>) -> Result<T> {
        if self.underway {
            self.cancel();
        }
        self.comm.check()?;
        call.number = self.finished + 1;
        self.call = call;
        let checked = arguments.map_err(|why| self.refuse(why))?;
        if let Some(fault) = self.comm.inbox.verdict(call.number) {
            return Err(self.meet(fault));
        }
        if tracing::level_enabled!(tracing::Level::DEBUG) {
            self.span = Some(self.call.span(self.comm.rank));
        }
        self.underway = true;
        self.stats.begin(&self.call);
        Ok(checked)
    }

    /// Runs one plan. A call whose lengths must first be found out runs several, under one signature.
    #[inline(always)]
    pub fn run(&mut self, work: &mut Work<'_>) -> Eager<impl Future<Output = Result<()>>> {
        if self.start(work) { Eager::DONE } else { Eager::later(|| self.resume(work)) }
    }

    /// Runs the last plan.
    #[inline(always)]
    pub fn finish(&mut self, work: &mut Work<'_>) -> Eager<impl Future<Output = Result<()>>> {
        if self.start(work) {
            self.end(work);
            return Eager::DONE;
        }
        Eager::later(|| async { self.resume(work).await.map(|()| self.end(work)) })
    }

    #[inline(always)]
    fn end(&mut self, work: &Work<'_>) {
        self.underway = false;
        self.finished += 1;
        self.stats.end(&self.call, work.bytes());
        if self.span.is_some() {
            self.span = None;
        }
    }

    /// Runs the plan that tells every rank all ranks' counts.
    pub async fn gather_counts(&mut self, ours: usize, note: Note<'_>) -> Result<Vec<usize>> {
        let mut counts = vec![0; self.comm.size()];
        self.run(&mut gather(Some(&[ours]), &mut counts, Blocks::Equal(size_of::<usize>())).noting(note))
            .await?;
        // Ours may have come back through a peer, and must still fit our buffer.
        counts[self.comm.rank] = ours;
        Ok(counts)
    }

    /// A buffer for blocks whose `counts` came from peers, laid out in `starts`.
    pub fn allocate<T: Element>(&mut self, counts: &[usize], starts: &mut Vec<usize>) -> Result<Vec<T>> {
        let len = self.lay_out::<T>(counts, starts)?;
        self.buffer(len)
    }

    /// Lays out such blocks, and returns their elements.
    pub fn lay_out<T>(&mut self, counts: &[usize], starts: &mut Vec<usize>) -> Result<usize> {
        arguments::lay_out::<T>(counts, starts).map_err(|why| self.unable(why))
    }

    pub fn buffer<T: Element>(&mut self, len: usize) -> Result<Vec<T>> {
        arguments::allocate(len).map_err(|why| self.unable(why))
    }

    #[cold]
    fn unable(&mut self, why: String) -> Error {
        self.confess(Fault::Unable { rank: self.comm.job_rank(), why })
    }

    #[inline(always)]
    fn start(&mut self, work: &mut Work<'_>) -> bool {
        match &self.span {
            None => self.executor.start(&self.call, work),
            Some(span) => span.in_scope(|| self.executor.start(&self.call, work)),
        }
    }

    async fn resume(&mut self, work: &mut Work<'_>) -> Result<()> {
        /// Breaks the world if the caller drops the future.
        struct Guard<'a>(&'a mut Engine);

        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                self.0.cancel();
            }
        }

        let span = self.span.clone().unwrap_or_else(Span::none);
        let guard = Guard(self);
        let outcome = guard.0.executor.resume(&guard.0.call, work).instrument(span).await;
        std::mem::forget(guard);
        outcome.map_err(|fault| self.meet(fault))
    }

    /// Fails the call for an argument of this rank's.
    #[cold]
    pub fn refuse(&mut self, why: String) -> Error {
        self.confess(Fault::Invalid { rank: self.comm.job_rank(), call: self.call.title(), why })
    }

    /// Fails the call for a reason that only this rank knows.
    #[cold]
    pub fn confess(&mut self, fault: Fault) -> Error {
        self.comm.confess(self.call.number, fault.clone());
        self.fail(&fault)
    }

    /// Breaks the world if a call has begun and will never end.
    #[cold]
    pub fn cancel(&mut self) {
        if self.underway && !self.comm.fork.in_child() {
            self.confess(Fault::Cancelled { rank: self.comm.job_rank(), call: self.call });
        }
    }

    /// What the system has denied this rank is news to the others.
    #[cold]
    fn meet(&mut self, fault: Fault) -> Error {
        match fault {
            Fault::Unable { rank, .. } if rank == self.comm.job_rank() => self.confess(fault),
            _ => self.fail(&fault),
        }
    }

    /// Hanging up ends the peers' waits even if there is no meeting point to tell them why.
    #[cold]
    fn fail(&mut self, fault: &Fault) -> Error {
        (self.underway, self.span) = (false, None);
        self.stats.abandon();
        self.executor.hang_up(None);
        self.comm.fail(self.call.number, fault, &self.call)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.cancel();
        self.comm.report_told();
        self.comm.report(ToCoordinator::Left(self.comm.key, self.finished));
        self.executor
            .hang_up(self.comm.error.get().is_none().then(|| Header::goodbye(self.finished)).as_ref());
    }
}
