//! The result of a started call: the caller's end, and the engine's.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use super::callbacks::{Callbacks, Job};
use crate::{
    Error, ErrorKind, Result,
    client::comm::Comm,
    sys::{Site, block_on, lock},
    telemetry::{
        started::{Awaited, MessageStats},
        waiting::{Exposure, WaitClock},
    },
};

const FORKED: &str = "this call belongs to the parent process; a forked child cannot wait for it";

/// A call that goes on while the caller does something else. `.await` it or [`wait`](Self::wait) for it, in
/// any order, to get its buffer back.
///
/// Dropping it does not cancel the call. If that call then fails, the world's next one returns the error.
#[must_use = "the call goes on, but its buffer and its result are lost"]
pub struct Pending<B> {
    shared: Arc<Shared<B>>,
    callbacks: Arc<Callbacks>,
    clock: Arc<WaitClock>,
    /// The process that started it.
    pid: u32,
}

struct Shared<B> {
    state: Mutex<State<B>>,
    finished: Condvar,
    /// Whether somebody waits with no limit of their own. Only then can a message time out.
    awaited: Arc<AtomicBool>,
    /// For a send or a receive.
    message: Option<MessageStats>,
}

/// Tells the statistics that the program waits, until it is dropped.
type Waiting = (Exposure, Option<Awaited>);

enum State<B> {
    /// Whom to wake, and whether that counts as waiting.
    Running(Option<(Waker, Option<Waiting>)>),
    WithCallback(Box<dyn FnOnce(B, Result<()>) + Send>),
    Finished(B, Result<()>),
    Taken,
}

impl<B> Pending<B> {
    /// Blocks the thread until the call has ended.
    pub fn wait(self) -> Result<B> {
        block_on(self)
    }

    /// Whether the call has ended, well or not. It never waits.
    pub fn is_finished(&self) -> bool {
        !matches!(*lock(&self.shared.state), State::Running(_))
    }

