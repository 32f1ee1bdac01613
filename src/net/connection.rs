//! A connection that has passed the handshake. Control messages and services use no other I/O.
//!
//! A short exchange calls [`Connection::send`] and [`Connection::receive`] in turn. A long one hands
//! the connection to [`Connection::run`], which moves messages both ways at once. Services take the
//! two halves, so that tensors go between the socket and the caller's memory with no copy, unless they
//! are encrypted.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    ops::ControlFlow,
    pin::pin,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpStream, UnixStream},
    sync::mpsc::UnboundedReceiver,
};

use super::{codec, encrypted, handshake::Established, heartbeat::Heartbeat, record::Damage};

/// Small, since a coordinator has one for each rank. Longer reads go straight to their destination.
const READ_BUFFER: usize = 4 << 10;
/// Queued messages share one write until it has this many bytes.
const BATCH: usize = 64 << 10;

pub(crate) type Reader = BufReader<Box<dyn AsyncRead + Send + Sync + Unpin>>;

pub(crate) struct Connection {
    pub reader: Reader,
    pub writer: Writer,
}

/// Why a connection ended, when this side did not end it.
#[derive(Debug)]
pub(crate) enum Lost {
    Io(io::Error),
    /// The [`Heartbeat`]'s limit passed with no message.
    Silent,
}

impl Lost {
    /// What either end has received, if that is a damaged record.
    pub fn damage(&self) -> Option<Damage> {
        if let Self::Io(cause) = self { Damage::of(cause) } else { None }
    }
}

/// What [`Connection::run`] can send. It is dropped once it has been written, or never can be.
pub(crate) trait Outgoing {
    fn frame(&self) -> io::Result<Bytes>;
}

impl<T: Serialize> Outgoing for T {
    fn frame(&self) -> io::Result<Bytes> {
        codec::encode(self)
    }
}

/// A message that [`codec::encode`] has encoded once for many connections.
#[derive(Clone)]
pub(crate) struct Encoded(pub Bytes);

impl Outgoing for Encoded {
    fn frame(&self) -> io::Result<Bytes> {
        Ok(self.0.clone())
    }
}

/// A channel of any type of message, so that the pump is compiled once.
trait Queue: Send {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Queued>>;

    fn try_next(&mut self) -> Option<Queued>;
}

type Queued = Box<dyn Outgoing + Send>;
type Deliver<'a> = &'a mut (dyn FnMut(&[u8]) -> io::Result<ControlFlow<()>> + Send);

impl<T: Outgoing + Send + 'static> Queue for UnboundedReceiver<T> {
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Queued>> {
        self.poll_recv(context).map(|message| Some(Box::new(message?) as Queued))
    }

    fn try_next(&mut self) -> Option<Queued> {
        Some(Box::new(self.try_recv().ok()?))
    }
}

impl Connection {
    pub fn new(
        reader: impl AsyncRead + Send + Sync + Unpin + 'static,
        writer: impl AsyncWrite + Send + Sync + Unpin + 'static,
    ) -> Self {
        Self {
            reader: BufReader::with_capacity(READ_BUFFER, Box::new(reader)),
            writer: Writer { stream: Box::new(writer), unfinished: Some(Bytes::new()) },
        }
    }

    pub async fn send(&mut self, message: &impl Outgoing) -> io::Result<()> {
        self.writer.write(&mut [IoSlice::new(&message.frame()?)]).await
    }

