//! The start of every connection: both ends are authenticated with the job's secret, which is never sent.
//!
//! ```text
//! dialler → greeting: "rankwise", version (u32), nonce (16 bytes)
//!         ← greeting, socket id (16 bytes)
//! dialler → purpose (24 bytes), whether it encrypts (1 byte), proof, [key share]
//!         ← 1, proof, [key share]; or 0 if the secrets differ, or 2 if the ends disagree on encrypting
//! ```
//!
//! A proof is the HMAC-SHA256, keyed with the secret, of the prover's role and all that precedes
//! the first proof. Fresh nonces make a recorded one useless. Integers are little-endian.
//!
//! The [`Policy`] says whether to encrypt. The key shares are the two messages of a [Noise handshake](super::noise),
//! whose prologue is what the proofs cover. Proofs are far cheaper, so strangers and plain links cost no key exchange.

use std::{io, ops::Deref};

use bytes::Buf;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub(crate) use super::purpose::{LinkId, Purpose};
use super::{
    noise::{KeyExchange, KeyShare, Keys},
    policy::{Policy, SocketId},
};
use crate::{config::Secret, sys, text::on_or_off};

/// Changes with any change to frames, control messages, shared memory or plans.
pub(crate) const VERSION: u32 = 7;
const MAGIC: [u8; 8] = *b"rankwise";

type Greeting = [u8; 28];
type Proof = [u8; 32];
/// A purpose, and 1 if the connection is encrypted.
type Request = [u8; 25];

const OTHER_SECRET: u8 = 0;
const ACCEPTED: u8 = 1;
const OTHER_ENCRYPTION: u8 = 2;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("{}", sys::explain(.0))]
    Io(#[from] io::Error),
    #[error("what answers there is not rankwise")]
    NotRankwise,
    #[error(
        "it speaks protocol version {0} and this program version {VERSION}; use one release of rankwise throughout"
    )]
    Version(u32),
    #[error("the secrets differ: it belongs to another job, or RANKWISE_SECRET is wrong")]
    Secret,
    #[error(
        "encryption is {} here and {} there; give both the same RANKWISE_ENCRYPT",
        on_or_off(*.ours), on_or_off(!*.ours)
    )]
    Encryption { ours: bool },
}

impl Refusal {
    /// Whether the other end only dropped us, as a busy [`Acceptor`](super::acceptor::Acceptor) may, so that another attempt can work.
    pub fn is_transient(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        matches!(self, Self::Io(cause) if matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe | WouldBlock))
    }
}

/// A stream that has passed the handshake. It lends the stream, for its addresses and options.
pub(crate) struct Established<S> {
    pub stream: S,
    /// With keys, the stream carries [records](super::record).
    pub keys: Option<Keys>,
}

impl<S> Deref for Established<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.stream
    }
}

pub(crate) async fn dial<S>(
    mut stream: S,
    secret: &Secret,
    purpose: Purpose,
    policy: Policy,
) -> Result<Established<S>, Refusal>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let ours = greeting()?;
    stream.write_all(&ours).await?;
    let theirs = read_greeting(&mut stream).await?;
    check_version(&theirs)?;
    let socket_id: SocketId = read(&mut stream).await?;
    let encrypt = policy.encrypts(purpose, socket_id);
    let request = [&purpose.encode()[..], &[encrypt.into()]].concat();
    let transcript = [&ours[..], &theirs, &socket_id, &request].concat();
    let mut message = [&request[..], &mac(secret, b'd', &transcript).finalize().into_bytes()].concat();
    let mut exchange = encrypt.then(|| KeyExchange::new(true, secret.expose(), &transcript)).transpose()?;
    if let Some(exchange) = &mut exchange {
        message.extend_from_slice(&exchange.write()?);
    }
    stream.write_all(&message).await?;
    match stream.read_u8().await? {
        ACCEPTED => {}
        OTHER_ENCRYPTION => return Err(Refusal::Encryption { ours: encrypt }),
        _ => return Err(Refusal::Secret),
    }
    let proof: Proof = read(&mut stream).await?;
    mac(secret, b'a', &transcript).verify_slice(&proof).map_err(|_| Refusal::Secret)?;
    if let Some(exchange) = &mut exchange {
        exchange.read(&read(&mut stream).await?)?;
    }
    Ok(Established { stream, keys: exchange.map(KeyExchange::finish).transpose()? })
}

/// A dialler that is authenticated, and waits for [`Authenticated::confirm`].
pub(crate) struct Authenticated {
    purpose: Purpose,
    proof: Proof,
    exchange: Option<KeyExchange>,
}

