//! Signals, and the steps from asking ranks to stop to the job's last line.

use std::time::Duration;

use libc::{SIGINT, SIGTERM, SIGTSTP};

use super::{MOMENT, Phase, Supervisor};
use crate::{
    job::fault::Ending,
    launch::{
        after,
        outcome::Cause,
        protocol::{Command, Report},
        signals::STOPPING,
    },
    sys::process,
    text::list,
};

const GRACE: Duration = Duration::from_secs(5);

impl Supervisor<'_> {
    pub(super) fn on_signal(&mut self, signal: i32) {
        match signal {
            SIGTSTP if self.phase >= Phase::Finishing => process::suspend(),
            SIGTSTP if self.suspending.is_none() => {
                self.suspending =
                    Some((self.absent.iter().filter(|absent| !**absent).count().max(1), after(MOMENT)));
                self.order(None, Command::Suspend);
            }
            SIGTSTP => {}
            // Ctrl-C again, or while a failed job is being stopped.
            SIGINT if self.phase == Phase::Stopping => {
                self.hurried = true;
                self.escalate();
            }
            _ if STOPPING.contains(&signal) => self.interrupt(Cause::Signal(signal, None), signal),
            _ => self.order(None, Command::Signal(signal)),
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
        self.order(None, Command::Resume);
    }

    pub(super) fn interrupt(&mut self, cause: Cause, signal: i32) {
        self.hurried = true;
        match self.phase {
            Phase::Finishing | Phase::Draining => self.deadline = self.deadline.or(after(MOMENT)),
            _ => {
                self.outcome.blame(cause);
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
            self.order(None, Command::Interrupt(signal));
            self.enter(Phase::Stopping, self.grace());
        }
    }

    /// Ends a phase that ranks have not ended by themselves.
    pub(super) fn escalate(&mut self) {
        match self.phase {
            Phase::Failing => self.stop(SIGTERM),
            Phase::Stopping => {
                self.order(None, Command::Kill(None));
                self.enter(Phase::Killing, MOMENT);
            }
            _ => {
                let stuck = Vec::from_iter((0..self.running.len()).filter(|&rank| self.running[rank]));
                self.say(&format!(
                    "not yet gone after SIGKILL: {}",
                    list(stuck.iter().map(|&rank| self.describe(rank)))
                ));
                stuck.into_iter().for_each(|rank| self.on_end(rank, Ending::Signal(libc::SIGKILL)));
            }
        }
    }

    pub(super) fn finish(&mut self) {
        (self.phase, self.deadline) = (Phase::Finishing, after(2 * MOMENT).filter(|_| self.hurried));
        let failed = self.report().status != 0;
        self.again =
            failed && !self.hurried && self.outcome.invites_restart() && self.attempt < self.job.max_restarts;
        self.order(None, Command::Finish(self.report()));
    }

    fn report(&self) -> Report {
        let mut report = Report { again: self.again, ..self.outcome.report(|rank| self.describe(rank)) };
        report
            .lines
            .extend(self.again.then(|| format!("restart {} of {}", self.attempt + 1, self.job.max_restarts)));
        report
    }

    /// Reports after the ranks' last words. A verdict may have come since `finish`.
    pub(super) fn conclude(&mut self) {
        let report = self.report();
        report.lines.iter().for_each(|line| self.say(line));
        self.status = self.status.max(report.status);
        self.console.close();
        self.tether.take().into_iter().for_each(|tether| tether.conclude(&report));
        (self.phase, self.deadline) = (Phase::Draining, after(MOMENT).filter(|_| self.hurried));
    }

    pub(super) fn enter(&mut self, phase: Phase, lasting: Duration) {
        (self.phase, self.deadline) = (phase, after(lasting));
    }

    pub(super) fn grace(&self) -> Duration {
        self.job.grace.unwrap_or(GRACE)
    }
}
