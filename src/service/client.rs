//! Calling a server.

use std::{
    collections::HashMap,
    fmt, io,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::oneshot, time::timeout};

use super::{
    handler::Failure,
    message::{
        Body, CALL, FAILURE, HELLO, Head, MAX_MESSAGE, MAX_NAME, Message, STOP, Shape, Skipped, into_vec,
    },
};
use crate::{
    Config, Element, Error, ErrorKind, Result,
    net::{
        Connection, codec,
        connection::{Reader, Writer},
        handshake::{Purpose, Refusal},
        record::Damage,
        retry::{Backoff, within},
        socket,
    },
    reduce::{bytes_of, type_of},
    sys::{self, Tasks, lock},
    text::{escape, seconds},
};

/// The most bytes in a server's reason for turning a client away.
const MAX_REFUSAL: usize = 16 << 10;

/// A connection to a [`Server`](super::Server). Clones share it, and any number of calls can run at once.
///
/// A call that fails or passes its deadline harms no other. One that is dropped runs on at the server until its deadline.
#[derive(Clone)]
pub struct Client {
    state: Arc<ClientState>,
    deadline: Duration,
}

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    config: Config,
    worker: Option<String>,
    retry: Duration,
}

/// What the clones of a client share.
struct ClientState {
    address: String,
    is_worker: bool,
    max_request: usize,
    writer: tokio::sync::Mutex<Writer>,
    outstanding: Arc<Mutex<Outstanding>>,
    _reader: Tasks,
}

type Response = (Head, Body);

/// The calls that wait for a reply.
#[derive(Default)]
struct Outstanding {
    last: u64,
    waiting: HashMap<u64, (Shape, oneshot::Sender<Response>)>,
    /// Why no more replies will come.
    closed: Option<String>,
}

impl ClientBuilder {
    /// Makes the client count towards the server's [fan-in](super::Server::fan_in), under a name of 1 to 255 bytes.
    /// Clients with one name are one worker.
    pub fn worker(self, name: impl Into<String>) -> Self {
        Self { worker: Some(name.into()), ..self }
    }

    /// The server's secret (`RANKWISE_SECRET`).
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self { config: self.config.secret(secret), ..self }
    }

    /// Whether calls are encrypted (`RANKWISE_ENCRYPT`, off). The server must agree.
    pub fn encrypt(self, encrypt: bool) -> Self {
        Self { config: self.config.encrypt(encrypt), ..self }
    }

    /// How long to keep trying a server that is not there yet, or has no descriptor for this client (60 s).
    pub fn retry_for(self, retry: Duration) -> Self {
        Self { retry, ..self }
    }

    /// Connects to `host:port`.
    pub async fn connect(self, address: &str) -> Result<Client> {
        let config = self.config.clone().checked()?;
        if self.worker.as_ref().is_some_and(|name| !(1..=MAX_NAME).contains(&name.len())) {
            return Err(Error::config(format!("a worker's name has 1 to {MAX_NAME} bytes")));
        }
        let hosts = [socket::split_address(address).map(|(host, port)| (host.to_owned(), port))?];
        let (address, secret) = (escape(address), config.secret.unwrap_or_default());
        // Why the server last turned this client away, which says more than a later attempt that it drops.
        let refused = Mutex::new(None);
        let greet = || async {
            let stream = socket::dial_any_with(&hosts, &secret, Purpose::Service, config.encrypt).await?;
            socket::tune(&*stream, config.dead_after, None)?;
            let host_lost = socket::host_lost(&stream, config.dead_after)?;
            let Connection { mut reader, writer } = stream.into();
            let (writer, name) = (writer.into(), self.worker.as_deref().unwrap_or(""));
            Message { name, ..Message::empty(HELLO, 0) }.write(&writer).await?;
            let answer = Head::read(&mut reader, MAX_REFUSAL).await?;
            if answer.kind == FAILURE {
                *lock(&refused) = Some(codec::decode::<Failure>(&answer.value)?);
                return Err(Refusal::Io(io::ErrorKind::ResourceBusy.into()));
            }
            Ok((answer.word, reader, writer, host_lost))
        };
        let attempt = |left: Duration| within(left.max(Duration::from_secs(5)), greet());
        let backoff = Backoff::new(self.retry, Duration::from_millis(250));
        let connected = backoff.run(attempt, |refusal| matches!(refusal, Refusal::Io(_))).await;
        let (limit, reader, writer, host_lost) =
            connected.map_err(|refusal| self.explain(&address, refusal, lock(&refused).take()))?;
        let (outstanding, max_request) =
            (Arc::<Mutex<Outstanding>>::default(), limit.min(MAX_MESSAGE as u64) as usize);
        let _reader = Tasks::of(read_replies(reader, host_lost, outstanding.clone()));
        let state = ClientState {
            address,
            is_worker: self.worker.is_some(),
            max_request,
            writer,
            outstanding,
            _reader,
        };
        Ok(Client { state: Arc::new(state), deadline: config.timeout })
    }

    /// The error for the `last` attempt to connect, given why the server `refused` any before it.
    fn explain(&self, address: &str, last: Refusal, refused: Option<Failure>) -> Error {
        let Refusal::Io(cause) = last else {
            return Error::config(format!("cannot use the server at {address}: {last}"));
        };
        let within = seconds(self.retry);
        match refused {
            _ if sys::is_out_of_descriptors(&cause) => Error::io(&format!("connect to {address}"), cause),
            Some((kind, why)) if cause.kind() != io::ErrorKind::ConnectionRefused => Error::new(
                kind,
                format!("the server at {address} did not take this client within {within}: {}", escape(&why)),
            ),
            _ => Error::new(
                ErrorKind::Timeout,
                format!("no server came up at {address} within {within}: {cause}"),
            ),
        }
    }
}