    /// The next message. Not cancel safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        codec::read(&mut self.reader).await
    }

    /// Waits until there is something to receive, and returns false if the peer hangs up first.
    pub async fn has_more(&mut self) -> bool {
        self.reader.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty())
    }

    /// Sends `outgoing`, and hands what arrives to `deliver`. Returns `Ok` when `deliver` breaks, or when
    /// `outgoing` has closed and all of it is written.
    pub async fn run<In: DeserializeOwned>(
        self,
        outgoing: &mut UnboundedReceiver<impl Outgoing + Send + 'static>,
        heartbeat: Option<Heartbeat>,
        mut deliver: impl FnMut(In) -> ControlFlow<()> + Send,
    ) -> Result<(), Lost> {
        self.pump(outgoing, heartbeat, &mut |body| codec::decode(body).map(&mut deliver)).await
    }

    async fn pump(
        self,
        outgoing: &mut dyn Queue,
        heartbeat: Option<Heartbeat>,
        deliver: Deliver<'_>,
    ) -> Result<(), Lost> {
        let Self { mut reader, mut writer } = self;
        let heartbeat = heartbeat.as_ref();
        let receive = async {
            loop {
                let body = codec::read_frame(&mut reader).await?;
                if let Some(heartbeat) = heartbeat {
                    heartbeat.reset();
                }
                if !body.is_empty() && deliver(&body)?.is_break() {
                    return Ok(());
                }
            }
        };
        tokio::select! {
            biased;
            ended = receive => ended.map_err(Lost::Io),
            ended = writer.send_all(outgoing, heartbeat) => ended.map_err(Lost::Io),
            Some(()) = if_some(heartbeat.map(Heartbeat::expired)) => Err(Lost::Silent),
        }
    }
}

async fn if_some<F: Future>(future: Option<F>) -> Option<F::Output> {
    Some(pin!(future?).await)
}

impl From<Established<TcpStream>> for Connection {
    fn from(Established { stream, keys }: Established<TcpStream>) -> Self {
        let Some(keys) = keys else {
            let (reader, writer) = stream.into_split();
            return Self::new(reader, writer);
        };
        let (reader, writer) = encrypted::split(stream, keys);
        Self::new(reader, writer)
    }
}

impl From<UnixStream> for Connection {
    fn from(stream: UnixStream) -> Self {
        let (reader, writer) = stream.into_split();
        Self::new(reader, writer)
    }
}

pub(crate) struct Writer {
    stream: Box<dyn AsyncWrite + Send + Sync + Unpin>,
    /// The rest of a write that was cancelled, which goes before the next. `None` if there was no
    /// memory to keep it, so that nothing more can be written.
    unfinished: Option<Bytes>,
}

impl Writer {
    /// Cancel safe: the peer gets all of `parts`, or none.
    pub async fn write(&mut self, parts: &mut [IoSlice<'_>]) -> io::Result<()> {
        struct Progress<'a, 'b> {
            rest: &'a mut [IoSlice<'b>],
            begun: bool,
            unfinished: &'a mut Option<Bytes>,
        }

        impl Drop for Progress<'_, '_> {
            fn drop(&mut self) {
                if self.begun && !self.rest.is_empty() {
                    *self.unfinished = concatenate(self.rest);
                }
            }
        }

        let unfinished = self.unfinished.as_mut().ok_or(io::ErrorKind::OutOfMemory)?;
        if unfinished.has_remaining() {
            self.stream.write_all_buf(unfinished).await?;
            *unfinished = Bytes::new();
        }
        let mut progress = Progress { rest: parts, begun: false, unfinished: &mut self.unfinished };
        while !progress.rest.is_empty() {
            let written = self.stream.write_vectored(progress.rest).await;
            progress.begun = written.is_ok();
            IoSlice::advance_slices(&mut progress.rest, written?);
        }
        self.stream.flush().await
    }

    pub async fn close(&mut self) {
        let _ = self.stream.shutdown().await;
    }

    /// Writes `outgoing` until it closes. The only error is a message that cannot be encoded.
    async fn send_all(&mut self, outgoing: &mut dyn Queue, heartbeat: Option<&Heartbeat>) -> io::Result<()> {
        loop {
            let mut next = tokio::select! {
                biased;
                message = poll_fn(|context| outgoing.poll_next(context)) => match message {
                    None => return Ok(()),
                    message => message,
                },
                Some(()) = if_some(heartbeat.map(Heartbeat::due)) => None,
            };
            let (mut batch, mut frames, mut len) = (Vec::new(), Vec::new(), 0);
            while let Some(message) = next {
                let frame = message.frame()?;
                len += frame.len();
                frames.push(frame);
                batch.push(message);
                next = if len < BATCH { outgoing.try_next() } else { None };
            }
            if frames.is_empty() {
                frames.push(Bytes::from_static(&codec::EMPTY_FRAME));
            }
            // After a failed write the reading half says how the connection ended, once it has
            // delivered what had already arrived.
            let _ = self.write(&mut Vec::from_iter(frames.iter().map(|frame| IoSlice::new(frame)))).await;
        }
    }
}

