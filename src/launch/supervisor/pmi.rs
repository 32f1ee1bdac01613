//! What ranks do through PMI.

use libc::SIGTERM;

use super::{Phase, Supervisor};
use crate::launch::{
    outcome::Cause,
    pmi::{self, Deed, Facts, Offence},
    protocol::Command,
};

impl Supervisor<'_> {
    pub(super) fn pmi_facts(&self) -> Facts {
        let seats = &self.layout.seats;
        Facts {
            name: self.id.clone(),
            size: seats.len(),
            mapping: pmi::mapping(seats.iter().map(|comm| comm.host)),
        }
    }

    pub(super) fn on_pmi(&mut self, rank: usize, deed: Deed) {
        match self.pmi.heard(rank, deed) {
            Ok(batches) => batches.into_iter().for_each(|batch| self.order(None, Command::Pmi(batch))),
            Err(offence) => self.on_offence(offence),
        }
    }

    /// Once a job is failing, ranks abort for that reason, and the first cause stands.
    pub(super) fn on_offence(&mut self, (rank, what, status): Offence) {
        if self.phase == Phase::Running {
            self.outcome.blame(Cause::Fault { message: format!("{} {what}", self.describe(rank)), status });
            self.stop(SIGTERM);
        }
    }
}
