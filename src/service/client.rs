//! Calling a server.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::oneshot,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    handler::Failure,
    message::{
        self, CALL, FAILURE, HELLO, Head, MAX_MESSAGE, MAX_NAME, Message, Reader, STOP, Shape, Tensor,
        Writer, into_vec,
    },
};
use crate::{
    Config, Element, Error, ErrorKind, Result,
    net::{
        codec,
        handshake::{Purpose, Refusal},
        socket,
    },
    reduce::{bytes_of, type_of},
    sys::lock,
    text::{escape, seconds},
};

/// A connection to a [`Server`](super::Server). Clones share it, and any number of calls can run at once.
///
/// A call that fails or passes its deadline harms no other. One that is dropped runs on at the server until its deadline.
#[derive(Clone)]
pub struct Client {
    line: Arc<Line>,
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

struct Line {
    address: String,
    is_worker: bool,
    max_request: usize,
    writer: tokio::sync::Mutex<Writer>,
    book: Arc<Mutex<Book>>,
    _reader: JoinSet<()>,
}

type Arrival = (Head, Option<Box<dyn Tensor>>);

/// The calls that wait for a reply.
#[derive(Default)]
struct Book {
    last: u64,
    waiting: HashMap<u64, (Shape, oneshot::Sender<Arrival>)>,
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

    /// How long to keep trying a server that is not there yet (60 s).
    pub fn retry_for(self, retry: Duration) -> Self {
        Self { retry, ..self }
    }

