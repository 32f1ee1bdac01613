//! Which thread runs the loop: a call takes the engine, and hands it over when it is suspended or ends.

use std::{future::poll_fn, task::Poll};

use super::Handle;
use crate::{
    Result,
    engine::{
        driver::{Goal, Halt},
        progress::ProgressThread,
        state::{Caller, Engine},
        wait::Mode,
    },
    job::fault::Fault,
    signature::{Kind, Signature},
    sys::lock,
};

impl Handle {
    #[inline(never)]
    pub(super) fn drive(&mut self, goal: Goal<'_, '_>) -> Halt {
        self.driver.get_mut().run(goal, self.mode)
    }

    /// Calls `drive` until it is done, and between two calls awaits what the loop has halted for.
    pub(super) async fn resume(
        &mut self,
        call: Signature,
        halt: Option<Halt>,
        mut drive: impl FnMut(&mut Self) -> Halt,
    ) -> Result<()> {
        struct CancelOnDrop<'a>(&'a mut Handle);

        impl Drop for CancelOnDrop<'_> {
            fn drop(&mut self) {
                if self.0.suspended.is_some() {
                    self.0.cancel();
                }
            }
        }

        let guard = CancelOnDrop(self);
        let mut halt = halt.unwrap_or_else(|| drive(guard.0));
        while matches!(halt, Halt::Yield | Halt::Sleep) {
            guard.0.suspended = Some(call);
            guard.0.engine().suspended = Some(call);
            guard.0.suspend(halt).await;
            guard.0.acquire();
            guard.0.suspended = None;
            halt = if guard.0.comm.error.get().is_some() { Halt::Failed } else { drive(guard.0) };
        }
        if halt == Halt::Done {
            return Ok(());
        }
        guard.0.span = None;
        guard.0.engine().abandon();
        guard.0.comm.check()
    }

    /// Returns `Pending` once. Meanwhile the engine is with whoever must run it.
    async fn suspend(&mut self, halt: Halt) {
        if self.mode == Mode::Async && halt == Halt::Yield {
            if self.engine().has_background() {
                self.hand_over(false);
            }
            return tokio::task::yield_now().await;
        }
        let mut polled = false;
        poll_fn(|context| {
            if std::mem::replace(&mut polled, true) {
                return Poll::Ready(());
            }
            if self.mode == Mode::Started {
                *lock(&self.cell) = self.driver.get_mut().0.take();
                return Poll::Pending;
            }
            self.engine().sleeper = Some(context.waker().clone());
            if self.hand_over(true) { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    #[inline(always)]
    pub(super) fn engine(&mut self) -> &mut Engine {
        self.driver.get_mut().engine()
    }

    /// Brings the engine here.
    #[inline(always)]
    pub(super) fn acquire(&mut self) {
        let driver = self.driver.get_mut();
        if driver.0.is_some() {
            return;
        }
        match &self.thread {
            Some(thread) => {
                driver.0 = thread.take_back();
                driver.engine().sleeper = None;
            }
            None => driver.0 = lock(&self.cell).take(),
        }
    }

    /// Ends a call. What is left to do passes to the progress thread.
    #[inline(always)]
    pub(super) fn leave(&mut self) {
        if self.span.is_some() {
            self.span = None;
        }
        if self.mode == Mode::Started {
            return;
        }
        let engine = self.engine();
        engine.caller = Caller::Nothing;
        if engine.has_background() {
            let urgent = engine.is_busy();
            self.hand_over(urgent);
        }
    }

    /// Returns whether the progress thread has the engine. If it cannot be started, the world fails.
    #[inline(never)]
    pub(super) fn hand_over(&mut self, urgent: bool) -> bool {
        if self.thread.is_none() {
            match ProgressThread::start(self.engine().bell.clone()) {
                Ok(thread) => self.thread = Some(thread),
                Err(error) => {
                    let fault = Fault::unable_after(self.comm.job_rank(), &error);
                    self.fail(fault, Some(Signature::new(Kind::Start)));
                }
            }
        }
        let Some(thread) = &self.thread else { return false };
        thread.hand_over(self.driver.get_mut().0.take().expect("the engine was acquired"), urgent);
        true
    }
}
