//! Something of a world's that a thread of its own borrows for background jobs.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, PoisonError, mpsc},
    task::{Poll, Waker},
    thread,
    time::Duration,
};

use crate::{Error, ErrorKind, Result, sys::lock};

/// How long a dropped world lets its jobs end, since the process may be about to. Then they go on alone.
const PARTING: Duration = Duration::from_millis(250);

type Job<T> = Box<dyn FnOnce(Box<T>) -> Box<T> + Send>;
type Thread<T> = (mpsc::Sender<Job<T>>, Arc<Shelf<T>>);

pub(super) struct Lent<T> {
    /// Never locked: the mutex only makes a world `Sync`.
    home: Mutex<Option<Box<T>>>,
    thread: Option<Thread<T>>,
}

/// Where the thing lies between jobs.
struct Shelf<T> {
    state: Mutex<State<T>>,
    idle: Condvar,
}

struct State<T> {
    thing: Option<Box<T>>,
    jobs: usize,
    owner: Option<Waker>,
}

impl<T> Lent<T> {
    pub fn new(thing: Box<T>) -> Self {
        Self { home: Mutex::new(Some(thing)), thread: None }
    }

    #[inline]
    fn slot(&mut self) -> &mut Option<Box<T>> {
        self.home.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// The thing, unless it has been lent and not reclaimed.
    #[inline]
    pub fn at_home(&mut self) -> Option<&mut T> {
        self.slot().as_deref_mut()
    }

    /// The thing, after [`reclaim`](Self::reclaim).
    #[inline]
    pub fn get(&mut self) -> &mut T {
        self.at_home().expect("it was reclaimed")
    }

    pub fn take(&mut self) -> Box<T> {
        self.slot().take().expect("it was reclaimed")
    }

    /// Waits for all jobs to end. Cancel safe.
    pub async fn reclaim(&mut self) -> Result<()> {
        if self.at_home().is_none()
            && let Some((_, shelf)) = &self.thread
        {
            let thing = poll_fn(|cx| {
                let mut state = lock(&shelf.state);
                state.owner = (state.jobs > 0).then(|| cx.waker().clone());
                if state.jobs > 0 { Poll::Pending } else { Poll::Ready(state.thing.take()) }
            });
            *self.slot() = Some(thing.await.ok_or_else(panicked)?);
        }
        Ok(())
    }

    /// For a forked child, in which the thread does not exist and the thing is the parent's too.
    pub fn forget(&mut self) {
        std::mem::forget((self.slot().take(), self.thread.take()));
    }
}

impl<T: Send + 'static> Lent<T> {
    /// Runs `job` after those before it. The first one starts the thread.
    pub fn lend(&mut self, job: impl FnOnce(Box<T>) -> Box<T> + Send + 'static) -> Result<()> {
        let thread = self.thread.take().map_or_else(Self::start, Ok)?;
        let thing = self.slot().take();
        let (jobs, shelf) = self.thread.insert(thread);
        let mut state = lock(&shelf.state);
        state.thing = thing.or(state.thing.take());
        state.jobs += 1;
        drop(state);
        jobs.send(Box::new(job)).map_err(|_| panicked())
    }

    fn start() -> Result<Thread<T>> {
        let (jobs, queue) = mpsc::channel::<Job<T>>();
        let shelf = Arc::new(Shelf {
            state: Mutex::new(State { thing: None, jobs: 0, owner: None }),
            idle: Condvar::new(),
        });
        let ours = shelf.clone();
        let subscriber = crate::client::process::subscriber();
        let work = move || {
            let _subscriber = subscriber.as_ref().map(tracing::dispatcher::set_default);
            for job in queue {
                let thing = lock(&shelf.state).thing.take();
                // A user's `AsMut` or `Drop` may panic.
                let thing = catch_unwind(AssertUnwindSafe(|| thing.map(job))).unwrap_or_default();
                let mut state = lock(&shelf.state);
                (state.thing, state.jobs) = (thing, state.jobs - 1);
                if state.jobs == 0 {
                    let owner = state.owner.take();
                    drop(state);
                    owner.into_iter().for_each(Waker::wake);
                    shelf.idle.notify_all();
                }
            }
        };
        let thread = thread::Builder::new().name("rankwise-work".into()).spawn(work);
        thread.map(|_| (jobs, ours)).map_err(|cause| Error::io("start a thread", cause))
    }
}

impl<T> Drop for Lent<T> {
    fn drop(&mut self) {
        if let Some((_, shelf)) = &self.thread {
            let waited = shelf.idle.wait_timeout_while(lock(&shelf.state), PARTING, |state| state.jobs > 0);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let thing = (state.jobs == 0).then(|| state.thing.take());
            drop(state);
            drop(thing);
        }
    }
}

pub(super) fn panicked() -> Error {
    Error::new(ErrorKind::Aborted, "a buffer given to a background call panicked")
}
