//! Checking a job that a rank spawns, and starting its supervisor.

use std::time::Duration;

use tokio::sync::{mpsc::unbounded_channel, oneshot, watch};

use super::{
    child::Child,
    recorder::{Record, Recorder},
};
use crate::{
    Error, ErrorKind, Result,
    client::job_info::JobInfo,
    launch::{
        job::{Hosts, Job},
        layout::Layout,
        supervisor::attempts::supervise_spawned,
    },
    store::{Failure, Name, Operation, Pairs, Reply, Request, Requests, Store},
    sys::{self, Tasks},
};

/// A job that has been checked and placed, and can be started.
pub(crate) struct SpawnPlan {
    job: Job,
    layout: Layout,
}

impl SpawnPlan {
    pub fn new(job: &Job) -> Result<Self> {
        let unsupported = [
            ("nodes", matches!(job.hosts, Hosts::Nodes { .. })),
            ("tag_output", job.tag_output),
            ("output_dir", job.output_dir.is_some()),
            ("max_restarts", job.max_restarts > 0),
            ("respawn", job.respawn > 0),
            ("max_ranks", job.max_ranks.is_some()),
            ("stdin", job.stdin.is_some()),
            ("debug", job.debug.is_some()),
        ];
        if let Some((setting, _)) = unsupported.iter().find(|(_, is_set)| *is_set) {
            return Err(Error::config(format!(
                "Job::{setting} is for `run`, and does not apply to a spawned job"
            )));
        }
        let layout = Layout::of(job)?;
        for warning in &layout.warnings {
            tracing::warn!(target: "rankwise", "{warning}");
        }
        Ok(Self { job: job.clone(), layout })
    }

    /// Starts the job, whose store begins with a `snapshot` of the `parent` job's. `timeout` limits [`Child::get`].
    pub async fn start(self, parent: &JobInfo, snapshot: Pairs, timeout: Duration) -> Result<Child> {
        let Self { mut job, layout } = self;
        job.encrypt |= parent.encrypt;
        let store = Store::origin(layout.placements.len());
        for (name, value) in snapshot {
            store.on_reply(Reply::Value(Name { in_parent: true, ..name }, value));
        }
        let reading = read_parent(parent.store.clone(), store.clone(), store.upstream());

        let (id, record) = (sys::random_hex()?, watch::Sender::new(Record::new(&layout)));
        let (feedback, requests) = unbounded_channel();
        let controls = feedback.downgrade();
        let recorder = Recorder {
            id: id.clone(),
            parent: parent.id.clone(),
            store: store.clone(),
            requests: Some(requests),
            feedback,
            record: record.clone(),
        };
        let (hand_over, handed) = oneshot::channel();
        let supervise = move || {
            let runtime = match sys::runtime() {
                Ok(runtime) => runtime,
                Err(error) => {
                    let _ = hand_over.send(Err(error));
                    return;
                }
            };
            let clock = runtime.handle().clone();
            // If nobody takes the child, dropping it kills the job.
            let child = Child { id, store: store.clone(), record: record.clone(), controls, clock, timeout };
            let _ = hand_over.send(Ok(child));
            sys::spawn_on(runtime.handle(), reading);
            let outcome = runtime.block_on(supervise_spawned(&job, layout, recorder));
            record.send_modify(|record| record.outcome = Some(outcome));
            store.close(Failure::Closed("the spawned job has ended".into()));
            runtime.shutdown_background();
        };
        let thread = sys::spawn_thread("spawned job", Box::new(supervise));
        thread.map_err(|cause| Error::io("start a thread", cause))?;
        let child = handed
            .await
            .map_err(|_| Error::new(ErrorKind::Io, "the launcher's thread stopped unexpectedly"))??;
        child.started().await.map(|()| child)
    }
}

/// Fetches what the `child` store lacks from its parent's.
async fn read_parent(parent: Store, child: Store, mut requests: Requests) {
    let mut reads = Tasks::new();
    while let Some(Request(id, Operation::Get(name))) = requests.recv().await {
        reads.reap();
        let (parent, child) = (parent.clone(), child.clone());
        reads.spawn(async move {
            let found = parent.ask(Operation::Get(Name { in_parent: false, ..name.clone() })).await;
            let outcome = found.map(|pairs| {
                for (_, value) in pairs {
                    child.on_reply(Reply::Value(name.clone(), value));
                }
            });
            child.on_reply(Reply::Done(id, outcome));
        });
    }
}
