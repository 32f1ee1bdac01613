//! The fuzz target for services.

use std::io::Cursor;

use tokio::io::AsyncReadExt;

use super::{
    handler::{Failure, Handler},
    message::{FAILURE, Head, MAX_NAME},
};
use crate::{
    net::{Connection, codec},
    sys::block_on,
    transport::frame::Header,
};

const LIMIT: usize = 1000;

/// Reads `bytes` as calls to a handler, or as failures in reply. Each must be within the limit, and end where it says.
pub fn service(bytes: &[u8]) {
    let handler = Handler::new(true, async |_: (String, Vec<u64>), tensor: Vec<f32>| Ok(((), tensor)));
    let mut reader = Connection::new(Cursor::new(bytes.to_vec()), tokio::io::sink()).reader;
    let mut used = 0;
    block_on(async {
        while let Ok(head) = Head::read(&mut reader, LIMIT).await {
            let len = Header::decode(bytes[used..].first_chunk().unwrap()).len as usize;
            assert!(
                len <= LIMIT && head.value.len() + head.len <= len && head.name.chars().count() <= MAX_NAME
            );
            let Ok(tensor) = head.tensor(&mut reader, Some(handler.shape)).await else { return };
            used += Header::SIZE + len;
            if head.kind == FAILURE {
                let _ = codec::decode::<Failure>(&head.value);
            } else if let Ok(tensor) = tensor
                && let Ok(reply) = handler.run(&head.value, tensor).await
            {
                assert_eq!(reply.tensor.bytes(), &bytes[used - head.len..used]);
            }
            // The last byte of a call's number asks for the rest of the stream to be checked.
            if head.call >> 56 == 1 {
                let mut rest = Vec::new();
                reader.read_to_end(&mut rest).await.unwrap();
                return assert_eq!(rest, bytes.get(used..).unwrap_or_default());
            }
        }
    });
}
