//! A stuck call's watch: it sleeps, tells the meeting point, and wakes for progress or a verdict.

use std::{
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use super::{
    comm::Comm,
    process::{Closed, Process},
};
use crate::{
    Error, Result,
    coordinator::protocol::EXIT_GRACE,
    coordinator::protocol::{AwaitedBy, MessageWait, ToCoordinator, Wait},
    job::fault::{Callers, Death, Fault},
    signature::Signature,
    sys::{self, Bell},
    text::seconds,
    transport::{
        Break, Want,
        frame::Kind,
        links::{Broken, Links},
        wait::{Mode, Waiter},
    },
};

/// A call that has not moved for this long is reported.
const REPORT_AFTER: Duration = Duration::from_millis(100);
/// The longest sleep. Anything much longer was a suspension, which does not count as waiting.
const NAP: Duration = Duration::from_millis(500);
/// How long past its timeout a call waits for the meeting point to say who is late.
const LAST_RESORT: Duration = Duration::from_secs(10);

/// A stuck call.
pub(crate) struct Stall<'a> {
    pub call: &'a Signature,
    /// What the call's digest stands for, in words.
    pub note: &'a (dyn Fn() -> String + Sync),
    /// Whether the opening is over.
    pub opened: bool,
    /// Each peer once.
    pub wants: &'a [(usize, Want)],
    /// For a message, whose links are numbered modulo the world's size.
    pub mail: Option<&'a MessageWait>,
}

pub(crate) struct Watchdog {
    pub waiter: Waiter,
    pub comm: Arc<Comm>,
    bell: Arc<Bell>,
    /// The time slept since the last progress.
    waited: Duration,
    /// Who was kept waiting, if the stall has been reported.
    reported: Option<AwaitedBy>,
    for_mail: bool,
}

impl Watchdog {
    pub fn new(comm: Arc<Comm>) -> Result<Self> {
        let bell = comm.inbox.bell().map_err(|cause| Error::io("make a doorbell", cause))?;
        let waiter = Waiter::new(comm.load.is_gt());
        Ok(Self { waiter, comm, bell, waited: Duration::ZERO, reported: None, for_mail: false })
    }

    pub fn for_mail(comm: Arc<Comm>) -> Result<Self> {
        Ok(Self { for_mail: true, ..Self::new(comm)? })
    }

    #[inline]
    pub fn progress(&mut self) {
        self.waiter.reset();
        self.waited = Duration::ZERO;
        if self.reported.is_some() {
            self.withdraw();
        }
    }

    #[cold]
    fn withdraw(&mut self) {
        self.reported = None;
        self.comm.report(if self.for_mail {
            ToCoordinator::MessageWait(self.comm.key, None)
        } else {
            ToCoordinator::CollectiveWait(self.comm.key, None)
        });
    }

    fn holder(&self) -> AwaitedBy {
        match self.waiter.mode {
            Mode::Background if self.comm.awaited.load(Ordering::Relaxed) > 0 => AwaitedBy::Pending,
            Mode::Background => AwaitedBy::Nobody,
            Mode::Async | Mode::Blocking => AwaitedBy::Caller,
        }
    }

    fn job_rank(&self, link: usize) -> usize {
        self.comm.members[link % self.comm.size()]
    }

    /// Sleeps until the stall may be over. The caller looks at its links and its inbox again afterwards.
    pub async fn sleep(&mut self, links: &mut Links, stall: &Stall<'_>) -> Result<(), Fault> {
        let dead_after = self.process().config.dead_after;
        let silent = |&(peer, _): &(usize, Want)| {
            Some((peer, dead_after.filter(|&limit| links.unanswered_for(peer) >= limit)?))
        };
        if let Some((peer, limit)) = stall.wants.iter().filter(|_| self.reported.is_some()).find_map(silent) {
            let cause = std::io::Error::other(format!("nothing has got through for {}", seconds(limit)));
            return Err(self.verdict_on(&Broken { peer, how: Break::Closed(cause) }, stall).await);
        }
        if self.reported != Some(self.holder()) && self.waited >= REPORT_AFTER {
            self.report(stall, None);
        }
        self.judge(stall, None)?;
        let arrived =
            stall.wants.iter().fold(false, |arrived, &(peer, want)| links.doze(peer, want) | arrived);
        let slept = if arrived { Ok(()) } else { self.nap(Some(links), stall.wants).await };
        stall.wants.iter().for_each(|&(peer, _)| links.wake(peer));
        slept
    }