    /// Blocks the thread for at most `timeout`, and returns whether the call has ended. If not, it goes on.
    ///
    /// In async code, give [`finished`](Self::finished) to your runtime's own timeout.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # rankwise::testing::run(2, |mut world| {
    /// let pending = world.start_barrier();
    /// while !pending.wait_timeout(Duration::from_secs(10)) {
    ///     eprintln!("still waiting for the others");
    /// }
    /// pending.wait().unwrap();
    /// # });
    /// ```
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let is_running = |state: &mut State<B>| matches!(state, State::Running(_));
        let _waiting = (!self.in_forked_child() && !self.is_finished()).then(|| self.begin_waiting());
        let waited = self.shared.finished.wait_timeout_while(lock(&self.shared.state), timeout, is_running);
        !is_running(&mut waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    /// Is ready once the call has ended, well or not. Awaiting the `Pending` then gives the result at once.
    ///
    /// Like [`wait_timeout`](Self::wait_timeout), it is for a wait with a limit of your own, so it does not make a send
    /// or a receive time out. Awaiting the `Pending` itself does, from its first poll until it is dropped.
    ///
    /// ```
    /// # async fn step(world: &mut rankwise::World) -> rankwise::Result<()> {
    /// # let moment = std::time::Duration::from_millis(1);
    /// let mut stop = world.start_recv([0u8], 0, 7);
    /// while tokio::time::timeout(moment, stop.finished()).await.is_err() {
    ///     // Do other work.
    /// }
    /// let [reason] = stop.await?;
    /// # Ok(()) }
    /// ```
    pub fn finished(&mut self) -> impl Future<Output = ()> {
        poll_fn(|context| {
            if !self.in_forked_child()
                && let State::Running(waiter) = &mut *lock(&self.shared.state)
            {
                *waiter = Some((context.waker().clone(), waiter.take().and_then(|(_, waiting)| waiting)));
                return Poll::Pending;
            }
            Poll::Ready(())
        })
    }

    /// Waits for the call, and returns its buffer even if it has failed. What an output then holds is unspecified.
    ///
    /// # Panics
    ///
    /// In a forked child, where the parent's call never ends.
    pub async fn with_buffer(self) -> (B, Result<()>) {
        assert!(!self.in_forked_child(), "{FORKED}");
        poll_fn(|context| self.poll_outcome(context)).await
    }

    /// [`with_buffer`](Self::with_buffer), blocking the thread.
    pub fn wait_with_buffer(self) -> (B, Result<()>) {
        block_on(self.with_buffer())
    }

    /// Has `callback` called with the buffer and the result once the call has ended, and returns at once.
    ///
    /// A world's callbacks run one at a time on a thread of their own, so they hold up no call, and may start
    /// calls and wait for them. `close` waits for those that are due. If the system refuses that thread, this
    /// waits and runs the callback itself. A callback counts as waiting, so a send or receive that has one can time out.
    ///
    /// ```
    /// # rankwise::testing::run(2, |mut world| {
    /// let (done, sums) = std::sync::mpsc::channel();
    /// world.start_allreduce([1], rankwise::Op::Sum).on_finish(move |sum, result| {
    ///     done.send(result.map(|()| sum)).unwrap();
    /// });
    /// assert_eq!(sums.recv().unwrap().unwrap(), [2]);
    /// # });
    /// ```
    pub fn on_finish(self, callback: impl FnOnce(B, Result<()>) + Send + 'static)
    where
        B: Send + 'static,
    {
        let Ok(thread) = self.callbacks.sender() else {
            let (buffer, result) = self.wait_with_buffer();
            return callback(buffer, result);
        };
        let forward = move |buffer, result| {
            let _ = thread.send(Job::Call(Box::new(move || callback(buffer, result))));
        };
        let mut state = lock(&self.shared.state);
        match std::mem::replace(&mut *state, State::Taken) {
            State::Finished(buffer, result) => forward(buffer, result),
            _ => *state = State::WithCallback(Box::new(forward)),
        }
        self.set_awaited();
    }

    fn begin_waiting(&self) -> Waiting {
        (self.clock.expose(), self.shared.message.as_ref().map(MessageStats::show))
    }

    fn set_awaited(&self) {
        if !self.shared.awaited.swap(true, Ordering::Relaxed) {
            self.clock.note_await();
        }
    }

    fn in_forked_child(&self) -> bool {
        self.pid != std::process::id()
    }

    fn poll_outcome(&self, context: &Context<'_>) -> Poll<(B, Result<()>)> {
        let mut state = lock(&self.shared.state);
        match std::mem::replace(&mut *state, State::Taken) {
            State::Finished(buffer, result) => Poll::Ready((buffer, result)),
            State::Running(before) => {
                let waiting = before.and_then(|(_, waiting)| waiting).unwrap_or_else(|| self.begin_waiting());
                *state = State::Running(Some((context.waker().clone(), Some(waiting))));
                self.set_awaited();
                Poll::Pending
            }
            _ => panic!("a `Pending` was polled after it had given its result"),
        }
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        if self.in_forked_child() {
            return Poll::Ready(Err(Error::new(ErrorKind::InvalidArgument, FORKED)));
        }
        self.poll_outcome(context).map(|(buffer, result)| result.map(|()| buffer))
    }
}

impl<B> Drop for Pending<B> {
    fn drop(&mut self) {
        if !self.in_forked_child()
            && let State::Running(waiter) = &mut *lock(&self.shared.state)
        {
            *waiter = None;
            self.shared.awaited.store(false, Ordering::Relaxed);
        }
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// Owns a started call's buffer. Dropping it gives that back with the world's error.
pub(crate) struct Completer<B> {
    buffer: Option<B>,
    shared: Arc<Shared<B>>,
    comm: Arc<Comm>,
    /// Where the call was started.
    pub(super) site: Site,
}

impl<B> Completer<B> {
    pub(super) fn new(
        buffer: B,
        comm: Arc<Comm>,
        callbacks: Arc<Callbacks>,
        site: Site,
        message: Option<MessageStats>,
    ) -> (Self, Pending<B>) {
        let state = Mutex::new(State::Running(None));
        let shared = Arc::new(Shared { state, finished: Condvar::new(), awaited: Arc::default(), message });
        let clock = comm.view.stats.clock.clone();
        let pending = Pending { shared: shared.clone(), callbacks, clock, pid: std::process::id() };
        (Self { buffer: Some(buffer), shared, comm, site }, pending)
    }

    pub fn buffer(&mut self) -> &mut B {
        self.buffer.as_mut().expect("only `finish` takes it")
    }

    pub(super) fn message_stats(&self) -> Option<&MessageStats> {
        self.shared.message.as_ref()
    }

    pub(super) fn awaited(&self) -> &Arc<AtomicBool> {
        &self.shared.awaited
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.shared.awaited.load(Ordering::Relaxed)
    }

    pub fn finish(&mut self, result: Result<()>) {
        let Some(buffer) = self.buffer.take() else { return };
        let mut state = lock(&self.shared.state);
        match std::mem::replace(&mut *state, State::Taken) {
            State::WithCallback(forward) => forward(buffer, result),
            before => {
                *state = State::Finished(buffer, result);
                drop(state);
                self.shared.finished.notify_all();
                if let State::Running(Some((waker, _))) = before {
                    waker.wake();
                }
            }
        }
    }
}

impl<B> Drop for Completer<B> {
    fn drop(&mut self) {
        if self.buffer.is_some() {
            let panicked = || Error::new(ErrorKind::Aborted, "a buffer given to a background call panicked");
            self.finish(Err(self.comm.check().err().unwrap_or_else(panicked)));
        }
    }
}
