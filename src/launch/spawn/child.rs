//! The parent's end of a spawned job.

use std::{fmt, mem::take, os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use tokio::{
    runtime::Handle,
    sync::{mpsc::WeakUnboundedSender, watch},
};

use super::recorder::{Record, Unread};
use crate::{
    Error, ErrorKind, Result,
    client::job_info::within,
    error::Details,
    job::fault::{Death, Ending},
    launch::{
        console::Feedback,
        protocol::{Source, Stream},
    },
    store::{Failure, Name, Operation, Store, only_value, put_action},
};

/// A job that [`World::spawn`](crate::World::spawn) has started. Dropping it kills the job.
///
/// Ranks go by their numbers in that job, in errors too. The futures are cancel safe, and work on any runtime.
/// [`blocking::Child`](crate::blocking::Child) has the same calls without `await`.
#[must_use = "dropping a child kills its job"]
pub struct Child {
    pub(super) id: String,
    pub(super) store: Store,
    pub(super) record: watch::Sender<Record>,
    pub(super) controls: WeakUnboundedSender<Feedback>,
    /// The supervisor's runtime, which ends only when nothing is left to wait for.
    pub(super) clock: Handle,
    pub(super) timeout: Duration,
}

impl Child {
    /// What its ranks get from [`World::job_id`](crate::World::job_id).
    pub fn job_id(&self) -> &str {
        &self.id
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.record.borrow().ranks.len()
    }

    /// The process id of `rank` on its host, or why it did not start. One such rank ends the whole job.
    ///
    /// # Panics
    ///
    /// If `rank` is not in the job.
    pub fn pid(&self, rank: usize) -> Result<u32> {
        let record = self.record.borrow();
        let entry = &record.ranks[rank];
        entry.pid.ok_or_else(|| {
            let why = entry.problem.as_ref().unwrap_or(&record.summary);
            let message = format!("{} did not start: {why}", name(&record, rank));
            Details { kind: ErrorKind::Io, ranks: vec![rank], message }.into_error()
        })
    }

    /// What `rank` has written to its standard output since the last call.
    ///
    /// A rank that is 8 MiB ahead of these calls waits, as at a full pipe.
    ///
    /// # Panics
    ///
    /// If `rank` is not in the job.
    pub fn take_stdout(&self, rank: usize) -> Vec<u8> {
        self.take(Source { rank, stream: Stream::Out })
    }

    /// [`take_stdout`](Self::take_stdout), for standard error.
    pub fn take_stderr(&self, rank: usize) -> Vec<u8> {
        self.take(Source { rank, stream: Stream::Err })
    }

    /// [`World::get`](crate::World::get), from the child's store, which can be read after its job has ended too.
    pub async fn get(&self, rank: usize, key: &str) -> Result<Vec<u8>> {
        let answer = async {
            let asking = self.store.ask(Operation::Get(Name::new(rank, key)?));
            within(&self.clock, self.timeout, || false, asking)
                .await
                .unwrap_or(Err(Failure::Late(vec![rank], self.timeout)))
        };
        answer.await.map(only_value).map_err(|failure| {
            let record = self.record.borrow();
            let failure = match record.ranks.get(rank).and_then(|entry| entry.ending.clone()) {
                _ if matches!(failure, Failure::Refused(_)) => failure,
                Some(Ending::Status(0)) => Failure::Left(rank),
                Some(ending) => Failure::Died(rank, Death::Ended(ending)),
                None => failure,
            };
            failure.into_error(&put_action(key), |rank| (name(&record, rank), Some(rank)))
        })
    }

    /// Waits for the job's end, and returns each rank's status. By then all output has arrived.
    ///
    /// As under the launcher, when one rank fails the others are stopped. A rank that did not start has a
    /// status that is not success.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Timeout`] with the ranks that still run, which are left running.
    /// [`ErrorKind::RankLost`] if a host was lost, so that a status is unknown.
    pub async fn wait(&self, timeout: Duration) -> Result<Vec<ExitStatus>> {
        within(&self.clock, timeout, || false, self.until(|_| false)).await;
        let record = self.record.borrow();
        let error = |failure: Failure| failure.into_error("ended", |rank| (name(&record, rank), Some(rank)));
        let Some(outcome) = record.outcome.clone() else {
            let all = 0..record.ranks.len();
            let running = Vec::from_iter(all.filter(|&rank| record.ranks[rank].ending.is_none()));
            let message = "the spawned job's ranks have ended, but their last output is still to come";
            return Err(match running.is_empty() {
                true => Error::new(ErrorKind::Timeout, message),
                false => error(Failure::Late(running, timeout)),
            });
        };
        let unstarted = Ending::Status(outcome?.clamp(1, 255));
        let statuses = record.ranks.iter().enumerate().map(|(rank, entry)| {
            match entry.ending.as_ref().unwrap_or(&unstarted) {
                Ending::Status(status) => Ok(ExitStatus::from_raw(status << 8)),
                Ending::Signal(signal) => Ok(ExitStatus::from_raw(*signal)),
                lost => Err(Failure::Died(rank, Death::Ended(lost.clone()))
                    .into_error("gave a status", |rank| (name(&record, rank), Some(rank)))),
            }
        });
        statuses.collect()
    }

    /// Kills every rank and all that it has started, on every host. It does not wait.
    pub fn kill(&self) {
        self.control(Feedback::Kill);
    }

    /// Fails if the job could not be set up.
    pub(super) async fn started(&self) -> Result<()> {
        self.until(|record| record.started == record.ranks.len()).await;
        self.record.borrow().outcome.clone().transpose().map(drop)
    }

    /// Waits until `done` or the job's end.
    async fn until(&self, done: fn(&Record) -> bool) {
        let _ = self.record.subscribe().wait_for(|record| record.outcome.is_some() || done(record)).await;
    }

    fn take(&self, source: Source) -> Vec<u8> {
        assert!(source.rank < self.size(), "there is no rank {} in a job of {}", source.rank, self.size());
        let mut unread = Unread::default();
        self.record.send_modify(|record| {
            unread = take(&mut record.ranks[source.rank].streams[source.stream as usize])
        });
        for _ in 0..unread.held {
            self.control(Feedback::Written(source));
        }
        unread.bytes
    }

    fn control(&self, request: Feedback) {
        if let Some(controls) = self.controls.upgrade() {
            let _ = controls.send(request);
        }
    }
}

fn name(record: &Record, rank: usize) -> String {
    let place = record.ranks.get(rank).map(|entry| match entry.pid {
        Some(pid) => format!(" ({}, pid {pid})", entry.host),
        None => format!(" ({})", entry.host),
    });
    format!("rank {rank} of the spawned job{}", place.unwrap_or_default())
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

impl fmt::Debug for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child").field("job_id", &self.id).field("size", &self.size()).finish_non_exhaustive()
    }
}
