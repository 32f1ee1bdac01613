//! A started call, which any number of Python threads may wait for.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Wake, Waker, ready},
};

use pyo3::prelude::*;
use rankwise::Pending;

use crate::{error::Failure, fork::Owner, wait};

/// With the sender, for a receive.
pub type Outcome = rankwise::Result<Option<usize>>;

/// Polls a started call, whatever the type of its buffers.
pub type Task = Box<dyn FnMut(&mut Context<'_>, Waiting) -> Poll<Outcome> + Send>;

/// Whether the program waits with no limit of its own. Only then does the group's timeout apply to a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    Yes,
    No,
}

/// If the call succeeds, `finish` gets its buffers and returns the sender.
pub fn task<B: Send + 'static>(
    mut pending: Pending<B>,
    finish: impl Fn(B) -> Option<usize> + Send + 'static,
) -> Task {
    Box::new(move |context, waiting| {
        if waiting == Waiting::No {
            ready!(pin!(pending.finished()).poll(context));
        }
        Pin::new(&mut pending).poll(context).map_ok(&finish)
    })
}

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
    /// The thread that ends the call also ends the task, before it goes on to the next collective.
    pub fn new(task: Task) -> Self {
        let shared = Arc::new(Shared(Mutex::new(State::Running(task, Vec::new()))));
        drop(shared.advance(Waiting::No));
        Self { shared, owner: Owner::this_process() }
    }

    pub async fn outcome(&self, waiting: Waiting) -> Outcome {
        poll_fn(|context| match &mut *self.shared.advance(waiting) {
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
        let waiting = if timeout.is_none() { Waiting::Yes } else { Waiting::No };
        let outcome = wait::block_on_for(py, timeout.map(wait::duration), self.outcome(waiting))?;
        Ok(outcome.transpose()?.is_some())
    }

    fn is_finished(&self) -> PyResult<bool> {
        self.owner.check()?;
        Ok(matches!(*self.shared.advance(Waiting::No), State::Finished(_)))
    }

    fn sender(&self, py: Python<'_>) -> Result<Option<usize>, Failure> {
        self.owner.check()?;
        Ok(wait::block_on(py, self.outcome(Waiting::Yes))??)
    }
}

impl Shared {
    fn advance(self: &Arc<Self>, waiting: Waiting) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let State::Running(task, waiters) = &mut *state
            && let Poll::Ready(outcome) = task(&mut Context::from_waker(&self.clone().into()), waiting)
        {
            waiters.drain(..).for_each(Waker::wake);
            *state = State::Finished(outcome);
        }
        state
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        drop(self.advance(Waiting::No));
    }
}
