//! What the engine does about requests that do not move: it reports them, sleeps, and fails on a verdict.

use std::{os::fd::AsFd, time::Instant};

use super::{
    endpoint::Endpoint,
    messages::{Exchange, Waiting},
    queue::StartedCollective,
    state::{Caller, Engine, Failed},
};
use crate::{
    client::{comm::Tell, snapshot::Stuck, watchdog::Stall},
    coordinator::protocol::{AwaitedBy, Need, Peers, ToCoordinator},
    job::fault::{Fault, at_site},
    text::seconds,
    transport::{LinkError, links::BrokenLink},
};

impl Engine {
    /// Whether polling is of no use, since the next event will come from the control thread.
    #[inline]
    pub fn needs_control_thread(&self) -> bool {
        self.endpoint.links.missing
            || self.collectives.watchdog.is_broken()
            || self.messages.watchdog.is_broken()
    }

    /// Reports what has been stuck for long, and fails on a verdict. It comes before every sleep.
    ///
    /// The report on messages is of the caller's `exchange` if there is one, and else of the started ones. While the
    /// caller's future is not being polled (`absent`), its reports stay as they are, unless somebody waits for a
    /// started message.
    pub fn check_stalls(&mut self, exchange: Option<&Exchange<'_>>, absent: bool) -> Result<(), Failed> {
        self.find_dead_links()?;
        let in_messages = self.caller == Caller::Messages && !(absent && self.messages.is_awaited());
        let due = self.collectives.watchdog.is_due() || self.messages.watchdog.is_due();
        if due && !(absent && in_messages) {
            self.report_counts(exchange);
        }
        // The error is to name the caller's own call.
        if in_messages {
            self.check_messages(exchange, absent)?;
        }
        if self.collectives.underway {
            self.check_collective(absent && self.caller == Caller::Collective)?;
        }
        if !in_messages && self.messages.has_work() {
            self.check_messages(None, false)?;
        }
        if !absent {
            self.review(exchange)?;
        }
        let is_broken = self.collectives.watchdog.is_broken() || self.messages.watchdog.is_broken();
        self.stuck = (due && !is_broken).then(|| self.describe_stuck(exchange));
        Ok(())
    }

    /// Watches the started requests while other calls keep the engine awake, or other messages move.
    #[inline(never)]
    pub fn review(&mut self, exchange: Option<&Exchange<'_>>) -> Result<(), Failed> {
        let Some((elapsed, awake)) = self.reviews.begin() else { return Ok(()) };
        if !self.started.is_empty() && self.collectives.underway {
            if self.collectives.watchdog.is_due() {
                self.report_counts(exchange);
                self.check_collective(false)?;
            }
            self.collectives.watchdog.stayed_awake(awake);
        }
        let begun = self.collectives_called();
        let Some((stall, waited)) = self.messages.silent_peers(&self.endpoint.comm, elapsed, begun) else {
            self.messages.silence_watchdog.progress(&self.endpoint.comm);
            return Ok(());
        };
        if self.messages.silence_watchdog.reported() != Some(&stall) {
            self.report_counts(exchange);
        }
        let call = stall.call.title();
        let checked = self.messages.silence_watchdog.check_after(waited, &self.endpoint.comm, stall);
        checked.map_err(|fault| self.fail(Tell::World, 0, fault, &call))
    }

    fn describe_stuck(&self, exchange: Option<&Exchange<'_>>) -> Stuck {
        let comm = &self.endpoint.comm;
        let awaits = comm.view.stats.clock.awaits();
        let waiting = match exchange {
            Some(exchange) => Waiting::Caller(exchange),
            None if self.caller == Caller::AllStarted && self.messages.has_requests() => Waiting::ForAll,
            None => Waiting::Pendings,
        };
        let mut needs = self.messages.needs(comm, waiting);
        let awaited_by = self.collective_awaited_by();
        if self.collectives.underway && awaited_by != AwaitedBy::Nobody {
            let Stall { call, note, site, .. } = self.collectives.stall(&self.endpoint, awaited_by);
            needs.push(Need { call, note, site, peers: Peers::Collective });
        }
        let begun = self.started.len().max(self.collectives.underway.into());
        let collectives = self.collectives.finished + begun as u64;
        Stuck { awaits, collectives, counts: self.messages.counts(comm, exchange), needs }
    }

    fn collective_awaited_by(&self) -> AwaitedBy {
        match self.caller {
            Caller::Collective | Caller::StartedCollectives | Caller::AllStarted => AwaitedBy::Caller,
            _ if self.started.iter().any(StartedCollective::is_awaited) => AwaitedBy::Pending,
            _ => AwaitedBy::Nobody,
        }
    }