fn concatenate(parts: &[IoSlice<'_>]) -> Option<Bytes> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(parts.iter().map(|part| part.len()).sum()).ok()?;
    for part in parts {
        bytes.extend_from_slice(part);
    }
    Some(bytes.into())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{io::AsyncReadExt, sync::mpsc::unbounded_channel, time::timeout};

    use super::*;

    /// Runs `test` on the two ends of a pipe that holds 16 bytes.
    fn connected(test: impl AsyncFnOnce(Connection, Connection)) {
        let (near, far) = tokio::io::duplex(16);
        let [near, far] = [near, far].map(tokio::io::split).map(|(from, to)| Connection::new(from, to));
        let limited = async { timeout(Duration::from_secs(60), test(near, far)).await };
        crate::sys::runtime().unwrap().block_on(limited).expect("the test hangs");
    }

    #[test]
    fn both_ends_can_send_more_than_the_stream_holds_before_either_reads() {
        async fn exchange(connection: Connection, first: u32) -> Vec<u32> {
            let ((queue, mut outgoing), mut received) = (unbounded_channel(), Vec::new());
            (first..first + 1000).for_each(|number| queue.send(Some(number)).unwrap());
            // `None` acknowledges the last number.
            let deliver = |message: Option<u32>| {
                let Some(number) = message else { return ControlFlow::Break(()) };
                received.push(number);
                if received.len() == 1000 {
                    queue.send(None).unwrap();
                }
                ControlFlow::Continue(())
            };
            let _ = connection.run(&mut outgoing, None, deliver).await;
            received
        }
        connected(async |near, far| {
            let received = tokio::join!(exchange(near, 0), exchange(far, 5000));
            assert_eq!(received, (Vec::from_iter(5000..6000), Vec::from_iter(0..1000)));
        });
    }

    #[test]
    fn heartbeats_are_sent_and_a_peer_that_sends_none_is_lost() {
        connected(async |near, mut far| {
            let (_queue, mut outgoing) = unbounded_channel::<u8>();
            let tick = Duration::from_millis(1);
            let heartbeat = Heartbeat::expect(tick, move || Some(3 * tick)).and_send();
            let ended = near.run(&mut outgoing, Some(heartbeat), |_: u8| ControlFlow::Break(())).await;
            assert!(matches!(ended, Err(Lost::Silent)));
            assert!(codec::read_frame(&mut far.reader).await.unwrap().is_empty());
        });
    }

    #[test]
    fn heartbeats_are_not_delivered() {
        connected(async |near, mut far| {
            far.send(&Encoded(Bytes::from_static(&codec::EMPTY_FRAME))).await.unwrap();
            far.send(&7u8).await.unwrap();
            drop(far);
            let ((_queue, mut outgoing), mut received) = (unbounded_channel::<u8>(), Vec::<u8>::new());
            let deliver = |message| {
                received.push(message);
                ControlFlow::Continue(())
            };
            assert!(matches!(near.run(&mut outgoing, None, deliver).await, Err(Lost::Io(_))));
            assert_eq!(received, [7]);
        });
    }

    #[test]
    fn cancelled_write_is_finished_before_the_next() {
        connected(async |mut near, mut far| {
            let long = Vec::from_iter(0..100);
            let mut parts = [IoSlice::new(&long[..50]), IoSlice::new(&long[50..])];
            assert!(timeout(Duration::ZERO, near.writer.write(&mut parts)).await.is_err());
            let (mut parts, mut received) = ([IoSlice::new(&[100])], [0; 101]);
            tokio::try_join!(near.writer.write(&mut parts), far.reader.read_exact(&mut received)).unwrap();
            assert_eq!(received[..], Vec::from_iter(0..=100));
        });
    }
}
