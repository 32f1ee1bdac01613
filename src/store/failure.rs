//! Why a request to the store fails.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Error, ErrorKind,
    job::fault::{Death, Fault, describe_late},
    text::{escape, list},
};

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

impl Failure {
    /// The same as a fault of the job, if ranks are to blame.
    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::Left(rank) => Some(Fault::Left { ranks: vec![*rank], after: 0 }),
            Self::Died(rank, how) => Some(Fault::Died { rank: *rank, how: how.clone() }),
            Self::Late(ranks, waited) => Some(Fault::late(ranks.clone(), false, *waited)),
            Self::Refused(_) | Self::HostLeft | Self::Closed(_) => None,
        }
    }

    /// `action` is what a rank was to do, as it follows "has not". `name` gives a rank in words, and its
    /// number in the caller's world.
    pub fn into_error(self, action: &str, name: impl Fn(usize) -> (String, Option<usize>)) -> Error {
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
                (ErrorKind::RankLeft, vec![rank], format!("{} left, and never {action}", who(&[rank])))
            }
            Self::Died(rank, how) => {
                let how = how.describe(&format!(", and never {action}"));
                (ErrorKind::RankLost, vec![rank], format!("{} {how}", who(&[rank])))
            }
            Self::Late(ranks, waited) => {
                let message = describe_late(&who(&ranks), ranks.len(), &format!("not {action}"), waited);
                (ErrorKind::Timeout, ranks, message)
            }
        };
        let mut ranks = Vec::from_iter(ranks.into_iter().filter_map(|rank| name(rank).1));
        ranks.sort();
        Error::blaming(kind, ranks, message)
    }
}

/// The action of putting `key`, for [`Failure::into_error`].
pub(crate) fn put_action(key: &str) -> String {
    format!("put `{}`", escape(key))
}
