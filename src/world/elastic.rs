//! Going on after a rank is lost.

use std::{collections::HashSet, panic::Location};

use serde::{Serialize, de::DeserializeOwned};

use super::World;
use crate::{
    Error, ErrorKind, Result, client::comm::Comm, coordinator::NOT_ELASTIC, sys::Site, telemetry::ControlCall,
};

impl World {
    /// After [`ErrorKind::RankLost`] or [`ErrorKind::RankLeft`], makes this the world of the survivors, in their
    /// old order. Returns the old numbers of the ranks that are gone.
    ///
    /// The job must run under `rankwise run --min-ranks M`, and every survivor must call it. Only the world
    /// from `init` can shrink: drop its subgroups, which are broken too, and split it again.
    ///
    /// A collective that a death cuts short may succeed on some ranks and fail on others, so survivors can be
    /// a step apart. [`recover`](Self::recover) evens that out.
    ///
    /// If the future is dropped, the next call of `shrink` carries on.
    #[track_caller]
    pub fn shrink(&mut self) -> impl Future<Output = Result<Vec<usize>>> {
        self.shrink_at(Some(Location::caller()))
    }

    async fn shrink_at(&mut self, site: Site) -> Result<Vec<usize>> {
        if self.comm.fork.in_child() {
            self.comm.check()?;
        }
        if self.comm.key.id.number != 0 {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "only the world from init can shrink, not a subgroup",
            ));
        }
        let process = self.comm.process.clone().ok_or_else(|| Error::config(NOT_ELASTIC))?;
        let _shown = self.show(ControlCall::Shrink, None, site);
        let timeout = self.timeout();
        let membership = process.shrink(timeout).await?;
        let comm = Comm::admitted(process, membership, self.comm.job.clone(), timeout)?;
        let before = self.comm.members.clone();
        *self = Self::new(comm, None, self.engine.mode)?;
        Ok(self.gone_from(&before))
    }

    /// Shrinks, then gives every survivor the `step` and the `state` of the one that has come furthest.
    /// Returns the old numbers of the ranks that are gone.
    ///
    /// It starts again if another rank dies meanwhile, and changes `step` and `state` together or not at all.
    /// So keep them consistent: reduce into a buffer of its own, and update both once that has succeeded.
    /// [`broadcast_value`](Self::broadcast_value) says which types can be a state.
    #[inline]
    #[track_caller]
    pub fn recover<V: Serialize + DeserializeOwned>(
        &mut self,
        step: &mut u64,
        state: &mut V,
    ) -> impl Future<Output = Result<Vec<usize>>> {
        let site = Some(Location::caller());
        async move {
            let before = self.comm.members.clone();
            loop {
                self.shrink_at(site).await?;
                self.engine.hold_site(site);
                let outcome = self.catch_up(step, state).await;
                self.engine.hold_site(None);
                match outcome {
                    Err(error) if matches!(error.kind(), ErrorKind::RankLost | ErrorKind::RankLeft) => {}
                    outcome => break outcome?,
                }
            }
            Ok(self.gone_from(&before))
        }
    }

    /// The ranks of an earlier world, given by its members, that are not in this one.
    fn gone_from(&self, before: &[usize]) -> Vec<usize> {
        let members = HashSet::<&usize>::from_iter(&self.comm.members);
        (0..before.len()).filter(|&rank| !members.contains(&before[rank])).collect()
    }

    async fn catch_up<V: Serialize + DeserializeOwned>(
        &mut self,
        step: &mut u64,
        state: &mut V,
    ) -> Result<()> {
        let steps = self.allgather(&[*step]).await?;
        let furthest = (0..steps.len()).rev().max_by_key(|&rank| steps[rank]).unwrap_or(0);
        self.broadcast_value(state, furthest).await?;
        *step = steps[furthest];
        Ok(())
    }
}
