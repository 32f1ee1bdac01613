//! The server's settings, threads and connections.

use std::net::{SocketAddr, ToSocketAddrs};
use std::{convert::Infallible, fmt, io, sync::Arc, thread, time::Duration};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::server::Connected;

use super::{
    Tls,
    service::{OnError, Service},
    stream::SiteStream,
    wire::{FRAME, MAX_RANKS, WINDOW, status_of},
};
use crate::{
    Error, ErrorKind, Result,
    net::{socket, spare::SpareDescriptor},
    sys,
    text::{escape, seconds},
};

/// How long a TLS handshake may take.
const HANDSHAKE: Duration = Duration::from_secs(30);
/// How long a server that is stopping lets its last replies drain.
const GRACE: Duration = Duration::from_secs(3);
/// How long a site for which there is no descriptor stays connected, to be told so when it calls.
const REFUSAL: Duration = Duration::from_secs(2);
/// About how soon keepalives find that a site's host has vanished.
const DEAD_AFTER: Duration = Duration::from_secs(120);

/// The settings of a [`Server`].
#[must_use]
pub struct ServerConfig {
    ranks: usize,
    listen: String,
    timeout: Duration,
    tls: Option<Tls>,
    allow_plaintext: bool,
    on_error: OnError,
}

impl ServerConfig {
    /// A server for `ranks` sites, at most 1,024, on loopback and a free port.
    pub fn new(ranks: usize) -> Self {
        Self {
            ranks,
            listen: "127.0.0.1:0".into(),
            timeout: Duration::from_secs(1800),
            tls: None,
            allow_plaintext: false,
            on_error: Box::new(|_| ()),
        }
    }

    /// Where to listen: `host:port` or `[IPv6]:port`. Port 0 picks a free one.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// How long a call waits for the other sites (1800 s).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Requires mutual TLS of every site.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Allows listening beyond loopback without TLS, where anyone can read the data and pose as a site.
    pub fn allow_plaintext(self, allow: bool) -> Self {
        Self { allow_plaintext: allow, ..self }
    }

    /// Calls `observer` for each failed collective, refused call and site that hangs up, and when descriptors
    /// run out. It runs on a thread of the server, and should return quickly.
    pub fn on_error(self, observer: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { on_error: Box::new(observer), ..self }
    }

    fn bind(&self) -> Result<std::net::TcpListener> {
        let (host, port) = socket::split_address(&self.listen)?;
        let found = match socket::spelled_loopback(host) {
            Some(ip) => Ok(ip),
            None => (host, port).to_socket_addrs().and_then(|mut found| {
                found.next().map(|address| address.ip()).ok_or(io::ErrorKind::NotFound.into())
            }),
        };
        let ip = found.map_err(|cause| Error::io(&format!("look up `{}`", escape(host)), cause))?;
        if !ip.to_canonical().is_loopback() && self.tls.is_none() && !self.allow_plaintext {
            return Err(Error::config(format!(
                "{ip} is beyond loopback, where anyone could read the data and pose as a site: \
                 set up TLS, or allow plaintext (--allow-plaintext)"
            )));
        }
        socket::listen(ip, Some(port..=port))
    }
}

impl fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ServerConfig");
        fields.field("ranks", &self.ranks).field("listen", &self.listen).finish_non_exhaustive()
    }
}

/// A running server for XGBoost's federated protocol.
///
/// It has threads of its own, and serves one run after another until it is stopped or dropped.
#[derive(Debug)]
#[must_use = "dropping a server stops it"]
pub struct Server {
    address: SocketAddr,
    stop: watch::Sender<()>,
    ending: watch::Receiver<Option<Result<()>>>,
}

