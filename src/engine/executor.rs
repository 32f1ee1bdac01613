//! Runs the steps of a plan, a window of them at a time. It never waits.

use std::collections::VecDeque;

use super::{memory::Memory, work::Work};
use crate::{
    reduce::Reducer,
    schedule::{
        plan::Plan,
        step::{CACHE_LINE, STAGING, Source, Step},
    },
    signature::Label,
    transport::{
        Progress,
        copy::Cache,
        frame::Header,
        links::{BrokenLink, Links, Payload},
        shm::{ALIGN, RING},
    },
};

// The other half of a ring is for wrapping around.
const _: () = assert!(2 * STAGING <= RING && CACHE_LINE == ALIGN);

#[derive(Default)]
pub(super) struct Executor {
    scratch: Vec<u8>,
    /// How many of the plan's first steps are done.
    done: usize,
    /// The next one, if it is `planned`, and those after it that are in the window.
    oldest: Active,
    planned: bool,
    later: VecDeque<Active>,
    /// Steps whose allocations can be used again.
    spare: Vec<Active>,
    order: LinkOrder,
}

/// A step in the window. Receives leave it as they finish.
#[derive(Default)]
struct Active {
    step: Step,
    sent: usize,
    payload: Payload,
    finished: bool,
}

/// The links on which earlier steps have frames left, and which later ones must therefore leave alone.
#[derive(Default)]
struct LinkOrder {
    /// By peer: the last pass over the window in which an earlier step had a send, or a receive.
    sending: Vec<u64>,
    receiving: Vec<u64>,
    pass: u64,
    /// The same for the ring and for the pipe of zero-copy sends, which links share.
    staging: bool,
}

impl Executor {
    #[inline]
    pub fn reset(&mut self) {
        (self.done, self.planned) = (0, false);
    }

    /// [`reset`](Self::reset)s, and plans the first step.
    #[inline(always)]
    pub fn start(&mut self, plan: &Plan<'_>) {
        self.reserve(plan);
        self.oldest.plan(plan, 0);
        (self.done, self.planned) = (0, true);
    }

    #[inline(always)]
    fn reserve(&mut self, plan: &Plan<'_>) {
        if self.scratch.len() < plan.scratch {
            self.scratch = vec![0; plan.scratch];
        }
    }

    pub fn steps_done(&self) -> usize {
        self.done
    }

    /// The peers of the frames that are left in the window.
    pub fn peers(&self) -> impl Iterator<Item = usize> {
        let steps = self.planned.then_some(&self.oldest).into_iter().chain(&self.later);
        steps.flat_map(|active| {
            active.receivers().chain(active.step.receives.iter().map(|receive| receive.peer))
        })
    }

    /// Tries once whatever can be done.
    #[inline(always)]
    pub fn advance(
        &mut self,
        links: &mut Links,
        plan: &Plan<'_>,
        work: &mut Work<'_>,
        label: &Label,
    ) -> Result<Progress, BrokenLink> {
        if !self.planned {
            self.take_next(plan);
        }
        let cache = if plan.bypass_cache { Cache::Bypass } else { Cache::Keep };
        let progress = match work.lists {
            None => self.advance_oldest(links, plan, work, label, cache)?,
            Some(_) => self.advance_oldest_on_lists(links, plan, work, label, cache)?,
        };
        if progress == Progress::Done {
            (self.done, self.planned) = (self.done + 1, false);
            if self.done == plan.steps {
                links.end_zero_copy();
                return Ok(Progress::Done);
            }
        }
        let moved = plan.window > 1 && self.advance_later(links, plan, work, label, cache)?;
        Ok(if moved || progress != Progress::Stuck { Progress::Moved } else { Progress::Stuck })
    }

    #[inline(always)]
    fn advance_oldest(
        &mut self,
        links: &mut Links,
        plan: &Plan<'_>,
        work: &mut Work<'_>,
        label: &Label,
        cache: Cache,
    ) -> Result<Progress, BrokenLink> {
        let (mut memory, reducer) = Memory::new(work, &mut self.scratch, cache);
        self.oldest.advance(links, &mut memory, plan, reducer, label, None)
    }

    /// A copy of its own, so that the other has no branches for lists, which cost a small call 5%.
    #[inline(never)]
    fn advance_oldest_on_lists(
        &mut self,
        links: &mut Links,
        plan: &Plan<'_>,
        work: &mut Work<'_>,
        label: &Label,
        cache: Cache,
    ) -> Result<Progress, BrokenLink> {
        self.advance_oldest(links, plan, work, label, cache)
    }

    /// Makes the next step the oldest in the window.
    #[inline(never)]
    fn take_next(&mut self, plan: &Plan<'_>) {
        self.reserve(plan);
        match self.later.pop_front() {
            Some(next) => self.spare.push(std::mem::replace(&mut self.oldest, next)),
            None => self.oldest.plan(plan, self.done),
        }
        self.planned = true;
    }

