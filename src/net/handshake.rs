//! The start of every connection: both ends are authenticated with the job's secret, which is never sent.
//!
//! ```text
//! dialler → greeting: "rankwise", version (u32), nonce (16 bytes)
//!         ← greeting
//! dialler → purpose (24 bytes), proof
//!         ← 1 and a proof, or 0
//! ```
//!
//! A proof is the HMAC-SHA256, keyed with the secret, of the prover's role, both greetings and the
//! purpose. Fresh nonces make a recorded one useless. Integers are little-endian.

use std::io;

use bytes::{Buf, BufMut};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{config::Secret, sys};

/// Changes with any change to frames, control messages, shared memory or plans.
pub(crate) const VERSION: u32 = 4;
const MAGIC: [u8; 8] = *b"rankwise";

type Greeting = [u8; 28];
type Proof = [u8; 32];

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A rank, to the coordinator.
    Coordinator,
    /// A host's agent, to the launcher.
    Agent { index: u32 },
    /// A rank, to another rank.
    Link(LinkId),
    /// A cache of the job's store, to the next one up.
    Store,
    /// `rankwise status` or `profile`, to a coordinator or a service.
    Observer,
    /// A client, to a service.
    Service,
}

/// Which link a connection is. Ranks have their numbers in the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkId {
    pub world: u64,
    pub generation: u32,
    pub from: u32,
    pub to: u32,
    /// Whether it carries messages from `from` to `to`, rather than collectives.
    pub messages: bool,
    /// Which of the link's connections this is, and how many it has: at most 16.
    pub connection: u8,
    pub connections: u8,
}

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
}

impl Refusal {
    /// Whether the other end only dropped us, as a busy [`Acceptor`](super::acceptor::Acceptor) may, so that another attempt can work.
    pub fn is_transient(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
        matches!(self, Self::Io(cause) if matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe | WouldBlock))
    }
}

pub(crate) async fn dial<S>(stream: &mut S, secret: &Secret, purpose: Purpose) -> Result<(), Refusal>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let ours = greeting()?;
    stream.write_all(&ours).await?;
    let theirs = read_greeting(stream).await?;
    check_version(&theirs)?;
    let purpose = purpose.encode();
    let mac = |role| mac(secret, role, [&ours, &theirs, &purpose]);
    stream.write_all(&[&purpose[..], &mac(b'd').finalize().into_bytes()].concat()).await?;
    if stream.read_u8().await? != 1 {
        return Err(Refusal::Secret);
    }
    let proof: Proof = read(stream).await?;
    mac(b'a').verify_slice(&proof).map_err(|_| Refusal::Secret)
}

/// A dialler that is authenticated, and waits for [`Authenticated::confirm`].
pub(crate) struct Authenticated {
    purpose: Purpose,
    proof: Proof,
}

pub(crate) async fn answer<S>(stream: &mut S, secret: &Secret) -> Result<Authenticated, Refusal>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let theirs = read_greeting(stream).await?;
    let ours = greeting()?;
    stream.write_all(&ours).await?;
    check_version(&theirs)?;
    let purpose: [u8; 24] = read(stream).await?;
    let proof: Proof = read(stream).await?;
    let mac = |role| mac(secret, role, [&theirs, &ours, &purpose]);
    if mac(b'd').verify_slice(&proof).is_err() {
        stream.write_u8(0).await?;
        return Err(Refusal::Secret);
    }
    let purpose = Purpose::decode(&purpose).ok_or(Refusal::NotRankwise)?;
    Ok(Authenticated { purpose, proof: mac(b'a').finalize().into_bytes().into() })
}

