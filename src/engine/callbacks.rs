//! Runs a world's completion callbacks in order, on a thread of their own, so that one may block or make calls.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Mutex, mpsc},
};

use tokio::sync::oneshot;

use crate::sys::{lock, spawn_thread};

type Callback = Box<dyn FnOnce() + Send>;

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// The thread starts with the first callback, and ends when this is dropped.
#[derive(Default)]
pub(super) struct Callbacks(Mutex<Option<mpsc::Sender<Callback>>>);

impl Callbacks {
    /// The way to the thread.
    pub fn sender(&self) -> std::io::Result<mpsc::Sender<Callback>> {
        let mut sender = lock(&self.0);
        if let Some(sender) = &*sender {
            return Ok(sender.clone());
        }
        let (new, callbacks) = mpsc::channel::<Callback>();
        let run = || {
            IN_CALLBACK.set(true);
            for callback in callbacks {
                // The panic hook has reported it, and later callbacks are still due.
                let _ = catch_unwind(AssertUnwindSafe(callback));
            }
        };
        spawn_thread("rankwise-call", Box::new(run))?;
        Ok(sender.insert(new).clone())
    }

    /// Waits for the callbacks that are due, unless this is one of them.
    pub async fn finish(&self) {
        let (reached, wait) = oneshot::channel::<()>();
        let sender = lock(&self.0).clone().filter(|_| !IN_CALLBACK.get());
        if sender.is_some_and(|sender| sender.send(Box::new(|| drop(reached))).is_ok()) {
            let _ = wait.await;
        }
    }
}