pub(crate) async fn answer<S>(
    stream: &mut S,
    secret: &Secret,
    policy: Policy,
) -> Result<Authenticated, Refusal>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let theirs = read_greeting(stream).await?;
    let ours = [&greeting()?[..], &policy.socket_id].concat();
    stream.write_all(&ours).await?;
    check_version(&theirs)?;
    let request: Request = read(stream).await?;
    let proof: Proof = read(stream).await?;
    let [purpose @ .., encrypt] = request;
    // Closing with it unread could discard a refusal.
    let share: Option<KeyShare> = if encrypt == 1 { Some(read(stream).await?) } else { None };
    let transcript = [&theirs[..], &ours, &request].concat();
    if mac(secret, b'd', &transcript).verify_slice(&proof).is_err() {
        stream.write_u8(OTHER_SECRET).await?;
        return Err(Refusal::Secret);
    }
    let purpose = Purpose::decode(&purpose).ok_or(Refusal::NotRankwise)?;
    if !policy.allows(purpose, share.is_some()) {
        stream.write_u8(OTHER_ENCRYPTION).await?;
        return Err(Refusal::Encryption { ours: share.is_none() });
    }
    let mut exchange = None;
    if let Some(share) = share {
        exchange.insert(KeyExchange::new(false, secret.expose(), &transcript)?).read(&share)?;
    }
    Ok(Authenticated {
        purpose,
        proof: mac(secret, b'a', &transcript).finalize().into_bytes().into(),
        exchange,
    })
}

impl Authenticated {
    /// From here on the dialler counts on the connection, so no deadline may drop it.
    pub async fn confirm<S: AsyncWrite + Unpin>(
        self,
        mut stream: S,
    ) -> io::Result<(Established<S>, Purpose)> {
        let Self { purpose, proof, mut exchange } = self;
        let mut message = [&[ACCEPTED], &proof[..]].concat();
        if let Some(exchange) = &mut exchange {
            message.extend_from_slice(&exchange.write()?);
        }
        let keys = exchange.map(KeyExchange::finish).transpose()?;
        stream.write_all(&message).await?;
        Ok((Established { stream, keys }, purpose))
    }
}

fn greeting() -> io::Result<Greeting> {
    let mut greeting: Greeting = sys::random()?;
    greeting[..8].copy_from_slice(&MAGIC);
    greeting[8..12].copy_from_slice(&VERSION.to_le_bytes());
    Ok(greeting)
}

async fn read_greeting(stream: &mut (impl AsyncRead + Unpin)) -> Result<Greeting, Refusal> {
    let mut greeting = [0; 28];
    stream.read_exact(&mut greeting[..8]).await?;
    if greeting[..8] != MAGIC {
        return Err(Refusal::NotRankwise);
    }
    stream.read_exact(&mut greeting[8..]).await?;
    Ok(greeting)
}

fn check_version(greeting: &Greeting) -> Result<(), Refusal> {
    match (&greeting[8..]).get_u32_le() {
        VERSION => Ok(()),
        other => Err(Refusal::Version(other)),
    }
}

async fn read<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