impl Authenticated {
    /// From here on the dialler counts on the connection, so no deadline may drop it.
    pub async fn confirm(self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<Purpose> {
        stream.write_all(&[&[1], &self.proof[..]].concat()).await?;
        Ok(self.purpose)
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

fn mac(secret: &Secret, role: u8, transcript: [&[u8]; 3]) -> Hmac<Sha256> {
    let mac =
        Hmac::<Sha256>::new_from_slice(secret.expose().as_bytes()).expect("HMAC takes a key of any length");
    transcript.into_iter().fold(mac.chain_update([role]), Mac::chain_update)
}

impl Purpose {
    pub fn encode(self) -> [u8; 24] {
        let mut bytes = [0; 24];
        let mut out = &mut bytes[..];
        match self {
            Self::Coordinator => out.put_u16_le(1),
            Self::Store => out.put_u16_le(4),
            Self::Observer => out.put_u16_le(5),
            Self::Service => out.put_u16_le(6),
            Self::Agent { index } => {
                out.put_u16_le(2);
                out.put_u32_le(index);
            }
            Self::Link(id) => {
                out.put_u16_le(3);
                out.put_u64_le(id.world);
                out.put_u32_le(id.generation);
                out.put_u32_le(id.from);
                out.put_u32_le(id.to);
                out.put_u8(id.connection << 1 | u8::from(id.messages));
                out.put_u8(id.connections);
            }
        }
        bytes
    }

    pub fn decode(bytes: &[u8; 24]) -> Option<Self> {
        let mut bytes = &bytes[..];
        Some(match bytes.get_u16_le() {
            1 => Self::Coordinator,
            2 => Self::Agent { index: bytes.get_u32_le() },
            3 => Self::Link(LinkId {
                world: bytes.get_u64_le(),
                generation: bytes.get_u32_le(),
                from: bytes.get_u32_le(),
                to: bytes.get_u32_le(),
                messages: bytes[0] & 1 == 1,
                connection: bytes.get_u8() >> 1,
                connections: bytes.get_u8(),
            }),
            4 => Self::Store,
            5 => Self::Observer,
            6 => Self::Service,
            _ => return None,
        })
    }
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
        [there, back]: [Option<usize>; 2],
    ) -> (Result<(), Refusal>, Result<Purpose, Refusal>) {
        let [dialler, answerer] = secrets.map(|secret| Secret::new(secret.into()));
        let ((near, near_wire), (far, far_wire)) = (duplex(256), duplex(256));
        let ((near_out, near_in), (far_out, far_in)) =
            (tokio::io::split(near_wire), tokio::io::split(far_wire));
        let dialling = async |mut stream: DuplexStream| dial(&mut stream, &dialler, purpose).await;
        let answering = async |mut stream: DuplexStream| {
            Ok(answer(&mut stream, &answerer).await?.confirm(&mut stream).await?)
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
            assert!(
                matches!(handshake(["a", "a"], purpose, [None; 2]), (Ok(()), Ok(heard)) if heard == purpose)
            );
        }
    }

    #[test]
    fn different_secrets_are_refused_at_both_ends() {
        for secrets in [["a", "b"], ["", "a"], ["a", ""]] {
            assert!(matches!(
                handshake(secrets, LINK, [None; 2]),
                (Err(Refusal::Secret), Err(Refusal::Secret))
            ));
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
            block_on(dial(&mut dialler, &secret, LINK)).err(),
            block_on(answer(&mut listener, &secret)).err(),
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
        for at in 0..28 + 24 + 32 {
            assert!(
                matches!(handshake(["a", "a"], LINK, [Some(at), None]), (Err(_), Err(_))),
                "byte {at} there"
            );
        }
        for at in 0..28 + 1 + 32 {
            assert!(handshake(["a", "a"], LINK, [None, Some(at)]).0.is_err(), "byte {at} back");
        }
    }

    #[test]
    fn dialler_refuses_its_own_proof_as_an_answer() {
        let ((mut near, mut far), secret) = (duplex(256), Secret::new("a".into()));
        let mirror = async {
            let greeting: Greeting = read(&mut far).await?;
            far.write_all(&greeting).await?;
            let claim: [u8; 24 + 32] = read(&mut far).await?;
            far.write_all(&[&[1], &claim[24..]].concat()).await
        };
        let outcomes = block_on(async { tokio::join!(dial(&mut near, &secret, LINK), mirror) });
        assert!(matches!(outcomes, (Err(Refusal::Secret), Ok(()))));
    }
}
