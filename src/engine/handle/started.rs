//! Starting requests, and waiting for all of them.

use super::Handle;
use crate::{
    Result,
    client::comm::Tell,
    engine::{
        driver::Goal,
        pending::{Completer, Pending},
        queue::{Started, StartedCollective},
        state::Caller,
    },
    job::fault::{Death, Fault},
    signature::{Kind, Signature},
    sys,
    telemetry::{started::MessageStats, stats::Message},
};

impl Handle {
    /// Waits for every started request, and for their callbacks.
    pub async fn wait_for_all(&mut self) -> Result<()> {
        let mut outcome = self.check();
        if outcome.is_ok() {
            self.acquire();
            self.engine().caller = Caller::AllStarted;
            outcome =
                self.resume(Signature::new(Kind::Start), None, |this| this.drive(Goal::AllStarted)).await;
        }
        if !self.comm.fork.in_child() {
            if outcome.is_err() {
                // The progress thread may not have seen the error yet.
                self.acquire();
                self.engine().abandon();
            }
            self.callbacks.finish().await;
        }
        outcome
    }

    /// The two ends of a request that is about to be started.
    pub fn completer<B>(&self, buffer: B) -> (Completer<B>, Pending<B>) {
        self.run_call_hook();
        Completer::new(buffer, self.comm.clone(), self.callbacks.clone(), self.site, None)
    }

    /// Those of `call`, a send or a receive of that many `bytes`. Its `peer` is checked later.
    pub fn message_completer<B>(
        &self,
        buffer: B,
        call: Signature,
        peer: usize,
        bytes: usize,
    ) -> (Completer<B>, Pending<B>) {
        let stats = self.comm.members.get(peer).map(|&peer| {
            MessageStats::begin(self.comm.view.stats.clone(), Message { call, peer, site: self.site }, bytes)
        });
        Completer::new(buffer, self.comm.clone(), self.callbacks.clone(), self.site, stats)
    }

    /// The request for a collective, unless the world is broken. The future that `call` returns makes it on a handle
    /// from [`for_started`](Self::for_started).
    pub fn collective_request<'a, B, F: Future<Output = ()> + Send + 'a>(
        &mut self,
        buffer: B,
        call: impl FnOnce(Completer<B>) -> F,
    ) -> (Option<Started<'a>>, Pending<B>) {
        let (completer, pending) = self.completer(buffer);
        let awaited = completer.awaited().clone();
        // With no core to spare, the work must come out of the caller's, or else two ranks' shares pile up on one.
        let cpu = sys::current_cpu().filter(|_| self.comm.load.is_eq());
        let request = self.check().is_ok().then(|| {
            Started::Collective(StartedCollective {
                call: Box::pin(call(completer)),
                awaited,
                cpu,
                loan: None,
            })
        });
        (request, pending)
    }

    /// Queues `request`. If the engine is here, a message that can go or come at once does, and needs no thread.
    pub fn start(&mut self, request: Started<'static>) {
        let is_message = !matches!(request, Started::Collective(_));
        self.queue.push(request);
        let driver = self.driver.get_mut();
        match &self.thread {
            Some(thread) if driver.0.is_none() => thread.wake(),
            _ => {
                if is_message {
                    driver.engine().endpoint.install_links();
                    let _ = driver.poll(&mut Goal::AllStarted, self.mode);
                }
                if driver.engine().has_background() {
                    self.hand_over(true);
                }
            }
        }
    }

    /// Sees to it that the started requests end with no further call, wherever the program has left the last one.
    /// If it has `panicked`, this rank fails the job and they end at once.
    pub fn leave_to_background(&mut self, panicked: bool) {
        if self.comm.fork.in_child() {
            return;
        }
        if panicked {
            self.comm.fail(
                Tell::Job,
                0,
                Fault::Died { rank: self.comm.job_rank(), how: Death::Panicked },
                "",
            );
        }
        if self.check().is_err() {
            self.acquire();
            self.engine().abandon();
        } else if self.driver.get_mut().0.is_some() {
            self.leave();
        }
    }

    /// [`check`](Self::check), once the progress thread has ended its poll: it drops a request that has panicked
    /// before it fails the world.
    pub fn check_after_background(&mut self) -> Result<()> {
        self.check()?;
        self.acquire();
        self.leave();
        self.comm.check()
    }
}
