//! A server's side of one connection.

use std::{
    collections::HashMap,
    io,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{sleep, timeout},
};

use super::{
    handler::{Failure, Handler, Reply},
    message::{
        Body, CALL, FAILURE, HELLO, Head, MAX_MESSAGE, MAX_NAME, Message, PROBE, REPLY, STOP, Skipped,
    },
    state::{Calls, Workers},
    unsent::UnsentReplies,
};
use crate::{
    Config, ErrorKind,
    net::{
        Connection, codec,
        connection::{Reader, Writer},
        handshake::Established,
        record::Damage,
        socket,
    },
    ordered::sort,
    sys::{Tasks, lock},
    text,
};

/// A connection has at most this many calls in flight, whose requests hold at most about twice the largest one.
/// Further calls wait in its socket.
const IN_FLIGHT: usize = 1024;
/// A connection's unsent replies may hold as much as the largest request, and at least this much.
const MIN_UNSENT: usize = 1 << 20;
/// How often a server that is not reading a connection checks that the client is still there.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// How long a stopping server lets a client read its last replies.
const DRAIN: Duration = Duration::from_secs(1);

/// What a server's connections have in common.
pub(super) struct ServerState {
    pub handlers: HashMap<Arc<str>, Handler>,
    pub config: Config,
    pub max_request: usize,
    pub workers: watch::Sender<Workers>,
    pub calls: Mutex<Calls>,
    pub stopping: watch::Sender<bool>,
}

/// One connected client.
struct Peer {
    server: Arc<ServerState>,
    writer: tokio::sync::Mutex<Writer>,
    /// The worker's name, or empty.
    worker: String,
    unsent: UnsentReplies,
    /// Whether the client has hung up, or can no longer be written to.
    gone: watch::Sender<bool>,
}

/// Serves a client until it or the server has finished. `host_lost` is the stream's [`socket::host_lost`].
pub(super) async fn serve(
    stream: Established<TcpStream>,
    host_lost: impl Future<Output = io::Error>,
    server: Arc<ServerState>,
) -> io::Result<()> {
    socket::tune(&*stream, server.config.dead_after, None)?;
    let ip = stream.peer_addr()?.ip().to_canonical().to_string();
    let Connection { mut reader, writer } = stream.into();
    let hello = tokio::select! {
        hello = Head::read(&mut reader, MAX_NAME) => hello?,
        () = is_set(&server.stopping) => return Ok(()),
    };
    if hello.kind != HELLO || hello.len > 0 {
        return Ok(());
    }
    let (unsent, gone) = (UnsentReplies::new(server.max_request.max(MIN_UNSENT)), watch::Sender::new(false));
    let peer = Arc::new(Peer { server, writer: writer.into(), worker: hello.name, unsent, gone });
    peer.update(|workers, name| workers.connected(name, ip.clone()));

    let (mut calls, mut host_lost) = (Tasks::new(), pin!(host_lost));
    let hung_up = tokio::select! {
        ended = peer.listen(&mut reader, &mut calls) => {
            if let Some(cause) = ended.err().as_ref().and_then(Damage::of) {
                tracing::warn!(target: "rankwise", "the connection from {ip} failed: {cause}");
                // This tells the client at once.
                peer.gone.send_replace(true);
                peer.writer.lock().await.close().await;
            }
            true
        }
        () = is_set(&peer.gone) => true,
        _ = &mut host_lost => true,
        () = is_set(&peer.server.stopping) => false,
    };
    if hung_up {
        peer.update(|workers, name| {
            if workers.disconnected(name) {
                tracing::warn!(target: "rankwise", "worker `{}` hung up without saying stop", text::escape(name));
            }
        });
    }
    let abandoned = async {
        // A client can still die while a stopping server finishes its calls.
        if !hung_up {
            tokio::select! {
                () = discard(&mut reader) => {}
                _ = host_lost => {}
            }
        }
        peer.gone.send_replace(true);
        peer.worker_lost().await;
    };
    tokio::select! {
        // Its calls may be waiting for something that it will never do.
        () = abandoned => calls.abort_all(),
        () = join_all(&mut calls) => {}
    }
    join_all(&mut calls).await;
    peer.writer.lock().await.close().await;
    // Closing a socket that has unread bytes would discard replies on their way.
    let _ = timeout(DRAIN, discard(&mut reader)).await;
    Ok(())
}

/// Tells a client why the server cannot take it.
pub(super) async fn refuse(stream: Established<TcpStream>, why: String) -> io::Result<()> {
    let Connection { mut reader, writer } = stream.into();
    // Closing with the hello unread would discard the answer.
    timeout(DRAIN, Head::read(&mut reader, MAX_NAME)).await??;
    Message { value: &describe((ErrorKind::Io, why)).value, ..Message::empty(FAILURE, 0) }
        .write(&writer.into())
        .await
}

async fn is_set(flag: &watch::Sender<bool>) {
    let _ = flag.subscribe().wait_for(|&set| set).await;
}

/// Reads until the connection ends.
async fn discard(reader: &mut Reader) {
    let _ = tokio::io::copy(reader, &mut tokio::io::sink()).await;
}

async fn join_all(calls: &mut Tasks) {
    while calls.join_next().await.is_some() {}
}

impl Peer {
    fn update(&self, change: impl FnOnce(&mut Workers, &str)) {
        if !self.worker.is_empty() {
            self.server.workers.send_modify(|workers| change(workers, &self.worker));
        }
    }

