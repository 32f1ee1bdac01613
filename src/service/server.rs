//! Setting a server up, and its life from binding to stopping.

use std::{
    collections::HashMap,
    fmt, io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot, watch},
    time::sleep,
};

use super::{
    connection::{self, ServerState},
    handler::{Handler, HandlerError},
    message::{MAX_MESSAGE, MAX_NAME},
    state::{Calls, Workers},
};
use crate::{
    Config, Element, Error, ErrorKind, Result,
    config::Secret,
    net::{acceptor::Acceptor, handshake::Purpose, retry::Backoff, socket, spare::SpareDescriptor},
    sys::{self, Tasks, lock},
    telemetry::observer::{self, Answer, Question},
    text::{escape, seconds},
};

/// How long a client has for its handshake when descriptors have run out, so that a distant one is told too.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(2);

/// A server that is not running yet.
#[must_use]
pub struct Server {
    handlers: Vec<(String, Handler)>,
    config: Config,
    fan_in: Option<usize>,
    max_request: usize,
    retry: Duration,
}

/// A server that is ready. Dropping it ends it at once, with its calls.
#[derive(Debug)]
#[must_use = "dropping a server ends it"]
pub struct Running {
    address: SocketAddr,
    stopping: watch::Sender<bool>,
    task: Tasks<Result<()>>,
}

impl Server {
    /// A server with no handlers, which takes its secret and its time limits from the `RANKWISE_*` variables.
    pub fn new() -> Self {
        Self {
            handlers: Vec::new(),
            config: Config::new(),
            fan_in: None,
            max_request: 256 << 20,
            retry: Duration::from_secs(10),
        }
    }

    /// Answers calls of `name`, which has at most 255 bytes. Each call runs in a task of its own, which is
    /// dropped if the caller's deadline passes.
    pub fn handle<V, R, F>(
        self,
        name: impl Into<String>,
        handler: impl Fn(V) -> F + Send + Sync + 'static,
    ) -> Self
    where
        V: DeserializeOwned,
        R: Serialize,
        F: Future<Output = Result<R, HandlerError>> + Send + 'static,
    {
        let without_tensor = move |value, _: Vec<u8>| {
            let reply = handler(value);
            async { Ok((reply.await?, [0u8; 0])) }
        };
        self.with(name.into(), Handler::new(false, without_tensor))
    }

    /// Like [`handle`](Self::handle), with a tensor each way. The one in the reply can be shared, as an `Arc<[U]>` is.
    pub fn handle_tensor<V, T, R, U, B, F>(
        self,
        name: impl Into<String>,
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
        self.with(name.into(), Handler::new(true, handler))
    }

    fn with(mut self, name: String, handler: Handler) -> Self {
        self.handlers.push((name, handler));
        self
    }

    /// Stops the server once this many distinct [workers](super::ClientBuilder::worker) have said stop or hung up.
    pub fn fan_in(self, workers: usize) -> Self {
        Self { fan_in: Some(workers), ..self }
    }

    /// What clients must know (`RANKWISE_SECRET`). A server needs one to listen beyond loopback.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self { config: self.config.secret(secret), ..self }
    }

    /// Whether calls are encrypted (`RANKWISE_ENCRYPT`, off). A client that disagrees is refused.
    pub fn encrypt(self, encrypt: bool) -> Self {
        Self { config: self.config.encrypt(encrypt), ..self }
    }

    /// The most bytes in a request: 256 MiB unless set, and never more than 1 GiB.
    pub fn max_request(self, bytes: usize) -> Self {
        Self { max_request: bytes.min(MAX_MESSAGE), ..self }
    }

    /// How long to keep trying a port that is in use (10 s).
    pub fn retry_for(self, retry: Duration) -> Self {
        Self { retry, ..self }
    }

    /// Listens at `host:port`, where port 0 picks one, and returns when the server is ready.
    ///
    /// A host's own name often resolves to loopback alone; the server then listens on every interface.
    pub async fn bind(self, address: &str) -> Result<Running> {
        let config = self.config.checked()?;
        if let Some(warning) = config.secret.as_ref().and_then(Secret::warning) {
            tracing::warn!(target: "rankwise", "{warning}");
        }
        let mut handlers = HashMap::new();
        for (name, handler) in self.handlers {
            if name.len() > MAX_NAME || handlers.insert(Arc::from(&*name), handler).is_some() {
                return Err(Error::config(format!(
                    "the handler name `{}` is used twice, or has over {MAX_NAME} bytes",
                    escape(&name)
                )));
            }
        }
        let listener = listen(address, &config, self.retry).await?;
        let address = listener.local_addr().map_err(|cause| Error::io("listen", cause))?;
        let spare = SpareDescriptor::new().map_err(|cause| Error::io("listen", cause))?;
        let stopping = watch::Sender::new(false);
        let (workers, calls) = (watch::Sender::new(Workers::default()), Mutex::new(Calls::new()));
        let state = ServerState {
            handlers,
            config,
            max_request: self.max_request,
            workers,
            calls,
            stopping: stopping.clone(),
        };
        let task =
            Tasks::of(serve(listener, spare, observer::address(address), Arc::new(state), self.fan_in));
        Ok(Running { address, stopping, task })
    }
}

impl Default for Server {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&Vec::from_iter(self.handlers.iter().map(|(name, _)| name))).finish()
    }
}

impl Running {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Takes no more calls, whatever the workers have said. Those in flight finish.
    pub fn stop(&self) {
        self.stopping.send_replace(true);
    }