    /// Fills the window, and returns whether any step after the oldest has moved.
    #[inline(never)]
    fn advance_later(
        &mut self,
        links: &mut Links,
        plan: &Plan<'_>,
        work: &mut Work<'_>,
        label: &Label,
        cache: Cache,
    ) -> Result<bool, BrokenLink> {
        let next = self.done + usize::from(self.planned) + self.later.len();
        for index in next..plan.steps.min(self.done + plan.window) {
            let mut active = self.spare.pop().unwrap_or_default();
            active.plan(plan, index);
            self.later.push_back(active);
        }
        let (mut memory, reducer) = Memory::new(work, &mut self.scratch, cache);
        self.order.clear(links.count());
        if self.planned {
            self.order.add(&self.oldest, links, plan);
        }
        let mut moved = false;
        for active in self.later.iter_mut().filter(|active| !active.finished) {
            if active.step.after <= self.done {
                moved |= active.advance(links, &mut memory, plan, reducer, label, Some(&self.order))?
                    != Progress::Stuck;
            }
            self.order.add(active, links, plan);
        }
        Ok(moved)
    }
}

impl Active {
    #[inline(always)]
    fn plan(&mut self, plan: &Plan<'_>, index: usize) {
        plan.write(index, &mut self.step);
        (self.sent, self.finished) = (0, false);
    }

    fn receivers(&self) -> impl Iterator<Item = usize> {
        self.step.sends[self.sent..].iter().map(|send| send.peer)
    }

    /// Tries what is left of the step: sends in their order, every receive, and after all those the fold.
    #[inline(always)]
    fn advance(
        &mut self,
        links: &mut Links,
        memory: &mut Memory<'_, '_>,
        plan: &Plan<'_>,
        reducer: Option<&Reducer>,
        label: &Label,
        earlier: Option<&LinkOrder>,
    ) -> Result<Progress, BrokenLink> {
        let Self { step, sent, payload, finished } = self;
        if *finished {
            return Ok(Progress::Done);
        }
        let mut moved = false;
        while let Some(send) = step.sends.get(*sent) {
            if earlier.is_some_and(|earlier| earlier.holds_send(send.peer, links, plan)) {
                break;
            }
            if *sent == 0 || step.sends[*sent - 1].from != send.from {
                let shared = step.sends.get(*sent + 1).is_some_and(|next| next.from == send.from);
                let zero_copy = plan.is_zero_copy(send.from.buffer) && !memory.needs_copy(send.from);
                *payload = Payload { shared, zero_copy, one_way: false, staged: None };
            }
            let progress = links.send(
                send.peer,
                &Header::data(*label, send.from.len),
                memory.read(send.from),
                payload,
            )?;
            moved |= progress != Progress::Stuck;
            if progress != Progress::Done {
                break;
            }
            *sent += 1;
        }
        // Its fence also keeps us from polling, and so fetching away, a slot that the peer is about to write.
        links.flush();
        memory.release(&step.sends, *sent);
        if let Some((from, into)) = step.copy {
            memory.copy(from, into);
            step.copy = None;
        }
        let mut at = 0;
        while let Some(receive) = step.receives.get(at) {
            let header = Header::data(*label, receive.len);
            let progress = match receive.into {
                _ if earlier.is_some_and(|earlier| earlier.holds_receive(receive.peer)) => Progress::Stuck,
                Some(span) => memory.receive(links, receive.peer, &header, span)?,
                None => links.hold(receive.peer, &header)?,
            };
            moved |= progress != Progress::Stuck;
            if progress != Progress::Done {
                at += 1;
            } else if at + 1 == step.receives.len() {
                // Swapping it with itself would stall on the stores that planned it.
                step.receives.truncate(at);
            } else {
                step.receives.swap_remove(at);
            }
        }
        if *sent < step.sends.len() || !step.receives.is_empty() {
            return Ok(if moved { Progress::Moved } else { Progress::Stuck });
        }
        if let (Some(fold), Some(reducer)) = (&step.fold, reducer) {
            memory.fold(reducer, fold, &step.sources, links);
            for source in &step.sources {
                if let Source::Peer(peer) = *source {
                    links.release(peer);
                }
            }
        }
        *finished = true;
        Ok(Progress::Done)
    }
}

impl LinkOrder {
    fn clear(&mut self, links: usize) {
        self.sending.resize(links, 0);
        self.receiving.resize(links, 0);
        (self.pass, self.staging) = (self.pass + 1, false);
    }

    fn add(&mut self, active: &Active, links: &Links, plan: &Plan<'_>) {
        if active.finished {
            return;
        }
        for peer in active.receivers() {
            self.sending[peer] = self.pass;
            self.staging |= is_staged(peer, links, plan);
        }
        for receive in &active.step.receives {
            self.receiving[receive.peer] = self.pass;
        }
        // A link holds a fold's source until the fold.
        for source in &active.step.sources {
            if let Source::Peer(peer) = *source {
                self.receiving[peer] = self.pass;
            }
        }
    }

    fn holds_send(&self, peer: usize, links: &Links, plan: &Plan<'_>) -> bool {
        self.sending[peer] == self.pass || self.staging && is_staged(peer, links, plan)
    }

    fn holds_receive(&self, peer: usize) -> bool {
        self.receiving[peer] == self.pass
    }
}

/// Whether a send to `peer` may go through the ring or the pipe. If a later step could fill those first, the
/// earlier one might wait for ever.
fn is_staged(peer: usize, links: &Links, plan: &Plan<'_>) -> bool {
    !links.is_tcp(peer) || plan.has_completion_barrier()
}
