//! A future that has usually ended by the time it is awaited.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use crate::Result;

/// Unlike an `async fn` it is one word long and always inlined, so a call that never waits pays nothing for it.
#[must_use]
pub(crate) struct OftenReady<F>(Option<Pin<Box<F>>>);

impl<F> OftenReady<F> {
    pub const DONE: Self = Self(None);

    #[cold]
    #[inline(never)]
    pub fn later(rest: impl FnOnce() -> F) -> Self {
        Self(Some(Box::pin(rest())))
    }
}

impl<F: Future<Output = Result<()>>> Future for OftenReady<F> {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match &mut self.0 {
            None => Poll::Ready(Ok(())),
            Some(rest) => rest.as_mut().poll(cx),
        }
    }
}
