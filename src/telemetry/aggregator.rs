//! Merges the statistics of a job's ranks, and aligns their clocks. No I/O.

use std::{mem::take, time::Duration};

use super::{
    ProcessStats,
    observer::{Answer, Question},
    profile::{Profile, Row},
    status::{RankStatus, Status},
};
use crate::{job::WorldName, ordered::Map};

/// The most records in one recording. Later calls are only counted.
const RECORDS: usize = 1_000_000;

#[derive(Default)]
pub(crate) struct Aggregator {
    pub recording: bool,
    /// The newcomers that wait to be admitted, each with how long it has.
    pub waiting: Vec<(usize, Duration)>,
    ranks: Map<usize, Entry>,
    records: usize,
}

#[derive(Default)]
struct Entry {
    host: String,
    pid: u32,
    ended: bool,
    /// It is kept only for its records.
    forgotten: bool,
    /// When we sent the latest poll that it has answered.
    answered: u64,
    stats: ProcessStats,
    /// Of the worlds in its records.
    names: Map<u64, WorldName>,
    /// The quickest round trip so far, and by how much that showed its clock to be ahead of ours.
    clock: Option<(u64, i64)>,
}

impl Aggregator {
    pub fn add_rank(&mut self, rank: usize, host: &str, pid: u32) {
        self.ranks.insert(rank, Entry { host: host.into(), pid, ..Entry::default() });
    }

    pub fn mark_ended(&mut self, rank: usize) {
        self.ranks.get_or_default(rank).ended = true;
    }

    /// Shows a newcomer that has ended no longer.
    pub fn forget(&mut self, rank: usize) {
        match self.ranks.get_mut(&rank) {
            Some(entry) if !entry.stats.records.is_empty() => (entry.ended, entry.forgotten) = (true, true),
            _ => _ = self.ranks.remove(&rank),
        }
    }

    /// The ranks of a job that was launched with `size`, ascending.
    pub fn numbers(&self, size: usize) -> Vec<usize> {
        let newcomers = self.ranks.iter_from(size).filter(|(_, entry)| !entry.forgotten);
        (0..size).chain(newcomers.map(|(&rank, _)| rank)).collect()
    }

    /// Takes in a rank's statistics. `times` are when we polled, when it answered by its own clock, and when that arrived.
    pub fn update(&mut self, rank: usize, times: Option<[u64; 3]>, mut stats: ProcessStats) {
        let Some(entry) = self.ranks.get_mut(&rank) else { return };
        if let Some([asked, theirs, received]) = times {
            let trip = received.saturating_sub(asked);
            // A time between our two fits a shared clock, which is what ranks on this host have.
            let ahead = if (asked..=received).contains(&theirs) {
                0
            } else {
                theirs.wrapping_sub(received - trip / 2) as i64
            };
            entry.clock = entry.clock.into_iter().chain([(trip, ahead)]).min();
            entry.answered = asked;
        }
        let kept = stats.records.len().min(RECORDS - self.records);
        self.records += kept;
        entry.stats.dropped = entry
            .stats
            .dropped
            .saturating_add(stats.dropped)
            .saturating_add((stats.records.len() - kept) as u64);
        entry.stats.records.extend(stats.records.drain(..kept));
        if !entry.stats.records.is_empty() {
            for (world, name) in stats.names.drain(..) {
                entry.names.insert(world, name);
            }
        }
        entry.stats =
            ProcessStats { records: take(&mut entry.stats.records), dropped: entry.stats.dropped, ..stats };
    }

    /// Whether every rank that is still there has answered a poll from `since` or later.
    pub fn all_answered(&self, since: u64) -> bool {
        self.ranks.values().all(|entry| entry.ended || entry.answered >= since)
    }

