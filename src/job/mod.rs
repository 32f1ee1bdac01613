//! What every layer knows of a job: its ranks, the names of its worlds, and the ways in which it fails.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{signature::digest, text::escape};

pub(crate) mod fault;
pub(crate) mod numbered;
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

impl WorldKey {
    /// The number by which statistics know the world.
    pub fn digest(self) -> u64 {
        digest([self.id.generation.into(), self.id.number, self.first as u64])
    }
}

/// What people call a world.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorldName {
    /// By the program.
    pub given: Option<String>,
    /// The title of the call that formed it, unless that was `init`.
    pub origin: Option<String>,
}

impl WorldName {
    /// Says in which world `message` holds, if the program has named that.
    pub fn prefix(&self, message: String) -> String {
        if self.given.is_some() { format!("in {self}: {message}") } else { message }
    }
}

/// `world "rows"`, or "the world from split #2".
impl fmt::Display for WorldName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.given {
            Some(name) => write!(f, "world \"{}\"", escape(name)),
            None => write!(f, "the world from {}", escape(self.origin.as_deref().unwrap_or("init"))),
        }
    }
}
