//! Tells the coordinator what this whole process waits for, so that it can find deadlocks across worlds.
//!
//! A world with no call in progress may get one from any thread at any time. So the process counts as blocked only
//! while each of its threads sleeps: in an engine that has said what it waits for, or with nothing but another thread
//! to wake it.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    coordinator::protocol::{MessageCounts, Need, Snapshot, WorldSnapshot},
    job::WorldKey,
    sys::{self, SleepingThreads, lock},
    telemetry::{
        Activity,
        stats::{Registry, WorldStats},
    },
};

/// What the control thread can see of a world, wherever its engine is.
pub(crate) struct WorldView {
    key: WorldKey,
    pub stats: Arc<WorldStats>,
    /// [`MessageCounts::sent`], by job rank.
    sent: Mutex<Vec<(usize, Arc<AtomicU64>)>>,
    /// With the thread that sleeps in the engine.
    asleep: Mutex<Option<(u32, Stuck)>>,
}

/// An engine in which nothing has moved for long.
pub(crate) struct Stuck {
    /// [`WaitClock::awaits`](crate::telemetry::waiting::WaitClock::awaits), from before `needs` were listed.
    pub awaits: u64,
    pub collectives: u64,
    pub counts: MessageCounts,
    pub needs: Vec<Need>,
}

/// The views of a process's worlds.
#[derive(Default)]
pub(super) struct Views(Mutex<Vec<Weak<WorldView>>>);

impl WorldView {
    pub fn new(key: WorldKey, stats: Arc<WorldStats>) -> Arc<Self> {
        Arc::new(Self { key, stats, sent: Mutex::default(), asleep: Mutex::default() })
    }

    /// The count of what is sent to `peer`, for the engine to keep.
    pub fn count_sent(&self, peer: usize) -> Arc<AtomicU64> {
        let count = Arc::<AtomicU64>::default();
        lock(&self.sent).push((peer, count.clone()));
        count
    }

    /// Runs `sleep`, and shows the engine as `stuck` meanwhile.
    pub fn while_asleep<T>(&self, stuck: Option<Stuck>, sleep: impl FnOnce() -> T) -> T {
        let Some(stuck) = stuck else { return sleep() };
        *lock(&self.asleep) = Some((sys::thread_id(), stuck));
        let outcome = sleep();
        *lock(&self.asleep) = None;
        outcome
    }

    /// With the thread that sleeps in the engine, if what it has said still holds.
    fn snapshot(&self, activities: &[Activity]) -> (WorldSnapshot, Option<u32>) {
        let (key, name) = (self.key, lock(&self.stats.name).clone());
        if let Some((thread, Stuck { awaits, collectives, counts, needs })) = &*lock(&self.asleep) {
            let (collectives, counts, needs) = (*collectives, counts.clone(), needs.clone());
            let thread = Some(*thread).filter(|_| *awaits == self.stats.clock.awaits());
            return (WorldSnapshot { key, name, collectives, counts, needs }, thread);
        }
        let own = activities.iter().filter(|activity| activity.world == key.digest());
        let collectives = own.filter_map(|activity| activity.begun).max().unwrap_or(u64::MAX);
        let sent = lock(&self.sent).iter().map(|(peer, count)| (*peer, count.load(Relaxed))).collect();
        let counts = MessageCounts { sent, ..MessageCounts::default() };
        (WorldSnapshot { key, name, collectives, counts, needs: Vec::new() }, None)
    }
}

impl Views {
    pub fn add(&self, view: &Arc<WorldView>) {
        let mut views = lock(&self.0);
        views.retain(|view| view.strong_count() > 0);
        views.push(Arc::downgrade(view));
    }

    /// Must be called on the control thread. `is_anyone_waiting` says whether another thread waits for that.
    pub fn snapshot(&self, registry: &Registry, is_anyone_waiting: impl Fn() -> bool) -> Snapshot {
        let threads = SleepingThreads::find();
        let activities = registry.activities();
        let views = Vec::from_iter(lock(&self.0).iter().filter_map(Weak::upgrade));
        let (worlds, engines): (Vec<_>, Vec<_>) = views.iter().map(|view| view.snapshot(&activities)).unzip();
        let waits_for_us = is_anyone_waiting() || activities.iter().any(Activity::is_control_call);
        let is_blocked = !waits_for_us
            && threads.is_some_and(|threads| {
                threads.wakeable().all(|thread| engines.contains(&Some(thread))) && threads.have_not_run()
            });
        Snapshot { is_blocked, worlds, activities }
    }
}
