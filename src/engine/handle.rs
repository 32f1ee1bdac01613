//! A world's way to its engine: it runs the loop during a call, and hands it to the progress thread afterwards.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use sync_wrapper::SyncWrapper;
use tracing::Span;

use super::{
    callbacks::Callbacks,
    driver::{Driver, Goal, Halt},
    messages::Exchange,
    pending::{Completer, Pending},
    placement::selector_for,
    progress::ProgressThread,
    queue::{Queue, Started, StartedCollective},
    ready::OftenReady,
    state::{Caller, Engine, EngineCell, Failed},
    wait::Mode,
    work::Work,
};
use crate::{
    Error, Result,
    client::{
        comm::{Comm, Tell},
        inbox::Lane,
    },
    job::fault::{Death, Fault},
    schedule::{Collective, plan::Plan, selector::Selector, step::Step, tuning::Tuning},
    signature::{Kind, Signature},
    sys::{self, Site, lock},
    telemetry::{started::MessageStats, stats::Message},
    transport::Progress,
};

/// Calls that never have to wait still yield to an async caller's runtime this often.
const CALLS_PER_YIELD: u32 = 512;
/// How long dropping a blocking world waits for its started calls, since the process may be about to end.
const DROP_GRACE: Duration = Duration::from_millis(250);

/// A collective is [`wait_for_started`](Self::wait_for_started), [`begin`](Self::begin), any number of
/// [`run`](Self::run), and [`finish`](Self::finish).
pub(crate) struct Handle {
    pub mode: Mode,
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
        let collectives = &mut self.engine().collectives;
        signature.number = collectives.finished + 1;
        collectives.signature = signature;
        let checked = arguments.map_err(|why| self.refuse(why))?;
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