impl Client {
    /// Settings to change before connecting.
    pub fn builder() -> ClientBuilder {
        ClientBuilder { config: Config::new(), worker: None, retry: Duration::from_secs(60) }
    }

    /// Connects to `host:port` with the default settings.
    pub async fn connect(address: &str) -> Result<Self> {
        Self::builder().connect(address).await
    }

    /// A client on the same connection whose calls fail after `deadline`, in place of `RANKWISE_TIMEOUT`.
    #[must_use]
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { state: self.state.clone(), deadline }
    }

    /// Calls the handler of `name`. [`World::broadcast_value`](crate::World::broadcast_value) says which types can travel.
    pub async fn call<V: Serialize + ?Sized, R: DeserializeOwned>(&self, name: &str, value: &V) -> Result<R> {
        match self.call_tensor::<V, u8, R, u8>(name, value, &[]).await? {
            (reply, tensor) if tensor.is_empty() => Ok(reply),
            _ => {
                Err(self.error(name, (ErrorKind::Mismatch, "the reply has a tensor; use call_tensor".into())))
            }
        }
    }

    /// Like [`call`](Self::call), with a tensor each way. Either may be empty.
    pub async fn call_tensor<V, T, R, U>(&self, name: &str, value: &V, tensor: &[T]) -> Result<(R, Vec<U>)>
    where
        V: Serialize + ?Sized,
        T: Element,
        R: DeserializeOwned,
        U: Element,
    {
        let value =
            codec::encode_value(&value).map_err(|why| self.error(name, (ErrorKind::InvalidArgument, why)))?;
        let request = Message {
            name,
            value: &value,
            element: type_of::<T>(),
            tensor: bytes_of(tensor),
            ..Message::empty(CALL, 0)
        };
        let reply = self.exchange(request, Shape::of::<U>()).await.and_then(|(head, tensor)| {
            let tensor = tensor.map_err(|skipped| match skipped {
                Skipped::NoMemory => (ErrorKind::Io, "there is no memory for the reply".into()),
                Skipped::WrongType => (
                    ErrorKind::Mismatch,
                    format!("the reply has a tensor of {}, not of {}", head.element, type_of::<U>()),
                ),
            })?;
            Ok((
                codec::decode_value(&head.value).map_err(|why| (ErrorKind::Mismatch, why))?,
                into_vec(tensor),
            ))
        });
        reply.map_err(|failure| self.error(name, failure))
    }

    /// Tells the server that this worker is done. Calls that have reached the server still finish.
    pub async fn stop(self) -> Result<()> {
        let outcome = match self.state.is_worker {
            true => self.exchange(Message::empty(STOP, 0), Shape::of::<u8>()).await.map(drop),
            false => Err((
                ErrorKind::InvalidArgument,
                "only a worker can say stop; name it with ClientBuilder::worker".into(),
            )),
        };
        outcome.map_err(|failure| self.error("stop", failure))
    }

    async fn exchange(&self, mut request: Message<'_>, shape: Shape) -> Result<Response, Failure> {
        /// Forgets a call, however it ends.
        struct Entry<'a>(&'a Mutex<Outstanding>, u64);

        impl Drop for Entry<'_> {
            fn drop(&mut self) {
                lock(self.0).waiting.remove(&self.1);
            }
        }

        let ClientState { max_request, writer, outstanding, .. } = &*self.state;
        if request.name.len() > MAX_NAME {
            return Err((ErrorKind::InvalidArgument, format!("a name has at most {MAX_NAME} bytes")));
        }
        if request.size() > *max_request {
            let why =
                format!("the request has {} bytes, over the server's limit of {max_request}", request.size());
            return Err((ErrorKind::InvalidArgument, why));
        }
        let (sender, mut reply) = oneshot::channel();
        let entry = {
            let mut open = lock(outstanding);
            open.last += 1;
            request.call = open.last;
            if open.closed.is_none() {
                open.waiting.insert(request.call, (shape, sender));
            } else {
                drop(sender);
            }
            Entry(outstanding, request.call)
        };
        request.word = self.deadline.as_micros().try_into().unwrap_or(u64::MAX);
        let round_trip = async {
            // A write to a lost host can wait for many minutes, and the reader finds out sooner.
            let reply = tokio::select! {
                biased;
                written = request.write(writer) => {
                    written.map_err(|cause| cause.to_string())?;
                    reply.await
                }
                closed = &mut reply => closed,
            };
            reply.map_err(|_| lock(entry.0).closed.clone().unwrap_or_default())
        };
        match timeout(self.deadline, round_trip).await {
            Err(_) => Err((ErrorKind::Timeout, format!("no reply came within {}", seconds(self.deadline)))),
            Ok(Err(cause)) => {
                Err((ErrorKind::RankLost, format!("the server has stopped or is lost: {cause}")))
            }
            Ok(Ok((head, _))) if head.kind == FAILURE => {
                Err(codec::decode(&head.value)
                    .unwrap_or_else(|cause| (ErrorKind::Handler, cause.to_string())))
            }
            Ok(Ok(response)) => Ok(response),
        }
    }

    fn error(&self, name: &str, (kind, why): Failure) -> Error {
        Error::new(kind, format!("`{}` at {} failed: {}", escape(name), self.state.address, escape(&why)))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.state.address).finish()
    }
}

async fn read_replies(
    mut reader: Reader,
    host_lost: impl Future<Output = io::Error>,
    outstanding: Arc<Mutex<Outstanding>>,
) {
    let mut host_lost = std::pin::pin!(host_lost);
    let cause = loop {
        let response = async {
            let head = Head::read(&mut reader, MAX_MESSAGE).await?;
            let shape = lock(&outstanding).waiting.get(&head.call).map(|(shape, _)| *shape);
            head.tensor(&mut reader, shape).await.map(|tensor| (head, tensor))
        };
        let response = tokio::select! {
            biased;
            response = response => response,
            cause = &mut host_lost => Err(cause),
        };
        match response {
            Ok(response) => {
                if let Some((_, caller)) = lock(&outstanding).waiting.remove(&response.0.call) {
                    let _ = caller.send(response);
                }
            }
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof && Damage::of(&cause).is_none() => {
                break "it hung up".into();
            }
            Err(cause) => break cause.to_string(),
        }
    };
    let mut outstanding = lock(&outstanding);
    outstanding.closed = Some(cause);
    outstanding.waiting.clear();
}
