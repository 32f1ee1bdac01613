//! What the ranks asked for, whether they agree, and the result.

use std::fmt;

use bytes::{Bytes, BytesMut};

use super::wire::{MAX_BUFFER, Method, OPS, Request, TYPES, decode};
use crate::{
    Error, ErrorKind, Result,
    reduce::{Reducer, Stage},
    text::list,
};

/// Everything about a call on which the ranks must agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Call {
    pub sequence: u64,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Allgather { bytes: usize },
    AllgatherV,
    Allreduce { bytes: usize, element: i32, op: i32 },
    Broadcast { root: i32 },
}

impl Call {
    pub fn new(method: Method, request: &Request) -> Self {
        let bytes = request.buffer.len();
        let kind = match method {
            Method::Allgather => Kind::Allgather { bytes },
            Method::AllgatherV => Kind::AllgatherV,
            Method::Allreduce => Kind::Allreduce { bytes, element: request.type_or_root, op: request.op },
            Method::Broadcast => Kind::Broadcast { root: request.type_or_root },
        };
        Self { sequence: request.sequence, kind }
    }

    /// The reply to this call, from every rank's buffer in rank order.
    pub fn result(self, mut buffers: Vec<Bytes>) -> Result<Bytes> {
        let size = buffers.len();
        let result = match self.kind {
            Kind::Allgather { .. } | Kind::AllgatherV => {
                match buffers.iter().map(Bytes::len).sum::<usize>() {
                    ..=MAX_BUFFER => Ok(buffers.concat().into()),
                    total => Err(format!("its result has {total} bytes, and the limit is {MAX_BUFFER}")),
                }
            }
            Kind::Allreduce { element, op, .. } => reduce(buffers, element, op),
            Kind::Broadcast { root } => match usize::try_from(root) {
                Ok(root) if root < size => Ok(buffers.swap_remove(root)),
                _ => Err(format!("the ranks are 0 to {}", size - 1)),
            },
        };
        result.map_err(|why| {
            Error::blaming(
                ErrorKind::InvalidArgument,
                (0..size).collect(),
                format!("cannot run {self}: {why}"),
            )
        })
    }
}

/// Combines buffers of one length, in the memory of the first.
fn reduce(mut buffers: Vec<Bytes>, element: i32, op: i32) -> Result<Bytes, String> {
    let element = decode(&TYPES, element).ok_or("that type is not supported")?;
    let reducer = Reducer::new(element, decode(&OPS, op).ok_or("that operator is unknown")?, buffers.len())?;
    if !buffers[0].len().is_multiple_of(element.size()) {
        return Err("the buffer ends inside an element".into());
    }
    let mut out = BytesMut::from(std::mem::take(&mut buffers[0]));
    let input = |rank: usize| (rank > 0).then(|| &buffers[rank][..]);
    reducer.fold(buffers.len(), &input, Stage { first: true, last: true }, &mut out);
    Ok(out.freeze())
}

/// The call that all ranks made. `calls` is in rank order and not empty.
pub(super) fn agreed(calls: &[Call]) -> Result<Call> {
    if calls.iter().all(|call| *call == calls[0]) { Ok(calls[0]) } else { Err(mismatch(calls)) }
}

fn mismatch(calls: &[Call]) -> Error {
    let mut sides: Vec<(Call, Vec<usize>)> = Vec::new();
    for (rank, call) in calls.iter().enumerate() {
        match sides.iter_mut().find(|side| side.0 == *call) {
            Some(side) => side.1.push(rank),
            None => sides.push((*call, vec![rank])),
        }
    }
    sides.sort_by_key(|side| std::cmp::Reverse(side.1.len()));
    let tie = sides[0].1.len() == sides[1].1.len();
    let culprits = (0..calls.len()).filter(|&rank| tie || calls[rank] != sides[0].0).collect();
    let calls_made = list(sides.iter().map(|(call, ranks)| format!("{} called {call}", name(ranks))));
    let restarted = calls.iter().any(|call| call.sequence != calls[0].sequence);
    let hint =
        if restarted { "; a site that starts again, or twice, cannot join a run under way" } else { "" };
    Error::blaming(ErrorKind::Mismatch, culprits, format!("ranks disagree: {calls_made}{hint}"))
}

/// "rank 3", "ranks 2 and 5".
pub(super) fn name(ranks: &[usize]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, list(ranks))
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Allgather { bytes } => write!(f, "allgather({bytes} bytes)"),
            Kind::AllgatherV => write!(f, "allgatherv"),
            Kind::Broadcast { root } => write!(f, "broadcast(root {root})"),
            Kind::Allreduce { bytes, element, op } => {
                let data = match decode(&TYPES, element) {
                    Some(known) if bytes.is_multiple_of(known.size()) => {
                        format!("{known} × {}", bytes / known.size())
                    }
                    Some(known) => format!("{bytes} bytes of {known}"),
                    None => format!("{bytes} bytes of type {element}"),
                };
                match decode(&OPS, op) {
                    Some(known) => write!(f, "allreduce({data}, {known:?})"),
                    None => write!(f, "allreduce({data}, operator {op})"),
                }
            }
        }?;
        write!(f, " #{}", self.sequence)
    }
}
