//! The two halves of a TCP stream that carries [records](super::record).

use std::{
    io::{self, ErrorKind::WouldBlock, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

use super::{
    noise::{Keys, MAX_PLAIN},
    record::{Damage, RecordReader, RecordWriter},
};
use crate::sys::lock;

/// The damage that the reading half has found, until the writing half has told the peer.
type Unreported = Arc<Mutex<Option<Damage>>>;

pub(super) struct ReadHalf {
    stream: OwnedReadHalf,
    records: RecordReader,
    unreported: Unreported,
}

/// A write is on its way only after a flush.
pub(super) struct WriteHalf {
    stream: OwnedWriteHalf,
    records: RecordWriter,
    unreported: Unreported,
}

pub(super) fn split(stream: TcpStream, keys: Keys) -> (ReadHalf, WriteHalf) {
    let ((reader, writer), unreported) = (stream.into_split(), Unreported::default());
    (
        ReadHalf { stream: reader, records: RecordReader::new(keys.clone()), unreported: unreported.clone() },
        WriteHalf { stream: writer, records: RecordWriter::new(keys), unreported },
    )
}

fn would_block_if_pending<T>(polled: Poll<io::Result<T>>) -> io::Result<T> {
    if let Poll::Ready(outcome) = polled { outcome } else { Err(WouldBlock.into()) }
}

fn pending_if_would_block<T>(outcome: io::Result<T>) -> Poll<io::Result<T>> {
    if outcome.as_ref().is_err_and(|error| error.kind() == WouldBlock) {
        Poll::Pending
    } else {
        outcome.into()
    }
}

impl AsyncRead for ReadHalf {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, records, unreported } = self.get_mut();
        let outcome = records.read(into.initialize_unfilled_to(into.remaining().min(MAX_PLAIN)), |room| {
            let mut room = ReadBuf::new(room);
            would_block_if_pending(Pin::new(&mut *stream).poll_read(context, &mut room))?;
            Ok(room.filled().len())
        });
        if let Err(error) = &outcome {
            // A coordinator has a connection to each rank, and nearly all are idle.
            records.shrink();
            *lock(unreported) = Damage::of(error);
        }
        pending_if_would_block(outcome).map_ok(|count| into.advance(count))
    }
}

impl WriteHalf {
    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let write =
            |bytes: &[u8]| would_block_if_pending(Pin::new(&mut self.stream).poll_write(context, bytes));
        pending_if_would_block(self.records.flush(write))
    }

    /// Tells the peer why the connection ends, if that is a damaged record and the socket has room.
    fn alert(&mut self) {
        if let Some(damage) = lock(&self.unreported).take() {
            self.records.push_alert(damage);
            let _ = self.records.flush(|bytes| self.stream.try_write(bytes));
        }
    }
}

impl AsyncWrite for WriteHalf {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(context).map_ok(|()| self.records.push(parts.iter().map(|part| &**part)))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(context).map_ok(|()| self.records.shrink())
    }

    /// As on a plain stream, it does not wait for the rest of a write that was cancelled.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.alert();
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        self.alert();
    }
}
