//! A world's way to its engine: it runs the loop during a call, and hands it to the progress thread afterwards.

mod collectives;
mod messages;
mod running;
mod started;

use std::{sync::Arc, time::Duration};

use sync_wrapper::SyncWrapper;
use tracing::Span;

use super::{
    callbacks::Callbacks,
    driver::{Driver, Halt},
    placement::selector_for,
    progress::ProgressThread,
    queue::Queue,
    state::{Caller, Engine, EngineCell},
    wait::Mode,
};
use crate::{
    Datatype, Error, Result,
    client::{
        comm::{Comm, Tell},
        inbox::Lane,
    },
    job::fault::{Death, Fault},
    schedule::{Collective, selector::Selector, step::Step, tuning::Tuning},
    signature::Signature,
    sys::{Site, lock},
};

/// Calls that never have to wait still yield to an async caller's runtime this often.
const CALLS_PER_YIELD: u32 = 512;
/// How long dropping a blocking world waits for its started calls, but not for their callbacks, since the process may be about to end.
const DROP_GRACE: Duration = Duration::from_millis(250);

/// A collective is [`wait_for_started`](Self::wait_for_started), [`begin`](Self::begin), any number of
/// [`run`](Self::run), and [`finish`](Self::finish).
pub(crate) struct Handle {
    pub mode: Mode,
    /// What the elements of the calls that follow hold.
    pub datatype: Option<Datatype>,
    comm: Arc<Comm>,
    /// The engine, unless another thread may have it.
    driver: SyncWrapper<Driver>,
    selector: Arc<Selector>,
    queue: Arc<Queue>,
    cell: Arc<EngineCell>,
    callbacks: Arc<Callbacks>,
    thread: Option<ProgressThread>,
    /// The call whose future is pending. If there is one when the next begins, that future was forgotten.
    suspended: Option<Signature>,
    /// The span of the call in progress, if anyone listens.
    span: Option<Span>,
    calls: u32,
    /// Where the program has made its latest call, and whether calls made on behalf of that one keep it.
    site: Site,
    holds_site: bool,
}

impl Handle {
    /// Only tests pass a `tuning`.
    pub fn new(comm: Arc<Comm>, tuning: Option<Tuning>, mode: Mode) -> Result<Self> {
        let selector = Arc::new(selector_for(&comm, tuning));
        let mut engine = Box::new(Engine::new(comm.clone())?);

        // The links of the signature exchange open now, while the caller gets ready for its first call.
        let (barrier, mut step) = (selector.plan(&Collective::Barrier), Step::default());
        for index in 0..barrier.steps {
            barrier.write(index, &mut step);
            for peer in step.sends.iter().map(|send| send.peer) {
                engine.endpoint.dial(Lane::Collectives, peer);
            }
        }
        let (queue, cell) = (engine.queue.clone(), engine.cell.clone());
        let (callbacks, thread, suspended, span) = Default::default();
        let holds_site = !comm.job.call_sites;
        let driver = SyncWrapper::new(Driver(Some(engine)));
        let mut handle = Self {
            mode,
            datatype: None,
            comm,
            driver,
            selector,
            queue,
            cell,
            callbacks,
            thread,
            suspended,
            span,
            calls: 0,
            site: None,
            holds_site,
        };
        handle.expect_call_hook();
        Ok(handle)
    }

    /// The handle on which a started collective makes its call.
    pub fn for_started(&self) -> Self {
        Self {
            mode: Mode::Started,
            datatype: self.datatype,
            comm: self.comm.clone(),
            driver: SyncWrapper::default(),
            selector: self.selector.clone(),
            queue: self.queue.clone(),
            cell: self.cell.clone(),
            callbacks: self.callbacks.clone(),
            thread: None,
            suspended: None,
            span: None,
            calls: 0,
            site: self.site,
            holds_site: true,
        }
    }

    /// Notes where the public call that is about to be made comes from.
    #[inline(always)]
    #[track_caller]
    pub fn note_caller(&mut self) {
        if !self.holds_site {
            self.site = Some(std::panic::Location::caller());
        }
    }

    /// Has the calls that follow count as made at `site`, until it is `None`.
    pub fn hold_site(&mut self, site: Site) {
        (self.site, self.holds_site) =
            if self.comm.job.call_sites { (site, site.is_some()) } else { (None, true) };
    }

