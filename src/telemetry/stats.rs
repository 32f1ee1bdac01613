//! Statistics of calls. Unless a recording is on, updating them takes no lock and reads no clock.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{Activity, Period, ProcessStats, Record, Waited, now, waiting::WaitClock};
use crate::{
    job::WorldName,
    ordered::Map,
    signature::Signature,
    sys::{AtomicSite, Site, describe_site, lock},
};

/// The most records that a process keeps between two polls.
const BUFFER: usize = 65_536;
/// The length of [`ProcessStats::recent`].
const RECENT: Duration = Duration::from_secs(10);

/// All of a process's statistics and records.
#[derive(Default)]
pub(crate) struct Registry {
    pub recording: AtomicBool,
    /// The records, the count of those dropped, and the bytes, the waiting and the names of worlds that are gone.
    unread: Mutex<ProcessStats>,
    worlds: Mutex<Vec<Weak<WorldStats>>>,
    /// Each with the state that was last sampled, and when that was first seen.
    calls: Mutex<Vec<(Weak<CallStats>, u64, Instant)>>,
    history: Mutex<History>,
}

/// Samples of the exposed waiting.
#[derive(Default)]
struct History {
    /// When the process had joined.
    began: Option<Instant>,
    recent: VecDeque<(Instant, Duration)>,
}

/// What a world's collectives and its messages have in common.
pub(crate) struct WorldStats {
    pub(super) registry: Arc<Registry>,
    pub(super) id: u64,
    pub name: Mutex<WorldName>,
    pub clock: Arc<WaitClock>,
    /// The started messages that the program waits for, and since when.
    pub(super) awaited: Mutex<Map<usize, (Message, u64)>>,
    /// Of the started messages that have ended.
    pub(super) started_bytes: AtomicU64,
}

/// A started send or receive.
#[derive(Clone, Copy)]
pub(crate) struct Message {
    pub call: Signature,
    /// A job rank.
    pub peer: usize,
    pub site: Site,
}

/// The collectives of one world, or its messages. One thread writes it at a time.
pub(crate) struct CallStats {
    registry: Arc<Registry>,
    world: Arc<WorldStats>,
    collectives: bool,
    /// Twice the number of calls that have ended, and one more during a call.
    state: AtomicU64,
    /// The start of the latest call's label, and where that call was made.
    call: [AtomicU64; 2],
    pub site: AtomicSite,
    peer: AtomicU64,
    bytes: AtomicU64,
    /// When the call began if it is being recorded, or else 0.
    start: AtomicU64,
}

impl Registry {
    pub fn world(self: &Arc<Self>, id: u64, name: WorldName) -> Arc<WorldStats> {
        let (registry, name) = (self.clone(), Mutex::new(name));
        let (clock, awaited, started_bytes) = Default::default();
        let world = Arc::new(WorldStats { registry, id, name, clock, awaited, started_bytes });
        lock(&self.history).began.get_or_insert_with(Instant::now);
        let mut worlds = lock(&self.worlds);
        worlds.retain(|world| world.strong_count() > 0);
        worlds.push(Arc::downgrade(&world));
        world
    }

    /// For a [`ControlCall`](super::ControlCall).
    pub fn stats(self: &Arc<Self>, call: u64, collectives: bool) -> Arc<CallStats> {
        self.world(call, WorldName::default()).calls(collectives)
    }

    pub fn record(&self, record: Record) {
        let mut unread = lock(&self.unread);
        if unread.records.len() < BUFFER { unread.records.push(record) } else { unread.dropped += 1 }
    }

    fn live_worlds(&self) -> Vec<Arc<WorldStats>> {
        lock(&self.worlds).iter().filter_map(Weak::upgrade).collect()
    }

    fn waited(&self) -> Waited {
        let worlds = self.live_worlds();
        let mut waited = lock(&self.unread).waited;
        for world in &worlds {
            waited += world.clock.total();
        }
        waited
    }

    /// Notes which worlds have begun or ended a call. Durations are as exact as the interval between samples.
    pub fn sample(&self) {
        let now = Instant::now();
        for (stats, seen, since) in lock(&self.calls).iter_mut() {
            if let Some(state) =
                stats.upgrade().map(|stats| stats.state.load(Relaxed)).filter(|state| state != seen)
            {
                (*seen, *since) = (state, now);
            }
        }
        let exposed = self.waited().exposed;
        let History { began: Some(_), recent } = &mut *lock(&self.history) else { return };
        recent.push_back((now, exposed));
        while recent.get(1).is_some_and(|(time, _)| now - *time >= RECENT) {
            recent.pop_front();
        }
    }

