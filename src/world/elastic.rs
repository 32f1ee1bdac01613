//! Going on after a rank is lost.

use std::{collections::HashSet, panic::Location};

use serde::{Serialize, de::DeserializeOwned};

use super::World;
use crate::{
    Error, ErrorKind, Result,
    client::comm::Comm,
    coordinator::{NOT_ELASTIC, protocol::ToCoordinator},
    sys::Site,
    telemetry::ControlCall,
};

impl World {
    /// After a [recoverable](Error::is_recoverable) error in any of this rank's worlds, makes this the world of the
    /// survivors, in their old order. Returns the old numbers of the ranks that are gone, which may be none.
    ///
    /// The job must run under `rankwise run --min-ranks M`, and every survivor must call it. Only the world
    /// from `init` can shrink: drop its subgroups, which are broken too, and split it again.
    ///
    /// A rank that does not call it within the [timeout](Self::timeout) is evicted: it is left out, and the launcher
    /// ends it. One that has caused an [`ErrorKind::Timeout`] already gets only two seconds more.
    ///
    /// A collective that a death cuts short may succeed on some ranks and fail on others, so survivors can be
    /// a step apart. [`sync_state`](Self::sync_state) or [`recover`](Self::recover) evens that out.
    ///
    /// If the future is dropped, the next call of `shrink` carries on.
    #[track_caller]
    pub fn shrink(&mut self) -> impl Future<Output = Result<Vec<usize>>> {
        self.shrink_at(Some(Location::caller()))
    }

    pub(super) async fn shrink_at(&mut self, site: Site) -> Result<Vec<usize>> {
        self.check_from_init("shrink")?;
        self.engine.run_call_hook();
        let process = self.comm.process.clone().ok_or_else(|| Error::config(NOT_ELASTIC))?;
        let _shown = self.show(ControlCall::Shrink, None, site);
        let generation = self.comm.key.id.generation;
        // The coordinator knows of deaths first, but not which of the other errors the program has handled.
        let fault = self.comm.job.recovery.interruption();
        if let Some(fault) = fault.filter(|fault| fault.kind() != ErrorKind::RankLost) {
            process.report(ToCoordinator::Interrupted { generation, fault });
        }
        let timeout = self.timeout();
        let membership = process.shrink(timeout).await?;
        self.comm.job.recovery.shrunk(membership.generation);
        let comm = Comm::admitted(process, membership, self.comm.job.clone(), timeout)?;
        let before = self.comm.members.clone();
        self.replace_comm(comm)?;
        Ok(self.gone_from(&before))
    }

    /// Shrinks, then gives the survivors that are behind the `step` and the `state` of the one that has come furthest.
    /// Returns the old numbers of the ranks that are gone.
    ///
    /// It starts again if another rank dies meanwhile, and changes `step` and `state` together or not at all.
    /// So keep them consistent: reduce into a buffer of its own, and update both once that has succeeded.
    /// [`broadcast_value`](Self::broadcast_value) says which types can be a state.
    ///
    /// If all have the same step, nothing is encoded or copied. Otherwise the state may have any size, but its source
    /// and the ranks that are behind hold an encoded copy meanwhile. [`sync_state`](Self::sync_state) needs none.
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
                let outcome = self.sync_value(step, state).await;
                self.engine.hold_site(None);
                match outcome {
                    Err(error) if error.is_recoverable() => {}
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
}
