//! What a server knows of its workers and of its calls in flight. No I/O.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Error, ErrorKind, Result,
    ordered::sort_by_key,
    telemetry::{
        Activity, ProcessStats, Record,
        aggregator::Aggregator,
        now,
        observer::{Answer, Question},
    },
    text::{escape, list},
};

#[derive(Default)]
struct Worker {
    connections: usize,
    stopped: bool,
    /// The address that it last connected from.
    ip: String,
}

impl Worker {
    fn is_lost(&self) -> bool {
        self.connections == 0 && !self.stopped
    }
}

/// The workers that have connected, by name.
#[derive(Default)]
pub(super) struct Workers(HashMap<String, Worker>);

impl Workers {
    pub fn connected(&mut self, name: &str, ip: String) {
        let worker = self.0.entry(name.into()).or_default();
        (worker.connections, worker.ip) = (worker.connections + 1, ip);
    }

    pub fn stopped(&mut self, name: &str) {
        self.0.entry(name.into()).or_default().stopped = true;
    }

    /// Returns whether the worker is now lost.
    pub fn disconnected(&mut self, name: &str) -> bool {
        let worker = self.0.entry(name.into()).or_default();
        worker.connections -= 1;
        worker.is_lost()
    }

    pub fn is_lost(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(Worker::is_lost)
    }

    pub fn has_stopped(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|worker| worker.stopped)
    }

    /// How many have stopped, or never will.
    pub fn finished(&self) -> usize {
        self.0.values().filter(|worker| worker.stopped || worker.connections == 0).count()
    }

    pub fn any_running(&self) -> bool {
        self.finished() < self.0.len()
    }

    pub fn outcome(&self) -> Result<()> {
        let mut lost = Vec::from_iter(self.0.iter().filter(|(_, worker)| worker.is_lost()));
        sort_by_key(&mut lost, |&(name, _)| name);
        match list(lost.iter().map(|(name, worker)| format!("worker `{}` ({})", escape(name), worker.ip))) {
            lost if lost.is_empty() => Ok(()),
            lost => Err(Error::new(ErrorKind::RankLost, format!("{lost} hung up without saying stop"))),
        }
    }
}

/// The calls in flight, and the recording. To an observer, a service is a job of one rank.
pub(super) struct Calls {
    next: u64,
    /// Each with its start.
    running: HashMap<u64, (Arc<str>, u64)>,
    last_end: Instant,
    bytes: u64,
    aggregator: Aggregator,
}

impl Calls {
    pub fn new() -> Self {
        let mut aggregator = Aggregator::default();
        aggregator.add_rank(0, &crate::sys::host_name(), std::process::id());
        Self { next: 0, running: HashMap::new(), last_end: Instant::now(), bytes: 0, aggregator }
    }

    pub fn begin(&mut self, name: Arc<str>) -> u64 {
        self.next += 1;
        self.running.insert(self.next, (name, now()));
        self.next
    }

    pub fn end(&mut self, call: u64, bytes: usize) {
        (self.bytes, self.last_end) = (self.bytes + bytes as u64, Instant::now());
        if let Some((name, start)) = self.running.remove(&call).filter(|_| self.aggregator.recording) {
            let record = Record {
                name: name.to_string().into(),
                world: 0,
                number: 0,
                start,
                end: now(),
                bytes: bytes as u64,
                ..Record::default()
            };
            self.aggregator.update(
                0,
                None,
                ProcessStats { records: vec![record], ..ProcessStats::default() },
            );
        }
    }

    pub fn answer(&mut self, question: Question, address: &str) -> Answer {
        if let Err(refusal) = self.aggregator.start_query(question) {
            return refusal;
        }
        let oldest = self.running.values().min_by_key(|(_, start)| start);
        let call = oldest.map(|(name, _)| format!("{name} ({} in flight)", self.running.len()));
        let lasted = oldest.map_or(self.last_end.elapsed(), |(_, start)| Duration::from_nanos(now() - start));
        let activities = vec![Activity { call, lasted, ..Activity::default() }];
        self.aggregator.update(
            0,
            None,
            ProcessStats { activities, bytes: self.bytes, ..ProcessStats::default() },
        );
        self.aggregator.answer(question, address, 1, 0)
    }
}
