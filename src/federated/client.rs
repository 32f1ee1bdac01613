//! A site's client.

use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use tokio::time::timeout;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

use super::{
    Tls,
    call::Call,
    causes::{explain, is_tls_failure, root_cause},
    wire::{self, FRAME, MAX_BUFFER, MAX_MESSAGE, MAX_RANKS, Method, OPS, Reply, Request, TYPES, WINDOW},
};
use crate::{
    Element, Error, ErrorKind, Op, Result,
    net::{retry::Backoff, socket},
    reduce::{ElementType, Reducer, bytes_of, bytes_of_mut, type_of},
    text::{escape, seconds},
};

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientConfig {
    address: String,
    rank: usize,
    size: usize,
    tls: Option<Tls>,
    retry: Duration,
    timeout: Duration,
}

impl ClientConfig {
    /// Site `rank` of `size`, whose server is at `address`: `host:port` or `[IPv6]:port`.
    pub fn new(address: impl Into<String>, rank: usize, size: usize) -> Self {
        let (retry, timeout) = (Duration::from_secs(60), Duration::from_secs(3600));
        Self { address: address.into(), rank, size, tls: None, retry, timeout }
    }

    /// Uses mutual TLS. Without it the connection is plaintext.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// How long to keep trying a server that is not up yet (60 s).
    pub fn retry_for(self, retry: Duration) -> Self {
        Self { retry, ..self }
    }

    /// How long a call may take (3600 s). Keep it above the server's, whose error says who is missing.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Tries the server until it answers, or `retry` has passed.
    async fn dial(&self) -> Result<Channel> {
        let (endpoint, address) = (self.endpoint()?, escape(&self.address));
        let mut backoff = Backoff::new(self.retry, Duration::from_millis(100));
        let mut why = String::from("it does not answer");
        loop {
            match timeout(backoff.left(), endpoint.connect()).await {
                Ok(Ok(channel)) => return Ok(channel),
                Ok(Err(cause)) if is_tls_failure(&cause) => {
                    return Err(Error::config(format!("TLS with {address} failed: {}", root_cause(&cause))));
                }
                Ok(Err(cause)) => why = root_cause(&cause),
                // An earlier attempt's cause says more than that the time is up.
                Err(_) => {}
            }
            if !backoff.wait().await {
                let message =
                    format!("cannot reach the server at {address} within {}: {why}", seconds(self.retry));
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let (host, _) = socket::split_address(&self.address)?;
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{}", self.address.trim()))
            .map_err(|_| Error::config(format!("`{}` is not a host", escape(host))))?
            .tcp_keepalive(Some(Duration::from_secs(30)))
            .tcp_keepalive_interval(Some(Duration::from_secs(10)))
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_frame_size(FRAME);
        match &self.tls {
            Some(tls) => tls.secure(endpoint, host),
            None => Ok(endpoint),
        }
    }
}

/// One site's part in one run, through our server or XGBoost's. It needs a tokio runtime.
///
/// Every site must make the same calls in the same order. An argument that is refused before it is
/// sent changes nothing. Any other failure ends the run, as does dropping a call midway: later calls
/// fail too, and the sites connect again for a new run.
#[derive(Debug)]
pub struct Client {
    config: ClientConfig,
    grpc: Grpc<Channel>,
    /// The number of the next call, or why there can be none.
    next: Result<u64>,
}

impl Client {
    /// Connects, waiting for the server to come up but not for the other sites.
    pub async fn connect(config: ClientConfig) -> Result<Self> {
        let ClientConfig { rank, size, .. } = config;
        if rank >= size || size > MAX_RANKS {
            return Err(Error::config(format!(
                "cannot be rank {rank} of {size}: ranks count from 0, and there are at most {MAX_RANKS}"
            )));
        }
        let channel = config.dial().await?;
        Ok(Self { config, grpc: Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE), next: Ok(0) })
    }

    /// This site's number.
    pub fn rank(&self) -> usize {
        self.config.rank
    }

    /// The number of sites.
    pub fn size(&self) -> usize {
        self.config.size
    }

    /// Combines every site's `data`, in place. The protocol lacks `bf16`, [`Op::Prod`] and [`Op::Mean`].
    pub async fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        let element = match type_of::<T>() {
            ElementType::Usize if usize::BITS == 64 => ElementType::U64,
            ElementType::Usize => ElementType::U32,
            element => element,
        };
        let Some((type_or_root, code)) = wire::encode(&TYPES, element).zip(wire::encode(&OPS, op)) else {
            return Err(invalid(format!("the federated protocol has no {op:?} of {element}")));
        };
        Reducer::new(element, op, self.size()).map_err(invalid)?;
        let (request, bytes) = (Request { type_or_root, op: code, ..request_with(data)? }, size_of_val(data));
        let reply = self.call(Method::Allreduce, request, |got| got == bytes).await?;
        bytes_of_mut(data).copy_from_slice(&reply);
        Ok(())
    }