    /// Starts or stops recording as `question` asks, or refuses to.
    pub fn start_query(&mut self, question: Question) -> Result<(), Answer> {
        match (question, self.recording) {
            (Question::StartRecording, true) => {
                return Err(Answer::Refused("it is recording already".into()));
            }
            (Question::StopRecording, false) => return Err(Answer::Refused("it is not recording".into())),
            (Question::StartRecording, false) => {
                // Calls that were under way when the last recording stopped.
                self.take_profile();
                self.recording = true;
            }
            (Question::StopRecording, true) => self.recording = false,
            (Question::Status, _) => {}
        }
        Ok(())
    }

    /// Ranks that have not answered a poll from `since` or later count as silent.
    pub fn answer(&mut self, question: Question, address: &str, size: usize, since: u64) -> Answer {
        match question {
            Question::Status => Answer::Status(self.status(address, size, since)),
            Question::StartRecording => Answer::Started,
            Question::StopRecording => Answer::Profile(self.take_profile()),
        }
    }

    fn status(&self, address: &str, size: usize, since: u64) -> Status {
        let rank_status = |rank| match self.ranks.get(&rank) {
            None => RankStatus::absent(rank),
            Some(Entry { host, pid, ended, answered, stats, .. }) => {
                let status = RankStatus::new(rank, host, *pid, *ended, *answered >= since, stats);
                match self.waiting.iter().find(|(newcomer, _)| *newcomer == rank) {
                    Some((_, waited)) => status.waiting(*waited),
                    None => status,
                }
            }
        };
        let heard = self.ranks.iter().filter(|(_, entry)| !entry.ended && entry.answered >= since);
        let heard = heard.filter(|(rank, _)| self.waiting.iter().all(|(newcomer, _)| newcomer != *rank));
        let heard = Vec::from_iter(heard.map(|(&rank, entry)| (rank, &entry.stats)));
        Status::new(
            address,
            self.recording,
            self.numbers(size).into_iter().map(rank_status).collect(),
            &heard,
        )
    }

    /// Takes all that has been recorded.
    fn take_profile(&mut self) -> Profile {
        self.records = 0;
        let row = |(&rank, entry): (&usize, &mut Entry)| {
            let mut records = take(&mut entry.stats.records);
            let ahead = entry.clock.map_or(0, |(_, ahead)| ahead as u64);
            for record in &mut records {
                (record.start, record.end) =
                    (record.start.wrapping_sub(ahead), record.end.wrapping_sub(ahead));
            }
            Row {
                rank,
                host: entry.host.clone(),
                pid: entry.pid,
                records,
                names: take(&mut entry.names).into_entries(),
                dropped: take(&mut entry.stats.dropped),
            }
        };
        let profile = Profile(self.ranks.iter_mut().map(row).collect());
        self.ranks =
            take(&mut self.ranks).into_entries().into_iter().filter(|(_, entry)| !entry.forgotten).collect();
        profile
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::Record;

    fn stats(start: u64, count: usize) -> ProcessStats {
        let record = Record { name: "barrier".into(), number: 1, start, end: start + 5, ..Record::default() };
        ProcessStats { records: vec![record; count], ..ProcessStats::default() }
    }

    #[test]
    fn the_quickest_round_trip_aligns_a_clock() {
        let mut aggregator = Aggregator::default();
        for rank in 0..2 {
            aggregator.add_rank(rank, "host", 1);
        }
        aggregator.update(0, Some([100, 101, 190]), stats(150, 1));
        aggregator.update(1, Some([100, 9900, 1000]), stats(9150, 1));
        aggregator.update(1, Some([2000, 11_010, 2020]), ProcessStats::default());
        assert_eq!(
            Vec::from_iter(aggregator.take_profile().0.iter().map(|row| row.records[0].start)),
            [150, 150]
        );
    }

    #[test]
    fn a_recording_is_bounded() {
        let mut aggregator = Aggregator::default();
        aggregator.add_rank(0, "host", 1);
        for _ in 0..2 {
            aggregator.update(0, None, stats(1, RECORDS / 2 + 3));
        }
        let row = &aggregator.take_profile().0[0];
        assert_eq!((row.records.len(), row.dropped), (RECORDS, 6));
    }
}
