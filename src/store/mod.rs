//! The job's key-value store.
//!
//! Its *origin* is at the meeting point. Each host's agent and each rank has a *cache*, which asks the
//! next one up for what it lacks, once. A key is put only once, so no copy is ever stale. All are the
//! same [`machine`], each in a [`Hub`], and [`link`]s join them.

mod hub;
pub(crate) mod link;
mod machine;
#[cfg(test)]
mod tests;

use std::time::Duration;

use bytes::Bytes;
pub(crate) use hub::{Hub, Requests};
use serde::{Deserialize, Serialize};

use crate::{
    Error, ErrorKind,
    error::Details,
    job::{WorldKey, fault::Death},
    text::{escape, list, seconds},
};

const MAX_KEY: usize = 256;
const MAX_VALUE: usize = 1 << 20;
/// The most that a job may put, counting [`OVERHEAD`] for each pair.
const MAX_TOTAL: usize = 256 << 20;
const OVERHEAD: usize = 128;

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
pub(crate) enum Ask {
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
    /// The world's members, unless they are the whole job.
    pub members: Option<Vec<usize>>,
    pub rank: usize,
    pub timeout: Duration,
    pub collect: bool,
}

/// An [`Ask`], and the number by which its sender knows the answer.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Request(pub u64, pub Ask);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Value(Name, Bytes),
    /// Follows the values that a request has asked for.
    Done(u64, Result<(), Failure>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Failure {
    /// The request cannot be right.
    Refused(String),
    Left(usize),
    Died(usize, Death),
    Late(Vec<usize>, Duration),
    /// The origin was in rank 0, which has gone.
    HostLeft,
    /// The origin is out of reach.
    Closed(String),
}

impl Name {
    pub fn new(rank: usize, key: &str) -> Result<Self, Failure> {
        match key.len() {
            ..=MAX_KEY => Ok(Self { in_parent: false, rank, key: key.into() }),
            len => Err(Failure::Refused(format!("a key of {len} bytes is over the limit of {MAX_KEY}"))),
        }
    }
}

impl Ask {
    pub fn put(rank: usize, key: &str, value: &[u8]) -> Result<Self, Failure> {
        match value.len() {
            ..=MAX_VALUE => Ok(Self::Put(Name::new(rank, key)?, Bytes::copy_from_slice(value))),
            len => Err(Failure::Refused(format!("a value of {len} bytes is over the limit of {MAX_VALUE}"))),
        }
    }
}

impl Failure {
    /// `deed` is what a rank was to do, as it follows "has not". `name` gives a rank in words, and its
    /// number in the caller's world.
    pub fn into_error(self, deed: &str, name: impl Fn(usize) -> (String, Option<usize>)) -> Error {
        let who = |ranks: &[usize]| list(ranks.iter().map(|&rank| name(rank).0));
        let (kind, ranks, message) = match self {
            Self::Refused(why) => (ErrorKind::InvalidArgument, vec![], escape(&why)),
            Self::Closed(why) => (ErrorKind::RankLost, vec![], escape(&why)),
            Self::HostLeft => {
                let hint = "with no launcher of ours it must call close, which waits for the others";
                (
                    ErrorKind::RankLeft,
                    vec![0],
                    format!("{} has gone, and the job's store with it; {hint}", who(&[0])),
                )
            }
            Self::Left(rank) => {
                (ErrorKind::RankLeft, vec![rank], format!("{} left, and never {deed}", who(&[rank])))
            }
            Self::Died(rank, how) => {
                let (what, hint) = how.describe();
                (ErrorKind::RankLost, vec![rank], format!("{} {what}, and never {deed}{hint}", who(&[rank])))
            }
            Self::Late(ranks, waited) => {
                let verb = if ranks.len() == 1 { "has" } else { "have" };
                let message =
                    format!("{} {verb} not {deed} after {} of waiting", who(&ranks), seconds(waited));
                (ErrorKind::Timeout, ranks, message)
            }
        };
        let mut ranks = Vec::from_iter(ranks.into_iter().filter_map(|rank| name(rank).1));
        ranks.sort_unstable();
        Details { kind, ranks, message }.into_error()
    }
}

/// The deed of putting `key`, for [`Failure::into_error`].
pub(crate) fn putting(key: &str) -> String {
    format!("put `{}`", escape(key))
}

/// The answer to [`Ask::Get`].
pub(crate) fn only_value(mut pairs: Pairs) -> Vec<u8> {
    pairs.pop().map(|(_, value)| value.into()).unwrap_or_default()
}
