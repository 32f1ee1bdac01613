//! Point-to-point messages.
//!
//! A message within the sender's allowance goes at once, as a *letter*, and the receiver keeps it until a
//! `recv` asks for it. Any other is *offered*; the matching `recv` *accepts* it, and its data then flows
//! straight into the receiver's buffer. *Credits* restore the allowance.
//!
//! Each direction has a link of its own, dialled by the sender, and answers travel on the opposite one.
//! So a sender's socket never holds unread bytes, and closing it cannot discard a letter on its way.

use std::{
    collections::VecDeque,
    sync::{Mutex, atomic::AtomicBool},
};

use crate::{
    Result,
    reduce::ElementType,
    transport::frame::{Header, Kind},
};

mod inbound;
mod outbound;
pub(crate) mod post;

/// The bytes that one rank can send to another ahead of its `recv` calls, each message counting [`POSTAGE`] extra.
pub(crate) const ALLOWANCE: usize = 256 << 10;
const POSTAGE: usize = 64;
/// Credit goes back in amounts of at least this, so a sender starts with that much more.
const CREDIT: usize = 64 << 10;
const WINDOW: usize = ALLOWANCE + CREDIT;
/// The most messages from one rank to another that may be on offer at once.
pub(crate) const MAX_OFFERS: usize = 65_536;
/// The most data in a frame of an accepted message.
const SEGMENT: usize = 128 << 10;

/// What the receiver must know to match a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub tag: u32,
    pub element: ElementType,
    /// In bytes.
    pub len: usize,
}

impl Envelope {
    /// `serial` counts the messages from one rank to another.
    fn header(&self, kind: Kind, serial: u64, payload: usize) -> Header {
        let label = [serial, u64::from(self.tag) | u64::from(self.element.code()) << 32, self.len as u64];
        Header { len: payload as u32, kind, label }
    }

    fn from_header(header: &Header) -> Option<Self> {
        let [_, packed, len] = header.label;
        Some(Self {
            tag: packed as u32,
            element: ElementType::from_code((packed >> 32) as u8)?,
            len: len.try_into().ok()?,
        })
    }

    fn cost(&self) -> usize {
        self.len.saturating_add(POSTAGE)
    }

    /// "f32 × 1000".
    fn contents(&self) -> String {
        format!("{} × {}", self.element, self.len / self.element.size())
    }
}

/// A buffer that the library owns until it is sent.
pub(crate) trait Parcel: Send {
    fn bytes(&self) -> &[u8];

    fn settle(self: Box<Self>, _outcome: Result<()>) {}
}

impl Parcel for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

pub(crate) struct Message {
    pub envelope: Envelope,
    /// Without one, the data is the buffer of the call in progress.
    pub parcel: Option<Box<dyn Parcel>>,
}

/// How a world reaches its post while another thread has it.
#[derive(Default)]
pub(crate) struct Counter {
    /// From `start_send`, with their receivers.
    pub messages: Mutex<VecDeque<(usize, Message)>>,
    /// The world wants the post back.
    pub recalled: AtomicBool,
}
