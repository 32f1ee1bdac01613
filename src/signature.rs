//! A collective's signature: all that ranks must agree on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::reduce::{Datatype, Element, ElementType, Op, WireType, type_of};

/// A signature as a frame carries it.
pub(crate) type Label = [u64; 3];

macro_rules! kinds {
    ($($kind:ident $name:literal)*) => {
        /// Which collective. Forms that differ only in where the result goes are one kind.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) enum Kind { $($kind,)* }

        impl Kind {
            const ALL: &[Self] = &[$(Self::$kind,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }
        }

        impl Signature {
            /// The `tracing` span of this call, which has the call's name.
            pub fn span(&self, rank: usize) -> tracing::Span {
                match self.kind {
                    $(Kind::$kind => tracing::debug_span!(target: "rankwise", $name, rank, number = self.number, call = %self),)*
                }
            }
        }
    };
}

kinds! {
    Barrier "barrier"
    Broadcast "broadcast"
    Allreduce "allreduce"
    Allgather "allgather"
    Allgatherv "allgatherv"
    AllgathervInto "allgatherv_into"
    Reduce "reduce"
    ReduceScatter "reduce_scatter"
    ReduceScatterv "reduce_scatterv"
    Gather "gather"
    Gatherv "gatherv"
    Scatter "scatter"
    Scatterv "scatterv"
    Alltoall "alltoall"
    Alltoallv "alltoallv"
    BroadcastValue "broadcast_value"
    AllgatherValue "allgather_value"
    AllreduceWith "allreduce_with"
    AllreduceMany "allreduce_many"
    RegisterBuckets "register_buckets"
    AllreduceBucket "allreduce_bucket"
    MarkReady "mark_ready"
    FinishBuckets "finish_buckets"
    SyncState "sync_state"
    Recover "recover"
    BeginStep "begin_step"
    Split "split"
    SplitByHost "split_by_host"
    Duplicate "duplicate"
    Send "send"
    Recv "recv"
    RecvAny "recv_any"
    RecvVec "recv_vec"
    SendRecv "send_recv"
    Start "the start of a call"
    AllreduceNamed "allreduce_named"
    CheckSame "check_same"
    ReduceScatterToF32 "reduce_scatter_to_f32"
    ReduceScattervToF32 "reduce_scatterv_to_f32"
    Scan "scan"
    Exscan "exscan"
    Admit "admit"
}

/// It fits a frame's label exactly, so that every frame is checked against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    /// A world numbers its collectives from 1. Other calls have 0.
    pub number: u64,
    pub kind: Kind,
    element: u8,
    op: u8,
    /// 1 + the root, or 0.
    root: u32,
    /// 1 + the length in elements, or 0 where ranks may differ in it.
    len: u64,
    /// A digest of whatever else must agree, such as the counts.
    digest: u64,
}

const ABSENT: u8 = 0x1f;

impl Signature {
    #[inline]
    pub fn new(kind: Kind) -> Self {
        Self { number: 0, kind, element: ABSENT, op: ABSENT, root: 0, len: 0, digest: 0 }
    }

    /// A call with the element type and the length of `data`.
    #[inline]
    pub fn of<T: Element>(kind: Kind, data: &[T]) -> Self {
        Self::new(kind).element(type_of::<T>()).len(data.len())
    }

    #[inline]
    pub fn counts(self, counts: &[usize]) -> Self {
        self.digest(counts.iter().map(|&count| count as u64))
    }

    #[inline]
    pub fn element(self, element: ElementType) -> Self {
        Self { element: element.code(), ..self }
    }

    /// The same call, with elements that hold `datatype` if they can.
    #[inline]
    pub fn datatype(self, datatype: Option<Datatype>) -> Self {
        match ElementType::from_code(self.element) {
            Some(element) => Self { element: WireType::new(element, datatype).code(), ..self },
            None => self,
        }
    }

