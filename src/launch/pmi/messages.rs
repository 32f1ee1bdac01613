//! What the two halves of PMI send each other.

use serde::{Deserialize, Serialize};

/// What the server tells ranks of their job.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::launch) struct JobDescription {
    pub name: String,
    pub size: usize,
    pub mapping: Option<String>,
}

/// What a rank has done, for the supervisor.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::launch) enum PmiRequest {
    Init,
    Put(String, String),
    Barrier,
    Finalize,
    Abort(i32),
    /// It sent this, which we do not serve.
    Unknown(String),
}

/// Some of the pairs of a barrier, for every agent. The last batch ends it.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::launch) struct Batch {
    pub pairs: Vec<(String, String)>,
    pub last: bool,
}

/// The limits that we announce, in bytes.
pub(super) const MAX_KEY: usize = 64;
pub(super) const MAX_VALUE: usize = 1024;
