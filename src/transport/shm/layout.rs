//! The sizes of a link's shared memory.

/// Slots in each queue of a mailbox.
pub(super) const DEPTH: usize = 32;
/// The most bytes in a ring.
pub(crate) const RING: usize = 1 << 20;
/// Payloads in a ring start at multiples of this, so that no two share a cache line.
pub(crate) const ALIGN: usize = 64;
/// The largest payload that travels in its slot.
pub(crate) const INLINE: usize = 32;
/// Slots in an overflow queue.
pub(crate) const OVERFLOW: usize = 16 << 10;

/// The ping-pong buffers of a link for messages.
pub(super) const MESSAGE_PING_PONG: usize = 128 << 10;

/// What a link's mailbox has besides its queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// Two ping-pong buffers of this size.
    Collectives(usize),
    /// Two overflow queues and two ping-pong buffers, which get memory as they are used.
    Messages,
}

impl Layout {
    /// For a rank with that many `neighbours`. Its ping-pong buffers together are at most a ring.
    pub fn for_collectives(neighbours: usize) -> Self {
        Self::Collectives(RING / neighbours.max(4).next_power_of_two())
    }
}
