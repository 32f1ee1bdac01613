//! An ordinary send or receive.

use tracing::Span;

use super::Handle;
use crate::{
    Error, Result,
    client::comm::Tell,
    engine::{
        driver::{Goal, Halt},
        messages::Exchange,
        ready::OftenReady,
        state::Failed,
    },
    job::fault::Fault,
    signature::Signature,
};

impl Handle {
    /// Makes an ordinary send, receive or both. Started collectives go on meanwhile.
    #[inline]
    pub fn exchange(&mut self, exchange: &mut Exchange<'_>) -> OftenReady<impl Future<Output = Result<()>>> {
        match self.start_exchange(exchange) {
            Halt::Done => OftenReady::DONE,
            halt => OftenReady::later(move || {
                self.resume(exchange.signature, Some(halt), |this| this.drive_exchange(exchange))
            }),
        }
    }

    fn start_exchange(&mut self, exchange: &mut Exchange<'_>) -> Halt {
        self.acquire();
        self.calls = self.calls.wrapping_add(1);
        if tracing::level_enabled!(tracing::Level::DEBUG) {
            self.span = Some(exchange.signature.span(self.comm.rank));
        }
        exchange.site = self.site;
        match self.engine().post(exchange) {
            Ok(()) => self.yield_if_due().unwrap_or_else(|| self.drive_exchange(exchange)),
            Err(Failed) => Halt::Failed,
        }
    }

    #[inline]
    fn drive_exchange(&mut self, exchange: &mut Exchange<'_>) -> Halt {
        let entered = self.span.as_ref().map(Span::enter);
        let halt = self.driver.get_mut().run(Goal::Messages(exchange), self.mode);
        drop(entered);
        if halt == Halt::Done {
            self.engine().messages.end(exchange);
            self.leave();
        }
        halt
    }

    /// Fails `call`, a send or a receive with `peers` that is about to begin, if a verdict has broken messages.
    #[inline(always)]
    pub fn check_message_verdict(&mut self, call: &Signature, peers: [Option<usize>; 2]) -> Result<()> {
        match self.comm.inbox.message_verdict() {
            Some(verdict) => Err(self.fail_message(verdict, call, peers)),
            None => Ok(()),
        }
    }

    #[cold]
    fn fail_message(&mut self, verdict: Fault, call: &Signature, peers: [Option<usize>; 2]) -> Error {
        let peers = Vec::from_iter(peers.into_iter().flatten().map(|peer| self.comm.members[peer]));
        let is_unrelated = !peers.is_empty() && verdict.misses_others_than(&peers);
        self.fail_during(Tell::Nobody, verdict, &if is_unrelated { String::new() } else { call.title() })
    }
}