    /// Adds to the world's statistics what the loop has waited up to its last look at the clock.
    #[inline]
    pub fn count_waiting(&mut self) {
        let (time, streak) = self.backoff.take_waited();
        self.endpoint.comm.view.stats.clock.add(time, streak, self.caller != Caller::Nothing);
    }

    fn check_collective(&mut self, absent: bool) -> Result<(), Failed> {
        let is_due = self.collectives.watchdog.is_due() && !absent;
        let awaited_by = is_due.then(|| self.collective_awaited_by());
        let Self { collectives, endpoint, .. } = self;
        let mut own = None;
        if let Some(awaited_by) = awaited_by {
            let stall = collectives.stall(endpoint, awaited_by);
            own = collectives.watchdog.check(&endpoint.comm, stall).err();
        }
        let call = collectives.signature;
        let Some(mut fault) = endpoint.comm.inbox.verdict(call.number).or(own) else { return Ok(()) };
        if let Fault::PairMismatch { ends: [from, _], collective, sent, .. } = &mut fault
            && (*from, *collective) == (endpoint.comm.job_rank(), Some(call.number))
        {
            *sent += &at_site(&collectives.site());
        }
        Err(self.fail(Tell::Nobody, call.number, fault, &call.title()))
    }

    fn check_messages(&mut self, exchange: Option<&Exchange<'_>>, absent: bool) -> Result<(), Failed> {
        let waiting = match exchange {
            Some(exchange) => Waiting::Caller(exchange),
            None if absent => {
                let Some(verdict) = self.endpoint.comm.inbox.message_verdict() else { return Ok(()) };
                let call = self.suspended.map_or_else(String::new, |call| call.title());
                return Err(self.fail(Tell::Nobody, 0, verdict, &call));
            }
            None if self.caller == Caller::AllStarted => Waiting::ForAll,
            None => Waiting::Pendings,
        };
        let begun = self.collectives_called();
        self.messages.check(&self.endpoint, waiting, begun).map_err(|failure| {
            let (tell, fault, call) = *failure;
            self.fail(tell, 0, fault, &call)
        })
    }

    /// A link that drops everything gives no error while data is on its way.
    fn find_dead_links(&mut self) -> Result<(), Failed> {
        let Endpoint { comm, links, .. } = &self.endpoint;
        let due = self.collectives.watchdog.is_due() || self.messages.watchdog.is_due();
        let Some(limit) = comm.process.as_ref().and_then(|process| process.config.dead_after).filter(|_| due)
        else {
            return Ok(());
        };
        let Some(&(link, _)) = links.stuck.iter().find(|&&(link, _)| links.unanswered_for(link) >= limit)
        else {
            return Ok(());
        };
        let cause = std::io::Error::other(format!("nothing has got through for {}", seconds(limit)));
        self.link_broke(BrokenLink::new(link, LinkError::Closed(cause)))
    }

    pub fn report_counts(&mut self, exchange: Option<&Exchange<'_>>) {
        let comm = &self.endpoint.comm;
        let counts = self.messages.counts(comm, exchange);
        if counts != self.reported_counts {
            comm.report(ToCoordinator::MessageCounts(comm.key, counts.clone()));
            self.reported_counts = counts;
        }
    }

    /// The collectives that have ended or been started.
    fn collectives_called(&self) -> u64 {
        self.collectives.finished + self.started.len() as u64
    }

    /// Sleeps until what was stuck in the last poll may move, the bell rings, or it is time to [`check_stalls`](Self::check_stalls).
    pub fn sleep(&mut self) -> Result<(), Failed> {
        let has_messages = self.messages.has_work() || self.caller == Caller::Messages;
        let mut watchdogs = [
            self.collectives.underway.then_some(&mut self.collectives.watchdog),
            has_messages.then_some(&mut self.messages.watchdog),
        ];
        let limit =
            watchdogs.iter().flatten().map(|watchdog| watchdog.next_check()).min().unwrap_or_default();
        let began = Instant::now();
        let Endpoint { comm, links, .. } = &mut self.endpoint;
        let slept = comm.view.while_asleep(self.stuck.take(), || links.sleep(self.bell.as_fd(), limit));
        self.bell.clear();
        for watchdog in watchdogs.iter_mut().flatten() {
            watchdog.slept(began.elapsed());
        }
        self.reviews.slept += began.elapsed();
        self.backoff.look_at_clock();
        self.count_waiting();
        slept.map_err(|cause| self.fail_for_lack_of("wait", &cause))
    }
}
