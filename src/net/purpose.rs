//! What a connection is for, as its handshake says it.

use bytes::{Buf, BufMut};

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