impl Server {
    /// Starts a server. Sites can connect as soon as this returns. It needs no runtime.
    pub fn start(config: ServerConfig) -> Result<Self> {
        let ranks = config.ranks;
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::config(format!("a federated server has 1 to {MAX_RANKS} ranks, not {ranks}")));
        }
        if config.timeout.is_zero() {
            return Err(Error::config("a timeout of 0 would fail every call"));
        }
        let acceptor = config.tls.as_ref().map(Tls::acceptor).transpose()?;
        let listener = config.bind()?;
        let cannot_start = |cause: io::Error| Error::io("start the federated server", cause);
        let address = listener.local_addr().map_err(cannot_start)?;
        let spare = SpareDescriptor::new().map_err(cannot_start)?;
        let service = Arc::new(Service::new(ranks, config.timeout, config.on_error));
        let (stop, stopping) = watch::channel(());
        let (ended, ending) = watch::channel(None);
        let (started, start) = std::sync::mpsc::channel();

        // The runtime is built and dropped on this thread, since the caller's may be inside another runtime.
        let main = move || {
            let threads = thread::available_parallelism().map_or(1, usize::from).min(ranks);
            let runtime =
                tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
            let parts = runtime.and_then(|runtime| {
                runtime
                    .block_on(async { TcpListener::from_std(listener) })
                    .map(|listener| (runtime, listener))
            });
            let (runtime, listener) = match parts {
                Ok(parts) => parts,
                Err(cause) => {
                    let _ = started.send(Err(cause));
                    return;
                }
            };
            let _ = started.send(Ok(()));
            let result = match acceptor {
                Some(tls) => {
                    runtime.block_on(serve(&service, listener, spare, stopping, |stream| tls.accept(stream)))
                }
                None => runtime
                    .block_on(serve(&service, listener, spare, stopping, |stream| async { Ok(stream) })),
            };
            drop(runtime);
            ended.send_replace(Some(result.and(service.outcome())));
        };
        thread::Builder::new().name("rankwise-federated".into()).spawn(main).map_err(cannot_start)?;
        start.recv().map_err(io::Error::other).flatten().map_err(cannot_start)?;
        Ok(Self { address, stop, ending })
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Asks the server to stop. Calls that wait fail with [`ErrorKind::Aborted`], and replies on
    /// their way get 3 seconds to arrive.
    pub fn stop(&self) {
        self.stop.send_replace(());
    }

    /// Waits until the server has stopped and closed its port, for at most `timeout`. Cancel safe.
    ///
    /// # Errors
    ///
    /// What the sites got, if the latest run failed. [`ErrorKind::Io`] if the server is still running, so
    /// that [`ErrorKind::Timeout`] always means a missing site.
    pub async fn wait(&self, timeout: Duration) -> Result<()> {
        let mut ending = self.ending.clone();
        let problem = match tokio::time::timeout(timeout, ending.wait_for(Option::is_some)).await {
            Ok(Ok(result)) => return result.clone().unwrap_or(Ok(())),
            Ok(Err(_)) => "panicked".into(),
            Err(_) => format!("is still running after {}", seconds(timeout)),
        };
        Err(Error::new(ErrorKind::Io, format!("the federated server at {} {problem}", self.address)))
    }
}

/// Serves the connections that `open` lets in, until `stopping` changes or its sender is dropped.
async fn serve<S, F>(
    service: &Arc<Service>,
    listener: TcpListener,
    mut spare: SpareDescriptor,
    mut stopping: watch::Receiver<()>,
    open: impl Fn(TcpStream) -> F,
) -> Result<()>
where
    S: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
    F: Future<Output = io::Result<S>> + Send + 'static,
{
    let (opened, incoming) = mpsc::unbounded_channel();
    let (drain, draining) = tokio::sync::oneshot::channel::<()>();
    let accept = async {
        loop {
            let accepted = tokio::select! {
                _ = stopping.changed() => break,
                accepted = listener.accept() => accepted,
            };
            let stream = match accepted {
                Ok((stream, _)) => stream,
                Err(cause) if sys::is_out_of_descriptors(&cause) && spare.release() => {
                    service.report(&out_of_descriptors(&cause));
                    continue;
                }
                Err(_) => {
                    // Trying again at once would spin.
                    sleep(Duration::from_millis(50)).await;
                    continue;
                }
            };
            let room = spare.restore();
            if stream.set_nodelay(true).and(socket::tune(&stream, Some(DEAD_AFTER), None)).is_ok() {
                let (handshake, opened) = (timeout(HANDSHAKE, open(stream)), opened.clone());
                tokio::spawn(async move {
                    let Ok(Ok(stream)) = handshake.await else { return };
                    match room {
                        Ok(()) => _ = opened.send(io::Result::Ok(SiteStream::new(stream))),
                        Err(cause) => refuse(stream, out_of_descriptors(&cause)).await,
                    }
                });
            }
        }
        drop(listener);
        service.close();
        drop(drain);
        sleep(GRACE).await;
    };
    let service = service.clone();
    let handler = tower::service_fn(move |request| {
        let response = service.clone().serve(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let grpc = tonic::transport::Server::builder()
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_frame_size(FRAME)
        .serve_with_incoming_shutdown(handler, UnboundedReceiverStream::new(incoming), async {
            let _ = draining.await;
        });
    tokio::select! {
        () = accept => Ok(()),
        result = grpc => result.map_err(|cause| Error::io("serve gRPC", io::Error::other(cause))),
    }
}

fn out_of_descriptors(cause: &io::Error) -> Error {
    let message =
        format!("the server has run out of descriptors, and refuses new sites: {}", sys::explain(cause));
    Error::new(ErrorKind::Io, message)
}

/// Answers a connection's calls with `error`, and soon closes it.
async fn refuse(stream: impl AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static, error: Error) {
    let handler = tower::service_fn(move |_| {
        std::future::ready(Ok::<_, Infallible>(status_of(&error).into_http::<tonic::body::Body>()))
    });
    // With no grace period, a site that does not answer would keep the connection open.
    let server = tonic::transport::Server::builder()
        .max_connection_age(REFUSAL)
        .max_connection_age_grace(Duration::ZERO);
    let _ = server.serve_with_incoming(handler, tokio_stream::once(io::Result::Ok(stream))).await;
}
