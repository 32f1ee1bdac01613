//! The job as a whole: who runs where.

use super::World;

impl World {
    /// Text that all ranks of this job share, and no other job has.
    pub fn job_id(&self) -> &str {
        &self.comm.job.id
    }

    /// The id of the job that [spawned](Self::spawn) this one, if one did.
    pub fn parent_job_id(&self) -> Option<&str> {
        self.comm.job.parent.as_deref()
    }

    /// The number of this rank's program among the job's, from 0, as the launcher or `RANKWISE_PROGRAM` gives it.
    pub fn program(&self) -> usize {
        self.comm.job.program
    }

    /// This rank's host: its name as our launcher was given it, or else as the system has it.
    pub fn host(&self) -> &str {
        self.host_of(self.rank())
    }

    /// The host of `rank`.
    ///
    /// # Panics
    ///
    /// If `rank` is not in the world.
    pub fn host_of(&self, rank: usize) -> &str {
        &self.comm.info(rank).host
    }

    /// The world's ranks on this host, ascending, this one included.
    pub fn local_peers(&self) -> Vec<usize> {
        self.comm.local_ranks().collect()
    }
}
