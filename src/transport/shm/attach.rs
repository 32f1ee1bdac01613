//! Turns an authenticated Unix socket into a shared-memory link, by passing descriptors over it.
//!
//! The dialler sends a new mailbox and its ring; the other rank answers with its ring; the dialler
//! confirms. A failure at any point closes the socket before either has used the link.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
};

use super::{
    ShmLink,
    memory::{MailboxMemory, RingFile, RingReader},
};
use crate::sys;

pub(crate) async fn offer(mut socket: UnixStream, ring: Arc<RingFile>) -> io::Result<ShmLink> {
    let file = sys::shared_file(MailboxMemory::SIZE)?;
    let mailbox = MailboxMemory::map(&file, true)?;
    pass(&socket, &[file.as_fd(), ring.as_fd()]).await?;
    drop(file);
    let [theirs] = take(&socket).await?;
    let theirs = RingReader::map(theirs)?;
    socket.write_u8(0).await?;
    Ok(ShmLink::new(socket.into_std()?, mailbox, ring, theirs))
}

pub(crate) async fn accept(mut socket: UnixStream, ring: Arc<RingFile>) -> io::Result<ShmLink> {
    let [mailbox, theirs] = take(&socket).await?;
    let (mailbox, theirs) = (MailboxMemory::map(mailbox, false)?, RingReader::map(theirs)?);
    pass(&socket, &[ring.as_fd()]).await?;
    socket.read_u8().await?;
    Ok(ShmLink::new(socket.into_std()?, mailbox, ring, theirs))
}

async fn pass(socket: &UnixStream, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(files));
        Ok(rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, sys::SEND).map(drop)?)
    };
    socket.async_io(Interest::WRITABLE, send).await
}

async fn take<const N: usize>(socket: &UnixStream) -> io::Result<[OwnedFd; N]> {
    let receive = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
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
        files.try_into().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))
    };
    socket.async_io(Interest::READABLE, receive).await
}
