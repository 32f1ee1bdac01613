//! What identifies a message, what a receive asks for, and the limits on both.

use super::sites::{MAX_SITES, MAX_TEXT};
use crate::{
    Datatype, Element,
    reduce::WireType,
    signature::{self, Signature},
    transport::{
        frame::{Header, Kind},
        shm::{OVERFLOW, RING},
    },
};

/// The bytes that one rank can send to another ahead of its receives, each message counting [`OVERHEAD`] extra.
pub(super) const EAGER_LIMIT: usize = 256 << 10;
pub(super) const OVERHEAD: usize = 64;
/// Credit goes back in amounts of at least this, so a sender starts with that much more.
pub(super) const CREDIT: usize = 64 << 10;
pub(super) const WINDOW: usize = EAGER_LIMIT + CREDIT;
/// The most messages from one rank to another that may be ready to send at once.
pub(super) const MAX_WAITING: usize = 65_536;
/// The most data in a frame of a message that is not eager, and the most in shared memory.
pub(super) const SEGMENT: usize = 512 << 10;
pub(super) const SHARED_SEGMENT: usize = 64 << 10;

// A link in shared memory holds a whole window: its payloads although one wraps around, and two frames a message.
const _: () = assert!(2 * WINDOW + MAX_SITES * (MAX_TEXT + OVERHEAD) <= RING);
const _: () = assert!(2 * WINDOW / OVERHEAD + MAX_SITES <= OVERFLOW);

/// A header has the number of a message's site above this many bits of its length.
const LEN_BITS: u32 = 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub tag: u32,
    pub wire_type: WireType,
    /// In bytes.
    pub len: usize,
    /// The number of the place from which it was sent.
    pub site: u8,
}

/// What a receive takes. It is matched by tag, and anything else that differs is a mismatch.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub tag: u32,
    pub wire_type: WireType,
    /// In bytes. `None` takes any length.
    pub len: Option<usize>,
}

impl Envelope {
    #[inline]
    pub fn of<T: Element>(data: &[T], datatype: Option<Datatype>, tag: u32) -> Self {
        Self { tag, wire_type: WireType::of::<T>(datatype), len: size_of_val(data), site: 0 }
    }

    /// `serial` counts the messages from one rank to another.
    #[inline]
    pub(super) fn header(&self, kind: Kind, serial: u64, payload: usize) -> Header {
        let len = self.len as u64 | u64::from(self.site) << LEN_BITS;
        let label = [serial, u64::from(self.tag) | u64::from(self.wire_type.code()) << 32, len];
        Header { len: payload as u32, kind, label }
    }

    /// An eager message also carries the `credit` that its sender owes, which spares an exchange its frames for that.
    #[inline]
    pub(super) fn eager_header(&self, serial: u64, credit: usize) -> Header {
        let mut header = self.header(Kind::EAGER, serial, self.len);
        header.label[1] |= (credit as u64) << 40;
        header
    }

    #[inline]
    pub(super) fn credit_in(eager: &Header) -> usize {
        (eager.label[1] >> 40) as usize
    }

    #[inline]
    pub(super) fn site_in(header: &Header) -> u8 {
        (header.label[2] >> LEN_BITS) as u8
    }

    #[inline]
    pub(super) fn len_in(header: &Header) -> u64 {
        header.label[2] & ((1 << LEN_BITS) - 1)
    }

    #[inline]
    pub(super) fn from_header(header: &Header) -> Option<Self> {
        let (packed, len, site) = (header.label[1], Self::len_in(header), Self::site_in(header));
        let (wire_type, len) = (WireType::from_code((packed >> 32) as u8)?, usize::try_from(len).ok()?);
        (len & (wire_type.element.size() - 1) == 0).then_some(Self {
            tag: packed as u32,
            wire_type,
            len,
            site,
        })
    }

    /// What it counts against the eager limit.
    #[inline]
    pub(super) fn cost(&self) -> usize {
        self.len.saturating_add(OVERHEAD)
    }

    #[inline]
    pub fn pattern(self) -> Pattern {
        Pattern { tag: self.tag, wire_type: self.wire_type, len: Some(self.len) }
    }
}

impl Pattern {
    #[inline]
    pub(super) fn fits(&self, message: &Envelope) -> bool {
        self.wire_type == message.wire_type && self.len.is_none_or(|len| len == message.len)
    }

    /// "f32 × 1000".
    pub(super) fn contents(&self) -> String {
        self.wire_type.describe(self.len.map(|len| (len / self.wire_type.element.size()) as u64))
    }

    #[inline]
    pub fn signature(&self, kind: signature::Kind) -> Signature {
        let WireType { element, datatype } = self.wire_type;
        let signature = Signature::new(kind).element(element).datatype(datatype);
        self.len.map_or(signature, |len| signature.len(len / element.size()))
    }
}
