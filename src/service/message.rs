//! A service's messages, each one frame.
//!
//! The payload is a name, an encoded value and a raw tensor. The label holds the call's number; the lengths of
//! the name (16 bits) and the value (32), then the tensor's element type (8); and a word that depends on the kind.

use std::{
    any::Any,
    io::{self, IoSlice},
};

use tokio::{io::AsyncReadExt, sync::Mutex};

use crate::{
    Element,
    net::connection::{Reader, Writer},
    reduce::{ElementType, bytes_of_mut},
    transport::frame::{Header, Kind},
};

/// The client's first message, whose name is the worker's, if it is one. The reply's word is the server's limit.
/// A server that cannot take the client answers with a failure.
pub(super) const HELLO: Kind = Kind(16);
/// Its word is the deadline, in microseconds from now.
pub(super) const CALL: Kind = Kind(17);
pub(super) const STOP: Kind = Kind(18);
pub(super) const REPLY: Kind = Kind(19);
/// Its value is the error.
pub(super) const FAILURE: Kind = Kind(20);
/// Belongs to no call, and is ignored. A client that has ended makes the next write after it fail.
pub(super) const PROBE: Kind = Kind(21);

/// The bytes in a message, whatever the server allows.
pub(super) const MAX_MESSAGE: usize = 1 << 30;
/// The bytes in the name of a handler or of a worker.
pub(super) const MAX_NAME: usize = 255;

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

    /// Cancel safe. The message must be within the limits.
    pub async fn write(self, writer: &Mutex<Writer>) -> io::Result<()> {
        let Self { kind, call, word, name, value, element, tensor } = self;
        let lengths = name.len() as u64 | (value.len() as u64) << 16 | u64::from(element.code()) << 48;
        let header = Header { len: self.size() as u32, kind, label: [call, lengths, word] }.encode();
        writer.lock().await.write(&mut [&header[..], name.as_bytes(), value, tensor].map(IoSlice::new)).await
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
    /// Whether the value was skipped for lack of memory.
    no_memory: bool,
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
        let mut name = vec![0; name];
        reader.read_exact(&mut name).await?;
        let name = String::from_utf8_lossy(&name).into();
        let Ok(mut bytes) = bytemuck::try_zeroed_vec(value) else {
            skip(reader, value).await?;
            return Ok(Self { kind, call, word, name, value: Vec::new(), element, len, no_memory: true });
        };
        reader.read_exact(&mut bytes).await?;
        Ok(Self { kind, call, word, name, value: bytes, element, len, no_memory: false })
    }

    /// Reads the tensor into a new `Vec` of the `wanted` type, or else skips it.
    pub async fn tensor(&self, reader: &mut Reader, wanted: Option<Shape>) -> io::Result<Body> {
        let mut body = match wanted.filter(|shape| self.len == 0 || shape.element == self.element) {
            _ if self.no_memory => Err(Skipped::NoMemory),
            Some(shape) => (shape.allocate)(self.len / shape.element.size()).ok_or(Skipped::NoMemory),
            None => Err(Skipped::WrongType),
        };
        match &mut body {
            Ok(tensor) => {
                reader.read_exact(tensor.bytes_mut()).await?;
            }
            Err(_) => skip(reader, self.len).await?,
        }
        Ok(body)
    }
}

async fn skip(reader: &mut Reader, len: usize) -> io::Result<()> {
    tokio::io::copy(&mut reader.take(len as u64), &mut tokio::io::sink()).await?;
    Ok(())
}

/// What follows a [`Head`].
pub(super) type Body = Result<Box<dyn Tensor>, Skipped>;

pub(super) enum Skipped {
    WrongType,
    /// For the tensor, or for the value before it.
    NoMemory,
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
    allocate: fn(usize) -> Option<Box<dyn Tensor>>,
}

impl Shape {
    pub fn of<T: Element>() -> Self {
        Self {
            element: crate::reduce::type_of::<T>(),
            allocate: |len| Some(Box::new(bytemuck::try_zeroed_vec::<T>(len).ok()?)),
        }
    }
}

/// The `Vec` that [`Shape::of`] the same type has made.
pub(super) fn into_vec<T: Element>(tensor: Box<dyn Tensor>) -> Vec<T> {
    *(tensor as Box<dyn Any>).downcast().expect("a tensor has the type of its shape")
}
