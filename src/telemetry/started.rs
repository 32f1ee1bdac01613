//! Statistics of started sends and receives. Many are in progress at once, so each has its own.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{
    Record, now,
    stats::{Message, WorldStats},
};
use crate::sys::lock;

pub(crate) struct MessageStats {
    world: Arc<WorldStats>,
    message: Message,
    bytes: usize,
    /// When it was started if it is being recorded, or else 0.
    start: u64,
    /// When its data first moved, or 0.
    first_moved: AtomicU64,
}

/// Shows a message as the program's call until it is dropped.
pub(crate) struct Awaited(Arc<WorldStats>, usize);

impl MessageStats {
    pub fn begin(world: Arc<WorldStats>, message: Message, bytes: usize) -> Self {
        let start = if world.registry.recording.load(Relaxed) { now() } else { 0 };
        Self { world, message, bytes, start, first_moved: AtomicU64::new(0) }
    }

    /// Its buffer is about to be read or written.
    #[inline]
    pub fn note_moving(&self) {
        if self.start != 0 && self.first_moved.load(Relaxed) == 0 {
            self.first_moved.store(now(), Relaxed);
        }
    }

    /// The program has begun to wait for it. These statistics must stay where they are from now on.
    pub fn show(&self) -> Awaited {
        lock(&self.world.awaited).get_or_insert_with(self.key(), || (self.message, now()));
        Awaited(self.world.clone(), self.key())
    }

    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// It has succeeded.
    pub fn end(&self) {
        self.world.started_bytes.fetch_add(self.bytes as u64, Relaxed);
        if self.start == 0 {
            return;
        }
        let (start, end) = (self.start, now());
        let awaited = lock(&self.world.awaited).get(&self.key()).map(|&(_, since)| since);
        let moved = Some(self.first_moved.load(Relaxed)).filter(|&time| time != 0);
        self.world.registry.record(Record {
            name: self.message.call.kind.name().into(),
            world: self.world.id,
            number: 0,
            start,
            end,
            bytes: self.bytes as u64,
            hidden: awaited.unwrap_or(end).min(end) - start,
            stalled: moved.unwrap_or(end) - start,
        });
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        lock(&self.0.awaited).remove(&self.1);
    }
}
