//! The one way to wait: without the GIL, and running Python's signal handlers meanwhile.

use std::{
    cell::Cell,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pyo3::prelude::*;

const SIGNAL_CHECKS: Duration = Duration::from_millis(50);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static WAKER: Waker = Arc::new(Unpark(thread::current())).into();
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread runs a signal handler from within a wait, which cannot go on until the handler returns.
pub fn in_signal_handler() -> bool {
    IN_HANDLER.get()
}

/// Runs `future` on this thread. If a signal handler raises an exception, the future is dropped.
pub fn block_on<F: Future<Output: Send> + Send>(py: Python<'_>, future: F) -> PyResult<F::Output> {
    block_on_for(py, None, future).map(|output| output.expect("there was no limit"))
}

/// [`block_on`], which gives up with `None` after `limit`.
pub fn block_on_for<F: Future<Output: Send> + Send>(
    py: Python<'_>,
    limit: Option<Duration>,
    future: F,
) -> PyResult<Option<F::Output>> {
    py.detach(|| {
        let mut future = pin!(future);
        let mut poll = || WAKER.with(|waker| future.as_mut().poll(&mut Context::from_waker(waker)));
        if let Poll::Ready(output) = poll() {
            return Ok(Some(output));
        }
        let (began, limit) = (Instant::now(), limit.unwrap_or(Duration::MAX));
        let (mut waited, mut next_check) = (Duration::ZERO, SIGNAL_CHECKS);
        while waited < limit {
            if waited >= next_check {
                run_signal_handlers()?;
                next_check = waited + SIGNAL_CHECKS;
            }
            thread::park_timeout(next_check.min(limit) - waited);
            if let Poll::Ready(output) = poll() {
                return Ok(Some(output));
            }
            waited = began.elapsed();
        }
        Ok(None)
    })
}

fn run_signal_handlers() -> PyResult<()> {
    let outer = IN_HANDLER.replace(true);
    let outcome = Python::try_attach(|py| py.check_signals());
    IN_HANDLER.set(outer);
    outcome.unwrap_or(Ok(()))
}

/// Python's seconds. What is too long to hold is for ever.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}
