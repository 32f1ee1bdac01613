//! The header that precedes every payload, on both transports.
//!
//! On TCP it is 64 little-endian bytes: the payload's length (`u32`), the frame's kind (`u32`), a label
//! of three `u64`, one byte for the connection that has the link's next frame, and zeroes.
//! A collective puts its signature in the label of every frame.

use crate::signature::Label;

/// What a frame is for. Unknown values are carried as they are, so that they fail a comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind(pub u32);

impl Kind {
    pub const DATA: Self = Self(1);
    /// The sender has closed its world. The label's first word counts the collectives that it finished.
    pub const GOODBYE: Self = Self(2);
    /// These belong to point-to-point messages.
    pub const EAGER: Self = Self(3);
    pub const READY_TO_SEND: Self = Self(4);
    pub const CLEAR_TO_SEND: Self = Self(5);
    pub const CREDIT: Self = Self(6);
    /// The sender's further frames come over the link that the receiver has opened.
    pub const SWITCH_LINK: Self = Self(7);
    /// The text of the next place in the sender's program from which messages come.
    pub const SITE: Self = Self(8);
}

#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Header {
    pub len: u32,
    pub kind: Kind,
    pub label: Label,
}

/// Word by word: the derived version reloads the label as vectors, and stalls on the stores just made.
impl PartialEq for Header {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let ([a, b, c], [d, e, f]) = (self.label, other.label);
        self.len == other.len && self.kind == other.kind && (a ^ d) | (b ^ e) | (c ^ f) == 0
    }
}

impl Header {
    /// Half is padding. After 32 bytes, a payload would lie 16 bytes further into the kernel's page than a
    /// large `Vec` does into its own, and that copy takes AMD's Zen 3 twice as long.
    pub const SIZE: usize = 64;
    /// Where the byte for the next connection lies.
    pub const NEXT: usize = 32;

    /// The header of `len` bytes of data. Plans cut payloads far below 4 GiB.
    #[inline]
    pub fn data(label: Label, len: usize) -> Self {
        debug_assert!(u32::try_from(len).is_ok());
        Self { len: len as u32, kind: Kind::DATA, label }
    }

    pub fn goodbye(finished: u64) -> Self {
        Self { len: 0, kind: Kind::GOODBYE, label: [finished, 0, 0] }
    }

    #[inline]
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let [a, b, c] = self.label;
        let first = u64::from(self.len) | u64::from(self.kind.0) << 32;
        bytemuck::cast([first.to_le(), a.to_le(), b.to_le(), c.to_le(), 0, 0, 0, 0])
    }

    #[inline]
    pub fn decode(bytes: &[u8; Self::SIZE]) -> Self {
        let [first, a, b, c, ..] = bytemuck::cast::<_, [u64; 8]>(*bytes);
        let (first, label) = (u64::from_le(first), [u64::from_le(a), u64::from_le(b), u64::from_le(c)]);
        Self { len: first as u32, kind: Kind((first >> 32) as u32), label }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn header_is_little_endian_on_the_wire() {
        let header = super::Header::data([0x0a0b, 3, 4], 0x0102);
        let mut wire = [0; 64];
        wire[..10].copy_from_slice(&[2, 1, 0, 0, 1, 0, 0, 0, 0x0b, 0x0a]);
        (wire[16], wire[24]) = (3, 4);
        assert_eq!(header.encode(), wire);
        assert_eq!(super::Header::decode(&wire), header);
    }
}