    /// Waits until the server has stopped and its calls have finished.
    ///
    /// # Errors
    ///
    /// `RankLost` names the workers that hung up without saying stop. `Timeout` means that the fan-in is not
    /// complete, and no worker has been connected for `RANKWISE_TIMEOUT`. It says so if descriptors had run out.
    pub async fn wait(mut self) -> Result<()> {
        let ended = self.task.join_next().await.and_then(Result::ok);
        ended.unwrap_or_else(|| Err(Error::new(ErrorKind::Cancelled, "the server's runtime has shut down")))
    }
}

async fn listen(endpoint: &str, config: &Config, retry: Duration) -> Result<TcpListener> {
    let (host, port) = socket::split_address(endpoint)?;
    let failed = |cause| Error::io(&format!("listen on {}", escape(endpoint)), cause);
    let ip = match socket::spelled_loopback(host) {
        Some(ip) => ip,
        None if config.secret.is_none() => {
            return Err(Error::config(
                "a server that listens beyond loopback needs a secret: set RANKWISE_SECRET",
            ));
        }
        None => {
            let mut addrs = tokio::net::lookup_host((host, port)).await.map_err(failed)?;
            addrs.find(|addr| !addr.ip().is_loopback()).map_or(socket::ANYWHERE, |addr| addr.ip())
        }
    };
    let is_busy = |error: &Error| error.kind() == ErrorKind::Config;
    let attempt = |_| std::future::ready(socket::listen(ip, Some(port..=port)));
    match Backoff::new(retry, Duration::from_millis(50)).run(attempt, is_busy).await {
        Err(busy) if is_busy(&busy) => {
            Err(Error::config(format!("{busy}, and stayed so for {}", seconds(retry))))
        }
        listener => TcpListener::from_std(listener?).map_err(failed),
    }
}

async fn serve(
    listener: TcpListener,
    spare: SpareDescriptor,
    address: String,
    state: Arc<ServerState>,
    fan_in: Option<usize>,
) -> Result<()> {
    let mut acceptor = Acceptor::new(listener, state.config.secret.clone().unwrap_or_default())
        .encrypting_data(state.config.encrypt)
        .with_grace_in_shortage(HANDSHAKE_GRACE);
    let mut descriptors = Descriptors { spare, shortage: None };
    let (queries, mut questions) = mpsc::unbounded_channel();
    let mut observers = Tasks::of(observer::serve_locally(address.clone(), queries.clone()));
    let mut connections = Tasks::new();
    let mut end = std::pin::pin!(end(&state, fan_in));
    let answer = |(question, reply): (Question, oneshot::Sender<Answer>)| {
        let _ = reply.send(lock(&state.calls).answer(question, &address));
    };
    let outcome = loop {
        tokio::select! {
            outcome = &mut end => break outcome,
            accepted = acceptor.try_next() => match accepted {
                Ok((stream, Purpose::Service)) => match descriptors.take_for(&stream, &state.config) {
                    Ok(host_lost) => connections.spawn(connection::serve(stream, host_lost, state.clone())),
                    Err(cause) => connections.spawn(connection::refuse(stream, descriptors.ran_out(&cause, &address))),
                },
                Ok((stream, Purpose::Observer)) => observers.spawn(observer::serve(stream.into(), queries.clone())),
                Ok(_) => {}
                Err(cause) => {
                    descriptors.ran_out(&cause, &address);
                }
            },
            Some(question) = questions.recv() => answer(question),
            Some(_) = connections.join_next() => {}
            Some(_) = observers.join_next() => {}
        }
    };
    drop(acceptor);
    state.stopping.send_replace(true);
    while !connections.is_empty() {
        tokio::select! {
            _ = connections.join_next() => {}
            Some(question) = questions.recv() => answer(question),
        }
    }
    match (outcome, descriptors.shortage) {
        (Err(late), Some(shortage)) if late.kind() == ErrorKind::Timeout => Err(Error::new(
            ErrorKind::Timeout,
            format!("{late}; the server had run out of descriptors: {shortage}"),
        )),
        (outcome, _) => outcome,
    }
}

/// What a server does when descriptors run out.
struct Descriptors {
    spare: SpareDescriptor,
    /// The system's words, if they ever have.
    shortage: Option<String>,
}

impl Descriptors {
    /// Takes the second descriptor that a client needs, for [`socket::host_lost`], unless that leaves no spare one.
    fn take_for(
        &mut self,
        stream: &TcpStream,
        config: &Config,
    ) -> io::Result<impl Future<Output = io::Error> + use<>> {
        let host_lost = socket::host_lost(stream, config.dead_after)?;
        self.spare.restore()?;
        Ok(host_lost)
    }

    /// Makes room to accept one more client, and returns what to tell it.
    fn ran_out(&mut self, cause: &io::Error, address: &str) -> String {
        let why = self.shortage.insert(sys::explain(cause));
        if self.spare.release() {
            tracing::warn!(target: "rankwise", "the server at {address} has run out of descriptors, and refuses new clients: {why}");
        }
        format!("it has run out of descriptors: {why}")
    }
}

/// Waits until the server should stop.
async fn end(state: &ServerState, fan_in: Option<usize>) -> Result<()> {
    let (mut workers, mut stopping) = (state.workers.subscribe(), state.stopping.subscribe());
    loop {
        let (finished, any_running, outcome) = {
            let workers = workers.borrow_and_update();
            (workers.finished(), workers.any_running(), workers.outcome())
        };
        if fan_in.is_some_and(|fan_in| finished >= fan_in) {
            return outcome;
        }
        let timeout = state.config.timeout;
        tokio::select! {
            _ = workers.changed() => {}
            _ = async { stopping.wait_for(|stopping| *stopping).await.is_ok() } => return outcome,
            () = sleep(timeout), if fan_in.is_some() && !any_running => {
                let missing = fan_in.unwrap_or(0) - finished;
                return Err(Error::new(ErrorKind::Timeout, format!("{missing} of the workers did not connect within {}", seconds(timeout))));
            }
        }
    }
}
