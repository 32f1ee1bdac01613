//! The buffers of sends and receives: borrowed from the caller, or owned by a started request.

use std::marker::PhantomData;

use super::envelope::{Envelope, Pattern};
use crate::{
    Element,
    engine::pending::Completer,
    reduce::{bytes_of, bytes_of_mut},
    signature::Signature,
    sys::Site,
};

/// An ordinary send, receive, or both.
pub(crate) struct Exchange<'a> {
    pub signature: Signature,
    pub site: Site,
    /// With its receiver.
    pub(super) send: Option<(usize, Envelope, &'a [u8])>,
    pub(super) recv: Option<CallerRecv<'a>>,
    any_sender: bool,
}

/// The receive of an [`Exchange`]. It was posted after every started one.
pub(super) struct CallerRecv<'a> {
    pub pattern: Pattern,
    pub destination: &'a mut dyn Destination,
    /// `None` is any rank, until a message has matched.
    pub from: Option<usize>,
    /// The message that has matched.
    pub matched: Option<Envelope>,
    pub done: bool,
}

impl<'a> Exchange<'a> {
    #[inline]
    pub fn new(signature: Signature) -> Self {
        Self { signature, site: None, send: None, recv: None, any_sender: false }
    }

    #[inline]
    pub fn set_send<T: Element>(&mut self, data: &'a [T], to: usize, envelope: Envelope) {
        self.send = Some((to, envelope, bytes_of(data)));
    }

    #[inline]
    pub fn set_recv(&mut self, destination: &'a mut dyn Destination, from: Option<usize>, pattern: Pattern) {
        self.recv = Some(CallerRecv { pattern, destination, from, matched: None, done: false });
        self.any_sender = from.is_none();
    }

    #[inline]
    pub fn receiver(&self) -> Option<usize> {
        self.send.map(|(to, ..)| to)
    }

    /// The rank that it receives from, if that is known.
    #[inline]
    pub fn sender(&self) -> Option<usize> {
        self.recv.as_ref()?.from
    }

    /// Whether it receives from whichever rank sends first.
    #[inline]
    pub(super) fn takes_any(&self) -> bool {
        self.any_sender
    }

    #[inline]
    pub(super) fn involves(&self, peer: usize) -> bool {
        self.any_sender || self.sender() == Some(peer) || self.receiver() == Some(peer)
    }

    /// Whether its receive may still need a frame from `peer`.
    #[inline]
    pub(super) fn listens_to(&self, peer: usize) -> bool {
        self.recv.as_ref().is_some_and(|recv| !recv.done && recv.from.is_none_or(|from| from == peer))
    }
}

/// Where an ordinary receive puts its message.
pub(crate) trait Destination: Send + Sync {
    /// The same `len` bytes at every call. The error is a sentence.
    fn bytes(&mut self, len: usize) -> Result<&mut [u8], String>;
}

impl<T: Element> Destination for &mut [T] {
    fn bytes(&mut self, _: usize) -> Result<&mut [u8], String> {
        Ok(bytes_of_mut(self))
    }
}

impl<T: Element> Destination for Vec<T> {
    fn bytes(&mut self, len: usize) -> Result<&mut [u8], String> {
        let count = len / size_of::<T>();
        self.try_reserve_exact(count - self.len())
            .map_err(|_| format!("there is no memory for a message of {len} bytes"))?;
        self.resize(count, T::default());
        Ok(bytes_of_mut(self))
    }
}

/// A started send or receive. Dropping it fails its `Pending`.
pub(crate) trait StartedMessage: Send {
    fn succeed(&mut self);

    fn is_awaited(&self) -> bool;

    fn site(&self) -> Site;
}

pub(crate) trait SendBuffer: StartedMessage {
    fn bytes(&mut self) -> &[u8];
}

pub(crate) trait RecvBuffer: StartedMessage {
    fn bytes(&mut self) -> &mut [u8];

    /// Tells a receive from any rank whose message it has matched.
    fn set_sender(&mut self, _: usize) {}
}

/// A started message's buffer, with the type of its elements.
pub(crate) struct Typed<T, B>(Completer<B>, PhantomData<T>);

impl<T, B> Typed<T, B> {
    pub fn new(completer: Completer<B>) -> Box<Self> {
        Box::new(Self(completer, PhantomData))
    }

    fn buffer(&mut self) -> &mut B {
        if let Some(stats) = self.0.message_stats() {
            stats.note_moving();
        }
        self.0.buffer()
    }
}

impl<T: Element, B: Send> StartedMessage for Typed<T, B> {
    fn succeed(&mut self) {
        if let Some(stats) = self.0.message_stats() {
            stats.end();
        }
        self.0.finish(Ok(()));
    }

    fn is_awaited(&self) -> bool {
        self.0.is_awaited()
    }

    fn site(&self) -> Site {
        self.0.site
    }
}

impl<T: Element, B: AsRef<[T]> + Send> SendBuffer for Typed<T, B> {
    fn bytes(&mut self) -> &[u8] {
        bytes_of(B::as_ref(self.buffer()))
    }
}

impl<T: Element, B: AsMut<[T]> + Send> RecvBuffer for Typed<T, B> {
    fn bytes(&mut self) -> &mut [u8] {
        bytes_of_mut(self.buffer().as_mut())
    }
}

/// The buffer of a started receive from any rank, with the place for the sender.
pub(crate) struct FromAny<T, B>(Typed<T, (B, usize)>);

impl<T, B> FromAny<T, B> {
    pub fn new(completer: Completer<(B, usize)>) -> Box<Self> {
        Box::new(Self(Typed(completer, PhantomData)))
    }
}

impl<T: Element, B: Send> StartedMessage for FromAny<T, B> {
    fn succeed(&mut self) {
        self.0.succeed();
    }

    fn is_awaited(&self) -> bool {
        self.0.is_awaited()
    }

    fn site(&self) -> Site {
        self.0.site()
    }
}

impl<T: Element, B: AsMut<[T]> + Send> RecvBuffer for FromAny<T, B> {
    fn bytes(&mut self) -> &mut [u8] {
        bytes_of_mut(self.0.0.buffer().0.as_mut())
    }

    fn set_sender(&mut self, sender: usize) {
        self.0.0.buffer().1 = sender;
    }
}

/// A request that has not ended, as a report of a stall needs it.
pub(super) struct Unfinished {
    pub signature: Signature,
    pub tag: u32,
    /// Whether only a further call of the peer's can end it.
    pub needs_call: bool,
    /// For a started one, where it was started.
    pub site: Site,
    /// For a started one, whether somebody waits for it.
    pub awaited: Option<bool>,
}

impl Unfinished {
    /// Whether it was started, and somebody waits for it.
    pub fn is_awaited(&self) -> bool {
        self.awaited == Some(true)
    }
}
