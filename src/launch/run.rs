//! Placing a [`Job`], and running it.

use super::{
    job::{Hosts, Job},
    layout::Layout,
    remote,
    runtime::run_on_own_thread,
    supervisor::attempts::supervise,
    warnings,
};
use crate::Result;

impl Job {
    /// The host of each rank, in rank order (`--dry-run`). Starts nothing, but prints any warning about the hosts.
    ///
    /// # Errors
    ///
    /// If the hosts cannot be read, or the ranks do not fit them.
    pub fn placement(&self) -> Result<Vec<String>> {
        Ok(self.lay_out()?.typed.into_iter().flat_map(|(name, ranks)| vec![name; ranks]).collect())
    }

    /// Runs the job to its end, and returns the status to exit with.
    ///
    /// This is for a process whose work is launching: the job uses its standard streams, and
    /// replaces its handling of signals for good.
    ///
    /// # Errors
    ///
    /// If the job cannot be set up. Later failures are printed, and give a status other than 0.
    pub fn run(&self) -> Result<i32> {
        let layout = self.lay_out()?;
        warnings::check_environment(self, layout.placements.len());
        match &self.hosts {
            Hosts::Nodes { this, addr, .. } if *this > 0 => {
                run_on_own_thread(|| remote::join(self, layout, *this, addr))
            }
            _ => run_on_own_thread(|| supervise(self, layout)),
        }
    }

    fn lay_out(&self) -> Result<Layout> {
        let layout = Layout::of(self)?;
        for warning in &layout.warnings {
            warnings::warn(warning);
        }
        Ok(layout)
    }
}
