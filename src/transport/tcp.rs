//! Frames over one TCP connection, plain or in encrypted records.
//!
//! tokio opens the socket, but reads and writes go straight to the kernel:
//! tokio's cached readiness would hide a frame from a rank that is spinning.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    net::{Shutdown, TcpStream},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use bytes::{Buf, BytesMut};
use rustix::{
    io::Errno,
    net::{RecvFlags, SendAncillaryBuffer},
};

use super::{
    LinkError, Progress,
    backlog::{Backlog, LinkBacklog},
    frame::Header,
};
use crate::{
    net::{
        noise::Keys,
        record::{Damage, RecordReader, RecordWriter},
    },
    sys::{self, Splicer},
};

/// Frames up to this size come through the read-ahead buffer; larger payloads are read in place.
const READ_AHEAD: usize = 8 << 10;

pub(crate) struct TcpLink {
    socket: Arc<TcpStream>,
    /// It keeps bytes as they came, so encrypted ones stay so until the engine reads them.
    backlog: Option<Arc<Backlog>>,
    records: Option<Box<Records>>,
    /// Its first `filled` bytes were read from the socket, and the first `taken` of those have been used.
    ahead: Box<[u8]>,
    filled: usize,
    taken: usize,
    /// How much of the outgoing frame, header included, is written or, with `records`, encrypted.
    written: usize,
    /// How much of the incoming payload is read, once its header has been accepted.
    received: Option<usize>,
    /// The payload being held for a reduction.
    held: BytesMut,
    /// The connection of the link's next frame: as we tell the peer, and as its last header has told us.
    pub next_sent: u8,
    pub next_received: u8,
}

struct Records {
    reader: RecordReader,
    writer: RecordWriter,
}

impl TcpLink {
    /// `socket` must be non-blocking.
    pub fn new(socket: TcpStream) -> Self {
        let (socket, ahead) = (Arc::new(socket), vec![0; READ_AHEAD].into());
        Self {
            socket,
            backlog: None,
            records: None,
            ahead,
            filled: 0,
            taken: 0,
            written: 0,
            received: None,
            held: BytesMut::new(),
            next_sent: 0,
            next_received: 0,
        }
    }

    /// With `keys`, its frames travel in encrypted records.
    pub fn with_keys(mut self, keys: Option<Keys>) -> Self {
        self.records = keys.map(|keys| {
            Box::new(Records { reader: RecordReader::new(keys.clone()), writer: RecordWriter::new(keys) })
        });
        self
    }

    pub fn is_encrypted(&self) -> bool {
        self.records.is_some()
    }

    /// Gives the connection a [`Backlog`], and returns the task that fills it. A link's connections share one `link`.
    pub fn keep_backlog<F: Fn()>(
        &mut self,
        link: Arc<LinkBacklog>,
        notify: F,
    ) -> impl Future<Output = ()> + use<F> {
        self.backlog.insert(Arc::new(Backlog::new(link))).clone().fill(self.socket.clone(), notify)
    }

    pub fn set_mid_message(&self, mid_message: bool) {
        if let Some(backlog) = &self.backlog {
            backlog.set_mid_message(mid_message);
        }
    }

    pub fn send(&mut self, header: &Header, payload: &[u8]) -> Result<Progress, LinkError> {
        let head = self.encode(header);
        if let Some(records) = &mut self.records {
            return records.send(&self.socket, &head, payload, &mut self.written);
        }
        let parts = unwritten(&head, payload, self.written).map(IoSlice::new);
        let sent = rustix::net::sendmsg(&self.socket, &parts, &mut SendAncillaryBuffer::default(), sys::SEND);
        self.count(sent, payload.len())
    }

