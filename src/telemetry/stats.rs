//! Statistics of calls. Unless a recording is on, updating them takes no lock and reads no clock.

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use super::{Activity, ProcessStats, Record, now};
use crate::{signature::Signature, sys::lock};

/// The most records that a process keeps between two polls.
const BUFFER: usize = 65_536;

/// All of a process's statistics and records.
#[derive(Default)]
pub(crate) struct Registry {
    pub recording: AtomicBool,
    /// The records, the count of those dropped, and the bytes of worlds that are gone.
    unread: Mutex<ProcessStats>,
    /// Each world's statistics, with the state that was last sampled and when that was first seen.
    worlds: Mutex<Vec<(Weak<CallStats>, u64, Instant)>>,
}

/// The collectives of one world, or its messages. One thread writes it at a time.
pub(crate) struct CallStats {
    registry: Arc<Registry>,
    world: u64,
    collectives: bool,
    /// Twice the number of calls that have ended, and one more during a call.
    state: AtomicU64,
    /// The start of the call's label.
    call: [AtomicU64; 2],
    peer: AtomicU64,
    bytes: AtomicU64,
    /// When the call began if it is being recorded, or else 0.
    start: AtomicU64,
}

impl Registry {
    pub fn stats(self: &Arc<Self>, world: u64, collectives: bool) -> Arc<CallStats> {
        let (state, call, peer, bytes, start) = Default::default();
        let stats = Arc::new(CallStats {
            registry: self.clone(),
            world,
            collectives,
            state,
            call,
            peer,
            bytes,
            start,
        });
        let mut worlds = lock(&self.worlds);
        worlds.retain(|(stats, ..)| stats.strong_count() > 0);
        worlds.push((Arc::downgrade(&stats), 0, Instant::now()));
        stats
    }

    pub fn record(&self, record: Record) {
        let mut unread = lock(&self.unread);
        if unread.records.len() < BUFFER { unread.records.push(record) } else { unread.dropped += 1 }
    }

    /// Notes which worlds have begun or ended a call. Durations are as exact as the interval between samples.
    pub fn sample(&self) {
        for (stats, seen, since) in lock(&self.worlds).iter_mut() {
            if let Some(state) =
                stats.upgrade().map(|stats| stats.state.load(Relaxed)).filter(|state| state != seen)
            {
                (*seen, *since) = (state, Instant::now());
            }
        }
    }

    pub fn read(&self) -> ProcessStats {
        self.sample();
        let mut unread = lock(&self.unread);
        let kept = ProcessStats { bytes: unread.bytes, ..ProcessStats::default() };
        let mut snapshot = std::mem::replace(&mut *unread, kept);
        drop(unread);
        for (stats, state, since) in lock(&self.worlds).iter() {
            let Some(stats) = stats.upgrade() else { continue };
            let begun = Some(state.div_ceil(2)).filter(|_| stats.collectives);
            let [first, len] = stats.call.each_ref().map(|word| word.load(Relaxed));
            let call = Signature::from_label([first, len, 0], 0).filter(|_| state % 2 == 1);
            let call =
                call.map(|call| begun.map_or_else(|| call.to_string(), |number| format!("{call} #{number}")));
            let peer = (!stats.collectives).then(|| stats.peer.load(Relaxed) as usize);
            snapshot.activities.push(Activity {
                world: stats.world,
                begun,
                call,
                peer,
                lasted: since.elapsed(),
            });
            snapshot.bytes += stats.bytes.load(Relaxed);
        }
        snapshot
    }
}

impl CallStats {
    #[inline]
    pub fn begin(&self, call: &Signature) {
        let [first, len, _] = call.label();
        self.call[0].store(first, Relaxed);
        self.call[1].store(len, Relaxed);
        self.state.store(self.state.load(Relaxed) | 1, Relaxed);
        if self.registry.recording.load(Relaxed) {
            self.start.store(now(), Relaxed);
        }
    }

    #[inline]
    pub fn wait_for(&self, job_rank: usize) {
        self.peer.store(job_rank as u64, Relaxed);
    }

    #[inline]
    pub fn end(&self, call: &Signature, bytes: usize) {
        self.state.store(self.state.load(Relaxed) + 1, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(bytes as u64), Relaxed);
        if self.start.load(Relaxed) != 0 {
            self.record(call, bytes);
        }
    }

    /// Ends a call that has failed, if there is one.
    pub fn abandon(&self) {
        self.state.store(self.state.load(Relaxed).next_multiple_of(2), Relaxed);
    }

    #[cold]
    fn record(&self, call: &Signature, bytes: usize) {
        let (name, start) = (call.kind.name().into(), self.start.swap(0, Relaxed));
        self.registry.record(Record {
            name,
            world: self.world,
            number: call.number,
            start,
            end: now(),
            bytes: bytes as u64,
        });
    }
}

impl Drop for CallStats {
    fn drop(&mut self) {
        lock(&self.registry.unread).bytes += *self.bytes.get_mut();
    }
}