    /// Fails, with a sentence for the user, if its datatype does not support its operator.
    pub fn check_datatype(&self) -> Result<(), String> {
        let datatype = WireType::from_code(self.element).and_then(|wire| wire.datatype);
        match datatype.zip(Op::from_code(self.op)) {
            Some((datatype, op)) if !datatype.supports(op) => {
                Err(format!("{op:?} is not defined on {datatype}"))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn len(self, len: usize) -> Self {
        Self { len: (len as u64).wrapping_add(1), ..self }
    }

    #[inline]
    pub fn op(self, op: Op) -> Self {
        Self { op: op.code(), ..self }
    }

    /// A root that does not fit is refused before any frame is sent.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root: u32::try_from(root).map_or(u32::MAX, |root| root.saturating_add(1)), ..self }
    }

    #[inline]
    pub fn digest(self, words: impl IntoIterator<Item = u64>) -> Self {
        Self { digest: digest(words), ..self }
    }

    /// The first word holds, from the low end: kind (8 bits), element (5), operator (5), root (17), and
    /// the low 29 bits of the number. Ranks are never more than one call apart.
    #[inline]
    pub fn label(&self) -> Label {
        let first = self.kind as u64 | u64::from(self.element) << 8 | u64::from(self.op) << 13;
        [first | u64::from(self.root) << 18 | self.number << 35, self.len, self.digest]
    }

    /// The call that a peer's label shows, given the number of ours.
    pub fn from_label([first, len, digest]: Label, number: u64) -> Option<Self> {
        let field = |shift: u32, bits: u32| (first >> shift) & ((1 << bits) - 1);
        let kind = *Kind::ALL.get(field(0, 8) as usize)?;
        Some(Self {
            number,
            kind,
            element: field(8, 5) as u8,
            op: field(13, 5) as u8,
            root: field(18, 17) as u32,
            len,
            digest,
        })
    }

    /// "f32 × 1000", unless the call has no elements.
    pub fn contents(&self) -> Option<String> {
        WireType::from_code(self.element).map(|wire| wire.describe(self.len.checked_sub(1)))
    }

    /// "allreduce #812".
    pub fn title(&self) -> String {
        match self.number {
            0 => self.kind.name().into(),
            number => format!("{} #{number}", self.kind.name()),
        }
    }
}

/// "allreduce(f32 × 1000, Sum)".
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let data = self.contents();
        let op = Op::from_code(self.op).map(|op| format!("{op:?}"));
        let root = self.root.checked_sub(1).map(|root| format!("root {root}"));
        write!(
            f,
            "{}({})",
            self.kind.name(),
            Vec::from_iter([data, op, root].into_iter().flatten()).join(", ")
        )
    }
}

/// A 64-bit hash that is the same in every build. Each step is a bijection, so lists that differ
/// in one word always differ in digest.
#[inline]
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0x243f_6a88_85a3_08d3, mix)
}

#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    let mixed = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93).rotate_left(29)
}

/// A [`digest`] of a large buffer. Its words take turns among several states, which the CPU mixes side by side.
pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    let mut states = [1, 2, 3, 4, 5, 6, 7, 8];
    let (rows, rest) = bytes.as_chunks::<64>();
    for row in rows {
        for (state, word) in states.iter_mut().zip(row.as_chunks().0) {
            *state = mix(*state, u64::from_le_bytes(*word));
        }
    }
    let rest = rest.chunks(8).map(|word| word.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)));
    digest(states.into_iter().chain(rest).chain([bytes.len() as u64]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksum_shows_every_flipped_bit_and_every_swap_of_words() {
        let bytes = Vec::from_iter(0..149u8);
        let mut seen = std::collections::HashSet::from([checksum(&bytes)]);
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(seen.insert(checksum(&flipped)), "bit {bit}");
        }
        for (one, other) in (0..18).flat_map(|one| (0..one).map(move |other| (one, other))) {
            let mut swapped = bytes.clone();
            swapped.as_chunks_mut::<8>().0.swap(one, other);
            assert!(seen.insert(checksum(&swapped)), "words {one} and {other}");
        }
    }

    #[test]
    fn label_carries_the_whole_call() {
        let mut call = Signature::new(Kind::Allreduce)
            .element(ElementType::Bf16)
            .len(1 << 40)
            .op(Op::BitXor)
            .digest([7]);
        call = call.root(crate::config::MAX_RANKS - 1);
        call.number = u64::MAX;
        assert_eq!(Signature::from_label(call.label(), u64::MAX), Some(call));
        assert_eq!(call.to_string(), "allreduce(bf16 × 1099511627776, BitXor, root 65535)");
        assert_eq!(Signature::new(Kind::Barrier).to_string(), "barrier()");
    }
}
