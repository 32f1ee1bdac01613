//! What every layer knows of a job: its ranks, the names of its worlds, and the ways in which it fails.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) mod fault;
pub(crate) mod peers;

/// A rank that has waited this long is warned, and told whom it is waiting for.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(60);

/// Names a world among those of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct WorldId {
    /// Counts the job's memberships from 1.
    pub generation: u32,
    /// 0 for the world from `init`. The worlds that one `split` makes share a number.
    pub number: u64,
}

/// Names a world among those of the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct WorldKey {
    pub id: WorldId,
    /// The job rank of its rank 0.
    pub first: usize,
}
