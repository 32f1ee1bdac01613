//! A service's messages, each one frame.
//!
//! The payload is a name, an encoded value and a raw tensor. The label holds the call's number; the lengths of
//! the name (16 bits) and the value (32), then the tensor's element type (8); and a word that depends on the kind.

use std::{
    any::Any,
    io::{self, IoSlice},
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

use crate::{
    Element,
    reduce::{ElementType, bytes_of_mut},
    transport::frame::{Header, Kind},
};

/// The client's first message, whose name is the worker's, if it is one. The reply's word is the server's limit.
pub(super) const HELLO: Kind = Kind(16);
/// Its word is the deadline, in microseconds from now.
pub(super) const CALL: Kind = Kind(17);
pub(super) const STOP: Kind = Kind(18);
pub(super) const REPLY: Kind = Kind(19);
/// Its value is the error.
pub(super) const FAILURE: Kind = Kind(20);

/// The bytes in a message, whatever the server allows.
pub(super) const MAX_MESSAGE: usize = 1 << 30;
/// The bytes in the name of a handler or of a worker.
pub(super) const MAX_NAME: usize = 255;

pub(super) type Reader = BufReader<OwnedReadHalf>;

pub(super) fn split(stream: TcpStream) -> (Reader, Writer) {
    let (reader, socket) = stream.into_split();
    // Reads larger than the buffer go straight to their destination.
    (BufReader::new(reader), Writer { socket, unfinished: Bytes::new() })
}

#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    pub kind: Kind,
    pub call: u64,
    pub word: u64,
    pub name: &'a str,
    pub value: &'a [u8],
    pub element: ElementType,
    pub tensor: &'a [u8],
}

impl Message<'_> {
    pub fn empty(kind: Kind, call: u64) -> Self {
        Self { kind, call, word: 0, name: "", value: &[], element: ElementType::U8, tensor: &[] }
    }

    pub fn size(&self) -> usize {
        self.name.len() + self.value.len() + self.tensor.len()
    }
}

pub(super) struct Writer {
    socket: OwnedWriteHalf,
    /// The rest of a frame whose sender gave up. It goes first, so that other calls are not harmed.
    unfinished: Bytes,
}

impl Writer {
    /// Cancel safe. The message must be within the limits.
    pub async fn write(&mut self, message: Message<'_>) -> io::Result<()> {
        struct Frame<'a, 'b> {
            rest: &'a mut [IoSlice<'b>],
            begun: bool,
            unfinished: &'a mut Bytes,
        }

        impl Drop for Frame<'_, '_> {
            fn drop(&mut self) {
                if self.begun && !self.rest.is_empty() {
                    *self.unfinished = Vec::from_iter(self.rest.iter().map(|part| &**part)).concat().into();
                }
            }
        }

        if self.unfinished.has_remaining() {
            self.socket.write_all_buf(&mut self.unfinished).await?;
        }
        let Message { kind, call, word, name, value, element, tensor } = message;
        let lengths = name.len() as u64 | (value.len() as u64) << 16 | u64::from(element.code()) << 48;
        let header = Header { len: message.size() as u32, kind, label: [call, lengths, word] }.encode();
        let mut parts = [&header[..], name.as_bytes(), value, tensor].map(IoSlice::new);
        let mut frame = Frame { rest: &mut parts, begun: false, unfinished: &mut self.unfinished };
        while !frame.rest.is_empty() {
            let written =
                self.socket.write_vectored(frame.rest).await.inspect_err(|_| frame.begun = false)?;
            IoSlice::advance_slices(&mut frame.rest, written);
            frame.begun = true;
        }
        Ok(())
    }

    pub async fn close(&mut self) {
        let _ = self.socket.shutdown().await;
    }
}

/// A message up to its tensor, which must be read or skipped next.
pub(super) struct Head {
    pub kind: Kind,
    pub call: u64,
    pub word: u64,
    pub name: String,
    pub value: Vec<u8>,
    pub element: ElementType,
    /// The tensor's bytes.
    pub len: usize,
}

impl Head {
    pub async fn read(reader: &mut Reader, limit: usize) -> io::Result<Self> {
        let mut header = [0; Header::SIZE];
        reader.read_exact(&mut header).await?;
        let Header { len, kind, label: [call, lengths, word] } = Header::decode(&header);
        let (name, value) = (lengths as u16 as usize, (lengths >> 16) as u32 as usize);
        let tensor = (len as usize)
            .checked_sub(name.saturating_add(value))
            .filter(|_| len as usize <= limit && name <= MAX_NAME);
        let shape = ElementType::from_code((lengths >> 48) as u8)
            .zip(tensor)
            .filter(|(element, len)| len % element.size() == 0);
        let (element, len) = shape
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a malformed or oversized message"))?;
        let (mut name, mut value) = (vec![0; name], vec![0; value]);
        reader.read_exact(&mut name).await?;
        reader.read_exact(&mut value).await?;
        Ok(Self { kind, call, word, name: String::from_utf8_lossy(&name).into(), value, element, len })
    }

    /// Reads the tensor into a new `Vec` of its type, or skips it if it does not have that type.
    pub async fn tensor(
        &self,
        reader: &mut Reader,
        wanted: Option<Shape>,
    ) -> io::Result<Option<Box<dyn Tensor>>> {
        let Some(shape) = wanted.filter(|shape| self.len == 0 || shape.element == self.element) else {
            tokio::io::copy(&mut reader.take(self.len as u64), &mut tokio::io::sink()).await?;
            return Ok(None);
        };
        let mut tensor = (shape.allocate)(self.len / shape.element.size());
        reader.read_exact(tensor.bytes_mut()).await?;
        Ok(Some(tensor))
    }
}

/// A `Vec` of some element type.
pub(super) trait Tensor: Any + Send {
    fn bytes_mut(&mut self) -> &mut [u8];
}

impl<T: Element> Tensor for Vec<T> {
    fn bytes_mut(&mut self) -> &mut [u8] {
        bytes_of_mut(self)
    }
}

/// The type of tensor that someone expects.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub element: ElementType,
    allocate: fn(usize) -> Box<dyn Tensor>,
}

impl Shape {
    pub fn of<T: Element>() -> Self {
        Self { element: crate::reduce::type_of::<T>(), allocate: |len| Box::new(vec![T::default(); len]) }
    }
}

/// The `Vec` that [`Shape::of`] the same type has made.
pub(super) fn into_vec<T: Element>(tensor: Box<dyn Tensor>) -> Vec<T> {
    *(tensor as Box<dyn Any>).downcast().expect("a tensor has the type of its shape")
}
