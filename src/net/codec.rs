//! Control messages on a stream: a little-endian `u32` length, then bincode.

use std::io;

use bincode::{
    BorrowDecode,
    config::standard,
    de::{
        Decoder, DecoderImpl,
        read::{BorrowReader, Reader, SliceReader},
    },
    enc::write::Writer,
    error::{DecodeError, EncodeError},
    serde::{BorrowCompat, BorrowedSerdeDecoder, encode_into_writer},
};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The largest control message. The peer table of the largest job takes about half of it.
pub(crate) const MAX_MESSAGE: usize = 32 << 20;
/// Nearly all messages are at most this long.
const SMALL: usize = 128 << 10;

/// A frame with no message, which is a heartbeat.
pub(super) const EMPTY_FRAME: [u8; 4] = [0; 4];

/// Appends to a `Vec` up to a limit. Passing it, or running out of memory, is an error.
struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl Bounded {
    #[cold]
    fn grow(&mut self, more: usize) -> Result<(), EncodeError> {
        let needed = self.bytes.len().saturating_add(more);
        if needed > self.limit {
            return Err(EncodeError::UnexpectedEnd);
        }
        let doubled = (2 * self.bytes.capacity()).max(needed).max(64).min(self.limit);
        let reserved = self.bytes.try_reserve_exact(doubled - self.bytes.len());
        reserved.map_err(|_| EncodeError::OtherString(format!("there is no memory for {doubled} bytes")))
    }
}

impl Writer for Bounded {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        if bytes.len() > self.bytes.capacity() - self.bytes.len() {
            self.grow(bytes.len())?;
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}

/// A writer or reader that costs a call for each integer. Control messages have hundreds of fields, and inlining
/// bincode's fast paths into each would slow the build more than it speeds a job.
struct OutOfLine<T>(T);

impl Writer for OutOfLine<&mut Bounded> {
    #[inline(never)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.0.write(bytes)
    }
}

/// With no `peek_read`, bincode leaves its fast paths out.
impl Reader for OutOfLine<SliceReader<'_>> {
    #[inline(never)]
    fn read(&mut self, bytes: &mut [u8]) -> Result<(), DecodeError> {
        self.0.read(bytes)
    }
}

impl<'a> BorrowReader<'a> for OutOfLine<SliceReader<'a>> {
    fn take_bytes(&mut self, length: usize) -> Result<&'a [u8], DecodeError> {
        self.0.take_bytes(length)
    }
}

type Encode<'a> = &'a dyn Fn(&mut Bounded) -> Result<(), EncodeError>;

/// Appends at most `limit` bytes to `prefix`. An error is the rest of a sentence about what was to be encoded.
fn encode_within(prefix: Vec<u8>, encode: Encode<'_>, limit: usize) -> Result<Vec<u8>, String> {
    let mut output = Bounded { limit: prefix.len() + limit, bytes: prefix };
    match encode(&mut output) {
        Ok(()) => Ok(output.bytes),
        Err(EncodeError::UnexpectedEnd) => {
            Err(format!("takes too many bytes: it is over the limit of {limit}"))
        }
        Err(EncodeError::OtherString(cause)) => Err(format!("cannot be encoded: {cause}")),
        Err(cause) => Err(format!("cannot be encoded: {cause}")),
    }
}

/// `message` as a frame.
pub(crate) fn encode(message: &impl Serialize) -> io::Result<Bytes> {
    frame(&|output| encode_into_writer(message, OutOfLine(output), standard()))
}

fn frame(encode: Encode<'_>) -> io::Result<Bytes> {
    let mut bytes = encode_within(EMPTY_FRAME.into(), encode, MAX_MESSAGE).map_err(|problem| {
        io::Error::new(io::ErrorKind::InvalidData, format!("a control message {problem}"))
    })?;
    let (header, body) = bytes.split_at_mut(EMPTY_FRAME.len());
    header.copy_from_slice(&(body.len() as u32).to_le_bytes());
    Ok(bytes.into())
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    check_memory(body).map_err(|problem| io::Error::new(io::ErrorKind::OutOfMemory, problem))?;
    let limit = 8 * if body.len() <= SMALL { SMALL } else { MAX_MESSAGE };
    let decoded = decode_within(OutOfLine(SliceReader::new(body)), limit).map(|(message, _)| message);
    decoded.map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}

/// Also returns whether any bytes are left over.
///
/// bincode allocates what a string's length claims, up to `limit`, so few bytes should get a small one. It
/// charges each integer its full width against that, however short it is on the wire.
fn decode_within<'a, T: DeserializeOwned>(
    reader: impl BorrowReader<'a>,
    limit: usize,
) -> Result<(T, bool), DecodeError> {
    // bincode's limit is part of its type, so each would compile every decoder again. This one is spent down.
    const MOST: usize = MAX_VALUE.saturating_mul(16);
    let mut decoder = DecoderImpl::new(reader, standard().with_limit::<MOST>(), ());
    decoder.claim_bytes_read(MOST - limit)?;
    let BorrowCompat(value) = BorrowDecode::borrow_decode(&mut decoder)?;
    Ok((value, decoder.reader().take_bytes(1).is_ok()))
}

/// The largest encoding of a user's value.
const MAX_VALUE: usize = 1 << 30;

fn encoder(value: &impl Serialize) -> impl Fn(&mut Bounded) -> Result<(), EncodeError> {
    move |output| encode_into_writer(value, output, standard())
}

