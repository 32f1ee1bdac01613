//! The tasks that carry a rank's standard streams.

use std::{io, sync::Arc};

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

use crate::launch::protocol::{CHUNK, Event, Source};

/// The chunks of one stream that may be on their way at once.
pub(super) const WINDOW: usize = 2;

/// The most chunks that a pipe holds.
pub(super) const PIPE_CHUNKS: usize = 16;

/// Sends what a rank writes, a window at a time.
pub(super) async fn forward_output(
    source: Source,
    pipe: pipe::Receiver,
    window: Arc<Semaphore>,
    mut cleared: watch::Receiver<bool>,
    events: UnboundedSender<Event>,
) -> usize {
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
        let mut chunk = vec![0; CHUNK];
        for _ in 0..PIPE_CHUNKS {
            let Ok(read @ 1..) = rustix::io::read(&pipe, &mut chunk[..]) else { break };
            send(&chunk[..read]);
        }
    }
    send(&[]);
    source.rank
}

/// Writes what it is sent to rank 0's input, and closes that when the sender is dropped.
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
