//! A started call, which any number of Python threads may wait for.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Wake, Waker},
};

use pyo3::prelude::*;

use crate::{error::Failure, fork::Owner, wait};

/// With the sender, for a receive.
pub type Outcome = rankwise::Result<Option<usize>>;

/// Waits for a started call, and drops its buffers.
pub type Task = Pin<Box<dyn Future<Output = Outcome> + Send>>;

#[pyclass(frozen, module = "rankwise._native")]
#[derive(Clone)]
pub struct Request {
    shared: Arc<Shared>,
    owner: Owner,
}

struct Shared(Mutex<State>);

enum State {
    Running(Task, Vec<Waker>),
    Finished(Outcome),
}

impl Request {
    pub fn new(task: Task) -> Self {
        let state = Mutex::new(State::Running(task, Vec::new()));
        Self { shared: Arc::new(Shared(state)), owner: Owner::this_process() }
    }

    /// From now on the thread that ends the call also ends the task, before it goes on to the next collective.
    /// For a message this counts as waiting, so it can time out.
    pub fn watch(&self) {
        drop(self.shared.advance());
    }

    pub async fn outcome(&self) -> Outcome {
        poll_fn(|context| match &mut *self.shared.advance() {
            State::Finished(outcome) => Poll::Ready(outcome.clone()),
            State::Running(_, waiters) => {
                if !waiters.iter().any(|waiter| waiter.will_wake(context.waker())) {
                    waiters.push(context.waker().clone());
                }
                Poll::Pending
            }
        })
        .await
    }
}

#[pymethods]
impl Request {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<bool, Failure> {
        self.owner.check()?;
        let outcome = wait::block_on_for(py, timeout.map(wait::duration), self.outcome())?;
        Ok(outcome.transpose()?.is_some())
    }

    fn is_finished(&self) -> PyResult<bool> {
        self.owner.check()?;
        Ok(matches!(*self.shared.advance(), State::Finished(_)))
    }

    fn sender(&self, py: Python<'_>) -> Result<Option<usize>, Failure> {
        self.owner.check()?;
        Ok(wait::block_on(py, self.outcome())??)
    }
}

impl Shared {
    fn advance(self: &Arc<Self>) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let State::Running(task, waiters) = &mut *state
            && let Poll::Ready(outcome) = task.as_mut().poll(&mut Context::from_waker(&self.clone().into()))
        {
            waiters.drain(..).for_each(Waker::wake);
            *state = State::Finished(outcome);
        }
        state
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        drop(self.advance());
    }
}
