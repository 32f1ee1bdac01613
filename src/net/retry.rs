//! Dialling again, with back-off.

use std::time::Duration;

use tokio::net::UnixStream;

use super::handshake::{self, Purpose, Refusal};
use crate::config::Secret;

/// A crowded door may drop a slow handshake, or be full for a moment.
const TRIES: u32 = 12;

/// Calls at a door on this host.
pub(crate) async fn dial_local(name: &str, secret: &Secret, purpose: Purpose) -> Result<UnixStream, Refusal> {
    let attempt = || async move {
        let mut socket = UnixStream::connect(name).await?;
        handshake::dial(&mut socket, secret, purpose).await.map(|()| socket)
    };
    retry(attempt).await
}

pub(crate) async fn retry<T, F: Future<Output = Result<T, Refusal>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Refusal> {
    for doubling in 1..TRIES {
        match attempt().await {
            Err(refusal) if refusal.is_passing() => {
                tokio::time::sleep(Duration::from_millis(1 << doubling)).await
            }
            outcome => return outcome,
        }
    }
    attempt().await
}
