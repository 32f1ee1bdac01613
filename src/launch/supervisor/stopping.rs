//! How a job ends: signals, ranks that exit, and the steps from asking ranks to stop to the summary.

use std::time::Duration;

use libc::{SIGINT, SIGTERM, SIGTSTP};

use super::state::{HostPhase, Phase, Rank, SHORT_WAIT, Standing, Supervisor};
use crate::{
    job::fault::Ending,
    launch::{
        outcome::Cause,
        pmi::exchange::Violation,
        protocol::{Command, Summary},
        runtime::after,
        signals::STOPPING,
    },
    sys::process,
    text::list,
};

const GRACE: Duration = Duration::from_secs(5);

/// A rank that is stopped in a debugger is found to be so at least this often.
const TRACED_EVERY: Duration = Duration::from_secs(4);

/// How often a failed job that is kept for a debugger looks whether that is still there.
const HOLD: Duration = Duration::from_millis(250);

impl Supervisor<'_> {
    pub(super) fn on_signal(&mut self, signal: i32) {
        match signal {
            SIGTSTP if self.phase >= Phase::Finishing => process::suspend(),
            SIGTSTP if self.suspending.is_none() => {
                let agents =
                    self.hosts.those(|host| matches!(host.phase, HostPhase::Queued | HostPhase::Ready));
                self.suspending = Some((agents.len().max(1), after(SHORT_WAIT)));
                self.send(None, Command::Suspend);
            }
            SIGTSTP => {}
            // Ctrl-C again, or while a failed job is being stopped.
            SIGINT if self.phase == Phase::Stopping => {
                self.interrupted = true;
                self.escalate();
            }
            _ if STOPPING.contains(&signal) => self.interrupt(Cause::Signal(signal, None), signal),
            _ => self.send(None, Command::Signal(signal)),
        }
    }

    pub(super) fn on_end(&mut self, rank: usize, ending: Ending) {
        if self.phase >= Phase::Finishing || !self.is_running(rank) {
            return;
        }
        self.ranks[rank].ending = Some(ending.clone());
        let host = self.ranks[rank].host;
        if self.ranks[rank].standing == Standing::Waiting {
            self.on_end_of_waiting(rank, ending);
            return self.let_go(host);
        }
        self.left -= 1;
        if self.left == 0 {
            self.dismiss_waiting();
        }
        if self.job.debug == Some(rank) {
            self.raw_input = None;
        }
        self.coordinator.ended(rank, ending.clone());
        if let Some(recorder) = &self.recorder {
            recorder.ended(rank, &ending);
        }
        if ending == Ending::Status(0)
            && let Err(violation) = self.pmi.exited(rank)
        {
            self.on_violation(violation);
        }
        if self.outcome.ended(rank, ending) && !self.outcome.can_continue() && self.phase == Phase::Running {
            self.enter(Phase::Failing, SHORT_WAIT.min(self.grace()));
        }
        if self.left == 0 {
            return self.finish();
        }
        self.let_go(host);
        self.retire(rank);
    }

    /// Once a job is failing, ranks abort for that reason, and the first cause stands.
    pub(super) fn on_violation(&mut self, (rank, what, status): Violation) {
        if self.phase == Phase::Running {
            self.outcome
                .set_cause(Cause::Fault { message: format!("{} {what}", self.describe(rank)), status });
            self.stop(SIGTERM);
        }
    }

    pub(super) fn kill(&mut self) {
        self.interrupt(Cause::Signal(libc::SIGKILL, None), libc::SIGKILL);
        if self.phase == Phase::Stopping {
            self.escalate();
        }
    }

    pub(super) fn suspend(&mut self) {
        self.suspending = None;
        process::suspend();
        self.send(None, Command::Resume);
    }

    pub(super) fn interrupt(&mut self, cause: Cause, signal: i32) {
        self.interrupted = true;
        match self.phase {
            Phase::Finishing | Phase::Draining => self.deadline = self.deadline.or(after(SHORT_WAIT)),
            _ => {
                self.outcome.set_cause(cause);
                self.stop(signal);
            }
        }
    }

    pub(super) fn stop(&mut self, signal: i32) {
        if self.phase == Phase::Gathering {
            self.outcome.stopping = true;
            self.outcome.ended(0, Ending::Signal(signal));
            self.finish();
        } else if self.phase < Phase::Stopping {
            self.outcome.stopping = true;
            self.send(None, Command::Interrupt(signal));
            self.enter(Phase::Stopping, self.grace());
        }
    }

    /// Ends a phase that ranks have not ended by themselves.
    pub(super) fn escalate(&mut self) {
        match self.phase {
            Phase::Gathering => {
                self.deadline = None;
                self.start_if_ready();
            }
            Phase::Failing => match self.rank_in_debugger() {
                Some(rank) => {
                    if !std::mem::replace(&mut self.held, true) {
                        let rank = self.describe(rank);
                        self.print(&format!(
                            "the job has failed, and ends when the debugger of {rank} is done"
                        ));
                    }
                    self.enter(Phase::Failing, HOLD);
                }
                None => self.stop(SIGTERM),
            },
            Phase::Stopping => {
                self.send(None, Command::Kill(None));
                self.enter(Phase::Killing, SHORT_WAIT);
            }
            _ => {
                let stuck = self.ranks.those(Rank::is_running);
                self.print(&format!(
                    "not yet gone after SIGKILL: {}",
                    list(stuck.iter().map(|&rank| self.describe(rank)))
                ));
                for rank in stuck {
                    self.on_end(rank, Ending::Signal(libc::SIGKILL));
                }
            }
        }
    }

    fn rank_in_debugger(&self) -> Option<usize> {
        let traced = self.traced.filter(|(_, when)| when.elapsed() < TRACED_EVERY).map(|(rank, _)| rank);
        self.job.debug.into_iter().chain(traced).find(|&rank| self.is_running(rank))
    }

    pub(super) fn finish(&mut self) {
        (self.phase, self.deadline) = (Phase::Finishing, after(2 * SHORT_WAIT).filter(|_| self.interrupted));
        let failed = self.summary().status != 0;
        self.restart =
            failed && !self.interrupted && self.outcome.may_restart() && self.attempt < self.job.max_restarts;
        self.send(None, Command::Finish(self.summary()));
    }

    fn summary(&self) -> Summary {
        let mut summary =
            Summary { restart: self.restart, ..self.outcome.summary(|rank| self.describe(rank)) };
        summary.lines.extend(
            self.restart.then(|| format!("restart {} of {}", self.attempt + 1, self.job.max_restarts)),
        );
        summary
    }

    /// Prints the summary, after the ranks' last output. A verdict may have come since `finish`.
    pub(super) fn publish_summary(&mut self) {
        let summary = self.summary();
        for line in &summary.lines {
            self.print(line);
        }
        self.status = self.status.max(summary.status);
        self.console.close();
        if let Some(recorder) = self.recorder.take() {
            recorder.publish_summary(&summary);
        }
        (self.phase, self.deadline) = (Phase::Draining, after(SHORT_WAIT).filter(|_| self.interrupted));
    }

    pub(super) fn enter(&mut self, phase: Phase, duration: Duration) {
        (self.phase, self.deadline) = (phase, after(duration));
    }

    pub(super) fn grace(&self) -> Duration {
        self.job.grace.unwrap_or(GRACE)
    }
}
