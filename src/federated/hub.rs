//! The gRPC service: feeds calls, deadlines and hang-ups to the matcher, and sends its answers.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use tokio::{sync::oneshot, time::timeout};
use tonic::{Status, body::Body, server::Grpc};
use tonic_prost::ProstCodec;

use super::{
    call::Call,
    matcher::{Ended, Matcher, Ticket},
    wire::{MAX_MESSAGE, Method, Reply, Request, status_of},
};
use crate::{Error, ErrorKind, Result};

type Waiter = oneshot::Sender<Result<Bytes>>;
pub(super) type Observer = Box<dyn Fn(&Error) + Send + Sync>;

pub(super) struct Hub {
    matcher: Mutex<Matcher<Waiter>>,
    patience: Duration,
    observer: Observer,
}

/// gRPC drops the handler of a caller that has gone, and this with it.
struct Presence<'a>(&'a Hub, Ticket);

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        let ended = self.0.matcher().leave(self.1);
        self.0.answer(ended);
    }
}

impl Hub {
    pub fn new(size: usize, patience: Duration, observer: Observer) -> Self {
        Self { matcher: Mutex::new(Matcher::new(size)), patience, observer }
    }

    pub async fn serve(self: Arc<Self>, request: http::Request<Body>) -> http::Response<Body> {
        let Some(method) = Method::at(request.uri().path()) else {
            return Status::unimplemented("this server speaks only XGBoost's federated protocol").into_http();
        };
        let handler = tower::service_fn(move |request: tonic::Request<Request>| {
            let hub = self.clone();
            async move {
                let result = hub.take_part(method, request.into_inner()).await;
                result.map(|buffer| tonic::Response::new(Reply { buffer })).map_err(|error| status_of(&error))
            }
        });
        let codec = ProstCodec::<Reply, Request>::default();
        Grpc::new(codec).max_decoding_message_size(MAX_MESSAGE).unary(handler, request).await
    }

    /// Fails the calls that wait and all later ones.
    pub fn close(&self) {
        let ended = self.matcher().close();
        self.answer(ended);
    }

    pub fn verdict(&self) -> Result<()> {
        self.matcher().verdict()
    }

    async fn take_part(&self, method: Method, request: Request) -> Result<Bytes> {
        let (waiter, mut reply) = oneshot::channel();
        let call = Call::new(method, &request);
        let arrival = self.matcher().arrive(request.rank, call, request.buffer, waiter);
        let (ticket, ended) = arrival.inspect_err(&self.observer)?;
        let _presence = Presence(self, ticket);
        self.answer(ended);
        let reply = match timeout(self.patience, &mut reply).await {
            Ok(reply) => reply,
            Err(_) => {
                let ended = self.matcher().expire(ticket, self.patience);
                self.answer(ended);
                reply.await
            }
        };
        reply.unwrap_or_else(|_| Err(Error::new(ErrorKind::Aborted, format!("the server dropped {call}"))))
    }

    /// Does a round's arithmetic, outside the lock, and gives every waiter the same bytes.
    fn answer(&self, ended: Option<Ended<Waiter>>) {
        let Some(Ended { waiters, outcome }) = ended else { return };
        let result = outcome
            .and_then(|(call, buffers)| {
                call.result(buffers).inspect_err(|error| self.matcher().fail(error.clone()))
            })
            .inspect_err(&self.observer);
        for waiter in waiters {
            let _ = waiter.send(result.clone());
        }
    }

    fn matcher(&self) -> MutexGuard<'_, Matcher<Waiter>> {
        self.matcher.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
