//! What a process has of its job as a whole, whichever world it asks through.

use std::{
    future::Future,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{runtime::Handle, time::sleep};

use super::{process::Process, recovery::Recovery};
use crate::{
    Config,
    job::{fault::Fault, peers::PeerTable},
    net::socket::host_and_port,
    store::{Failure, Store, link::Uplink},
    sys::{self, Tasks},
};

/// How often a wait checks whether it should give up.
const TICK: Duration = Duration::from_millis(100);

/// Runs on the caller's thread, at each call. It is given a way to fail the call's world, and may unwind.
pub(crate) type CallHook = Box<dyn Fn(&dyn Fn(Fault)) + Send + Sync>;

pub(crate) struct JobInfo {
    pub id: String,
    pub program: usize,
    pub parent: Option<String>,
    pub call_sites: bool,
    pub encrypt: bool,
    pub store: Store,
    pub recovery: Recovery,
    /// Only the test kit sets one.
    pub call_hook: OnceLock<CallHook>,
}

impl JobInfo {
    /// A process that is a job by itself has no `process`.
    pub fn new(config: &Config, peer_table: &PeerTable, process: Option<&Process>) -> Arc<Self> {
        let config = process.map_or(config, |process| &process.config);
        let launched = config.job.as_ref().filter(|_| process.is_some());
        let id = launched
            .cloned()
            .unwrap_or_else(|| format!("{:032x}", peer_table.info(0).map_or(0, |info| info.nonce)));
        let store = process.map_or_else(
            || Store::origin(1),
            |process| {
                let (store, requests) = Store::cache();
                let uplink = Uplink {
                    agent: launched.and(config.cache.clone()),
                    coordinator: vec![host_and_port(process.coordinator)],
                    secret: process.secret.clone(),
                    loss: launched.is_none().then_some(Failure::HostLeft),
                };
                sys::spawn_on(&process.runtime, uplink.run(store.clone(), requests));
                store
            },
        );
        let (program, parent) = (config.program.unwrap_or(0), launched.and(config.parent.clone()));
        Arc::new(Self {
            id,
            program,
            parent,
            call_sites: config.call_sites,
            encrypt: config.encrypt,
            store,
            recovery: Recovery::default(),
            call_hook: OnceLock::new(),
        })
    }
}

impl Drop for JobInfo {
    /// Jobs that this rank has spawned may still be reading.
    fn drop(&mut self) {
        self.store.close(Failure::Closed("the rank that spawned this job has left its own".into()));
    }
}

/// The calls of [`within`] that are under way in this process.
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// Whether a thread may be waiting for something that a control thread will bring.
pub(super) fn is_anyone_waiting() -> bool {
    WAITING.load(Ordering::SeqCst) > 0
}

/// Awaits `work` on any executor, with the clock of `runtime`. Gives up after `limit`, or once `give_up`
/// says so. Ticks are counted, so a suspended job does not age.
pub(crate) async fn within<T>(
    runtime: &Handle,
    limit: Duration,
    give_up: impl Fn() -> bool + Send + 'static,
    work: impl Future<Output = T>,
) -> Option<T> {
    struct Counted;

    impl Drop for Counted {
        fn drop(&mut self) {
            WAITING.fetch_sub(1, Ordering::SeqCst);
        }
    }

    WAITING.fetch_add(1, Ordering::SeqCst);
    let _counted = Counted;
    let expiry = async {
        let mut timer = Tasks::new();
        let count = async move {
            let mut left = limit;
            while !left.is_zero() && !give_up() {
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