    /// Like [`send`](Self::send), but the kernel takes no copy: `payload` must stay as it is until the peer has it.
    pub fn send_zero_copy(
        &mut self,
        header: &Header,
        payload: &[u8],
        splicer: &mut Splicer,
    ) -> Result<Progress, LinkError> {
        if self.records.is_some() {
            return self.send(header, payload);
        }
        let Some(offset) = self.written.checked_sub(Header::SIZE) else {
            let sent =
                rustix::net::send(&self.socket, &self.encode(header)[self.written..], sys::SEND | sys::MORE);
            let step = self.count(sent, payload.len())?;
            return if self.written == Header::SIZE {
                self.send_zero_copy(header, payload, splicer)
            } else {
                Ok(step)
            };
        };
        match splicer.send(self.socket.as_fd(), &payload[offset..]) {
            Some(sent) => self.count(sent, payload.len()),
            None => self.send(header, payload),
        }
    }

    #[inline]
    fn encode(&self, header: &Header) -> [u8; Header::SIZE] {
        let mut bytes = header.encode();
        bytes[Header::NEXT] = self.next_sent;
        bytes
    }

    /// Counts what was `sent` of a frame whose payload has `len` bytes.
    #[inline]
    fn count(&mut self, sent: Result<usize, Errno>, len: usize) -> Result<Progress, LinkError> {
        match sent {
            Ok(count) if self.written + count == Header::SIZE + len => {
                self.written = 0;
                Ok(Progress::Done)
            }
            Ok(count) => {
                self.written += count;
                Ok(Progress::Moved)
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(Progress::Stuck),
            Err(errno) => Err(LinkError::Closed(errno.into())),
        }
    }

    /// Receives a frame with exactly the header `expected`; `payload` has that header's length.
    pub fn receive(&mut self, expected: &Header, payload: &mut [u8]) -> Result<Progress, LinkError> {
        let before = self.received;
        let mut filled = match self.received {
            Some(filled) => filled,
            None => match self.begin(expected, payload)? {
                Some(filled) => filled,
                None => return Ok(Progress::Stuck),
            },
        };
        if filled < payload.len() {
            filled += read(
                &self.socket,
                self.backlog.as_deref(),
                self.records.as_deref_mut(),
                &mut payload[filled..],
            )?;
        }
        self.received = (filled < payload.len()).then_some(filled);
        Ok(match self.received {
            None => Progress::Done,
            now if now == before => Progress::Stuck,
            _ => Progress::Moved,
        })
    }

    /// Accepts the next header, if it has come, and returns how much of the payload came with it.
    fn begin(&mut self, expected: &Header, payload: &mut [u8]) -> Result<Option<usize>, LinkError> {
        let mut in_place = 0;
        let reads_socket = self.backlog.is_none() && self.records.is_none();
        if self.buffered().is_empty() && payload.len() > READ_AHEAD && reads_socket {
            // One call for the header and the payload. After a wrong header the output is unspecified anyway.
            let mut parts = [IoSliceMut::new(&mut self.ahead[..Header::SIZE]), IoSliceMut::new(payload)];
            let count = arrived(rustix::io::readv(&self.socket, &mut parts))?;
            (self.taken, self.filled) = (0, count.min(Header::SIZE));
            if count < Header::SIZE {
                return Ok(None);
            }
            in_place = count - Header::SIZE;
        }
        match self.peek()? {
            None => Ok(None),
            Some(header) if header != *expected => Err(LinkError::Unexpected(header)),
            Some(_) => {
                self.next_received = self.buffered()[Header::NEXT];
                let mut rest = &self.buffered()[Header::SIZE..];
                let copied = rest.len().min(payload.len());
                rest.copy_to_slice(&mut payload[..copied]);
                self.taken += Header::SIZE + copied;
                Ok(Some(in_place + copied))
            }
        }
    }

    /// The next frame's header, if it has come. None while a payload is half read.
    pub fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        if self.received.is_some() {
            return Ok(None);
        }
        if self.buffered().len() < Header::SIZE {
            self.compact();
            let room = &mut self.ahead[self.filled..];
            self.filled += read(&self.socket, self.backlog.as_deref(), self.records.as_deref_mut(), room)?;
        }
        Ok(self.buffered().first_chunk().map(Header::decode))
    }