    /// Where the call in progress was made.
    pub fn site(&self) -> Site {
        self.site
    }

    /// Fails if the world is broken, as it is when an earlier call was left midway.
    #[inline(always)]
    pub fn check(&mut self) -> Result<()> {
        self.comm.check()?;
        let engine = self.driver.get_mut().0.as_deref();
        if self.suspended.is_some() || engine.is_some_and(|engine| engine.collectives.underway) {
            self.cancel();
        }
        self.comm.check()
    }

    /// Fails the collective that has begun, for an argument of this rank's.
    #[cold]
    pub fn refuse(&mut self, why: String) -> Error {
        let call = self.engine().collectives.signature.title();
        self.fail(Fault::Invalid { rank: self.comm.job_rank(), call, why }, None)
    }

    /// Fails the world for a reason that only this rank knows, during `call` or else the latest collective.
    #[cold]
    pub fn fail(&mut self, fault: Fault, call: Option<Signature>) -> Error {
        self.fail_with(Tell::World, fault, call)
    }

    #[cold]
    pub fn fail_with(&mut self, tell: Tell, fault: Fault, call: Option<Signature>) -> Error {
        self.acquire();
        let during = call.unwrap_or(self.engine().collectives.signature).title();
        self.fail_during(tell, fault, &during)
    }

    #[cold]
    fn fail_during(&mut self, tell: Tell, fault: Fault, during: &str) -> Error {
        self.acquire();
        (self.suspended, self.span) = (None, None);
        let engine = self.engine();
        engine.fail(tell, engine.collectives.finished + 1, fault, during);
        self.comm.check().expect_err("the world has just failed")
    }

    /// Fails the world because a call has begun and will never end.
    #[cold]
    fn cancel(&mut self) {
        if self.mode != Mode::Started && self.comm.check().is_ok() {
            self.acquire();
            let call = self.suspended.unwrap_or(self.engine().collectives.signature);
            self.fail(Fault::Cancelled { rank: self.comm.job_rank(), call }, Some(call));
        }
    }

    /// It runs the call hook too, which thereby costs the other calls nothing.
    #[inline]
    fn yield_if_due(&mut self) -> Option<Halt> {
        if !self.calls.is_multiple_of(CALLS_PER_YIELD) {
            return None;
        }
        self.expect_call_hook();
        self.run_call_hook();
        (self.mode == Mode::Async).then_some(Halt::Yield)
    }

    /// If there is a call hook, makes the next call one that yields.
    #[cold]
    pub fn expect_call_hook(&mut self) {
        if self.comm.job.call_hook.get().is_some() {
            self.calls = CALLS_PER_YIELD - 1;
        }
    }

    #[inline(never)]
    pub fn run_call_hook(&self) {
        if let Some(hook) = self.comm.job.call_hook.get() {
            hook(&|fault| drop(self.comm.fail(Tell::Job, 0, fault, "")));
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.comm.fork.in_child() {
            // The sockets and the memory are the parent's too, and its threads are not here.
            let engine = self.driver.get_mut().0.take();
            return std::mem::forget((engine, self.thread.take(), self.comm.clone(), self.callbacks.clone()));
        }
        if self.mode == Mode::Started {
            if let Some(engine) = self.driver.get_mut().0.take() {
                *lock(&self.cell) = Some(engine);
            }
            return;
        }
        if std::thread::panicking() {
            self.comm.fail(
                Tell::Job,
                0,
                Fault::Died { rank: self.comm.job_rank(), how: Death::Panicked },
                "",
            );
        }
        let is_whole = self.check().is_ok();
        self.acquire();
        let (blocking, engine) = (self.mode == Mode::Blocking, self.engine());
        let mut grace = Duration::ZERO;
        if !is_whole {
            engine.abandon();
        } else if !engine.started.is_empty() || !engine.queue.is_empty() || engine.messages.has_requests() {
            engine.caller = Caller::AllStarted;
            engine.report_dropped();
            if self.hand_over(true) && blocking {
                grace = DROP_GRACE;
            }
        }
        if let Some(thread) = self.thread.take() {
            thread.close(grace);
        }
    }
}
