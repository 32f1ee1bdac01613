//! A world's progress thread. It runs the engine between calls, and sleeps on sockets for an async caller.

use std::{
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use super::{
    driver::{Driver, Goal},
    state::{Caller, Engine},
    wait::Mode,
};
use crate::{
    Error, Result,
    client::process::subscriber,
    sys::{self, Bell, lock},
};

/// The thread takes over once the caller has made no call for this long, unless there is work that cannot wait. So a
/// receive that is merely posted does not cost every call a switch of threads.
const STANDBY: Duration = Duration::from_millis(1);

pub(super) struct ProgressThread(Arc<Shared>);

struct Shared {
    /// The engine, unless the caller has it. The thread holds this lock while it runs the loop.
    driver: Mutex<Driver>,
    /// The caller is waiting for that lock.
    wanted: AtomicBool,
    bell: Arc<Bell>,
    control: Mutex<Control>,
    changed: Condvar,
}

#[derive(Default)]
struct Control {
    /// How often the caller has handed the engine over.
    handovers: u64,
    /// There is work that cannot wait.
    urgent: bool,
    /// The thread is waiting with no timeout.
    parked: bool,
    /// The world has been dropped.
    closed: bool,
    ended: bool,
}

impl ProgressThread {
    pub fn start(bell: Arc<Bell>) -> Result<Self> {
        let (driver, wanted, control, changed) = Default::default();
        let shared = Arc::new(Shared { driver, wanted, bell, control, changed });
        let (ours, subscriber) = (shared.clone(), subscriber());
        let thread = sys::spawn_thread(
            "rankwise-work",
            Box::new(move || {
                let _subscriber = subscriber.as_ref().map(tracing::dispatcher::set_default);
                shared.serve();
            }),
        );
        thread.map(|()| Self(ours)).map_err(|cause| Error::io("start a thread", cause))
    }

    pub fn hand_over(&self, engine: Box<Engine>, urgent: bool) {
        lock(&self.0.driver).0 = Some(engine);
        self.0.notify(|control| {
            (control.handovers, control.urgent) = (control.handovers + 1, control.urgent | urgent)
        });
    }

    /// Says that there is a new request in the queue.
    pub fn wake(&self) {
        self.0.bell.ring();
        self.0.notify(|control| control.urgent = true);
    }

    /// Takes the engine back. That waits for one poll of the loop at most.
    pub fn take_back(&self) -> Option<Box<Engine>> {
        if let Ok(mut driver) = self.0.driver.try_lock() {
            return driver.0.take();
        }
        self.0.wanted.store(true, Ordering::Release);
        self.0.bell.ring();
        let mut driver = lock(&self.0.driver);
        self.0.wanted.store(false, Ordering::Release);
        driver.0.take()
    }

    /// Lets the thread finish its requests, drop the engine and end. Waits up to `limit` for that.
    pub fn close(self, limit: Duration) {
        self.0.notify(|control| (control.closed, control.urgent) = (true, true));
        drop(self.0.changed.wait_timeout_while(lock(&self.0.control), limit, |control| !control.ended));
    }
}

impl Shared {
    fn notify(&self, change: impl FnOnce(&mut Control)) {
        let mut control = lock(&self.control);
        change(&mut control);
        if std::mem::take(&mut control.parked) | control.urgent {
            self.changed.notify_all();
        }
    }

    fn serve(&self) {
        let mut served = 0;
        loop {
            let mut control = self.wait_for_work(served);
            let closed = control.closed;
            (served, control.urgent) = (control.handovers, false);
            drop(control);
            self.work();
            if closed {
                break;
            }
        }
        drop(lock(&self.driver).0.take());
        lock(&self.control).ended = true;
        self.changed.notify_all();
    }

    fn wait_for_work(&self, served: u64) -> MutexGuard<'_, Control> {
        let mut control = lock(&self.control);
        while !control.urgent {
            let seen = control.handovers;
            if seen == served {
                control.parked = true;
                control = self.changed.wait(control).unwrap_or_else(PoisonError::into_inner);
            } else {
                control =
                    self.changed.wait_timeout(control, STANDBY).unwrap_or_else(PoisonError::into_inner).0;
                if control.handovers == seen {
                    break;
                }
            }
        }
        control
    }

    fn work(&self) {
        let mut driver = lock(&self.driver);
        let Some(engine) = driver.0.as_mut().filter(|_| !self.wanted.load(Ordering::Acquire)) else { return };
        if let Some(caller) = engine.sleeper.take() {
            // A failure is the world's error, which the caller finds.
            let _ = engine.sleep();
            caller.wake();
        }
        if engine.has_background() {
            let clock = engine.endpoint.comm.view.stats.clock.clone();
            clock.set_background(engine.caller == Caller::Nothing);
            driver.run(Goal::Idle(&self.wanted), Mode::Background);
            clock.set_background(false);
        }
    }
}