    /// The number of the collective that has begun.
    pub fn number(&mut self) -> u64 {
        self.engine().collectives.signature.number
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

    /// Makes an ordinary send, receive or both. Started collectives go on meanwhile.
    #[inline]
    pub fn exchange(&mut self, exchange: &mut Exchange<'_>) -> OftenReady<impl Future<Output = Result<()>>> {
        match self.start_exchange(exchange) {
            Halt::Done => OftenReady::DONE,
            halt => OftenReady::later(move || {
                self.resume(exchange.signature, Some(halt), |this| this.drive_exchange(exchange))
            }),
        }
    }

    fn start_exchange(&mut self, exchange: &mut Exchange<'_>) -> Halt {
        self.acquire();
        self.calls = self.calls.wrapping_add(1);
        if tracing::level_enabled!(tracing::Level::DEBUG) {
            self.span = Some(exchange.signature.span(self.comm.rank));
        }
        exchange.site = self.site;
        match self.engine().post(exchange) {
            Ok(()) => self.yield_if_due().unwrap_or_else(|| self.drive_exchange(exchange)),
            Err(Failed) => Halt::Failed,
        }
    }

    #[inline]
    fn drive_exchange(&mut self, exchange: &mut Exchange<'_>) -> Halt {
        let entered = self.span.as_ref().map(Span::enter);
        let halt = self.driver.get_mut().run(Goal::Messages(exchange), self.mode);
        drop(entered);
        if halt == Halt::Done {
            self.engine().messages.end(exchange);
            self.leave();
        }
        halt
    }

    /// Waits for every started request, and for their callbacks.
    pub async fn wait_for_all(&mut self) -> Result<()> {
        let mut outcome = self.check();
        if outcome.is_ok() {
            self.acquire();
            self.engine().caller = Caller::AllStarted;
            outcome =
                self.resume(Signature::new(Kind::Start), None, |this| this.drive(Goal::AllStarted)).await;
        }
        if !self.comm.fork.in_child() {
            if outcome.is_err() {
                // The progress thread may not have seen the error yet.
                self.acquire();
                self.engine().abandon();
            }
            self.callbacks.finish().await;
        }
        outcome
    }

    /// The two ends of a request that is about to be started.
    pub fn completer<B>(&self, buffer: B) -> (Completer<B>, Pending<B>) {
        self.run_call_hook();
        Completer::new(buffer, self.comm.clone(), self.callbacks.clone(), self.site, None)
    }

    /// Those of `call`, a send or a receive of that many `bytes`. Its `peer` is checked later.
    pub fn message_completer<B>(
        &self,
        buffer: B,
        call: Signature,
        peer: usize,
        bytes: usize,
    ) -> (Completer<B>, Pending<B>) {
        let stats = self.comm.members.get(peer).map(|&peer| {
            MessageStats::begin(self.comm.view.stats.clone(), Message { call, peer, site: self.site }, bytes)
        });
        Completer::new(buffer, self.comm.clone(), self.callbacks.clone(), self.site, stats)
    }

    /// The request for a collective, unless the world is broken. The future that `call` returns makes it on a handle
    /// from [`for_started`](Self::for_started).
    pub fn collective_request<'a, B, F: Future<Output = ()> + Send + 'a>(
        &mut self,
        buffer: B,
        call: impl FnOnce(Completer<B>) -> F,
    ) -> (Option<Started<'a>>, Pending<B>) {
        let (completer, pending) = self.completer(buffer);
        let awaited = completer.awaited().clone();
        // With no core to spare, the work must come out of the caller's, or else two ranks' shares pile up on one.
        let cpu = sys::current_cpu().filter(|_| self.comm.load.is_eq());
        let request = self.check().is_ok().then(|| {
            Started::Collective(StartedCollective {
                call: Box::pin(call(completer)),
                awaited,
                cpu,
                loan: None,
            })
        });
        (request, pending)
    }

    /// Queues `request`. If the engine is here, a message that can go or come at once does, and needs no thread.
    pub fn start(&mut self, request: Started<'static>) {
        let is_message = !matches!(request, Started::Collective(_));
        self.queue.push(request);
        let driver = self.driver.get_mut();
        match &self.thread {
            Some(thread) if driver.0.is_none() => thread.wake(),
            _ => {
                if is_message {
                    driver.engine().endpoint.install_links();
                    let _ = driver.poll(&mut Goal::AllStarted, self.mode);
                }
                if driver.engine().has_background() {
                    self.hand_over(true);
                }
            }
        }
    }

    /// Sees to it that the started requests end with no further call, wherever the program has left the last one.
    /// If it has `panicked`, this rank fails the job and they end at once.
    pub fn leave_to_background(&mut self, panicked: bool) {
        if self.comm.fork.in_child() {
            return;
        }
        if panicked {
            self.comm.fail(
                Tell::Job,
                0,
                Fault::Died { rank: self.comm.job_rank(), how: Death::Panicked },
                "",
            );
        }
        if self.check().is_err() {
            self.acquire();
            self.engine().abandon();
        } else if self.driver.get_mut().0.is_some() {
            self.leave();
        }
    }

    /// [`check`](Self::check), once the progress thread has ended its poll: it drops a request that has panicked
    /// before it fails the world.
    pub fn check_after_background(&mut self) -> Result<()> {
        self.check()?;
        self.acquire();
        self.leave();
        self.comm.check()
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

    /// Fails `call`, a send or a receive with `peers` that is about to begin, if a verdict has broken messages.
    #[inline(always)]
    pub fn check_message_verdict(&mut self, call: &Signature, peers: [Option<usize>; 2]) -> Result<()> {
        match self.comm.inbox.message_verdict() {
            Some(verdict) => Err(self.fail_message(verdict, call, peers)),
            None => Ok(()),
        }
    }

    #[cold]
    fn fail_message(&mut self, verdict: Fault, call: &Signature, peers: [Option<usize>; 2]) -> Error {
        let peers = Vec::from_iter(peers.into_iter().flatten().map(|peer| self.comm.members[peer]));
        let is_unrelated = !peers.is_empty() && verdict.misses_others_than(&peers);
        self.fail_during(Tell::Nobody, verdict, &if is_unrelated { String::new() } else { call.title() })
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

    #[inline(never)]
    fn drive(&mut self, goal: Goal<'_, '_>) -> Halt {
        self.driver.get_mut().run(goal, self.mode)
    }

    /// Calls `drive` until it is done, and between two calls awaits what the loop has halted for.
    async fn resume(
        &mut self,
        call: Signature,
        halt: Option<Halt>,
        mut drive: impl FnMut(&mut Self) -> Halt,
    ) -> Result<()> {
        struct CancelOnDrop<'a>(&'a mut Handle);

        impl Drop for CancelOnDrop<'_> {
            fn drop(&mut self) {
                if self.0.suspended.is_some() {
                    self.0.cancel();
                }
            }
        }

        let guard = CancelOnDrop(self);
        let mut halt = halt.unwrap_or_else(|| drive(guard.0));
        while matches!(halt, Halt::Yield | Halt::Sleep) {
            guard.0.suspended = Some(call);
            guard.0.engine().suspended = Some(call);
            guard.0.suspend(halt).await;
            guard.0.acquire();
            guard.0.suspended = None;
            halt = if guard.0.comm.error.get().is_some() { Halt::Failed } else { drive(guard.0) };
        }
        if halt == Halt::Done {
            return Ok(());
        }
        guard.0.span = None;
        guard.0.engine().abandon();
        guard.0.comm.check()
    }

    /// Returns `Pending` once. Meanwhile the engine is with whoever must run it.
    async fn suspend(&mut self, halt: Halt) {
        if self.mode == Mode::Async && halt == Halt::Yield {
            if self.engine().has_background() {
                self.hand_over(false);
            }
            return tokio::task::yield_now().await;
        }
        let mut polled = false;
        poll_fn(|context| {
            if std::mem::replace(&mut polled, true) {
                return Poll::Ready(());
            }
            if self.mode == Mode::Started {
                *lock(&self.cell) = self.driver.get_mut().0.take();
                return Poll::Pending;
            }
            self.engine().sleeper = Some(context.waker().clone());
            if self.hand_over(true) { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    #[inline(always)]
    fn engine(&mut self) -> &mut Engine {
        self.driver.get_mut().engine()
    }

    /// Brings the engine here.
    #[inline(always)]
    fn acquire(&mut self) {
        let driver = self.driver.get_mut();
        if driver.0.is_some() {
            return;
        }
        match &self.thread {
            Some(thread) => {
                driver.0 = thread.take_back();
                driver.engine().sleeper = None;
            }
            None => driver.0 = lock(&self.cell).take(),
        }
    }

    /// Ends a call. What is left to do passes to the progress thread.
    #[inline(always)]
    fn leave(&mut self) {
        if self.span.is_some() {
            self.span = None;
        }
        if self.mode == Mode::Started {
            return;
        }
        let engine = self.engine();
        engine.caller = Caller::Nothing;
        if engine.has_background() {
            let urgent = engine.is_busy();
            self.hand_over(urgent);
        }
    }

    /// Returns whether the progress thread has the engine. If it cannot be started, the world fails.
    #[inline(never)]
    fn hand_over(&mut self, urgent: bool) -> bool {
        if self.thread.is_none() {
            match ProgressThread::start(self.engine().bell.clone()) {
                Ok(thread) => self.thread = Some(thread),
                Err(error) => {
                    let fault = Fault::unable_after(self.comm.job_rank(), &error);
                    self.fail(fault, Some(Signature::new(Kind::Start)));
                }
            }
        }
        let Some(thread) = &self.thread else { return false };
        thread.hand_over(self.driver.get_mut().0.take().expect("the engine was acquired"), urgent);
        true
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
