//! What a process has of its job as a whole, whichever world it asks through.

use std::{future::Future, sync::Arc, time::Duration};

use tokio::{runtime::Handle, task::JoinSet, time::sleep};

use super::shared::Shared;
use crate::{
    Config,
    job::peers::PeerTable,
    store::{Failure, Hub, link::Uplink},
};

/// How often a wait looks up.
const TICK: Duration = Duration::from_millis(100);

pub(crate) struct JobInfo {
    pub id: String,
    pub program: usize,
    pub parent: Option<String>,
    pub store: Hub,
    pub timeout: Duration,
}

impl JobInfo {
    /// A process that is a job by itself has no `shared`.
    pub fn new(config: &Config, peer_table: &PeerTable, shared: Option<&Shared>) -> Arc<Self> {
        let config = shared.map_or(config, |shared| &shared.config);
        let launched = config.job.as_ref().filter(|_| shared.is_some());
        let id = launched
            .cloned()
            .unwrap_or_else(|| format!("{:032x}", peer_table.info(0).map_or(0, |card| card.nonce)));
        let store = shared.map_or_else(
            || Hub::origin(1),
            |shared| {
                let (hub, requests) = Hub::cache();
                let uplink = Uplink {
                    agent: launched.and(config.cache.clone()),
                    meeting: vec![(shared.meeting_ip.to_string(), shared.meeting_port)],
                    secret: shared.secret.clone(),
                    loss: launched.is_none().then_some(Failure::HostLeft),
                };
                shared.runtime.spawn(uplink.run(hub.clone(), requests));
                hub
            },
        );
        let (program, parent) = (config.program.unwrap_or(0), launched.and(config.parent.clone()));
        Arc::new(Self { id, program, parent, store, timeout: config.timeout })
    }
}

impl Drop for JobInfo {
    /// Jobs that this rank has spawned may still be reading.
    fn drop(&mut self) {
        self.store.close(Failure::Closed("the rank that spawned this job has left its own".into()));
    }
}

/// Awaits `work` on any executor, with the clock of `runtime`. Gives up after `limit`, or once `hopeless`
/// says so. Ticks are counted, so a suspended job does not age.
pub(crate) async fn within<T>(
    runtime: &Handle,
    limit: Duration,
    hopeless: impl Fn() -> bool + Send + 'static,
    work: impl Future<Output = T>,
) -> Option<T> {
    let expiry = async {
        let mut timer = JoinSet::new();
        let count = async move {
            let mut left = limit;
            while !left.is_zero() && !hopeless() {
                sleep(left.min(TICK)).await;
                left = left.saturating_sub(TICK);
            }
        };
        timer.spawn_on(count, runtime);
        timer.join_next().await
    };
    tokio::select! {
        biased;
        outcome = work => Some(outcome),
        _ = expiry => None,
    }
}
