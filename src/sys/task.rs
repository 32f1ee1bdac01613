//! Runtimes, tasks and threads.
//!
//! tokio and std compile their machinery, thousands of lines, again for each type of future, closure and output that
//! they are given. These wrappers hide the types.

use std::{
    any::Any,
    future::poll_fn,
    io,
    marker::PhantomData,
    pin::{Pin, pin},
    task::{Context, Poll},
    thread,
};

use tokio::{
    runtime::{Builder, Handle},
    task::{JoinError, JoinSet},
};

use crate::{Error, Result};

/// The descriptors of a [`runtime`]: a poller, a waker, a socket pair for signals, and two copies.
pub(crate) const RUNTIME_DESCRIPTORS: usize = 6;

/// A runtime for one thread of ours.
pub(crate) fn runtime() -> Result<Runtime> {
    let built = Builder::new_current_thread().enable_all().build();
    built.map(Runtime).map_err(|cause| Error::io("start a runtime", cause))
}

pub(crate) struct Runtime(tokio::runtime::Runtime);

impl Runtime {
    pub fn handle(&self) -> &Handle {
        self.0.handle()
    }

    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let (mut future, mut output) = (pin!(future), None);
        self.poll_until_ready(&mut |context| future.as_mut().poll(context).map(|ready| output = Some(ready)));
        output.expect("the future is ready")
    }

    fn poll_until_ready(&self, poll: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>) {
        self.0.block_on(poll_fn(poll));
    }

    /// Does not wait for name look-ups, which cannot be cancelled.
    pub fn shutdown_background(self) {
        self.0.shutdown_background();
    }
}

/// Starts a thread that nobody joins.
pub(crate) fn spawn_thread(name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(work)?;
    Ok(())
}

type Output = Box<dyn Any + Send>;
type Joined<T> = Option<Result<T, JoinError>>;

trait AnyFuture: Send {
    fn poll_any(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Output>;
}

impl<F: Future<Output: Send + 'static> + Send> AnyFuture for F {
    fn poll_any(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Output> {
        match self.poll(context) {
            Poll::Ready(output) => Poll::Ready(Box::new(output)),
            Poll::Pending => Poll::Pending,
        }
    }
}

struct Task(Pin<Box<dyn AnyFuture>>);

impl Task {
    fn detach(self, runtime: &Handle) {
        runtime.spawn(self);
    }
}

impl Future for Task {
    type Output = Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Output> {
        self.0.as_mut().poll_any(context)
    }
}

/// Runs `future` until it ends or the current runtime does.
pub(crate) fn spawn(future: impl Future<Output: Send> + Send + 'static) {
    spawn_on(&Handle::current(), future);
}

pub(crate) fn spawn_on(runtime: &Handle, future: impl Future<Output: Send> + Send + 'static) {
    Task(Box::pin(future)).detach(runtime);
}

/// A [`JoinSet`] of tasks that return `T`. Dropping it aborts them.
#[derive(Debug, Default)]
pub(crate) struct Tasks<T = ()>(AnyTasks, PhantomData<T>);

#[derive(Debug, Default)]
struct AnyTasks(JoinSet<Output>);

impl AnyTasks {
    fn spawn(&mut self, task: Task, runtime: &Handle) {
        self.0.spawn_on(task, runtime);
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Joined<Output>> {
        self.0.poll_join_next(context)
    }
}

impl<T: Send + 'static> Tasks<T> {
    pub fn new() -> Self {
        Self(AnyTasks::default(), PhantomData)
    }

    /// A set that starts with one task.
    pub fn of(future: impl Future<Output = T> + Send + 'static) -> Self {
        let mut tasks = Self::new();
        tasks.spawn(future);
        tasks
    }

    pub fn spawn(&mut self, future: impl Future<Output = T> + Send + 'static) {
        self.spawn_on(future, &Handle::current());
    }

    pub fn spawn_on(&mut self, future: impl Future<Output = T> + Send + 'static, runtime: &Handle) {
        self.0.spawn(Task(Box::pin(future)), runtime);
    }

    pub fn is_empty(&self) -> bool {
        self.0.0.is_empty()
    }

    /// Waits for a task to end, or returns `None` if there are none. Cancel safe.
    pub fn join_next(&mut self) -> impl Future<Output = Joined<T>> {
        let unbox = |output: Output| *output.downcast().expect("only tasks that return `T` are spawned");
        poll_fn(move |context| self.0.poll(context).map_ok(unbox))
    }
}

impl Tasks {
    /// Frees the tasks that have ended.
    pub fn reap(&mut self) {
        while self.0.0.try_join_next().is_some() {}
    }

    pub fn abort_all(&mut self) {
        self.0.0.abort_all();
    }
}
