//! A world's collectives, one after another: their numbers, and the one in progress.

use std::sync::Arc;

use super::{endpoint::Endpoint, executor::Executor, work::Work};
use crate::{
    client::{
        comm::Comm,
        inbox::Lane,
        watchdog::{Stall, Watchdog},
    },
    coordinator::protocol::AwaitedBy,
    schedule::plan::Plan,
    signature::{Kind, Label, Signature},
    sys::{Site, describe_site},
    telemetry::stats::CallStats,
    transport::{Progress, links::BrokenLink},
};

pub(super) struct Collectives {
    pub executor: Executor,
    pub watchdog: Watchdog,
    stats: Arc<CallStats>,
    pub finished: u64,
    /// The latest call.
    pub signature: Signature,
    label: Label,
    /// Whether that has begun and not ended.
    pub underway: bool,
    /// Its note in words, and whether all ranks are known to have arrived, as of the last [`describe`](Self::describe).
    note: String,
    all_arrived: bool,
}

impl Collectives {
    pub fn new(comm: &Comm) -> Self {
        Self {
            executor: Executor::default(),
            watchdog: Watchdog::default(),
            stats: comm.stats(true),
            finished: 0,
            signature: Signature::new(Kind::Barrier),
            label: Label::default(),
            underway: false,
            note: String::new(),
            all_arrived: false,
        }
    }

    /// Begins the latest call. Its `signature` is passed again, since the caller has it in registers.
    #[inline(always)]
    pub fn begin(&mut self, signature: &Signature, site: Site) {
        (self.underway, self.label) = (true, signature.label());
        self.stats.site.set(site);
        self.stats.begin(signature);
    }

    #[inline(always)]
    pub fn end(&mut self, bytes: usize) {
        self.underway = false;
        self.finished += 1;
        self.stats.end(&self.signature, bytes);
    }

    pub fn abandon(&mut self) {
        self.underway = false;
        self.stats.abandon();
    }

    #[inline(always)]
    pub fn advance(
        &mut self,
        endpoint: &mut Endpoint,
        plan: &Plan<'_>,
        work: &mut Work<'_>,
    ) -> Result<Progress, BrokenLink> {
        if self.watchdog.is_broken() {
            return Ok(Progress::Stuck);
        }
        let progress = self.executor.advance(&mut endpoint.links, plan, work, &self.label)?;
        if progress != Progress::Stuck {
            self.watchdog.progress(&endpoint.comm);
        }
        if endpoint.links.missing {
            self.dial(endpoint);
        }
        Ok(progress)
    }

    #[cold]
    fn dial(&self, endpoint: &mut Endpoint) {
        for peer in self.executor.peers() {
            endpoint.dial(Lane::Collectives, peer);
        }
    }

    /// Keeps what a report of a stall needs from the `plan` and the `work`, which only the call's own future has.
    #[inline]
    pub fn describe(&mut self, plan: &Plan<'_>, work: &Work<'_>) {
        if self.watchdog.is_due() {
            self.note = work.note.describe();
            self.all_arrived = self.executor.steps_done() >= plan.exchange_steps();
        }
    }

    /// Where the latest collective was called.
    pub fn site(&self) -> Option<String> {
        describe_site(self.stats.site.get())
    }

    pub fn stall(&self, endpoint: &Endpoint, awaited_by: AwaitedBy) -> Stall {
        let links = endpoint
            .links
            .stuck
            .iter()
            .map(|&(link, _)| link)
            .filter(|&link| endpoint.is_for_collectives(link));
        let mut on = Vec::from_iter(links.map(|link| endpoint.job_rank(link)));
        on.sort();
        on.dedup();
        Stall {
            call: self.signature,
            note: self.note.clone(),
            site: self.site(),
            all_arrived: self.all_arrived,
            on,
            awaited_by,
            messages: None,
        }
    }
}
