//! Control messages on a stream: a little-endian `u32` length, then bincode.

use std::io;

use bincode::config::{Config, standard};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The largest control message. The peer_table of the largest job takes about half of it.
pub(crate) const MAX_MESSAGE: usize = 32 << 20;
/// Nearly all messages are at most this long.
const SMALL: usize = 128 << 10;

fn format() -> impl Config {
    // bincode charges each integer its full width, however short it is on the wire.
    standard().with_limit::<{ 8 * MAX_MESSAGE }>()
}

pub(crate) fn encode(message: &impl Serialize) -> io::Result<Bytes> {
    let mut bytes = vec![0; 4];
    let len =
        bincode::serde::encode_into_std_write(message, &mut bytes, format()).map_err(io::Error::other)?;
    check(len)?;
    bytes[..4].copy_from_slice(&(len as u32).to_le_bytes());
    Ok(bytes.into())
}

pub(crate) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    // bincode allocates what a string's length claims, up to its limit, so a small message gets a small limit.
    let decoded = match body.len() {
        ..=SMALL => bincode::serde::borrow_decode_from_slice(body, standard().with_limit::<{ 8 * SMALL }>()),
        _ => bincode::serde::borrow_decode_from_slice(body, format()),
    };
    decoded.map(|(message, _)| message).map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}

/// The largest encoding of a user's value.
const MAX_VALUE: usize = 1 << 30;

pub(crate) fn encode_value(value: &impl Serialize) -> Result<Vec<u8>, String> {
    match bincode::serde::encode_to_vec(value, standard()) {
        Ok(bytes) if bytes.len() > MAX_VALUE => {
            Err(format!("the value takes {} bytes, over the limit of {MAX_VALUE}", bytes.len()))
        }
        encoded => encoded.map_err(|cause| format!("the value cannot be encoded: {cause}")),
    }
}

pub(crate) fn decode_value<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    // As in `decode`, the limit bounds what a false length can allocate. An integer costs up to 16 bytes of it.
    use bincode::serde::borrow_decode_from_slice as decode;
    let decoded = match bytes.len() {
        ..=SMALL => decode(bytes, standard().with_limit::<{ 16 * SMALL }>()),
        len if len <= MAX_MESSAGE => decode(bytes, standard().with_limit::<{ 16 * MAX_MESSAGE }>()),
        _ => decode(bytes, standard().with_limit::<{ MAX_VALUE.saturating_mul(16) }>()),
    };
    let cause = match decoded {
        Ok((value, len)) if len == bytes.len() => return Ok(value),
        Ok(_) => "bytes are left over".into(),
        Err(cause) => cause.to_string(),
    };
    Err(format!("a value cannot be decoded as {}: {cause}", std::any::type_name::<T>()))
}

pub(crate) async fn write<T: Serialize>(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &T,
) -> io::Result<()> {
    stream.write_all(&encode(message)?).await
}

/// Not cancel safe.
pub(crate) async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let len = stream.read_u32_le().await? as usize;
    check(len)?;
    let mut body = vec![0; len];
    stream.read_exact(&mut body).await?;
    decode(&body)
}

fn check(len: usize) -> io::Result<()> {
    if len <= MAX_MESSAGE {
        return Ok(());
    }
    let problem = format!("a control message of {len} bytes is over the limit of {MAX_MESSAGE}");
    Err(io::Error::new(io::ErrorKind::InvalidData, problem))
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
    fn length_inside_a_message_is_checked_before_allocating() {
        let claim = encode(&(100u64 << 20)).unwrap();
        assert!(decode::<String>(&claim[4..]).unwrap_err().to_string().contains("Limit"));
        assert!(decode::<Vec<u64>>(&encode(&u64::MAX).unwrap()[4..]).is_err());
    }
}