    /// Copies `root`'s `data` to every site. Only the root's length crosses the wire, so a site with
    /// another length is alone in getting [`ErrorKind::Mismatch`].
    pub async fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        if root >= self.size() {
            return Err(invalid(format!("the root is {root}, but the ranks are 0 to {}", self.size() - 1)));
        }
        let sent = if root == self.rank() { &*data } else { &[] };
        let (request, bytes) =
            (Request { type_or_root: root as i32, ..request_with(sent)? }, size_of_val(data));
        let reply = self.call(Method::Broadcast, request, |got| got == bytes).await?;
        bytes_of_mut(data).copy_from_slice(&reply);
        Ok(())
    }

    /// Joins the sites' `data`, all of one length, in rank order.
    pub async fn allgather<T: Element>(&mut self, data: &[T]) -> Result<Vec<T>> {
        let bytes = size_of_val(data).saturating_mul(self.size());
        Ok(elements(&self.call(Method::Allgather, request_with(data)?, |got| got == bytes).await?))
    }

    /// Joins the sites' `data`, of any lengths, in rank order. The reply does not say where the parts
    /// meet: [`allgather`](Self::allgather) the lengths if you need them.
    pub async fn allgatherv<T: Element>(&mut self, data: &[T]) -> Result<Vec<T>> {
        let fits = |got: usize| got.is_multiple_of(size_of::<T>());
        Ok(elements(&self.call(Method::AllgatherV, request_with(data)?, fits).await?))
    }

    async fn call(
        &mut self,
        method: Method,
        request: Request,
        fits: impl Fn(usize) -> bool,
    ) -> Result<Bytes> {
        let request = Request { sequence: self.next.clone()?, rank: self.rank() as i32, ..request };
        let call = Call::new(method, &request);
        self.next =
            Err(Error::new(ErrorKind::Cancelled, format!("{call} was dropped midway, which ends the run")));
        let exchange = async {
            self.grpc.ready().await.map_err(|cause| tonic::Status::from_error(cause.into()))?;
            let (path, codec) =
                (PathAndQuery::from_static(method.path()), ProstCodec::<Request, Reply>::default());
            self.grpc.unary(tonic::Request::new(request), path, codec).await
        };
        let failure = |kind, why: String| {
            Error::new(kind, format!("{call} through {} failed: {why}", escape(&self.config.address)))
        };
        let result = match timeout(self.config.timeout, exchange).await {
            Ok(Ok(reply)) => match reply.into_inner().buffer {
                buffer if fits(buffer.len()) => Ok(buffer),
                buffer => Err(failure(
                    ErrorKind::Mismatch,
                    format!(
                        "a reply of {} bytes does not fit; the sites differ in length or type, or there are not {}",
                        buffer.len(),
                        self.config.size
                    ),
                )),
            },
            Ok(Err(status)) => {
                Err(wire::error_in(&status).unwrap_or_else(|| failure(ErrorKind::Io, explain(&status))))
            }
            Err(_) => {
                Err(failure(ErrorKind::Timeout, format!("no reply within {}", seconds(self.config.timeout))))
            }
        };
        self.next = result.as_ref().map(|_| call.sequence + 1).map_err(Error::clone);
        result
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

fn request_with<T: Element>(data: &[T]) -> Result<Request> {
    match size_of_val(data) {
        ..=MAX_BUFFER => Ok(Request { buffer: Bytes::copy_from_slice(bytes_of(data)), ..Request::default() }),
        bytes => Err(invalid(format!("the buffer has {bytes} bytes, and the limit is {MAX_BUFFER}"))),
    }
}

fn elements<T: Element>(bytes: &[u8]) -> Vec<T> {
    let mut elements = vec![T::default(); bytes.len() / size_of::<T>()];
    bytes_of_mut(&mut elements).copy_from_slice(bytes);
    elements
}
