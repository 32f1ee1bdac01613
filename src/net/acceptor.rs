//! A listener that yields only authenticated connections, and that unauthenticated ones cannot block.

use std::{collections::VecDeque, future::Future, io, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::oneshot,
    time::{Instant, sleep_until},
};

use super::{
    handshake::{self, Established, Purpose},
    policy::Policy,
};
use crate::{
    config::Secret,
    sys::{self, Tasks},
};

/// Handshakes in progress at once. Beyond it, the oldest is dropped.
const MAX_HANDSHAKES: usize = 128;
/// No handshake is dropped before it has had this long, so that a burst of real ranks gets in.
const GRACE: Duration = Duration::from_millis(50);
const DEADLINE: Duration = Duration::from_secs(10);

/// What decides whether a TCP connection is encrypted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    encrypts_data: bool,
    spares_direct: bool,
}

pub(crate) trait Listener {
    type Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static;

    fn take(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;

    fn policy(stream: &Self::Stream, options: Options) -> Policy;
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn take(&self) -> io::Result<TcpStream> {
        let (stream, _) = self.accept().await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn policy(stream: &TcpStream, options: Options) -> Policy {
        let policy = Policy::tcp(options.encrypts_data);
        if options.spares_direct { policy.sparing(stream) } else { policy }
    }
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    async fn take(&self) -> io::Result<UnixStream> {
        Ok(self.accept().await?.0)
    }

    fn policy(_: &UnixStream, _: Options) -> Policy {
        Policy::UNIX
    }
}

type Accepted<L> = (Established<<L as Listener>::Stream>, Purpose);

pub(crate) struct Acceptor<L: Listener = TcpListener> {
    listener: L,
    secret: Secret,
    options: Options,
    handshakes: Tasks<Option<Accepted<L>>>,
    /// When each unfinished handshake began, oldest first. Dropping its sender ends it.
    waiting: VecDeque<(Instant, oneshot::Sender<()>)>,
    /// After a failed `accept`, when to try again.
    resume: Option<Instant>,
    /// How long a handshake may keep its descriptor when they have run out.
    grace_in_shortage: Duration,
}

impl<L: Listener> Acceptor<L> {
    pub fn new(listener: L, secret: Secret) -> Self {
        Self {
            listener,
            secret,
            options: Options::default(),
            handshakes: Tasks::new(),
            waiting: VecDeque::new(),
            resume: None,
            grace_in_shortage: GRACE,
        }
    }

    /// For a server that goes on when descriptors have run out, and whose diallers may be far away.
    pub fn with_grace_in_shortage(self, grace: Duration) -> Self {
        Self { grace_in_shortage: grace, ..self }
    }

    /// Whether links and services must be encrypted, or must not.
    pub fn encrypting_data(self, encrypts_data: bool) -> Self {
        Self { options: Options { encrypts_data, ..self.options }, ..self }
    }

    /// For a coordinator: a rank's connection may stay plain if it does not leave the kernel.
    pub fn sparing_direct(self) -> Self {
        Self { options: Options { spares_direct: true, ..self.options }, ..self }
    }

    /// The next authenticated connection. Cancel safe.
    pub async fn next(&mut self) -> Accepted<L> {
        loop {
            if let Ok(authenticated) = self.try_next().await {
                return authenticated;
            }
        }
    }

    /// Like [`next`](Self::next), but fails when descriptors have run out and no unfinished handshake holds any.
    pub async fn try_next(&mut self) -> io::Result<Accepted<L>> {
        loop {
            self.waiting.retain(|(_, handshake)| !handshake.is_closed());
            let full = self
                .waiting
                .front()
                .filter(|_| self.waiting.len() >= MAX_HANDSHAKES)
                .map(|(began, _)| *began + GRACE);
            let pause = full.max(self.resume);
            tokio::select! {
                biased;
                Some(finished) = self.handshakes.join_next() => {
                    if let Ok(Some(authenticated)) = finished {
                        return Ok(authenticated);
                    }
                }
                () = async { if let Some(until) = pause { sleep_until(until).await } }, if pause.is_some() => {
                    self.resume = None;
                    if full.is_some() {
                        self.waiting.pop_front();
                    }
                }
                accepted = self.listener.take(), if pause.is_none() => match accepted {
                    Ok(stream) => self.start_handshake(stream),
                    Err(error) => self.back_off(error)?,
                },
            }
        }
    }

    fn start_handshake(&mut self, mut stream: L::Stream) {
        let (keep, evicted) = oneshot::channel();
        self.waiting.push_back((Instant::now(), keep));
        let (secret, policy) = (self.secret.clone(), L::policy(&stream, self.options));
        self.handshakes.spawn(async move {
            let authenticated = tokio::select! {
                biased;
                outcome = tokio::time::timeout(DEADLINE, handshake::answer(&mut stream, &secret, policy)) => outcome.ok()?.ok()?,
                _ = evicted => return None,
            };
            authenticated.confirm(stream).await.ok()
        });
    }

    fn back_off(&mut self, error: io::Error) -> io::Result<()> {
        let now = Instant::now();
        self.resume = Some(now + GRACE / 5);
        if !sys::is_out_of_descriptors(&error) {
            return Ok(());
        }
        if self.handshakes.is_empty() {
            return Err(error);
        }
        self.waiting.retain(|(began, _)| now < *began + self.grace_in_shortage);
        Ok(())
    }
}