fn mac(secret: &Secret, role: u8, transcript: &[u8]) -> Hmac<Sha256> {
    let mac =
        Hmac::<Sha256>::new_from_slice(secret.expose().as_bytes()).expect("HMAC takes a key of any length");
    mac.chain_update([role]).chain_update(transcript)
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};

    use super::*;
    use crate::sys::block_on;

    const LINK: Purpose = Purpose::Link(LinkId {
        world: 1 << 40,
        generation: 2,
        from: 3,
        to: 4,
        messages: true,
        connection: 5,
        connections: 6,
    });

    /// Carries bytes one way, and flips a bit of byte number `flip`.
    async fn carry(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, flip: Option<usize>) {
        for at in 0.. {
            let Ok(byte) = from.read_u8().await else { break };
            let _ = to.write_u8(byte ^ u8::from(flip == Some(at))).await;
        }
        let _ = to.shutdown().await;
    }

    /// What the dialler and the answerer conclude, with a bit flipped on the way there or back.
    fn handshake(
        secrets: [&str; 2],
        purpose: Purpose,
        encrypts: [bool; 2],
        [there, back]: [Option<usize>; 2],
    ) -> (Result<(), Refusal>, Result<Purpose, Refusal>) {
        let policies = encrypts.map(Policy::tcp);
        let [dialler, answerer] = secrets.map(|secret| Secret::new(secret.into()));
        let ((near, near_wire), (far, far_wire)) = (duplex(256), duplex(256));
        let ((near_out, near_in), (far_out, far_in)) =
            (tokio::io::split(near_wire), tokio::io::split(far_wire));
        let dialling =
            async |stream: DuplexStream| dial(stream, &dialler, purpose, policies[0]).await.map(drop);
        let answering = async |mut stream: DuplexStream| {
            Ok(answer(&mut stream, &answerer, policies[1]).await?.confirm(stream).await?.1)
        };
        let (dialled, answered, (), ()) = block_on(async {
            tokio::join!(
                dialling(near),
                answering(far),
                carry(near_out, far_in, there),
                carry(far_out, near_in, back)
            )
        });
        (dialled, answered)
    }

    #[test]
    fn equal_secrets_carry_every_purpose() {
        for purpose in [Purpose::Coordinator, Purpose::Agent { index: 9 }, LINK, Purpose::Store] {
            for encrypt in [false, true] {
                let outcomes = handshake(["a", "a"], purpose, [encrypt; 2], [None; 2]);
                assert!(matches!(outcomes, (Ok(()), Ok(heard)) if heard == purpose));
            }
        }
    }

    #[test]
    fn different_secrets_are_refused_at_both_ends() {
        for secrets in [["a", "b"], ["", "a"], ["a", ""]] {
            for encrypts in [[false; 2], [true; 2], [true, false]] {
                let outcomes = handshake(secrets, LINK, encrypts, [None; 2]);
                assert!(matches!(outcomes, (Err(Refusal::Secret), Err(Refusal::Secret))));
            }
        }
    }

    #[test]
    fn ends_that_disagree_on_encrypting_are_both_told() {
        let (on, off) = ("encryption is on here and off there", "encryption is off here and on there");
        for (encrypts, expected) in [([true, false], [on, off]), ([false, true], [off, on])] {
            let (dialled, answered) = handshake(["a", "a"], LINK, encrypts, [None; 2]);
            assert!(dialled.unwrap_err().to_string().starts_with(expected[0]));
            assert!(answered.unwrap_err().to_string().starts_with(expected[1]));
        }
    }

    #[test]
    fn peer_of_version_1_is_refused_with_both_versions_at_either_end() {
        let secret = Secret::new("a".into());
        let old = || {
            let (near, mut far) = duplex(256);
            block_on(far.write_all(&[&b"rankwise"[..], &1u32.to_le_bytes(), &[7; 16]].concat())).unwrap();
            (near, far)
        };
        let ((mut dialler, _listener), (mut listener, mut old_dialler)) = (old(), old());
        let refusals = [
            block_on(dial(&mut dialler, &secret, LINK, Policy::UNIX)).err(),
            block_on(answer(&mut listener, &secret, Policy::UNIX)).err(),
        ];
        for refusal in refusals {
            let expected = format!("protocol version 1 and this program version {VERSION};");
            assert!(refusal.unwrap().to_string().contains(&expected));
        }
        // The old dialler is told our version, so that it can name both too.
        assert_eq!(block_on(read_greeting(&mut old_dialler)).unwrap()[8..12], VERSION.to_le_bytes());
    }

    #[test]
    fn no_byte_can_be_changed_on_the_way() {
        let share = size_of::<KeyShare>();
        for at in 0..28 + 25 + 32 + share {
            let outcomes = handshake(["a", "a"], LINK, [true; 2], [Some(at), None]);
            assert!(matches!(outcomes, (Err(_), Err(_))), "byte {at} there");
        }
        for at in 0..28 + 16 + 1 + 32 + share {
            assert!(handshake(["a", "a"], LINK, [true; 2], [None, Some(at)]).0.is_err(), "byte {at} back");
        }
    }

    #[test]
    fn dialler_refuses_its_own_proof_as_an_answer() {
        let ((mut near, mut far), secret) = (duplex(256), Secret::new("a".into()));
        let mirror = async {
            let greeting: Greeting = read(&mut far).await?;
            far.write_all(&[&greeting[..], &[0; 16]].concat()).await?;
            let claim: [u8; 25 + 32] = read(&mut far).await?;
            far.write_all(&[&[1], &claim[25..]].concat()).await
        };
        let outcomes = block_on(async { tokio::join!(dial(&mut near, &secret, LINK, Policy::UNIX), mirror) });
        assert!(matches!(outcomes, (Err(Refusal::Secret), Ok(()))));
    }
}
