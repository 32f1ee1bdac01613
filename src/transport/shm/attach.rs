//! Turns an authenticated Unix socket into a shared-memory link, by passing descriptors over it.
//!
//! The dialler sends a new mailbox and its ring; the other rank answers with its ring; the dialler
//! confirms. A failure at any point closes the socket before either has used the link.
//!
//! No file that is sent or received stays open across an `await`. So however many links open side by
//! side, they hold at most [`PASSING`] such files.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    sync::Mutex,
};

use super::{
    layout::Layout,
    link::ShmLink,
    memory::{MailboxMemory, RingFile, RingReader},
};
use crate::{net::retry::Backoff, sys};

/// The most descriptors that one thread's attaching holds at once, beside sockets and its own rings.
pub(crate) const PASSING: usize = 2;

/// Where a rank's sends of descriptors queue. Linux counts those that all of a user's processes have in
/// flight against the sender's limit, so among many ranks a send may have to wait. Receiving never does.
#[derive(Default)]
pub(crate) struct InFlightLimit {
    /// Whether the latest send was refused for as long as it could wait. Those behind it then try only once.
    gave_up: Mutex<bool>,
}

impl InFlightLimit {
    const LONGEST_WAIT: Duration = Duration::from_secs(60);

    async fn send<T>(&self, socket: &UnixStream, send: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let is_refusal = |cause: &io::Error| cause.raw_os_error() == Some(libc::ETOOMANYREFS);
        let mut gave_up = self.gave_up.lock().await;
        let limit = if *gave_up { Duration::ZERO } else { Self::LONGEST_WAIT };
        let backoff = Backoff::new(limit, Duration::from_millis(250));
        let outcome = backoff.run(|_| socket.async_io(Interest::WRITABLE, &send), is_refusal).await;
        *gave_up = outcome.as_ref().is_err_and(is_refusal);
        outcome
    }
}

pub(crate) async fn offer(
    mut socket: UnixStream,
    ring: Arc<RingFile>,
    layout: Layout,
    in_flight: &InFlightLimit,
) -> io::Result<ShmLink> {
    let send = || {
        let file = MailboxMemory::create(layout)?;
        let mailbox = MailboxMemory::map(&file, layout == Layout::Messages, true)?;
        pass(&socket, &[file.as_fd(), ring.as_fd()]).map(|()| mailbox)
    };
    let mailbox = in_flight.send(&socket, send).await?;
    let theirs = take(&socket, |[ring]| RingReader::map(ring)).await?;
    socket.write_u8(0).await?;
    Ok(ShmLink::new(socket.into_std()?, mailbox, ring, theirs))
}

pub(crate) async fn accept(
    mut socket: UnixStream,
    ring: Arc<RingFile>,
    messages: bool,
    in_flight: &InFlightLimit,
) -> io::Result<ShmLink> {
    let map = |[mailbox, ring]: [OwnedFd; 2]| {
        Ok((MailboxMemory::map(mailbox, messages, false)?, RingReader::map(ring)?))
    };
    let (mailbox, theirs) = take(&socket, map).await?;
    in_flight.send(&socket, || pass(&socket, &[ring.as_fd()])).await?;
    socket.read_u8().await?;
    Ok(ShmLink::new(socket.into_std()?, mailbox, ring, theirs))
}

fn pass(socket: &UnixStream, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(PASSING))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    Ok(rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, sys::SEND).map(drop)?)
}

/// Receives `N` files, and closes them as soon as `map` has seen them.
async fn take<const N: usize, T>(
    socket: &UnixStream,
    map: impl Fn([OwnedFd; N]) -> io::Result<T>,
) -> io::Result<T> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(PASSING))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got =
            rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, sys::RECEIVE_FDS)?;
        if got.bytes == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer could not share memory"));
        }
        let files: Vec<OwnedFd> = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
            _ => Vec::new(),
        };
        // The kernel drops the descriptors for which the receiver has no room.
        map(files.try_into().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))?)
    };
    socket.async_io(Interest::READABLE, receive).await
}
