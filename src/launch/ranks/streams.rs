//! A rank's standard streams, and the tasks that carry them.

use std::{
    io,
    os::fd::OwnedFd,
    process::{Command, Stdio},
    sync::Arc,
};

use bytes::Bytes;
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    sync::{
        Semaphore,
        mpsc::{UnboundedReceiver, UnboundedSender},
        watch,
    },
};

use crate::{
    launch::protocol::{CHUNK, Event, Input, Source, Stream, Streams},
    sys::terminal::Pty,
};

/// The chunks of one stream that may be on their way at once.
pub(super) const WINDOW: usize = 2;

/// The most chunks that a pipe holds.
pub(super) const PIPE_CHUNKS: usize = 16;

/// Our ends of a rank's streams. tokio's pipes serve for a pseudo-terminal too.
#[derive(Default)]
pub(super) struct Ends {
    pub input: Option<pipe::Sender>,
    pub outputs: Vec<(Stream, pipe::Receiver)>,
}

impl Ends {
    /// Gives `command` the other ends.
    pub fn attach(command: &mut Command, streams: &Streams, rank: usize) -> io::Result<Self> {
        let mut ends = Self::default();
        match streams.input_of(rank) {
            None => command.stdin(Stdio::null()),
            Some(Input::Inherited) => command.stdin(Stdio::inherit()),
            Some(Input::Piped) => {
                let (theirs, ours) = io::pipe()?;
                ends.input = Some(pipe::Sender::from_owned_fd(ours.into())?);
                command.stdin(theirs)
            }
            Some(Input::Terminal) => {
                let pty = Pty::open(streams.window.unwrap_or_default())?;
                ends.input = Some(pipe::Sender::from_owned_fd_unchecked(pty.master.try_clone()?)?);
                let slave = ends.add_terminal(pty)?;
                command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
                return Ok(ends);
            }
        };
        // C and Python write whole lines only to a terminal. A pipe serves if the system has no more of them.
        command.stdout(match streams.window.map(Pty::open) {
            Some(Ok(pty)) => ends.add_terminal(pty)?,
            _ => ends.add_pipe(Stream::Out)?,
        });
        command.stderr(ends.add_pipe(Stream::Err)?);
        Ok(ends)
    }

    fn add_terminal(&mut self, pty: Pty) -> io::Result<OwnedFd> {
        self.outputs.push((Stream::Out, pipe::Receiver::from_owned_fd_unchecked(pty.master)?));
        Ok(pty.slave)
    }

    fn add_pipe(&mut self, stream: Stream) -> io::Result<OwnedFd> {
        let (ours, theirs) = io::pipe()?;
        self.outputs.push((stream, pipe::Receiver::from_owned_fd(ours.into())?));
        Ok(theirs.into())
    }
}

/// Sends what a rank writes, a window at a time.
pub(super) async fn forward_output(
    source: Source,
    pipe: pipe::Receiver,
    window: Arc<Semaphore>,
    mut cleared: watch::Receiver<bool>,
    events: UnboundedSender<Event>,
) -> Option<usize> {
    let send = |bytes: &[u8]| _ = events.send(Event::Output(source, Bytes::copy_from_slice(bytes)));
    let flow = async {
        while let Ok(permit) = window.acquire().await
            && pipe.readable().await.is_ok()
        {
            let mut chunk = Vec::with_capacity(CHUNK);
            match pipe.try_read_buf(&mut chunk) {
                Ok(1..) => permit.forget(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Ok(0) | Err(_) => break,
            }
            send(&chunk);
        }
    };
    let cut_short = tokio::select! {
        () = flow => false,
        _ = cleared.wait_for(|cleared| *cleared) => true,
    };
    if cut_short {
        // A writer that escaped us may never stop, so take only what a pipe can hold.
        let (mut chunk, mut taken) = (vec![0; CHUNK], 0);
        while taken < PIPE_CHUNKS * CHUNK
            && let Ok(read @ 1..) = rustix::io::read(&pipe, &mut chunk[..])
        {
            taken += read;
            send(&chunk[..read]);
        }
    }
    send(&[]);
    Some(source.rank)
}

/// Writes what it is sent to a rank's input, and closes that when the sender is dropped.
pub(super) async fn forward_input(
    mut pipe: pipe::Sender,
    mut chunks: UnboundedReceiver<Bytes>,
    events: UnboundedSender<Event>,
) {
    while let Some(chunk) = chunks.recv().await
        && pipe.write_all(&chunk).await.is_ok()
    {
        let _ = events.send(Event::InputTaken);
    }
}
