//! Frames over one TCP connection.
//!
//! tokio opens the socket and wakes async sleepers, but reads and writes go straight to the kernel:
//! tokio's cached readiness would hide a frame from a rank that is spinning.

use std::{
    io::{IoSlice, IoSliceMut},
    net::{Shutdown, TcpStream},
    os::fd::{AsFd, BorrowedFd},
};

use bytes::{Buf, BytesMut};
use rustix::{
    buffer::spare_capacity,
    io::Errno,
    net::{RecvFlags, SendAncillaryBuffer},
};

use super::{
    Break, Step,
    frame::{Header, Kind},
};
use crate::sys::{self, Splicer};

/// Frames up to this size come through the read-ahead buffer; larger payloads are read in place.
const READ_AHEAD: usize = 8 << 10;

pub(crate) struct TcpLink {
    socket: TcpStream,
    /// Bytes read from the socket, of which the first `taken` have been used.
    ahead: Vec<u8>,
    taken: usize,
    /// How much of the outgoing frame, header included, is written.
    written: usize,
    /// How much of the incoming payload is read, once its header has been accepted.
    received: Option<usize>,
    /// The payload being held for a reduction.
    held: BytesMut,
}

impl TcpLink {
    /// `socket` must be non-blocking.
    pub fn new(socket: TcpStream) -> Self {
        let ahead = Vec::with_capacity(READ_AHEAD);
        Self { socket, ahead, taken: 0, written: 0, received: None, held: BytesMut::new() }
    }

    pub fn send(&mut self, header: &Header, payload: &[u8]) -> Result<Step, Break> {
        let head = header.encode();
        let parts = [
            IoSlice::new(&head[self.written.min(Header::SIZE)..]),
            IoSlice::new(&payload[self.written.saturating_sub(Header::SIZE)..]),
        ];
        let sent = rustix::net::sendmsg(&self.socket, &parts, &mut SendAncillaryBuffer::default(), sys::SEND);
        self.count(sent, payload.len())
    }

    /// Like [`send`](Self::send), but the kernel takes no copy: `payload` must stay as it is until the peer has it.
    pub fn send_uncopied(
        &mut self,
        header: &Header,
        payload: &[u8],
        splicer: &mut Splicer,
    ) -> Result<Step, Break> {
        let Some(offset) = self.written.checked_sub(Header::SIZE) else {
            let sent =
                rustix::net::send(&self.socket, &header.encode()[self.written..], sys::SEND | sys::MORE);
            let step = self.count(sent, payload.len())?;
            return if self.written == Header::SIZE {
                self.send_uncopied(header, payload, splicer)
            } else {
                Ok(step)
            };
        };
        match splicer.send(self.socket.as_fd(), &payload[offset..]) {
            Some(sent) => self.count(sent, payload.len()),
            None => self.send(header, payload),
        }
    }

    /// Counts what was `sent` of a frame whose payload has `len` bytes.
    fn count(&mut self, sent: Result<usize, Errno>, len: usize) -> Result<Step, Break> {
        match sent {
            Ok(count) if self.written + count == Header::SIZE + len => {
                self.written = 0;
                Ok(Step::Done)
            }
            Ok(count) => {
                self.written += count;
                Ok(Step::Moved)
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(Step::Stuck),
            // A goodbye explains the failure better than the reset that followed it.
            Err(errno) => Err(match self.peek() {
                Ok(Some(last)) if last.kind == Kind::GOODBYE => Break::Unexpected(last),
                _ => Break::Closed(errno.into()),
            }),
        }
    }

    /// Receives a frame with exactly the header `expected`; `payload` has that header's length.
    pub fn receive(&mut self, expected: &Header, payload: &mut [u8]) -> Result<Step, Break> {
        let before = self.received;
        let mut filled = match self.received {
            Some(filled) => filled,
            None => match self.begin(expected, payload)? {
                Some(filled) => filled,
                None => return Ok(Step::Stuck),
            },
        };
        if filled < payload.len() {
            filled += arrived(
                rustix::net::recv(&self.socket, &mut payload[filled..], RecvFlags::empty()).map(|n| n.0),
            )?;
        }
        self.received = (filled < payload.len()).then_some(filled);
        Ok(match self.received {
            None => Step::Done,
            now if now == before => Step::Stuck,
            _ => Step::Moved,
        })
    }

    /// Accepts the next header, if it has come, and returns how much of the payload came with it.
    fn begin(&mut self, expected: &Header, payload: &mut [u8]) -> Result<Option<usize>, Break> {
        let mut in_place = 0;
        if self.buffered().is_empty() && payload.len() > READ_AHEAD {
            // One call for the header and the payload. After a wrong header the output is unspecified anyway.
            let mut head = [0; Header::SIZE];
            let mut parts = [IoSliceMut::new(&mut head), IoSliceMut::new(payload)];
            let count = arrived(rustix::io::readv(&self.socket, &mut parts))?;
            self.compact();
            self.ahead.extend_from_slice(&head[..count.min(Header::SIZE)]);
            if count < Header::SIZE {
                return Ok(None);
            }
            in_place = count - Header::SIZE;
        }
        match self.peek()? {
            None => Ok(None),
            Some(header) if header != *expected => Err(Break::Unexpected(header)),
            Some(_) => {
                let mut rest = &self.buffered()[Header::SIZE..];
                let copied = rest.len().min(payload.len());
                rest.copy_to_slice(&mut payload[..copied]);
                self.taken += Header::SIZE + copied;
                Ok(Some(in_place + copied))
            }
        }
    }

    /// The next frame's header, if it has come. None while a payload is half read.
    pub fn peek(&mut self) -> Result<Option<Header>, Break> {
        if self.received.is_some() {
            return Ok(None);
        }
        if self.buffered().len() < Header::SIZE {
            self.compact();
            arrived(
                rustix::net::recv(&self.socket, spare_capacity(&mut self.ahead), RecvFlags::empty())
                    .map(|n| n.0),
            )?;
        }
        Ok(self.buffered().first_chunk().map(Header::decode))
    }

    /// Like [`receive`](Self::receive), into a buffer from `pool` that stays here until [`release`](Self::release).
    pub fn hold(&mut self, expected: &Header, pool: &mut Vec<BytesMut>) -> Result<Step, Break> {
        let len = expected.len as usize;
        let mut buffer = std::mem::take(&mut self.held);
        if buffer.len() < len {
            buffer = pool.pop().unwrap_or_default();
            buffer.resize(len.max(buffer.len()), 0);
        }
        let step = self.receive(expected, &mut buffer[..len]);
        self.held = buffer;
        step
    }

    pub fn held(&self, len: usize) -> &[u8] {
        &self.held[..len]
    }

    pub fn release(&mut self, pool: &mut Vec<BytesMut>) {
        if !self.held.is_empty() {
            pool.push(std::mem::take(&mut self.held));
        }
    }

    /// Ends our direction, after `last` if it can go at once. What was already written still arrives.
    pub fn hang_up(&mut self, last: Option<&Header>) {
        if let Some(header) = last.filter(|_| self.written == 0) {
            let _ = self.send(header, &[]);
        }
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn buffered(&self) -> &[u8] {
        &self.ahead[self.taken..]
    }

    fn compact(&mut self) {
        self.ahead.drain(..self.taken);
        self.taken = 0;
    }
}

impl AsFd for TcpLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The bytes that a read brought: 0 if there are none yet.
fn arrived(read: Result<usize, Errno>) -> Result<usize, Break> {
    match read {
        Ok(0) => Err(Break::hung_up()),
        Ok(count) => Ok(count),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(errno) => Err(Break::Closed(errno.into())),
    }
}
