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
    task::JoinSet,
    time::timeout,
};

use super::{
    handler::{Failure, Handler, Reply},
    message::{
        self, CALL, FAILURE, HELLO, Head, MAX_MESSAGE, MAX_NAME, Message, REPLY, Reader, STOP, Tensor, Writer,
    },
    state::{Calls, Workers},
};
use crate::{
    Config, ErrorKind,
    net::{codec, socket},
    sys::lock,
    text,
};

/// A connection has at most this many calls in flight, and they hold at most about twice the largest request.
/// Further calls wait in its socket.
const IN_FLIGHT: usize = 1024;
/// How long a stopping server lets a client read its last replies.
const PARTING: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    pub handlers: HashMap<Arc<str>, Handler>,
    pub config: Config,
    pub max_request: usize,
    pub workers: watch::Sender<Workers>,
    pub calls: Mutex<Calls>,
    pub stopping: watch::Sender<bool>,
}

struct Connection {
    shared: Arc<Shared>,
    writer: tokio::sync::Mutex<Writer>,
    /// The worker's name, or empty.
    worker: String,
}

pub(super) async fn serve(stream: TcpStream, shared: Arc<Shared>) -> io::Result<()> {
    socket::tune(&stream, shared.config.dead_after, None)?;
    let silence = socket::silence(&stream, shared.config.dead_after)?;
    let place = stream.peer_addr()?.ip().to_canonical().to_string();
    let (mut reader, writer) = message::split(stream);
    let mut stopping = shared.stopping.subscribe();
    let mut stopped = std::pin::pin!(async move { drop(stopping.wait_for(|stopping| *stopping).await) });
    let hello = tokio::select! {
        hello = Head::read(&mut reader, MAX_NAME) => hello?,
        () = &mut stopped => return Ok(()),
    };
    if hello.kind != HELLO || hello.len > 0 {
        return Ok(());
    }
    let connection = Arc::new(Connection { shared, writer: writer.into(), worker: hello.name });
    connection.update(|workers, name| workers.connected(name, place));
    let mut calls = JoinSet::new();
    let hung_up = tokio::select! {
        _ = connection.listen(&mut reader, &mut calls) => true,
        _ = silence => true,
        () = stopped => false,
    };
    if hung_up {
        connection.update(|workers, name| {
            if workers.disconnected(name) {
                // Its calls may be waiting for something that it will never do.
                calls.abort_all();
                tracing::warn!(target: "rankwise", "worker `{}` hung up without saying stop", text::escape(name));
            }
        });
    }
    while calls.join_next().await.is_some() {}
    connection.writer.lock().await.close().await;
    // Closing a socket that has unread bytes would discard replies on their way.
    let _ = timeout(PARTING, tokio::io::copy(&mut reader, &mut tokio::io::sink())).await;
    Ok(())
}

impl Connection {
    fn update(&self, change: impl FnOnce(&mut Workers, &str)) {
        if !self.worker.is_empty() {
            self.shared.workers.send_modify(|workers| change(workers, &self.worker));
        }
    }

    /// Starts a task for each call, until the connection ends.
    async fn listen(self: &Arc<Self>, reader: &mut Reader, calls: &mut JoinSet<()>) -> io::Result<()> {
        let limit = self.shared.max_request;
        self.writer.lock().await.write(Message { word: limit as u64, ..Message::empty(REPLY, 0) }).await?;
        let room = Arc::new(Semaphore::new(IN_FLIGHT));
        loop {
            let head = Head::read(reader, limit).await?;
            if head.kind == STOP && head.len == 0 {
                self.writer.lock().await.write(Message::empty(REPLY, head.call)).await?;
                self.update(Workers::stopped);
                continue;
            }
            if head.kind != CALL {
                return Ok(());
            }
            let share = 1 + (head.value.len() + head.len) / (2 * limit / IN_FLIGHT + 1);
            let permit = room.clone().acquire_many_owned(share.min(IN_FLIGHT) as u32).await;
            let handler = self.shared.handlers.get(&*head.name);
            let tensor = head
                .tensor(
                    reader,
                    handler
                        .filter(|handler| handler.takes_tensor || head.len == 0)
                        .map(|handler| handler.shape),
                )
                .await?;
            let connection = self.clone();
            while calls.try_join_next().is_some() {}
            calls.spawn(async move {
                connection.answer(head, tensor).await;
                drop(permit);
            });
        }
    }

    async fn answer(&self, head: Head, tensor: Option<Box<dyn Tensor>>) {
        /// Ends a call's entry, even if its task is aborted.
        struct Entry<'a> {
            calls: &'a Mutex<Calls>,
            number: Option<u64>,
            bytes: usize,
        }

        impl Drop for Entry<'_> {
            fn drop(&mut self) {
                self.number.inspect(|&number| lock(self.calls).end(number, self.bytes));
            }
        }

        let named = self.shared.handlers.get_key_value(&*head.name);
        let number = named.map(|(name, _)| lock(&self.shared.calls).begin(name.clone()));
        let mut entry = Entry { calls: &self.shared.calls, number, bytes: head.value.len() + head.len };
        let conversation = async {
            let reply = match (named, tensor) {
                (Some((_, handler)), Some(tensor)) => {
                    handler.run(&head.value, tensor).await.and_then(within_limit)
                }
                (Some((_, handler)), None) => {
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
                    let names = std::collections::BTreeSet::from_iter(self.shared.handlers.keys());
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
            let _ = self.writer.lock().await.write(message).await;
        };
        let _ = timeout(Duration::from_micros(head.word), conversation).await;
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
    Reply { value, element: crate::reduce::ElementType::U8, tensor: Box::new(Vec::new()) }
}
