//! A bound on the replies that a client has not read yet.
//!
//! A reply's size is known only once its handler has made it, and every call in flight may be about to. So holding
//! back new calls is not enough: while the unsent replies are over the limit, no handler of the connection is polled.

use std::{
    future::poll_fn,
    pin::pin,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    task::Poll,
};

use tokio::sync::Notify;

pub(super) struct UnsentReplies {
    bytes: AtomicUsize,
    limit: usize,
    /// Wakes one paused handler, which wakes the next if there is still room.
    room: Notify,
}

/// A reply that counts against the limit until this is dropped.
pub(super) struct Unsent<'a>(&'a UnsentReplies, usize);

impl UnsentReplies {
    pub fn new(limit: usize) -> Self {
        Self { bytes: AtomicUsize::new(0), limit, room: Notify::new() }
    }

    pub fn add(&self, bytes: usize) -> Unsent<'_> {
        self.bytes.fetch_add(bytes, SeqCst);
        Unsent(self, bytes)
    }

    /// Runs `handler`, and polls it only while there is room.
    pub async fn pace<F: Future>(&self, handler: F) -> F::Output {
        let mut handler = pin!(handler);
        loop {
            self.wait_for_room().await;
            let mut polled = false;
            // `None` says that the handler, having returned `Pending`, has been woken.
            let poll_once = poll_fn(|context| match std::mem::replace(&mut polled, true) {
                false => handler.as_mut().poll(context).map(Some),
                true => Poll::Ready(None),
            });
            if let Some(output) = poll_once.await {
                return output;
            }
        }
    }

    async fn wait_for_room(&self) {
        if self.is_full() {
            while self.is_full() {
                self.room.notified().await;
            }
            self.room.notify_one();
        }
    }

    fn is_full(&self) -> bool {
        self.bytes.load(SeqCst) >= self.limit
    }
}

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        if self.0.bytes.fetch_sub(self.1, SeqCst) >= self.0.limit {
            self.0.room.notify_one();
        }
    }
}
