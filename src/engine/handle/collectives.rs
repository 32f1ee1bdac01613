//! The steps of an ordinary collective.

use tracing::Span;

use super::{CALLS_PER_YIELD, Handle};
use crate::{
    Result,
    client::comm::Tell,
    engine::{
        driver::{Driver, Goal, Halt},
        ready::OftenReady,
        state::{Caller, Engine, Failed},
        wait::Mode,
        work::Work,
    },
    schedule::plan::Plan,
    signature::{Kind, Signature},
    transport::Progress,
};

impl Handle {
    /// Waits for the collectives that were started.
    #[inline(always)]
    pub fn wait_for_started(&mut self) -> OftenReady<impl Future<Output = Result<()>>> {
        self.calls = self.calls.wrapping_add(1);
        if self.driver.get_mut().0.is_some()
            && self.suspended.is_none()
            && !self.calls.is_multiple_of(CALLS_PER_YIELD)
        {
            return OftenReady::DONE;
        }
        OftenReady::later(|| async {
            self.check()?;
            self.acquire();
            if self.mode == Mode::Started {
                return Ok(());
            }
            let halt = self.yield_if_due();
            self.engine().caller = Caller::StartedCollectives;
            self.resume(Signature::new(Kind::Start), halt, |this| this.drive(Goal::StartedCollectives)).await
        })
    }

    /// [`wait_for_started`](Self::wait_for_started), as a whole call.
    pub async fn finish_started(&mut self) -> Result<()> {
        self.wait_for_started().await?;
        self.leave();
        Ok(())
    }

    /// Begins the next collective, given what came of checking its arguments.
    #[inline(always)]
    pub fn begin<T>(&mut self, mut signature: Signature, arguments: Result<T, String>) -> Result<T> {
        if self.engine().collectives.underway {
            self.cancel();
        }
        self.comm.check()?;
        signature = signature.datatype(self.datatype);
        let collectives = &mut self.engine().collectives;
        signature.number = collectives.finished + 1;
        collectives.signature = signature;
        let checked = arguments.map_err(|why| self.refuse(why))?;
        if self.datatype.is_some() {
            self.signature().check_datatype().map_err(|why| self.refuse(why))?;
        }
        if let Some(verdict) = self.comm.inbox.verdict(signature.number) {
            return Err(self.fail_with(Tell::Nobody, verdict, None));
        }
        if tracing::level_enabled!(tracing::Level::DEBUG) {
            self.span = Some(self.driver.get_mut().engine().collectives.signature.span(self.comm.rank));
        }
        let site = self.site;
        self.engine().collectives.begin(&signature, site);
        Ok(checked)
    }

    /// Runs one plan of the collective that has begun.
    #[inline(always)]
    pub fn run(&mut self, work: &mut Work<'_>) -> OftenReady<impl Future<Output = Result<()>>> {
        match self.start_plan(work) {
            Halt::Done => OftenReady::DONE,
            halt => OftenReady::later(move || self.resume_plan(halt, work)),
        }
    }

    /// Runs its last plan.
    #[inline(always)]
    pub fn finish(&mut self, work: &mut Work<'_>) -> OftenReady<impl Future<Output = Result<()>>> {
        match self.start_plan(work) {
            Halt::Done => {
                self.end(work.bytes());
                OftenReady::DONE
            }
            halt => OftenReady::later(move || async move {
                self.resume_plan(halt, work).await?;
                self.end(work.bytes());
                Ok(())
            }),
        }
    }

    /// Ends it where the plan that has run turns out to be the last.
    pub fn finish_without_plan(&mut self) {
        self.end(0);
    }

    /// The collective that has begun.
    pub fn signature(&mut self) -> Signature {
        self.engine().collectives.signature
    }

    /// During a collective: the messages that this rank has sent less those that it has received, and whether it has
    /// a started send or receive.
    pub fn open_messages(&mut self) -> (i64, bool) {
        let rank = self.comm.rank;
        let engine = self.engine();
        (engine.messages.balance(rank), engine.messages.has_requests() || !engine.queue.is_empty())
    }

    /// A small call is planned here, in the public method, where its kind is a constant and its lengths are in
    /// registers. Planning it behind a call would add a third to its time.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn start_plan(&mut self, work: &mut Work<'_>) -> Halt {
        let driver = self.driver.get_mut();
        let executor = &mut driver.engine().collectives.executor;
        match self.selector.small_plan(&work.collective) {
            Some(plan) => {
                executor.start(&plan);
                run_plan(driver, self.mode, self.span.as_ref(), &plan, work)
            }
            None => {
                executor.reset();
                self.drive_plan(work)
            }
        }
    }

    async fn resume_plan(&mut self, halt: Halt, work: &mut Work<'_>) -> Result<()> {
        if self.mode != Mode::Started {
            self.engine().caller = Caller::Collective;
        }
        let signature = self.engine().collectives.signature;
        self.resume(signature, Some(halt), |this| this.drive_plan(work)).await
    }

    #[inline(never)]
    fn drive_plan(&mut self, work: &mut Work<'_>) -> Halt {
        let plan = &self.selector.plan(&work.collective);
        run_plan(self.driver.get_mut(), self.mode, self.span.as_ref(), plan, work)
    }

    #[inline(always)]
    fn end(&mut self, bytes: usize) {
        self.engine().collectives.end(bytes);
        self.leave();
    }
}

#[inline(never)]
fn run_plan(
    driver: &mut Driver,
    mode: Mode,
    span: Option<&Span>,
    plan: &Plan<'_>,
    work: &mut Work<'_>,
) -> Halt {
    let _entered = span.map(Span::enter);
    if mode == Mode::Started {
        return poll_started(driver.engine(), plan, work);
    }
    driver.engine().caller = Caller::Collective;
    driver.run(Goal::Collective(plan, work), mode)
}

/// A started collective's part in one poll of the loop.
#[inline(never)]
fn poll_started(engine: &mut Engine, plan: &Plan<'_>, work: &mut Work<'_>) -> Halt {
    match engine.advance_collective(plan, work) {
        Err(Failed) => Halt::Failed,
        Ok(progress) => {
            engine.started_moved |= progress != Progress::Stuck;
            engine.collectives.describe(plan, work);
            if progress == Progress::Done { Halt::Done } else { Halt::Yield }
        }
    }
}
