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
    stream::NextCaller,
    transfer::{Caller, Download, Upload},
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
        self.0.apply(|matcher| matcher.leave(self.1));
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
        let NextCaller(next_caller) = request.extensions().get().cloned().unwrap_or_default();
        let (service, expected) = (self.clone(), *lock(&next_caller));
        let on_cut = move |caller: Option<Caller>| {
            if let Some(Caller { sequence, rank }) = caller.or(expected) {
                service.apply(|matcher| matcher.cut_upload(rank, sequence));
            }
        };
        let request = request.map(|body| Upload::new(body, on_cut));
        let handler = tower::service_fn(|request: tonic::Request<Request>| async {
            let request = request.into_inner();
            let rank = request.rank;
            let ((id, call), buffer) =
                self.handle(method, request).await.map_err(|error| status_of(&error))?;
            *lock(&next_caller) = Some(Caller { sequence: call.sequence + 1, rank });
            let mut response = tonic::Response::new(Reply { buffer });
            response.extensions_mut().insert((id, call));
            Ok(response)
        });
        let codec = ProstCodec::<Reply, Request>::default();
        let response = Grpc::new(codec).max_decoding_message_size(MAX_MESSAGE).unary(handler, request).await;
        let Some(&(id, call)) = response.extensions().get::<(CallId, Call)>() else { return response };
        let on_cut = move || self.apply(|matcher| matcher.cut_download(id, call));
        response.map(|body| Body::new(Download::new(body, on_cut)))
    }

    /// Tells the server's user of an error.
    pub fn report(&self, error: &Error) {
        (self.on_error)(error);
    }

    /// Fails the calls that wait and all later ones.
    pub fn close(&self) {
        self.apply(Matcher::close);
    }

    pub fn outcome(&self) -> Result<()> {
        self.matcher().outcome()
    }

    async fn handle(&self, method: Method, request: Request) -> Result<((CallId, Call), Bytes)> {
        let (waiter, mut reply) = oneshot::channel();
        let call = Call::new(method, &request);
        let arrival = self.matcher().arrive(request.rank, call, request.buffer, waiter);
        if let Err(error) = &arrival {
            self.report(error);
        }
        let (id, ended) = arrival?;
        let _on_hang_up = OnHangUp(self, id);
        self.answer(ended);
        let reply = match timeout(self.timeout, &mut reply).await {
            Ok(reply) => reply,
            Err(_) => {
                self.apply(|matcher| matcher.expire(id, self.timeout));
                reply.await
            }
        };
        let dropped = |_| Error::new(ErrorKind::Aborted, format!("the server dropped {call}"));
        Ok(((id, call), reply.map_err(dropped)??))
    }

    /// Gives the matcher an event, and answers the round if that ends it.
    fn apply(&self, event: impl FnOnce(&mut Matcher<ReplySender>) -> Option<Ended<ReplySender>>) {
        let ended = event(&mut self.matcher());
        self.answer(ended);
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
            self.report(error);
        }
        for waiter in waiters {
            let _ = waiter.send(result.clone());
        }
    }

    fn matcher(&self) -> MutexGuard<'_, Matcher<ReplySender>> {
        lock(&self.matcher)
    }
}