    /// Like [`receive`](Self::receive), into a buffer from `pool` that stays here until [`release`](Self::release).
    pub fn hold(&mut self, expected: &Header, pool: &mut Vec<BytesMut>) -> Result<Progress, LinkError> {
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

    #[inline]
    pub fn held(&self, len: usize) -> &[u8] {
        &self.held[..len]
    }

    #[inline]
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

    #[inline]
    fn buffered(&self) -> &[u8] {
        &self.ahead[self.taken..self.filled]
    }

    fn compact(&mut self) {
        self.ahead.copy_within(self.taken..self.filled, 0);
        (self.taken, self.filled) = (0, self.filled - self.taken);
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        // This wakes the backlog's task, which holds the socket open.
        if self.backlog.take().is_some() {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl AsFd for TcpLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Records {
    /// A frame has begun once any of it is `encrypted`, and is done only when the kernel has all its records.
    #[inline(never)]
    fn send(
        &mut self,
        socket: &TcpStream,
        head: &[u8; Header::SIZE],
        payload: &[u8],
        encrypted: &mut usize,
    ) -> Result<Progress, LinkError> {
        let mut progress = Progress::Stuck;
        loop {
            let flushed = self.writer.flush(|bytes| {
                let count = rustix::net::send(socket, bytes, sys::SEND)?;
                progress = Progress::Moved;
                Ok(count)
            });
            match flushed {
                Ok(()) => {}
                Err(error) if must_wait(&error) => return Ok(progress),
                Err(error) => return Err(LinkError::Closed(error)),
            }
            if *encrypted >= Header::SIZE + payload.len() {
                *encrypted = 0;
                return Ok(Progress::Done);
            }
            *encrypted += self.writer.push(unwritten(head, payload, *encrypted));
            progress = Progress::Moved;
        }
    }

    #[inline(never)]
    fn read(
        &mut self,
        socket: &TcpStream,
        backlog: Option<&Backlog>,
        into: &mut [u8],
    ) -> Result<usize, LinkError> {
        match self.reader.read(into, |room| Ok(read_raw(socket, backlog, room)?)) {
            Ok(count) => arrived(Ok(count)),
            Err(error) if must_wait(&error) => Ok(0),
            Err(error) if Damage::of(&error) == Some(Damage::Changed) => Err(LinkError::Damaged),
            Err(error) => Err(LinkError::Closed(error)),
        }
    }
}

fn must_wait(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// What is left of a frame after its first `written` bytes.
#[inline]
fn unwritten<'a>(head: &'a [u8; Header::SIZE], payload: &'a [u8], written: usize) -> [&'a [u8]; 2] {
    [&head[written.min(Header::SIZE)..], &payload[written.saturating_sub(Header::SIZE)..]]
}

#[inline]
fn read(
    socket: &TcpStream,
    backlog: Option<&Backlog>,
    records: Option<&mut Records>,
    into: &mut [u8],
) -> Result<usize, LinkError> {
    match records {
        None => arrived(read_raw(socket, backlog, into)),
        Some(records) => records.read(socket, backlog, into),
    }
}

#[inline]
fn read_raw(socket: &TcpStream, backlog: Option<&Backlog>, into: &mut [u8]) -> Result<usize, Errno> {
    match backlog {
        None => rustix::net::recv(socket, into, RecvFlags::empty()).map(|(count, _)| count),
        Some(backlog) => backlog.read(socket, into),
    }
}

/// The bytes that a read brought: 0 if there are none yet.
#[inline]
fn arrived(read: Result<usize, Errno>) -> Result<usize, LinkError> {
    match read {
        Ok(0) => Err(LinkError::hung_up()),
        Ok(count) => Ok(count),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(errno) => Err(LinkError::Closed(errno.into())),
    }
}
