//! A server's side of one connection.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    net::TcpStream,
    sync::{Semaphore, watch},
    time::timeout,
};

use super::{
    handler::{Failure, Handler, Reply},
    message::{Body, CALL, FAILURE, HELLO, Head, MAX_MESSAGE, MAX_NAME, Message, REPLY, STOP, Skipped},
    state::{Calls, Workers},
};
use crate::{
    Config, ErrorKind,
    net::{
        Connection, codec,
        connection::{Reader, Writer},
        socket,
    },
    ordered::sort,
    sys::{Tasks, lock},
    text,
};

/// A connection has at most this many calls in flight, and they hold at most about twice the largest request.
/// Further calls wait in its socket.
const IN_FLIGHT: usize = 1024;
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
}

pub(super) async fn serve(stream: TcpStream, server: Arc<ServerState>) -> io::Result<()> {
    socket::tune(&stream, server.config.dead_after, None)?;
    let host_lost = socket::host_lost(&stream, server.config.dead_after)?;
    let ip = stream.peer_addr()?.ip().to_canonical().to_string();
    let Connection { mut reader, writer } = stream.into();
    let mut stopping = server.stopping.subscribe();
    let mut stopped = std::pin::pin!(async move { stopping.wait_for(|stopping| *stopping).await.is_ok() });
    let hello = tokio::select! {
        hello = Head::read(&mut reader, MAX_NAME) => hello?,
        _ = &mut stopped => return Ok(()),
    };
    if hello.kind != HELLO || hello.len > 0 {
        return Ok(());
    }
    let peer = Arc::new(Peer { server, writer: writer.into(), worker: hello.name });
    peer.update(|workers, name| workers.connected(name, ip));
    let mut calls = Tasks::new();
    let hung_up = tokio::select! {
        _ = peer.listen(&mut reader, &mut calls) => true,
        _ = host_lost => true,
        _ = stopped => false,
    };
    if hung_up {
        peer.update(|workers, name| {
            if workers.disconnected(name) {
                // Its calls may be waiting for something that it will never do.
                calls.abort_all();
                tracing::warn!(target: "rankwise", "worker `{}` hung up without saying stop", text::escape(name));
            }
        });
    }
    while calls.join_next().await.is_some() {}
    peer.writer.lock().await.close().await;
    // Closing a socket that has unread bytes would discard replies on their way.
    let _ = timeout(DRAIN, tokio::io::copy(&mut reader, &mut tokio::io::sink())).await;
    Ok(())
}

impl Peer {
    fn update(&self, change: impl FnOnce(&mut Workers, &str)) {
        if !self.worker.is_empty() {
            self.server.workers.send_modify(|workers| change(workers, &self.worker));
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
            let permit = room.clone().acquire_many_owned(share.min(IN_FLIGHT) as u32).await;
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
                    handler.run(&head.value, tensor).await.and_then(within_limit)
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
            // A failed write shows as the end of the requests.
            let _ = message.write(&self.writer).await;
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
