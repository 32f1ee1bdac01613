//! What calls leave for observers. Unless a recording is on, that takes no lock and no clock.

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use super::{Activity, Reading, Record, now};
use crate::{control::call::Call, sys::lock};

/// The most records that a process keeps between two readings.
const BUFFER: usize = 65_536;

/// A process's gauges and records.
#[derive(Default)]
pub(crate) struct Panel {
    pub recording: AtomicBool,
    /// The records, the count of those dropped, and the bytes of gauges that are gone.
    unread: Mutex<Reading>,
    /// Each gauge, with the last state seen on it and since when.
    gauges: Mutex<Vec<(Weak<Gauge>, u64, Instant)>>,
}

/// The collectives of one world, or its messages. One thread writes it at a time.
pub(crate) struct Gauge {
    panel: Arc<Panel>,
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

impl Panel {
    pub fn gauge(self: &Arc<Self>, world: u64, collectives: bool) -> Arc<Gauge> {
        let (state, call, peer, bytes, start) = Default::default();
        let gauge =
            Arc::new(Gauge { panel: self.clone(), world, collectives, state, call, peer, bytes, start });
        let mut gauges = lock(&self.gauges);
        gauges.retain(|(gauge, ..)| gauge.strong_count() > 0);
        gauges.push((Arc::downgrade(&gauge), 0, Instant::now()));
        gauge
    }

    pub fn record(&self, record: Record) {
        let mut unread = lock(&self.unread);
        if unread.records.len() < BUFFER { unread.records.push(record) } else { unread.dropped += 1 }
    }

    /// Notes which gauges have moved. Times in a call are as exact as this is frequent.
    pub fn glance(&self) {
        for (gauge, seen, since) in lock(&self.gauges).iter_mut() {
            if let Some(state) =
                gauge.upgrade().map(|gauge| gauge.state.load(Relaxed)).filter(|state| state != seen)
            {
                (*seen, *since) = (state, Instant::now());
            }
        }
    }

    pub fn read(&self) -> Reading {
        self.glance();
        let mut unread = lock(&self.unread);
        let kept = Reading { bytes: unread.bytes, ..Reading::default() };
        let mut reading = std::mem::replace(&mut *unread, kept);
        drop(unread);
        for (gauge, state, since) in lock(&self.gauges).iter() {
            let Some(gauge) = gauge.upgrade() else { continue };
            let begun = Some(state.div_ceil(2)).filter(|_| gauge.collectives);
            let [first, len] = gauge.call.each_ref().map(|word| word.load(Relaxed));
            let call = Call::from_label([first, len, 0], 0).filter(|_| state % 2 == 1);
            let call =
                call.map(|call| begun.map_or_else(|| call.to_string(), |number| format!("{call} #{number}")));
            let peer = (!gauge.collectives).then(|| gauge.peer.load(Relaxed) as usize);
            reading.activities.push(Activity {
                world: gauge.world,
                begun,
                call,
                peer,
                lasted: since.elapsed(),
            });
            reading.bytes += gauge.bytes.load(Relaxed);
        }
        reading
    }
}

impl Gauge {
    #[inline]
    pub fn begin(&self, call: &Call) {
        let [first, len, _] = call.label();
        self.call[0].store(first, Relaxed);
        self.call[1].store(len, Relaxed);
        self.state.store(self.state.load(Relaxed) | 1, Relaxed);
        if self.panel.recording.load(Relaxed) {
            self.start.store(now(), Relaxed);
        }
    }

    pub fn wait_for(&self, job_rank: usize) {
        self.peer.store(job_rank as u64, Relaxed);
    }

    #[inline]
    pub fn end(&self, call: &Call, bytes: usize) {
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
    fn record(&self, call: &Call, bytes: usize) {
        let (name, start) = (call.kind.name().into(), self.start.swap(0, Relaxed));
        self.panel.record(Record {
            name,
            world: self.world,
            number: call.number,
            start,
            end: now(),
            bytes: bytes as u64,
        });
    }
}

impl Drop for Gauge {
    fn drop(&mut self) {
        lock(&self.panel.unread).bytes += *self.bytes.get_mut();
    }
}
