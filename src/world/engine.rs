//! The life of a world's collectives: numbering them, and breaking the world when one fails.

use std::sync::Arc;

use tracing::{Instrument, Span};

use crate::{
    Error, ErrorKind, Result,
    collective::{
        executor::{Executor, Work},
        table::Switches,
    },
    control::{call::Call, fault::Fault, message::Report, seat::Seat},
    transport::frame::Header,
};

pub(super) struct Engine {
    pub seat: Arc<Seat>,
    executor: Executor,
    /// How many collectives have finished.
    finished: u64,
    /// The call that has begun and not finished. If one is here when the next begins, its future was forgotten.
    underway: Option<Call>,
    /// The first error, which every later call returns.
    error: Option<Error>,
}

/// A collective that has begun. Dropping it before [`finish`](Self::finish) breaks the world.
pub(super) struct Underway<'a> {
    engine: &'a mut Engine,
    call: Call,
    span: Span,
}

impl Engine {
    pub fn new(seat: Arc<Seat>, switches: Option<Switches>) -> Result<Self> {
        Ok(Self {
            executor: Executor::new(seat.clone(), switches)?,
            seat,
            finished: 0,
            underway: None,
            error: None,
        })
    }

    pub fn set_blocking(&mut self, blocking: bool) {
        self.executor.set_blocking(blocking);
    }

    /// Fails if the world is broken, or is not this process's.
    #[inline]
    pub fn check(&mut self) -> Result<()> {
        if self.seat.fork.in_child() {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "this world belongs to the parent process; a forked child cannot use it",
            ));
        }
        self.cancel();
        self.error.clone().map_or(Ok(()), Err)
    }

    /// Starts the next collective, given what came of checking its arguments.
    #[inline]
    pub fn begin<T>(&mut self, mut call: Call, arguments: Result<T, String>) -> Result<(Underway<'_>, T)> {
        self.check()?;
        call.number = self.finished + 1;
        let checked = arguments.map_err(|why| self.refuse(&call, why))?;
        if let Some(fault) = self.seat.inbox.verdict(call.number) {
            return Err(self.fail(&fault, &call));
        }
        self.underway = Some(call);
        Ok((Underway { span: call.span(self.seat.rank), engine: self, call }, checked))
    }

    #[cold]
    fn refuse(&mut self, call: &Call, why: String) -> Error {
        self.confess(Fault::Invalid { rank: self.seat.job_rank(), call: call.title(), why }, call)
    }

    #[inline]
    fn cancel(&mut self) {
        if let Some(call) = self.underway.filter(|_| !self.seat.fork.in_child()) {
            self.confess(Fault::Cancelled { rank: self.seat.job_rank(), call }, &call);
        }
    }

    #[cold]
    fn confess(&mut self, fault: Fault, call: &Call) -> Error {
        self.seat.confess(call.number, fault.clone());
        self.fail(&fault, call)
    }

    /// Hanging up ends the peers' waits even if there is no meeting point to tell them why.
    #[cold]
    fn fail(&mut self, fault: &Fault, call: &Call) -> Error {
        self.underway = None;
        self.executor.hang_up(None);
        self.error.insert(self.seat.error(fault, &call.title())).clone()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.cancel();
        self.seat.report(Report::Left(self.seat.key, self.finished));
        self.executor.hang_up(self.error.is_none().then(|| Header::goodbye(self.finished)).as_ref());
    }
}

impl Underway<'_> {
    /// Runs one plan. A call whose lengths must first be found out runs several, under one signature.
    #[inline]
    pub async fn run(&mut self, work: Work<'_>) -> Result<()> {
        let outcome = self.engine.executor.run(&self.call, work).instrument(self.span.clone()).await;
        outcome.map_err(|fault| match *fault {
            Fault::Unable { rank, .. } if rank == self.engine.seat.job_rank() => self.confess(*fault),
            _ => self.engine.fail(&fault, &self.call),
        })
    }

    /// Runs the last plan.
    #[inline]
    pub async fn finish(mut self, work: Work<'_>) -> Result<()> {
        self.run(work).await?;
        self.engine.underway = None;
        self.engine.finished += 1;
        Ok(())
    }

    /// Fails the call for a reason that is this rank's own.
    pub fn confess(&mut self, fault: Fault) -> Error {
        self.engine.confess(fault, &self.call)
    }
}

impl Drop for Underway<'_> {
    #[inline]
    fn drop(&mut self) {
        self.engine.cancel();
    }
}
