//! Which failure caused a job's end, and with what status to exit. No I/O.

use std::time::Duration;

use super::{last_lines::LastLines, protocol::Summary};
use crate::{
    ErrorKind,
    job::fault::Ending,
    text::{seconds, signal_name},
};

/// Why the launcher ended a job in which no rank had failed.
pub(super) enum Cause {
    /// A signal came, to the launcher or to the named host's agent.
    Signal(i32, Option<String>),
    Timeout(Duration),
    /// Nobody reads the output.
    ReaderLeft,
    /// A host failed to start or was lost.
    Fault {
        message: String,
        status: i32,
    },
}

/// Why the coordinator says that the job cannot go on.
pub(super) struct Verdict {
    pub message: String,
    pub culprits: Vec<usize>,
    pub kind: ErrorKind,
}

#[derive(Default)]
pub(super) struct Outcome {
    cause: Option<Cause>,
    /// The coordinator's first.
    verdict: Option<Verdict>,
    /// The ranks that left a world while others needed them, in order.
    left: Vec<usize>,
    /// The ranks that failed by themselves, in order.
    failures: Vec<(usize, Ending)>,
    pub last_lines: LastLines,
    /// The statuses of those that failed once we had asked them to stop.
    stopped: Vec<Option<i32>>,
    /// Set once ranks have been asked to stop.
    pub stopping: bool,
    /// How many ranks the job can do without, if it is elastic.
    spare: Option<usize>,
    /// The ranks of its latest membership, once it has shrunk.
    survivors: Option<Vec<usize>>,
    /// How many losses are no longer among the `failures`.
    forgotten: usize,
}

impl Outcome {
    pub fn new(spare: Option<usize>) -> Self {
        Self { spare, ..Self::default() }
    }

    pub fn shrunk(&mut self, survivors: Vec<usize>) {
        self.survivors = Some(survivors);
        self.left.clear();
    }

    pub fn grown(&mut self, newcomers: &[usize]) {
        self.spare = self.spare.map(|spare| spare + newcomers.len());
        if let Some(survivors) = &mut self.survivors {
            survivors.extend(newcomers);
        }
    }

    /// Keeps only a count of a rank that the job has gone on without.
    pub fn forget(&mut self, rank: usize) {
        self.last_lines.forget(rank);
        if let Some(at) = self.failures.iter().position(|(failed, _)| *failed == rank) {
            self.failures.remove(at);
            self.spare = self.spare.map(|spare| spare.saturating_sub(1));
            self.forgotten += 1;
        }
    }

    /// Whether the failures so far leave an elastic job able to go on.
    pub fn can_continue(&self) -> bool {
        self.verdict.is_none() && self.spare.is_some_and(|spare| self.failures.len() <= spare)
    }

    /// Whether another attempt might go better: nobody asked for this one to end.
    pub fn may_restart(&self) -> bool {
        matches!(self.cause, None | Some(Cause::Fault { .. }))
    }

    /// Only the first thing to go wrong counts. But ranks may notice a host's loss before we do.
    pub fn set_cause(&mut self, cause: Cause) {
        if self.failures.is_empty() || self.can_continue() || matches!(cause, Cause::Fault { .. }) {
            self.cause.get_or_insert(cause);
        }
    }

    pub fn verdict(&mut self, verdict: Verdict) {
        if !self.stopping {
            self.verdict.get_or_insert(verdict);
        }
    }

    pub fn left(&mut self, ranks: Vec<usize>) {
        for rank in ranks {
            if self.verdict.is_none() && !self.left.contains(&rank) {
                self.left.push(rank);
            }
        }
    }

    /// Returns whether the rank failed.
    pub fn ended(&mut self, rank: usize, ending: Ending) -> bool {
        match ending {
            Ending::Status(0) => return false,
            Ending::Status(status) if self.stopping => self.stopped.push(Some(status)),
            _ if self.stopping => self.stopped.push(None),
            _ => self.failures.push((rank, ending)),
        }
        true
    }

    /// `describe` gives a rank's number, host and process id in words.
    pub fn summary(&self, describe: impl Fn(usize) -> String) -> Summary {
        let (status, line) = match &self.cause {
            None if self.has_survived() => return self.summarise_losses(describe),
            None => return self.summarise_failure(describe),
            Some(Cause::Fault { message, status }) => (*status, Some(message.clone())),
            Some(Cause::Timeout(limit)) => {
                (124, Some(format!("the job was stopped after {} (--timeout)", seconds(*limit))))
            }
            Some(Cause::ReaderLeft) => (if self.stopped.is_empty() { 0 } else { 128 + libc::SIGPIPE }, None),
            Some(Cause::Signal(signal, host)) => {
                // Ranks that handle the signal choose the status, if they agree.
                let status = match self.stopped[..] {
                    [] => 0,
                    [Some(first), ..] if self.stopped.iter().all(|other| *other == Some(first)) => first,
                    _ => 128 + signal,
                };
                let place = host.as_ref().map_or(String::new(), |host| format!(" on host {host}"));
                (status, Some(format!("the job was stopped by {}{place}", signal_name(*signal))))
            }
        };
        Summary { status, lines: line.into_iter().collect(), restart: false }
    }

