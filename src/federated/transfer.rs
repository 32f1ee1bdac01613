//! The bodies of a request and of a reply, which report a transfer that is cut short.
//!
//! gRPC runs a handler only for a whole request, and forgets a reply once the handler has returned it.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use http_body::Frame;
use prost::Message;
use tonic::{Status, body::Body};

use super::wire::Request;

/// What gRPC puts before a message: whether it is compressed, and its length.
const FRAMING: usize = 5;
/// A request's number and rank come first, and with their keys take at most this many bytes.
const NUMBER_AND_RANK: usize = 22;
/// HTTP/2 takes a piece of any size at once, but the next only when that one is nearly sent.
const PIECE: usize = 1 << 20;

type Polled = Poll<Option<Result<Frame<Bytes>, Status>>>;

/// Whose call a request is, and which.
#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub sequence: u64,
    pub rank: i32,
}

/// A request's body. If it is dropped before its message is whole, `on_cut` gets the caller, if that much has come.
/// HTTP/2 delivers only whole frames, so it may be that none has.
pub(super) struct Upload<F: Fn(Option<Caller>)> {
    body: Body,
    start: Vec<u8>,
    received: usize,
    on_cut: F,
}

impl<F: Fn(Option<Caller>)> Upload<F> {
    pub fn new(body: Body, on_cut: F) -> Self {
        Self { body, start: Vec::new(), received: 0, on_cut }
    }
}

impl<F: Fn(Option<Caller>) + Unpin> http_body::Body for Upload<F> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(Ok(frame)) = &frame
            && let Some(data) = frame.data_ref()
        {
            let wanted = FRAMING + NUMBER_AND_RANK - self.start.len();
            self.start.extend(data.iter().take(wanted));
            self.received += data.len();
        }
        Poll::Ready(frame)
    }
}

impl<F: Fn(Option<Caller>)> Drop for Upload<F> {
    fn drop(&mut self) {
        let mut start = &self.start[..];
        if start.len() >= FRAMING {
            let (compressed, len) = (start.get_u8() != 0, start.get_u32() as usize);
            if compressed || self.received - FRAMING >= len {
                return;
            }
        }
        // A field that is 0 is left out, so fewer bytes do not show whose call this is.
        let caller = (start.len() == NUMBER_AND_RANK).then(|| {
            // It fails at the buffer, and keeps the fields before that.
            let mut request = Request::default();
            let _ = request.merge(start);
            Caller { sequence: request.sequence, rank: request.rank }
        });
        (self.on_cut)(caller);
    }
}

/// A reply's body. If it is dropped with bytes left to send, it calls `on_cut`.
pub(super) struct Download<F: Fn()> {
    body: Body,
    unsent: Bytes,
    on_cut: F,
}

impl<F: Fn()> Download<F> {
    pub fn new(body: Body, on_cut: F) -> Self {
        Self { body, unsent: Bytes::new(), on_cut }
    }
}

impl<F: Fn() + Unpin> http_body::Body for Download<F> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled {
        if self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.unsent = data,
                Some(Err(trailers)) => return Poll::Ready(Some(Ok(trailers))),
                None => return Poll::Ready(None),
            }
        }
        let len = self.unsent.len().min(PIECE);
        Poll::Ready(Some(Ok(Frame::data(self.unsent.split_to(len)))))
    }
}

impl<F: Fn()> Drop for Download<F> {
    fn drop(&mut self) {
        if !self.unsent.is_empty() {
            (self.on_cut)();
        }
    }
}
