//! Erases the types of handlers, so that one table can hold them all.

use std::{
    future::poll_fn,
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    task::Poll,
};

use serde::{Serialize, de::DeserializeOwned};

use super::message::{Shape, Tensor, into_vec};
use crate::{
    Element, ErrorKind,
    net::codec,
    reduce::{ElementType, bytes_of, type_of},
};

/// What a handler fails with. Its text goes to the caller, as [`ErrorKind::Handler`].
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call has no reply, as it goes on the wire.
pub(super) type Failure = (ErrorKind, String);

pub(super) struct Reply {
    pub value: Vec<u8>,
    pub element: ElementType,
    pub tensor: Box<dyn ReplyTensor>,
}

type Replying = Pin<Box<dyn Future<Output = Result<Reply, Failure>> + Send>>;
type Start = Box<dyn Fn(&[u8], Box<dyn Tensor>) -> Result<Replying, Failure> + Send + Sync>;

pub(super) struct Handler {
    pub shape: Shape,
    pub takes_tensor: bool,
    start: Start,
}

impl Handler {
    pub fn new<V, T, R, U, B, F>(
        takes_tensor: bool,
        handler: impl Fn(V, Vec<T>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        V: DeserializeOwned,
        T: Element,
        R: Serialize,
        U: Element,
        B: AsRef<[U]> + Send + 'static,
        F: Future<Output = Result<(R, B), HandlerError>> + Send + 'static,
    {
        let start = move |value: &[u8], tensor| -> Result<Replying, Failure> {
            let value = codec::decode_value(value).map_err(|why| (ErrorKind::Mismatch, why))?;
            let reply = handler(value, into_vec(tensor));
            Ok(Box::pin(async {
                let (value, tensor) = reply.await.map_err(|error| (ErrorKind::Handler, error.to_string()))?;
                let value = codec::encode_value(&value).map_err(|why| (ErrorKind::Handler, why))?;
                Ok(Reply { value, element: type_of::<U>(), tensor: Box::new(Typed(tensor, PhantomData)) })
            }))
        };
        Self { shape: Shape::of::<T>(), takes_tensor, start: Box::new(start) }
    }

    /// Runs the handler. A panic is a failure like any other.
    pub async fn run(&self, value: &[u8], tensor: Box<dyn Tensor>) -> Result<Reply, Failure> {
        let mut running = pin!(async { (self.start)(value, tensor)?.await });
        poll_fn(|cx| {
            catch_unwind(AssertUnwindSafe(|| running.as_mut().poll(cx))).unwrap_or_else(|panic| {
                let text =
                    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                Poll::Ready(Err((
                    ErrorKind::Handler,
                    format!("the handler panicked: {}", text.unwrap_or("no message")),
                )))
            })
        })
        .await
    }
}

/// A handler's tensor, of any type.
pub(super) trait ReplyTensor: Send {
    fn bytes(&self) -> &[u8];
}

impl ReplyTensor for () {
    fn bytes(&self) -> &[u8] {
        &[]
    }
}

struct Typed<B, U>(B, PhantomData<U>);

impl<U: Element, B: AsRef<[U]> + Send> ReplyTensor for Typed<B, U> {
    fn bytes(&self) -> &[u8] {
        bytes_of(self.0.as_ref())
    }
}
