//! The gRPC service: feeds calls, deadlines and hang-ups to the matcher, and sends its answers.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::Bytes;
use tokio::{sync::oneshot, time::timeout};
use tonic::{Status, body::Body, server::Grpc};
use tonic_prost::ProstCodec;

use super::{
    call::Call,
    matcher::{CallId, Ended, Matcher},
    wire::{MAX_MESSAGE, Method, Reply, Request, status_of},
};
use crate::{Error, ErrorKind, Result, sys::lock};

type ReplySender = oneshot::Sender<Result<Bytes>>;
pub(super) type OnError = Box<dyn Fn(&Error) + Send + Sync>;

pub(super) struct Service {
    matcher: Mutex<Matcher<ReplySender>>,
    timeout: Duration,
    on_error: OnError,
}

/// Tells the matcher that a caller has hung up, which gRPC shows by dropping its handler.
struct OnHangUp<'a>(&'a Service, CallId);

impl Drop for OnHangUp<'_> {
    fn drop(&mut self) {
        let ended = self.0.matcher().leave(self.1);
        self.0.answer(ended);
    }
}

impl Service {
    pub fn new(size: usize, timeout: Duration, on_error: OnError) -> Self {
        Self { matcher: Mutex::new(Matcher::new(size)), timeout, on_error }
    }

    pub async fn serve(self: Arc<Self>, request: http::Request<Body>) -> http::Response<Body> {
        let Some(method) = Method::at(request.uri().path()) else {
            return Status::unimplemented("this server speaks only XGBoost's federated protocol").into_http();
        };
        let handler = tower::service_fn(move |request: tonic::Request<Request>| {
            let service = self.clone();
            async move {
                let result = service.handle(method, request.into_inner()).await;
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

    pub fn outcome(&self) -> Result<()> {
        self.matcher().outcome()
    }

    async fn handle(&self, method: Method, request: Request) -> Result<Bytes> {
        let (waiter, mut reply) = oneshot::channel();
        let call = Call::new(method, &request);
        let arrival = self.matcher().arrive(request.rank, call, request.buffer, waiter);
        if let Err(error) = &arrival {
            (self.on_error)(error);
        }
        let (id, ended) = arrival?;
        let _on_hang_up = OnHangUp(self, id);
        self.answer(ended);
        let reply = match timeout(self.timeout, &mut reply).await {
            Ok(reply) => reply,
            Err(_) => {
                let ended = self.matcher().expire(id, self.timeout);
                self.answer(ended);
                reply.await
            }
        };
        reply.unwrap_or_else(|_| Err(Error::new(ErrorKind::Aborted, format!("the server dropped {call}"))))
    }

    /// Does a round's arithmetic, outside the lock, and gives every waiter the same bytes.
    fn answer(&self, ended: Option<Ended<ReplySender>>) {
        let Some(Ended { waiters, outcome }) = ended else { return };
        let result = outcome.and_then(|(call, buffers)| {
            let result = call.result(buffers);
            if let Err(error) = &result {
                self.matcher().fail(error.clone());
            }
            result
        });
        if let Err(error) = &result {
            (self.on_error)(error);
        }
        for waiter in waiters {
            let _ = waiter.send(result.clone());
        }
    }

    fn matcher(&self) -> MutexGuard<'_, Matcher<ReplySender>> {
        lock(&self.matcher)
    }
}
