//! XGBoost's messages and numbers, and how our errors travel as gRPC statuses.

use bytes::Bytes;
use tonic::{Code, Status};

use crate::{Error, ErrorKind, Op, reduce::ElementType, text::escape};

/// Protocol Buffers' own limit.
pub(super) const MAX_MESSAGE: usize = i32::MAX as usize;
/// Leaves room for a message's other fields.
pub(super) const MAX_BUFFER: usize = MAX_MESSAGE - 63;
/// A list of this many ranks still fits the 8 KiB of metadata that gRPC clients accept.
pub(super) const MAX_RANKS: usize = 1024;

/// HTTP/2's flow-control window. The default of 64 KiB would allow that much per round trip.
pub(super) const WINDOW: u32 = 64 << 20;
/// An HTTP/2 frame is copied while it is still in cache.
pub(super) const FRAME: u32 = 256 << 10;

/// The request of all four calls, which differ only in what the last two fields mean.
#[derive(Clone, prost::Message)]
pub(super) struct Request {
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    #[prost(int32, tag = "2")]
    pub rank: i32,
    #[prost(bytes = "bytes", tag = "3")]
    pub buffer: Bytes,
    #[prost(int32, tag = "4")]
    pub type_or_root: i32,
    #[prost(int32, tag = "5")]
    pub op: i32,
}

#[derive(Clone, prost::Message)]
pub(super) struct Reply {
    #[prost(bytes = "bytes", tag = "1")]
    pub buffer: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Allgather,
    AllgatherV,
    Allreduce,
    Broadcast,
}

impl Method {
    pub fn path(self) -> &'static str {
        match self {
            Self::Allgather => "/xgboost.collective.federated.Federated/Allgather",
            Self::AllgatherV => "/xgboost.collective.federated.Federated/AllgatherV",
            Self::Allreduce => "/xgboost.collective.federated.Federated/Allreduce",
            Self::Broadcast => "/xgboost.collective.federated.Federated/Broadcast",
        }
    }

    pub fn at(path: &str) -> Option<Self> {
        let all = [Self::Allreduce, Self::Allgather, Self::AllgatherV, Self::Broadcast];
        all.into_iter().find(|method| method.path() == path)
    }
}

/// The protocol's types by number. Number 3 is C's `long double`, whose layout differs by platform.
pub(super) const TYPES: [(i32, ElementType); 11] = {
    use ElementType::*;
    [
        (0, F16),
        (1, F32),
        (2, F64),
        (4, I8),
        (5, I16),
        (6, I32),
        (7, I64),
        (8, U8),
        (9, U16),
        (10, U32),
        (11, U64),
    ]
};

/// The protocol's operators by number.
pub(super) const OPS: [(i32, Op); 6] =
    [(0, Op::Max), (1, Op::Min), (2, Op::Sum), (3, Op::BitAnd), (4, Op::BitOr), (5, Op::BitXor)];

const KINDS: [(Code, ErrorKind); 7] = [
    (Code::FailedPrecondition, ErrorKind::Mismatch),
    (Code::DataLoss, ErrorKind::RankLost),
    (Code::DeadlineExceeded, ErrorKind::Timeout),
    (Code::InvalidArgument, ErrorKind::InvalidArgument),
    (Code::Aborted, ErrorKind::Aborted),
    (Code::PermissionDenied, ErrorKind::Config),
    (Code::ResourceExhausted, ErrorKind::Io),
];

/// The metadata that carries [`Error::ranks`], separated by commas.
const RANKS: &str = "rankwise-ranks";

pub(super) fn decode<C: PartialEq, T: Copy>(table: &[(C, T)], code: C) -> Option<T> {
    table.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
}

pub(super) fn encode<C: Copy, T: PartialEq>(table: &[(C, T)], value: T) -> Option<C> {
    table.iter().find(|entry| entry.1 == value).map(|entry| entry.0)
}

pub(super) fn status_of(error: &Error) -> Status {
    let mut status = Status::new(encode(&KINDS, error.kind()).unwrap_or(Code::Internal), error.to_string());
    if let Ok(ranks) = Vec::from_iter(error.ranks().iter().map(usize::to_string)).join(",").parse() {
        status.metadata_mut().insert(RANKS, ranks);
    }
    status
}

/// The error in `status`, if a rankwise server put one there.
pub(super) fn error_in(status: &Status) -> Option<Error> {
    let ranks = status.metadata().get(RANKS)?.to_str().ok()?.split(',');
    let ranks = ranks.filter_map(|rank| rank.parse().ok()).collect();
    Some(Error::blaming(decode(&KINDS, status.code())?, ranks, escape(status.message())))
}