    pub fn activities(&self) -> Vec<Activity> {
        self.sample();
        let awaited = Vec::from_iter(self.live_worlds().iter().filter_map(|world| world.awaited_message()));
        let calls = lock(&self.calls);
        let activity = |(stats, state, since): &(Weak<CallStats>, u64, Instant)| {
            Some(stats.upgrade()?.activity(*state, since.elapsed()))
        };
        calls.iter().filter_map(activity).chain(awaited).collect()
    }

    pub fn read(&self) -> ProcessStats {
        let (activities, waited) = (self.activities(), self.waited());
        let calls = Vec::from_iter(lock(&self.calls).iter().filter_map(|(stats, ..)| stats.upgrade()));
        let worlds = self.live_worlds();
        let mut unread = lock(&self.unread);
        let kept = ProcessStats { bytes: unread.bytes, waited: unread.waited, ..ProcessStats::default() };
        let mut snapshot = ProcessStats { activities, waited, ..std::mem::replace(&mut *unread, kept) };
        drop(unread);
        snapshot.bytes += calls.iter().map(|stats| stats.bytes.load(Relaxed)).sum::<u64>();
        snapshot.bytes += worlds.iter().map(|world| world.started_bytes.load(Relaxed)).sum::<u64>();
        snapshot.names.extend(worlds.iter().map(|world| (world.id, lock(&world.name).clone())));
        let history = lock(&self.history);
        snapshot.lifetime = history.began.map_or(Duration::ZERO, |began| began.elapsed());
        if let Some((time, before)) = history.recent.front() {
            snapshot.recent =
                Period { length: time.elapsed(), exposed: waited.exposed.saturating_sub(*before) };
        }
        snapshot
    }
}

impl WorldStats {
    /// The statistics of the world's collectives, or of its messages.
    pub fn calls(self: &Arc<Self>, collectives: bool) -> Arc<CallStats> {
        let (state, call, site, peer, bytes, start) = Default::default();
        let (registry, world) = (self.registry.clone(), self.clone());
        let stats =
            Arc::new(CallStats { registry, world, collectives, state, call, site, peer, bytes, start });
        let mut calls = lock(&self.registry.calls);
        calls.retain(|(stats, ..)| stats.strong_count() > 0);
        calls.push((Arc::downgrade(&stats), 0, Instant::now()));
        stats
    }

    /// The started message that the program has waited for longest.
    fn awaited_message(&self) -> Option<Activity> {
        let (message, since) = *lock(&self.awaited).values().min_by_key(|(_, since)| *since)?;
        Some(Activity {
            world: self.id,
            name: lock(&self.name).clone(),
            call: Some(message.call.to_string()),
            site: describe_site(message.site),
            peer: Some(message.peer),
            lasted: Duration::from_nanos(now() - since),
            ..Activity::default()
        })
    }
}

impl Drop for WorldStats {
    fn drop(&mut self) {
        let mut unread = lock(&self.registry.unread);
        unread.waited += self.clock.total();
        unread.bytes += *self.started_bytes.get_mut();
        if !unread.records.is_empty() && unread.names.len() < BUFFER {
            unread.names.push((self.id, lock(&self.name).clone()));
        }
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
            self.begin_record();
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

    fn activity(&self, state: u64, lasted: Duration) -> Activity {
        let begun = Some(state.div_ceil(2)).filter(|_| self.collectives);
        let [first, len] = self.call.each_ref().map(|word| word.load(Relaxed));
        let latest = Signature::from_label([first, len, 0], 0).filter(|_| state > 0);
        let latest =
            latest.map(|call| begun.map_or_else(|| call.to_string(), |number| format!("{call} #{number}")));
        let (call, ended) = if state % 2 == 1 { (latest, None) } else { (None, latest) };
        let mut activity = Activity {
            world: self.world.id,
            name: lock(&self.world.name).clone(),
            begun,
            is_hidden: call.is_some() && self.world.clock.exposed_since().is_none(),
            call,
            ended,
            site: describe_site(self.site.get()),
            peer: (!self.collectives).then(|| self.peer.load(Relaxed) as usize),
            lasted,
        };
        activity.name_control_call();
        activity
    }

    #[cold]
    fn begin_record(&self) {
        if !self.collectives {
            self.world.clock.take_longest();
        }
        self.start.store(now(), Relaxed);
    }

    #[cold]
    fn record(&self, call: &Signature, bytes: usize) {
        let (start, end, clock) = (self.start.swap(0, Relaxed), now(), &self.world.clock);
        self.registry.record(Record {
            name: call.kind.name().into(),
            world: self.world.id,
            number: call.number,
            start,
            end,
            bytes: bytes as u64,
            hidden: clock.exposed_since().unwrap_or(end).min(end).saturating_sub(start),
            stalled: if self.collectives { 0 } else { clock.take_longest() },
        });
    }
}

impl Drop for CallStats {
    fn drop(&mut self) {
        lock(&self.registry.unread).bytes += *self.bytes.get_mut();
    }
}
