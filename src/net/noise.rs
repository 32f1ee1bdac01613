//! A connection's keys, from the handshake `NNpsk0` of the Noise Protocol Framework, which `snow` implements.
//!
//! Both ends make an X25519 key for this connection alone, so a secret that leaks later opens no recording.

use std::{
    io,
    sync::{Arc, Mutex},
};

use sha2::{Digest, Sha256};
use snow::{Builder, HandshakeState, TransportState};

use crate::sys::lock;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// What encrypting adds to a message.
pub(super) const TAG: usize = 16;
/// The most bytes that one message can carry.
pub(super) const MAX_PLAIN: usize = 65_535 - TAG;
/// A direction's key is replaced after this many messages, well within what AES-GCM can safely do with one.
const REKEY_AFTER: u64 = if cfg!(test) { 16 } else { 1 << 20 };

/// Either message of the handshake: a public key and a tag.
pub(crate) type KeyShare = [u8; 32 + TAG];

/// One end of the handshake. The initiator writes and then reads, and the responder reads and then writes.
pub(crate) struct KeyExchange(Box<HandshakeState>);

impl KeyExchange {
    /// It succeeds only if both ends have the same `secret` and the same `prologue`.
    pub fn new(is_initiator: bool, secret: &str, prologue: &[u8]) -> io::Result<Self> {
        let key = Sha256::new_with_prefix("rankwise pre-shared key").chain_update(secret).finalize().into();
        let build = || {
            let builder = Builder::new(PROTOCOL.parse()?).psk(0, &key)?.prologue(prologue)?;
            if is_initiator { builder.build_initiator() } else { builder.build_responder() }
        };
        build().map(|state| Self(Box::new(state))).map_err(failed)
    }

    pub fn write(&mut self) -> io::Result<KeyShare> {
        let mut share = [0; size_of::<KeyShare>()];
        self.0.write_message(&[], &mut share).map_err(failed)?;
        Ok(share)
    }

    pub fn read(&mut self, share: &KeyShare) -> io::Result<()> {
        self.0.read_message(share, &mut []).map(drop).map_err(failed)
    }

    pub fn finish(self) -> io::Result<Keys> {
        Ok(Keys(Arc::new(Mutex::new(self.0.into_transport_mode().map_err(failed)?))))
    }
}

fn failed(cause: snow::Error) -> io::Error {
    io::Error::other(format!("the key exchange failed: {cause}"))
}

/// A key and a count of messages for each direction. Clones share them.
#[derive(Clone)]
pub(crate) struct Keys(Arc<Mutex<TransportState>>);

impl Keys {
    /// Writes `plain`, which has at most [`MAX_PLAIN`] bytes, to `output` as the next message.
    pub(super) fn encrypt(&self, plain: &[u8], output: &mut [u8]) {
        let mut state = lock(&self.0);
        state.write_message(plain, output).expect("the message fits Noise's limit and its place");
        if state.sending_nonce().is_multiple_of(REKEY_AFTER) {
            state.rekey_outgoing();
        }
    }

    /// Returns whether `message` is the peer's next one. Only then has `output` got its bytes.
    #[must_use]
    pub(super) fn decrypt(&self, message: &[u8], output: &mut [u8]) -> bool {
        let mut state = lock(&self.0);
        let is_next = state.read_message(message, output).is_ok();
        if is_next && state.receiving_nonce().is_multiple_of(REKEY_AFTER) {
            state.rekey_incoming();
        }
        is_next
    }
}

#[cfg(any(test, fuzzing))]
impl Keys {
    /// Those of the two ends of a new connection.
    pub fn pair() -> [Self; 2] {
        let [mut near, mut far] = [true, false].map(|is_near| KeyExchange::new(is_near, "a", &[]).unwrap());
        far.read(&near.write().unwrap()).unwrap();
        near.read(&far.write().unwrap()).unwrap();
        [near, far].map(|end| end.finish().unwrap())
    }
}