pub(crate) fn encode_value(value: &impl Serialize) -> Result<Vec<u8>, String> {
    encode_within(Vec::new(), &encoder(value), MAX_VALUE).map_err(|problem| format!("the value {problem}"))
}

pub(crate) fn decode_value<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let failed = undecodable::<T>;
    check_memory(bytes).map_err(failed)?;
    let bound = [SMALL, MAX_MESSAGE].into_iter().find(|&bound| bytes.len() <= bound).unwrap_or(MAX_VALUE);
    // An integer is charged up to 16 bytes.
    match decode_within(SliceReader::new(bytes), bound.saturating_mul(16)) {
        Ok((value, false)) => Ok(value),
        Ok((_, true)) => Err(failed("bytes are left over".into())),
        Err(cause) => Err(failed(cause.to_string())),
    }
}

fn undecodable<T>(cause: String) -> String {
    format!("a value cannot be decoded as {}: {cause}", std::any::type_name::<T>())
}

/// [`encode_value`], with no limit but memory.
pub(crate) fn encode_state(state: &impl Serialize) -> Result<Vec<u8>, String> {
    encode_within(Vec::new(), &encoder(state), usize::MAX).map_err(|problem| format!("the state {problem}"))
}

/// Replaces `state`. A large one keeps its storage as far as its type allows, and so is unspecified after an error.
pub(crate) fn decode_state<T: DeserializeOwned>(bytes: &[u8], state: &mut T) -> Result<(), String> {
    if bytes.len() <= MAX_MESSAGE {
        *state = decode_value(bytes)?;
        return Ok(());
    }
    check_memory(bytes).map_err(undecodable::<T>)?;
    let mut decoder = BorrowedSerdeDecoder::from_slice(bytes, standard(), ());
    T::deserialize_in_place(decoder.as_deserializer(), state)
        .map_err(|cause| undecodable::<T>(cause.to_string()))?;
    match <u8 as serde::Deserialize>::deserialize(decoder.as_deserializer()) {
        Ok(_) => Err(undecodable::<T>("bytes are left over".into())),
        Err(_) => Ok(()),
    }
}

/// Fails if the value that `bytes` encode is unlikely to fit in memory. `Deserialize` aborts the process
/// when it cannot allocate, so this tries first, for as much as a `Vec` of these bytes would grow to.
fn check_memory(bytes: &[u8]) -> Result<(), String> {
    if bytes.len() > SMALL {
        let (mut probe, len) = (Vec::<u8>::new(), bytes.len().next_power_of_two());
        probe.try_reserve_exact(len).map_err(|_| format!("there is no memory for {len} bytes"))?;
        std::hint::black_box(probe);
    }
    Ok(())
}

/// The next message. Not cancel safe.
pub(crate) async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    decode(&read_frame(stream).await?)
}

/// The body of the next frame. Not cancel safe.
pub(super) async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let len = stream.read_u32_le().await? as usize;
    if len > MAX_MESSAGE {
        let problem = format!("a control message of {len} bytes is over the limit of {MAX_MESSAGE}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    let mut body = bytemuck::try_zeroed_vec(len).map_err(|()| io::ErrorKind::OutOfMemory)?;
    stream.read_exact(&mut body).await?;
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::block_on;

    #[test]
    fn messages_follow_each_other_and_a_cut_one_is_an_error() {
        // Small integers cost most against bincode's limit. These end on either side of `SMALL`.
        let messages = [0, 3, SMALL - 5, SMALL].map(|len| vec![7u64; len]);
        let stream = messages.each_ref().map(|message| encode(message).unwrap()).concat();
        let mut rest = &stream[..stream.len() - 1];
        for message in &messages[..3] {
            assert_eq!(&block_on(read::<Vec<u64>>(&mut rest)).unwrap(), message);
        }
        assert_eq!(decode::<Vec<u64>>(&stream[stream.len() - SMALL - 5..]).unwrap(), messages[3]);
        assert_eq!(block_on(read::<Vec<u64>>(&mut rest)).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn length_over_the_limit_is_refused_both_ways() {
        let claim = (MAX_MESSAGE as u32 + 1).to_le_bytes();
        let errors = [
            block_on(read::<()>(&mut &claim[..])).unwrap_err(),
            encode(&"x".repeat(MAX_MESSAGE)).unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.to_string().ends_with("is over the limit of 33554432")));
    }

    #[test]
    fn encoding_stops_at_the_limit_and_never_allocates_past_it() {
        // The length of these takes three bytes.
        let fits = encode_within(Vec::new(), &encoder(&vec![1u8; 997]), 1000).unwrap();
        assert_eq!((fits.len(), fits.capacity()), (1000, 1000));
        assert!(
            encode_within(Vec::new(), &encoder(&vec![1u8; 998]), 1000)
                .unwrap_err()
                .ends_with("limit of 1000")
        );

        struct Endless;
        impl Serialize for Endless {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_seq(0..usize::MAX)
            }
        }
        assert!(encode_within(Vec::new(), &encoder(&Endless), 1000).unwrap_err().ends_with("limit of 1000"));
    }

    #[test]
    fn length_inside_a_message_is_checked_before_allocating() {
        let claim = encode(&(100u64 << 20)).unwrap();
        assert!(decode::<String>(&claim[4..]).unwrap_err().to_string().contains("Limit"));
        assert!(decode::<Vec<u64>>(&encode(&u64::MAX).unwrap()[4..]).is_err());
    }
}
