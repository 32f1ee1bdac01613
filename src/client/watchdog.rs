//! Watching a request that does not move: it reports the stall to the coordinator, and learns the verdict.

use std::time::Duration;

use super::{comm::Comm, process::Closed};
use crate::{
    coordinator::protocol::{AwaitedBy, EXIT_GRACE, MessageWait, ToCoordinator, Wait},
    job::fault::{Callers, Death, Fault, at_site},
    net::record::Damage,
    signature::Signature,
    sys,
    transport::{LinkError, frame::Kind},
};

/// A request that has not moved for this long is reported.
const REPORT_AFTER: Duration = Duration::from_millis(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(500);
/// Any more time between two looks at the clock was a suspension, which does not count as waiting.
pub(crate) const LONGEST_COUNTED: Duration = Duration::from_secs(1);
/// How long past its timeout a call waits for the coordinator to say who is late.
const VERDICT_GRACE: Duration = Duration::from_secs(10);

/// What a stuck request waits for. Ranks go by their numbers in the job.
#[derive(Clone, PartialEq)]
pub(crate) struct Stall {
    pub call: Signature,
    /// What the call's digest stands for, in words.
    pub note: String,
    /// Where the program made the call.
    pub site: Option<String>,
    /// Whether the signature exchange is over.
    pub all_arrived: bool,
    pub on: Vec<usize>,
    pub awaited_by: AwaitedBy,
    /// For sends and receives.
    pub messages: Option<MessageWait>,
}

/// A world has one for its collective in progress, one for all its messages, and one for silent peers.
#[derive(Default)]
pub(crate) struct Watchdog {
    /// The time since the last progress.
    waited: Duration,
    reported: Option<Stall>,
    /// The world's timeout at the last check.
    timeout: Duration,
    /// A link that the request needs has failed: its peer's job rank, and how. Only a verdict ends that.
    broken: Option<(usize, LinkError)>,
    is_for_silent_peers: bool,
}

impl Watchdog {
    pub fn for_silent_peers() -> Self {
        Self { is_for_silent_peers: true, ..Self::default() }
    }

    #[inline]
    pub fn progress(&mut self, comm: &Comm) {
        self.waited = Duration::ZERO;
        if self.reported.is_some() {
            self.withdraw(comm);
        }
    }

    #[cold]
    fn withdraw(&mut self, comm: &Comm) {
        match self.reported.take() {
            _ if self.broken.is_some() => {}
            Some(Stall { messages: Some(_), .. }) => self.report_messages(comm, None),
            _ => comm.report(ToCoordinator::CollectiveWait(comm.key, None)),
        }
    }

    /// News of the peer's end gets its time to arrive, however long the request has waited before.
    #[cold]
    pub fn link_broke(&mut self, peer: usize, error: LinkError) {
        if self.broken.is_none() {
            if !matches!(&error, LinkError::Unexpected(header) if header.kind != Kind::GOODBYE) {
                self.waited = Duration::ZERO;
            }
            (self.broken, self.reported) = (Some((peer, error)), None);
        }
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    #[inline]
    pub fn reported(&self) -> Option<&Stall> {
        self.reported.as_ref()
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    /// Whether [`check`](Self::check) has anything to do.
    pub fn is_due(&self) -> bool {
        self.is_broken() || self.waited >= REPORT_AFTER
    }

    /// The longest that the request may sleep before it is checked again.
    pub fn next_check(&self) -> Duration {
        let next = [REPORT_AFTER, EXIT_GRACE].into_iter().find(|&next| next > self.waited);
        next.map_or(LONGEST_SLEEP, |next| (next - self.waited).min(LONGEST_SLEEP))
    }

    pub fn slept(&mut self, time: Duration) {
        self.waited += time.min(LONGEST_COUNTED);
    }

    /// Counts `time` in which the engine has been busy with other requests. After progress it only starts counting.
    pub fn stayed_awake(&mut self, time: Duration) {
        self.slept(if self.waited.is_zero() { Duration::from_nanos(1) } else { time });
    }

    /// [`check`](Self::check), for a stall whose time the caller keeps.
    pub fn check_after(&mut self, waited: Duration, comm: &Comm, stall: Stall) -> Result<(), Fault> {
        self.reported.take_if(|reported| *reported != stall);
        self.waited = waited;
        self.check(comm, stall)
    }

    /// Reports `stall` unless the coordinator knows it. Fails if the coordinator will give no verdict on it.
    pub fn check(&mut self, comm: &Comm, mut stall: Stall) -> Result<(), Fault> {
        if let Some((peer, _)) = self.broken.as_ref().filter(|(peer, _)| !stall.on.contains(peer)) {
            stall.on.push(*peer);
        }
        let timeout = comm.timeout();
        if self.reported.as_ref() != Some(&stall) || timeout != self.timeout {
            if self.reported.as_ref().is_some_and(Stall::has_no_limit) {
                self.waited = self.waited.min(REPORT_AFTER);
            }
            self.timeout = timeout;
            self.report(comm, stall.clone());
        }
        let fault = self.diagnose(comm, &stall);
        self.reported = Some(stall);
        fault.map_or(Ok(()), Err)
    }

    fn report(&self, comm: &Comm, Stall { call, note, site, all_arrived, on, awaited_by, messages }: Stall) {
        let broken = self.broken.as_ref().and_then(|(peer, error)| {
            let cause = match error {
                LinkError::Closed(cause) | LinkError::NoMemory(cause) => sys::explain(cause),
                LinkError::Damaged => Damage::Changed.to_string(),
                LinkError::Unexpected(header) if header.kind == Kind::GOODBYE => {
                    "the peer said goodbye".into()
                }
                // With the same signature it is no mismatch, and only the link can be blamed.
                LinkError::Unexpected(header) if header.label == call.label() => {
                    "the peer sent a malformed frame".into()
                }
                LinkError::Unexpected(_) => return None,
            };
            Some((*peer, cause))
        });
        let Self { waited, timeout, .. } = *self;
        let wait = Wait { call, note, site, all_arrived, on, waited, timeout, broken, awaited_by };
        match messages {
            Some(messages) => self.report_messages(comm, Some((wait, messages))),
            None => comm.report(ToCoordinator::CollectiveWait(comm.key, Some(wait))),
        }
    }

    fn report_messages(&self, comm: &Comm, wait: Option<(Wait, MessageWait)>) {
        let report =
            if self.is_for_silent_peers { ToCoordinator::SilentPeers } else { ToCoordinator::MessageWait };
        comm.report(report(comm.key, wait));
    }

    /// What this rank can conclude alone, once the coordinator has gone or has let the timeout pass.
    fn diagnose(&self, comm: &Comm, stall: &Stall) -> Option<Fault> {
        let closed = comm.process.as_ref().map_or(Some(Closed::Cleanly), |process| process.closed());
        let grace = if closed.is_some() { Duration::ZERO } else { VERDICT_GRACE };
        let expired = self.waited >= self.timeout.saturating_add(grace) && !stall.has_no_limit();
        let rank_0_died = closed == Some(Closed::Abruptly);
        let died = |rank| Fault::Died { rank, how: Death::Vanished };
        let Some((peer, error)) = self.broken.as_ref().filter(|_| closed.is_some() || expired) else {
            if rank_0_died && self.waited >= EXIT_GRACE && comm.members.contains(&0) {
                return Some(died(0));
            }
            let late = || {
                let place = stall
                    .site
                    .is_some()
                    .then(|| (vec![comm.job_rank()], format!("waiting{}", at_site(&stall.site))));
                let (ranks, places) = (stall.on.clone(), Vec::from_iter(place));
                let message = stall.messages.is_some().then(|| stall.call.title());
                Fault::Late { ranks, arrived: stall.all_arrived, waited: self.waited, places, message }
            };
            return expired.then(late);
        };
        Some(match error {
            LinkError::Unexpected(header) if header.kind == Kind::GOODBYE => {
                Fault::Left { ranks: vec![*peer], after: header.label[0] }
            }
            LinkError::Unexpected(header) => match Signature::from_label(header.label, stall.call.number) {
                Some(theirs) => Fault::Mismatch(vec![
                    Callers {
                        call: stall.call,
                        note: stall.note.clone(),
                        sites: Vec::from_iter(stall.site.clone()),
                        ranks: vec![comm.job_rank()],
                    },
                    Callers { call: theirs, note: String::new(), sites: Vec::new(), ranks: vec![*peer] },
                ]),
                None => died(*peer),
            },
            _ => died(if rank_0_died { 0 } else { *peer }),
        })
    }
}

impl Stall {
    /// A started message does not time out until somebody waits for it.
    fn has_no_limit(&self) -> bool {
        self.messages.is_some() && self.awaited_by == AwaitedBy::Nobody
    }
}
