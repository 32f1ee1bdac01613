//! A site's connection, as the server hands it to gRPC.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::server::Connected;

use super::transfer::Caller;

/// Whose call follows the last that came whole over a connection. Each of its requests has this as an extension.
#[derive(Clone, Default)]
pub(super) struct NextCaller(pub Arc<Mutex<Option<Caller>>>);

pub(super) struct SiteStream<S> {
    stream: S,
    next_caller: NextCaller,
    has_ended: bool,
}

impl<S> SiteStream<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, next_caller: NextCaller::default(), has_ended: false }
    }
}

impl<S> Connected for SiteStream<S> {
    type ConnectInfo = NextCaller;

    fn connect_info(&self) -> NextCaller {
        self.next_caller.clone()
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for SiteStream<S> {
    /// Shows the end of the stream one poll late. `h2` discards a request that it reads in the same poll as the end,
    /// so a busy server would never learn that a site died inside a call.
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        let read = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        if room > 0 && buffer.remaining() == room && !self.has_ended {
            self.has_ended = true;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(read)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for SiteStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
