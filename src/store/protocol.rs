//! Requests to the store, and its replies.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::failure::Failure;
use crate::job::WorldKey;

const MAX_KEY: usize = 256;
pub(super) const MAX_VALUE: usize = 1 << 20;

/// Each rank has keys of its own. Ranks go by their numbers in the job.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Name {
    /// Whether `rank` is of the job that spawned this one.
    pub in_parent: bool,
    pub rank: usize,
    pub key: String,
}

pub(crate) type Pairs = Vec<(Name, Bytes)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Operation {
    Put(Name, Bytes),
    /// Waits until the value is put.
    Get(Name),
    Fence(Arrival),
    /// All that this job has put so far.
    Collect,
}

/// One rank, at a fence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub world: WorldKey,
    /// The world's members, unless they are the whole job as it was launched.
    pub members: Option<Vec<usize>>,
    pub rank: usize,
    pub timeout: Duration,
    pub collect: bool,
}

/// An [`Operation`], and the number by which its sender knows the answer.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Request(pub u64, pub Operation);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Value(Name, Bytes),
    /// Follows the values that a request has asked for.
    Done(u64, Result<(), Failure>),
}

impl Name {
    pub fn new(rank: usize, key: &str) -> Result<Self, Failure> {
        match key.len() {
            ..=MAX_KEY => Ok(Self { in_parent: false, rank, key: key.into() }),
            len => Err(Failure::Refused(format!("a key of {len} bytes is over the limit of {MAX_KEY}"))),
        }
    }
}

impl Operation {
    pub fn put(rank: usize, key: &str, value: &[u8]) -> Result<Self, Failure> {
        match value.len() {
            ..=MAX_VALUE => Ok(Self::Put(Name::new(rank, key)?, Bytes::copy_from_slice(value))),
            len => Err(Failure::Refused(format!("a value of {len} bytes is over the limit of {MAX_VALUE}"))),
        }
    }
}

/// The answer to [`Operation::Get`].
pub(crate) fn only_value(mut pairs: Pairs) -> Vec<u8> {
    pairs.pop().map(|(_, value)| value.into()).unwrap_or_default()
}