    /// Connects to `host:port`.
    pub async fn connect(self, address: &str) -> Result<Client> {
        let config = self.config.checked()?;
        if self.worker.as_ref().is_some_and(|name| !(1..=MAX_NAME).contains(&name.len())) {
            return Err(Error::config(format!("a worker's name has 1 to {MAX_NAME} bytes")));
        }
        let hosts = [socket::split_address(address).map(|(host, port)| (host.to_owned(), port))?];
        let (address, secret) = (escape(address), config.secret.unwrap_or_default());
        let attempt = || async {
            let stream = socket::dial_any(&hosts, &secret, Purpose::Service).await?;
            socket::tune(&stream, config.dead_after, None)?;
            let silence = socket::silence(&stream, config.dead_after)?;
            let (mut reader, mut writer) = message::split(stream);
            writer
                .write(Message { name: self.worker.as_deref().unwrap_or(""), ..Message::empty(HELLO, 0) })
                .await?;
            Ok((Head::read(&mut reader, 0).await?.word, reader, writer, silence))
        };
        let began = tokio::time::Instant::now();
        let (limit, reader, writer, silence) = loop {
            let cause = match timeout(
                self.retry.saturating_sub(began.elapsed()).max(Duration::from_secs(5)),
                attempt(),
            )
            .await
            {
                Ok(Ok(connected)) => break connected,
                Ok(Err(Refusal::Io(cause))) => cause.to_string(),
                Ok(Err(refusal)) => {
                    return Err(Error::config(format!("cannot use the server at {address}: {refusal}")));
                }
                Err(_) => "no answer".into(),
            };
            if began.elapsed() >= self.retry {
                return Err(Error::new(
                    ErrorKind::Timeout,
                    format!("no server came up at {address} within {}: {cause}", seconds(self.retry)),
                ));
            }
            sleep((began.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(250))).await;
        };
        let (book, max_request) = (Arc::<Mutex<Book>>::default(), limit.min(MAX_MESSAGE as u64) as usize);
        let _reader = JoinSet::from_iter([read_replies(reader, silence, book.clone())]);
        let line = Line {
            address,
            is_worker: self.worker.is_some(),
            max_request,
            writer: writer.into(),
            book,
            _reader,
        };
        Ok(Client { line: Arc::new(line), deadline: config.timeout })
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
        Self { line: self.line.clone(), deadline }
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
            let misfit = || format!("the reply has a tensor of {}, not of {}", head.element, type_of::<U>());
            let decoded = tensor
                .ok_or_else(misfit)
                .and_then(|tensor| Ok((codec::decode_value(&head.value)?, into_vec(tensor))));
            decoded.map_err(|why| (ErrorKind::Mismatch, why))
        });
        reply.map_err(|failure| self.error(name, failure))
    }

    /// Tells the server that this worker is done. Calls that have reached the server still finish.
    pub async fn stop(self) -> Result<()> {
        let outcome = match self.line.is_worker {
            true => self.exchange(Message::empty(STOP, 0), Shape::of::<u8>()).await.map(drop),
            false => Err((
                ErrorKind::InvalidArgument,
                "only a worker can say stop; name it with ClientBuilder::worker".into(),
            )),
        };
        outcome.map_err(|failure| self.error("stop", failure))
    }

    async fn exchange(&self, mut request: Message<'_>, shape: Shape) -> Result<Arrival, Failure> {
        /// Takes a call out of the book, however it ends.
        struct Entry<'a>(&'a Mutex<Book>, u64);

        impl Drop for Entry<'_> {
            fn drop(&mut self) {
                lock(self.0).waiting.remove(&self.1);
            }
        }

        let Line { max_request, writer, book, .. } = &*self.line;
        if request.name.len() > MAX_NAME {
            return Err((ErrorKind::InvalidArgument, format!("a name has at most {MAX_NAME} bytes")));
        }
        if request.size() > *max_request {
            let why =
                format!("the request has {} bytes, over the server's limit of {max_request}", request.size());
            return Err((ErrorKind::InvalidArgument, why));
        }
        let (sender, reply) = oneshot::channel();
        let entry = {
            let mut open = lock(book);
            open.last += 1;
            request.call = open.last;
            if open.closed.is_none() {
                open.waiting.insert(request.call, (shape, sender));
            } else {
                drop(sender);
            }
            Entry(book, request.call)
        };
        request.word = self.deadline.as_micros().try_into().unwrap_or(u64::MAX);
        let conversation = async {
            writer.lock().await.write(request).await.map_err(|cause| cause.to_string())?;
            reply.await.map_err(|_| lock(entry.0).closed.clone().unwrap_or_default())
        };
        match timeout(self.deadline, conversation).await {
            Err(_) => Err((ErrorKind::Timeout, format!("no reply came within {}", seconds(self.deadline)))),
            Ok(Err(cause)) => {
                Err((ErrorKind::RankLost, format!("the server has stopped or is lost: {cause}")))
            }
            Ok(Ok((head, _))) if head.kind == FAILURE => {
                Err(codec::decode(&head.value)
                    .unwrap_or_else(|cause| (ErrorKind::Handler, cause.to_string())))
            }
            Ok(Ok(arrival)) => Ok(arrival),
        }
    }

    fn error(&self, name: &str, (kind, why): Failure) -> Error {
        Error::new(kind, format!("`{}` at {} failed: {}", escape(name), self.line.address, escape(&why)))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.line.address).finish()
    }
}

async fn read_replies(
    mut reader: Reader,
    silence: impl Future<Output = std::io::Error>,
    book: Arc<Mutex<Book>>,
) {
    let mut silence = std::pin::pin!(silence);
    let cause = loop {
        let arrival = async {
            let head = Head::read(&mut reader, MAX_MESSAGE).await?;
            let shape = lock(&book).waiting.get(&head.call).map(|(shape, _)| *shape);
            head.tensor(&mut reader, shape).await.map(|tensor| (head, tensor))
        };
        let arrival = tokio::select! {
            biased;
            arrival = arrival => arrival,
            cause = &mut silence => Err(cause),
        };
        match arrival {
            Ok(arrival) => {
                let caller = lock(&book).waiting.remove(&arrival.0.call);
                caller.map(|(_, caller)| caller.send(arrival));
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::UnexpectedEof => break "it hung up".into(),
            Err(cause) => break cause.to_string(),
        }
    };
    let mut book = lock(&book);
    book.closed = Some(cause);
    book.waiting.clear();
}