    /// Waits, after this connection has ended, until its worker is known never to say stop.
    async fn worker_lost(&self) {
        let mut workers = self.server.workers.subscribe();
        tokio::select! {
            _ = workers.wait_for(|workers| workers.is_lost(&self.worker)) => {}
            () = is_set(&self.server.stopping) => {}
        }
        if self.worker.is_empty() || workers.borrow().has_stopped(&self.worker) {
            std::future::pending().await
        }
    }

    /// Writes `message`, unless the client is gone.
    async fn send(&self, message: Message<'_>) {
        tokio::select! {
            biased;
            written = message.write(&self.writer) => {
                if written.is_err() {
                    self.gone.send_replace(true);
                }
            }
            () = is_set(&self.gone) => {}
        }
    }

    /// Waits for room for a call. Meanwhile the end of the stream lies behind calls that are not being read, and
    /// may not even have left the client's host, so only a write shows it.
    async fn admit(&self, room: &Arc<Semaphore>, share: usize) -> Option<OwnedSemaphorePermit> {
        let probe = async {
            loop {
                sleep(PROBE_INTERVAL).await;
                self.send(Message::empty(PROBE, 0)).await;
            }
        };
        tokio::select! {
            biased;
            permit = room.clone().acquire_many_owned(share.min(IN_FLIGHT) as u32) => permit.ok(),
            never = probe => never,
        }
    }

    /// Starts a task for each call, until the connection ends.
    async fn listen(self: &Arc<Self>, reader: &mut Reader, calls: &mut Tasks) -> io::Result<()> {
        let limit = self.server.max_request;
        Message { word: limit as u64, ..Message::empty(REPLY, 0) }.write(&self.writer).await?;
        let room = Arc::new(Semaphore::new(IN_FLIGHT));
        loop {
            let head = Head::read(reader, limit).await?;
            if head.kind == STOP && head.len == 0 {
                Message::empty(REPLY, head.call).write(&self.writer).await?;
                self.update(Workers::stopped);
                continue;
            }
            if head.kind != CALL {
                return Ok(());
            }
            let share = 1 + (head.value.len() + head.len) / (2 * limit / IN_FLIGHT + 1);
            let permit = self.admit(&room, share).await;
            let handler = self.server.handlers.get(&*head.name);
            let tensor = head
                .tensor(
                    reader,
                    handler
                        .filter(|handler| handler.takes_tensor || head.len == 0)
                        .map(|handler| handler.shape),
                )
                .await?;
            let peer = self.clone();
            calls.reap();
            calls.spawn(async move {
                peer.answer(head, tensor).await;
                drop(permit);
            });
        }
    }

    async fn answer(&self, head: Head, tensor: Body) {
        /// Ends a call's entry, even if its task is aborted.
        struct Entry<'a> {
            calls: &'a Mutex<Calls>,
            number: Option<u64>,
            bytes: usize,
        }

        impl Drop for Entry<'_> {
            fn drop(&mut self) {
                if let Some(number) = self.number {
                    lock(self.calls).end(number, self.bytes);
                }
            }
        }

        let named = self.server.handlers.get_key_value(&*head.name);
        let number = named.map(|(name, _)| lock(&self.server.calls).begin(name.clone()));
        let mut entry = Entry { calls: &self.server.calls, number, bytes: head.value.len() + head.len };
        let reply_in_time = async {
            let reply = match (named, tensor) {
                (Some((_, handler)), Ok(tensor)) => {
                    self.unsent.pace(handler.run(&head.value, tensor)).await.and_then(within_limit)
                }
                (Some(_), Err(Skipped::NoMemory)) => {
                    Err((ErrorKind::Io, "the server has no memory for the request".into()))
                }
                (Some((_, handler)), Err(Skipped::WrongType)) => {
                    let wanted = if handler.takes_tensor {
                        format!("a tensor of {}", handler.shape.element)
                    } else {
                        "no tensor".into()
                    };
                    Err((
                        ErrorKind::Mismatch,
                        format!("it takes {wanted}, and was sent one of {}", head.element),
                    ))
                }
                (None, _) => {
                    let mut names = Vec::from_iter(self.server.handlers.keys());
                    sort(&mut names);
                    Err((
                        ErrorKind::InvalidArgument,
                        format!("there is no such handler; the server has {}", text::list(names)),
                    ))
                }
            };
            let (kind, Reply { value, element, tensor }) =
                reply.map_or_else(|failure| (FAILURE, describe(failure)), |reply| (REPLY, reply));
            let message =
                Message { value: &value, element, tensor: tensor.bytes(), ..Message::empty(kind, head.call) };
            entry.bytes += message.size();
            let _unsent = self.unsent.add(message.size());
            self.send(message).await;
        };
        let _ = timeout(Duration::from_micros(head.word), reply_in_time).await;
    }
}

fn within_limit(reply: Reply) -> Result<Reply, Failure> {
    match reply.value.len() + reply.tensor.bytes().len() {
        ..=MAX_MESSAGE => Ok(reply),
        len => {
            Err((ErrorKind::Handler, format!("the reply has {len} bytes, over the limit of {MAX_MESSAGE}")))
        }
    }
}

fn describe((kind, why): Failure) -> Reply {
    let value = codec::encode_value(&(kind, text::escape(&why))).unwrap_or_default();
    Reply { value, element: crate::reduce::ElementType::U8, tensor: Box::new(()) }
}
