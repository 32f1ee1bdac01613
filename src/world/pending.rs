//! The result of a call that runs in the background.

use std::{
    fmt,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll},
};

use tokio::sync::oneshot;

use super::lent;
use crate::{Error, Result, sys::block_on};

/// A call that goes on while the caller does something else. `.await` it or [`wait`](Self::wait) for it, in
/// any order, to get its buffer back.
///
/// Dropping it does not cancel the call. If that call then fails, the world's next one returns the error.
#[must_use = "the call goes on, but its buffer and its result are lost"]
pub struct Pending<B> {
    outcome: oneshot::Receiver<Result<B>>,
    /// Counts the world's pending calls that somebody waits for, which helps to find deadlocks.
    awaited: Arc<AtomicUsize>,
    awaiting: Option<Awaiting>,
}

/// Is counted for as long as somebody waits for a background call.
pub(super) struct Awaiting(Arc<AtomicUsize>);

impl Awaiting {
    pub fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count.clone())
    }
}

impl Drop for Awaiting {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<B> Pending<B> {
    pub(super) fn new(awaited: &Arc<AtomicUsize>) -> (oneshot::Sender<Result<B>>, Self) {
        let (sender, outcome) = oneshot::channel();
        (sender, Self { outcome, awaited: awaited.clone(), awaiting: None })
    }

    pub(super) fn failed(error: Error) -> Self {
        let (sender, pending) = Self::new(&Arc::default());
        let _ = sender.send(Err(error));
        pending
    }

    /// Blocks the thread until the call has ended.
    pub fn wait(self) -> Result<B> {
        block_on(self)
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<B>> {
        let outcome = Pin::new(&mut self.outcome).poll(cx);
        self.awaiting = outcome.is_pending().then(|| Awaiting::new(&self.awaited));
        outcome.map(|outcome| outcome.unwrap_or_else(|_| Err(lent::panicked())))
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