    fn has_survived(&self) -> bool {
        self.can_continue() && self.failures.iter().all(|failure| self.is_loss(failure))
    }

    /// A rank that exits with an error counts as lost only if the others went on without it.
    fn is_loss(&self, (rank, ending): &(usize, Ending)) -> bool {
        !matches!(ending, Ending::Status(_))
            || self.survivors.as_ref().is_some_and(|survivors| !survivors.contains(rank))
    }

    fn summarise_losses(&self, describe: impl Fn(usize) -> String) -> Summary {
        let lost = |(rank, ending): &(usize, Ending)| {
            format!("the job finished without {}, which {}", describe(*rank), explain(ending).1)
        };
        let more = (self.forgotten > 0).then(|| format!("it also lost {} earlier newcomers", self.forgotten));
        Summary { lines: self.failures.iter().map(lost).chain(more).collect(), ..Summary::default() }
    }

    /// A rank that returns an error may exit after those that it made fail, so the verdict goes first.
    fn summarise_failure(&self, describe: impl Fn(usize) -> String) -> Summary {
        let culprits = self.verdict.as_ref().map_or(&[][..], |verdict| &verdict.culprits);
        let culprit = self.failures.iter().find(|(rank, _)| culprits.contains(rank));
        let not_a_loss = self.failures.iter().find(|failure| self.can_continue() && !self.is_loss(failure));
        let leaver = self.failed_after_leaving(culprit);
        // A rank that the job had gone on without is not why it failed.
        let is_member =
            |(rank, _): &&(usize, Ending)| self.survivors.as_ref().is_none_or(|all| all.contains(rank));
        let first = self.failures.iter().find(is_member).or(self.failures.first());
        let Some((rank, ending)) = leaver.or(culprit).or(not_a_loss).or(first) else {
            return Summary::default();
        };
        let (status, how) = explain(ending);
        let is_effect =
            |verdict: &Verdict| leaver.is_some() || verdict.kind == ErrorKind::RankLeft && culprit.is_some();
        let verdict = self.verdict.as_ref().filter(|verdict| !is_effect(verdict));
        let mut lines = Vec::from_iter(verdict.map(|verdict| verdict.message.clone()));
        if lines.is_empty() && self.spare.is_some_and(|spare| self.failures.len() > spare) {
            lines.push("too few ranks are left for --min-ranks".into());
        }
        let is_its_death =
            |verdict: &Verdict| verdict.kind == ErrorKind::RankLost && verdict.culprits == [*rank];
        // Behind a wrapper or a debugger, the verdict has another process id than ours.
        if !verdict.is_some_and(|verdict| is_its_death(verdict) && verdict.message.contains(&how)) {
            lines.push(format!("{} {how}", describe(*rank)));
        }
        // After a verdict on anything but its own death, a rank's last lines only repeat it.
        if verdict.is_none_or(is_its_death) {
            lines.extend(self.last_lines.of(*rank).iter().map(|line| format!("  rank {rank} wrote: {line}")));
        }
        Summary { status, lines, restart: false }
    }

    /// A rank that returns an error from `main` leaves its worlds first. Its failure is then the cause, and a
    /// verdict on its leaving, or on the exit of a `culprit` that missed it in a subgroup, is only an effect.
    fn failed_after_leaving(&self, culprit: Option<&(usize, Ending)>) -> Option<&(usize, Ending)> {
        let may_follow = self.verdict.as_ref().is_none_or(|verdict| match verdict.kind {
            ErrorKind::RankLost => matches!(culprit, Some((_, Ending::Status(_)))),
            kind => kind == ErrorKind::RankLeft,
        });
        let first = self.left.iter().find_map(|left| self.failures.iter().find(|(rank, _)| rank == left));
        first.filter(|_| may_follow && !self.can_continue())
    }
}

/// The status to exit with, and what became of the rank.
fn explain(ending: &Ending) -> (i32, String) {
    let status = match ending {
        Ending::Status(status) => *status,
        Ending::Signal(signal) => 128 + signal,
        Ending::HostLost(_) => 1,
    };
    (status, ending.describe(""))
}