    /// Reports a break, and waits to hear its first cause.
    pub async fn verdict_on(&mut self, broken: &Broken, stall: &Stall<'_>) -> Fault {
        let cause = match &broken.how {
            Break::Closed(cause) => Some(sys::explain(cause)),
            Break::Unexpected(header) if header.kind == Kind::GOODBYE => Some("the peer said goodbye".into()),
            // With the same signature it is no mismatch, and only the link can be blamed.
            Break::Unexpected(header) if header.label == stall.call.label() => {
                Some("the peer sent a malformed frame".into())
            }
            Break::Unexpected(_) => None,
        };
        if cause.is_some() {
            // News of the peer's end gets its time, however long we have waited before.
            self.waited = Duration::ZERO;
        }
        self.report(stall, cause.map(|cause| (self.job_rank(broken.peer), cause)));
        loop {
            if let Err(fault) = self.judge(stall, Some(broken)) {
                return fault;
            }
            if let Err(fault) = self.nap(None, &[]).await {
                return fault;
            }
        }
    }

    fn process(&self) -> &Process {
        self.comm.process.as_ref().expect("a job of one process never waits")
    }

    fn awaited(&self, stall: &Stall<'_>) -> Vec<usize> {
        match stall.mail {
            Some(_) => sys::lock(&self.comm.counts).read.keys().copied().collect(),
            None => stall.wants.iter().map(|&(peer, _)| self.job_rank(peer)).collect(),
        }
    }

    fn report(&mut self, stall: &Stall<'_>, broken: Option<(usize, String)>) {
        let (call, note, on) = (*stall.call, (stall.note)(), self.awaited(stall));
        let wait = Wait {
            call,
            note,
            all_arrived: stall.opened,
            on,
            waited: self.waited,
            broken,
            awaited_by: self.holder(),
        };
        self.reported = Some(wait.awaited_by);
        self.comm.report_told();
        self.comm.report(match stall.mail {
            Some(mail) => ToCoordinator::MessageWait(self.comm.key, Some((wait, mail.clone()))),
            None => ToCoordinator::CollectiveWait(self.comm.key, Some(wait)),
        });
    }

    async fn nap(&mut self, links: Option<&Links>, wants: &[(usize, Want)]) -> Result<(), Fault> {
        let mut sockets = Vec::from_iter(wants.iter().filter_map(|&(peer, want)| links?.socket(peer, want)));
        sockets.push((self.bell.as_fd(), Want { frame: true, room: false }));
        let next = [REPORT_AFTER, EXIT_GRACE].into_iter().find(|&next| next > self.waited);
        let limit = next.map_or(NAP, |next| (next - self.waited).min(NAP));
        let began = Instant::now();
        let slept = self.waiter.sleep(&sockets, limit, &self.process().runtime).await;
        self.waited += began.elapsed().min(2 * NAP);
        self.bell.clear();
        slept.map_err(|cause| Fault::Unable {
            rank: self.comm.job_rank(),
            why: format!("cannot wait: {}", sys::explain(&cause)),
        })
    }

    /// Fails with the meeting point's verdict or, once there is no meeting point, with our own.
    fn judge(&self, stall: &Stall<'_>, broken: Option<&Broken>) -> Result<(), Fault> {
        // In this order, so that a verdict given just before the end is not missed.
        let closed = self.process().closed();
        let inbox = &self.comm.inbox;
        if let Some(fault) =
            if self.for_mail { inbox.firm_verdict() } else { inbox.verdict(stall.call.number) }
        {
            return Err(fault);
        }
        let grace = if closed.is_some() { Duration::ZERO } else { LAST_RESORT };
        let expired = self.waited >= self.process().config.timeout.saturating_add(grace);
        let host_died = closed == Some(Closed::Abruptly);
        let died = |rank| Fault::Died { rank, how: Death::Vanished };
        match broken.filter(|_| closed.is_some() || expired) {
            Some(&Broken { peer, ref how }) => {
                let peer = self.job_rank(peer);
                Err(match how {
                    Break::Unexpected(header) if header.kind == Kind::GOODBYE => {
                        Fault::Left { ranks: vec![peer], after: header.label[0] }
                    }
                    Break::Unexpected(header) => match Signature::from_label(header.label, stall.call.number)
                    {
                        Some(theirs) => Fault::Mismatch(vec![
                            Callers {
                                call: *stall.call,
                                note: (stall.note)(),
                                ranks: vec![self.comm.job_rank()],
                            },
                            Callers { call: theirs, note: String::new(), ranks: vec![peer] },
                        ]),
                        None => died(peer),
                    },
                    Break::Closed(_) => died(if host_died { 0 } else { peer }),
                })
            }
            None if host_died && self.waited >= EXIT_GRACE && self.comm.members.contains(&0) => Err(died(0)),
            // Rank 0 may have left without ever opening the link that a message waits on.
            None if closed.is_some()
                && self.waited >= 3 * EXIT_GRACE
                && self.for_mail
                && self.awaited(stall).contains(&0) =>
            {
                Err(Fault::Left { ranks: vec![0], after: stall.mail.map_or(0, |mail| mail.collectives) })
            }
            None if expired => {
                Err(Fault::Late { ranks: self.awaited(stall), arrived: stall.opened, waited: self.waited })
            }
            None => Ok(()),
        }
    }
}
