//! The queue of started requests, from the caller to whichever thread runs the engine.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use super::{
    messages::{Envelope, Pattern, RecvBuffer, SendBuffer},
    pending::Completer,
};
use crate::sys::lock;

/// A request that owns its buffers, or borrows them for `'a`. Dropping it fails its `Pending`.
pub(crate) enum Started<'a> {
    Collective(StartedCollective<'a>),
    Send { to: usize, envelope: Envelope, buffer: Box<dyn SendBuffer + 'a> },
    Recv { from: Option<usize>, pattern: Pattern, buffer: Box<dyn RecvBuffer + 'a> },
}

pub(crate) struct StartedCollective<'a> {
    /// The ordinary call, made on a handle in [`Mode::Started`](super::Mode::Started).
    pub(super) call: Pin<Box<dyn Future<Output = ()> + Send + 'a>>,
    /// Whether somebody waits for its `Pending`.
    pub(super) awaited: Arc<AtomicBool>,
    /// Where the progress thread should run it.
    pub(super) cpu: Option<usize>,
    /// Tells a lender that `call` has been dropped, and so must come after it.
    pub(super) loan: Option<Completer<()>>,
}

impl StartedCollective<'_> {
    pub(super) fn is_awaited(&self) -> bool {
        self.awaited.load(Ordering::Relaxed) || self.loan.as_ref().is_some_and(Completer::is_awaited)
    }
}

#[derive(Default)]
pub(super) struct Queue {
    requests: Mutex<VecDeque<Started<'static>>>,
    /// It spares the loop a lock.
    has_any: AtomicBool,
}

impl Queue {
    pub fn push(&self, request: Started<'static>) {
        let mut requests = lock(&self.requests);
        requests.push_back(request);
        self.has_any.store(true, Ordering::Release);
    }

    #[inline]
    pub fn pop(&self) -> Option<Started<'static>> {
        if self.is_empty() {
            return None;
        }
        let mut requests = lock(&self.requests);
        self.has_any.store(requests.len() > 1, Ordering::Release);
        requests.pop_front()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(Ordering::Acquire)
    }
}
