//! Starting a new job from a rank.

use super::World;
use crate::{
    Result,
    launch::{Child, Job, SpawnPlan},
};

impl World {
    /// Starts `job` as a new job, with its own id and store, and returns once each of its ranks has started or failed to.
    ///
    /// Only this rank takes part. The new store starts with all that this job has put, which its ranks read with
    /// [`get_from_parent`](Self::get_from_parent). They have no input, and their output is kept for the [`Child`].
    /// They are killed when that is dropped, or when this process ends in any way.
    ///
    /// ```
    /// use std::time::Duration;
    /// use rankwise::{blocking::World, launch::{Job, Program}};
    ///
    /// let world = World::init()?;
    /// let child = world.spawn(&Job::new().program(Program::new("echo").args(["hello"]).ranks(2)))?;
    /// assert!(child.wait(Duration::from_secs(60))?.iter().all(|status| status.success()));
    /// assert_eq!(child.take_stdout(1), b"hello\n");
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the job cannot be set up, as for [`Job::run`]. [`Child::pid`] says why a rank did not start.
    pub async fn spawn(&self, job: &Job) -> Result<Child> {
        let plan = SpawnPlan::new(job)?;
        plan.start(&self.comm.job, self.store_snapshot().await?, self.timeout()).await
    }
}
