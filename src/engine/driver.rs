//! The loop that advances every request.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, Ordering},
    task::{Context, Poll, Waker},
};

use super::{
    messages::Exchange,
    state::{Engine, Failed},
    wait::{Mode, Next},
    work::Work,
};
use crate::{
    client::comm::Tell,
    schedule::plan::Plan,
    sys::{self, lock},
    transport::Progress,
};

/// What the loop runs until. Borrowed buffers come with it, so only the thread that has them touches them.
pub(super) enum Goal<'a, 'b> {
    Collective(&'a Plan<'a>, &'a mut Work<'b>),
    Messages(&'a mut Exchange<'b>),
    StartedCollectives,
    AllStarted,
    /// The progress thread's: nothing is left to do, or this flag says that the caller wants the engine.
    Idle(&'a AtomicBool),
}

/// Why the loop has stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Halt {
    Done,
    Failed,
    /// An async caller should let other tasks run.
    Yield,
    /// An async caller should have the progress thread sleep for it.
    Sleep,
}

/// A place for the engine. The thread that has it there may run the loop.
#[derive(Default)]
pub(super) struct Driver(pub Option<Box<Engine>>);

impl Driver {
    #[inline(always)]
    pub fn engine(&mut self) -> &mut Engine {
        self.0.as_deref_mut().expect("the engine was acquired")
    }

    #[inline(always)]
    pub fn run(&mut self, mut goal: Goal<'_, '_>, mode: Mode) -> Halt {
        self.engine().backoff.begin_slice(mode);
        loop {
            let Ok(progress) = self.poll(&mut goal, mode) else { return Halt::Failed };
            let engine = self.engine();
            if progress != Progress::Stuck {
                engine.backoff.reset();
                if progress == Progress::Done {
                    return Halt::Done;
                }
                if mode == Mode::Async && engine.backoff.has_worked_long() {
                    return Halt::Yield;
                }
            } else if engine.endpoint.install_links() {
                engine.backoff.reset();
            } else if engine.endpoint.links.waits_on_memory() && engine.backoff.is_quick() {
                engine.endpoint.links.spin();
            } else if let Some(halt) = wait(engine, &goal, mode) {
                return halt;
            }
        }
    }

    /// Tries every request once. `Done` is of the goal.
    #[inline(always)]
    pub fn poll(&mut self, goal: &mut Goal<'_, '_>, mode: Mode) -> Result<Progress, Failed> {
        let engine = self.engine();
        engine.endpoint.links.stuck.clear();
        engine.endpoint.links.missing = false;
        let progress = match goal {
            Goal::Collective(plan, work) => match engine.advance_collective(plan, work)? {
                own if !engine.has_background() => own,
                own => own.max(self.advance_rest(None, mode)?),
            },
            _ => self.advance_towards(goal, mode)?,
        };
        self.engine().endpoint.links.flush();
        Ok(progress)
    }

    #[inline(never)]
    fn advance_towards(&mut self, goal: &mut Goal<'_, '_>, mode: Mode) -> Result<Progress, Failed> {
        let exchange = if let Goal::Messages(exchange) = goal { Some(&mut **exchange) } else { None };
        let progress = self.advance_rest(exchange, mode)?;
        let engine = self.engine();
        let reached = match goal {
            Goal::Collective(..) => false,
            Goal::Messages(exchange) => engine.messages.has_finished(exchange),
            Goal::StartedCollectives => engine.started.is_empty(),
            Goal::AllStarted => engine.started.is_empty() && !engine.messages.has_requests(),
            Goal::Idle(wanted) => !engine.has_background() || wanted.load(Ordering::Acquire),
        };
        Ok(if reached { Progress::Done } else { progress })
    }

    /// Advances the messages and the first started collective.
    #[inline(never)]
    fn advance_rest(
        &mut self,
        mut exchange: Option<&mut Exchange<'_>>,
        mode: Mode,
    ) -> Result<Progress, Failed> {
        // Started requests run the user's `AsMut`, `Drop` and `serde` code.
        let advance = AssertUnwindSafe(|| {
            let engine = self.engine();
            let posted = engine.take_queue()?;
            let moved =
                engine.messages.advance(&mut engine.endpoint, exchange.as_deref_mut()).map_err(|fault| {
                    let call = exchange.as_ref().map(|exchange| exchange.signature.title());
                    engine.fail(Tell::World, 0, fault, &call.unwrap_or_default())
                })?;
            Ok((!engine.started.is_empty() && self.advance_started(mode)?) | moved | posted)
        });
        let moved = catch_unwind(advance).unwrap_or_else(|_| Err(self.engine().fail_after_panic()))?;
        let engine = self.engine();
        if engine.reviews.count_poll() && !engine.is_caller_absent(mode) {
            engine.review(exchange.as_deref())?;
        }
        Ok(if moved { Progress::Moved } else { Progress::Stuck })
    }

    #[inline(never)]
    fn advance_started(&mut self, mode: Mode) -> Result<bool, Failed> {
        let engine = self.engine();
        let Some(mut first) = engine.started.pop_front() else { return Ok(false) };
        if let Some(cpu) = first.cpu.take().filter(|_| mode == Mode::Background) {
            sys::move_to(cpu);
        }
        let cell = engine.cell.clone();
        *lock(&cell) = self.0.take();
        let polled = catch_unwind(AssertUnwindSafe(|| {
            first.call.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        }));
        let unfinished = matches!(polled, Ok(Poll::Pending)).then_some(first);
        self.0 = lock(&cell).take();
        let engine = self.engine();
        match unfinished {
            _ if polled.is_err() => Err(engine.fail_after_panic()),
            _ if engine.endpoint.comm.error.get().is_some() => Err(engine.abandon()),
            Some(first) => {
                engine.started.push_front(first);
                Ok(std::mem::take(&mut engine.started_moved))
            }
            None => Ok(true),
        }
    }
}

/// Waits after a poll in which nothing moved. With `None`, the next poll is due.
#[inline(never)]
fn wait(engine: &mut Engine, goal: &Goal<'_, '_>, mode: Mode) -> Option<Halt> {
    let next = if engine.needs_control_thread() {
        engine.backoff.look_at_clock();
        Next::Sleep
    } else {
        engine.backoff.pause(mode, engine.endpoint.links.waits_on_memory())
    };
    engine.count_waiting();
    match next {
        Next::Poll => return None,
        Next::Yield => return Some(Halt::Yield),
        Next::Sleep => {}
    }
    if let Goal::Collective(plan, work) = goal {
        engine.collectives.describe(plan, work);
    }
    let exchange = if let Goal::Messages(exchange) = goal { Some(&**exchange) } else { None };
    match engine.check_stalls(exchange, engine.is_caller_absent(mode)) {
        Ok(()) if mode == Mode::Async => Some(Halt::Sleep),
        checked => checked.and_then(|()| engine.sleep()).err().map(|Failed| Halt::Failed),
    }
}
