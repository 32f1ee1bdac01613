//! Runs a world's completion callbacks in order, on a thread of their own, so that one may block or make calls.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, OnceLock, mpsc},
    thread::{self, ThreadId},
};

use tokio::sync::oneshot;

use crate::sys::{lock, spawn_thread};

pub(super) enum Job {
    Call(Box<dyn FnOnce() + Send>),
    /// Is dropped once no callback is due.
    WhenIdle(oneshot::Sender<()>),
}

/// The thread starts with the first callback, and ends when this is dropped.
#[derive(Default)]
pub(super) struct Callbacks {
    sender: Mutex<Option<mpsc::Sender<Job>>>,
    thread: Arc<OnceLock<ThreadId>>,
}

impl Callbacks {
    /// The way to the thread.
    pub fn sender(&self) -> std::io::Result<mpsc::Sender<Job>> {
        let mut sender = lock(&self.sender);
        if let Some(sender) = &*sender {
            return Ok(sender.clone());
        }
        let ((new, jobs), id) = (mpsc::channel(), self.thread.clone());
        let run = move || {
            id.get_or_init(|| thread::current().id());
            serve(&jobs);
        };
        spawn_thread("rankwise-call", Box::new(run))?;
        Ok(sender.insert(new).clone())
    }

    /// Waits for the callbacks that are due and for those that they add, unless this is one of them.
    pub async fn finish(&self) {
        let (idle, wait) = oneshot::channel();
        let is_ours = self.thread.get() == Some(&thread::current().id());
        let sender = lock(&self.sender).clone().filter(|_| !is_ours);
        if sender.is_some_and(|sender| sender.send(Job::WhenIdle(idle)).is_ok()) {
            let _ = wait.await;
        }
    }
}

fn serve(jobs: &mpsc::Receiver<Job>) {
    while let Ok(first) = jobs.recv() {
        let mut waiting = Vec::new();
        for job in [first].into_iter().chain(jobs.try_iter()) {
            match job {
                // The panic hook reports a panic, and later callbacks are still due.
                Job::Call(callback) => drop(catch_unwind(AssertUnwindSafe(callback))),
                Job::WhenIdle(idle) => waiting.push(idle),
            }
        }
    }
}
