//! The readings of a job's ranks, brought onto one clock. No I/O.

use std::collections::BTreeMap;

use super::{
    Activity, ProcessStats,
    observer::{Answer, Question},
    profile::{Profile, Row},
    status::{Member, Status},
};

/// The most records in one recording. Later calls are only counted.
const RECORDS: usize = 1_000_000;

#[derive(Default)]
pub(crate) struct Aggregator {
    pub recording: bool,
    ranks: BTreeMap<usize, Entry>,
    records: usize,
}

#[derive(Default)]
struct Entry {
    host: String,
    pid: u32,
    ended: bool,
    /// When we sent the latest poll that it has answered.
    answered: u64,
    reading: ProcessStats,
    /// The quickest round trip so far, and by how much that showed its clock to be ahead of ours.
    clock: Option<(u64, i64)>,
}

impl Aggregator {
    pub fn add_rank(&mut self, rank: usize, host: &str, pid: u32) {
        self.ranks.insert(rank, Entry { host: host.into(), pid, ..Entry::default() });
    }

    pub fn mark_ended(&mut self, rank: usize) {
        self.ranks.entry(rank).or_default().ended = true;
    }

    /// Enters a reading. `times` are when we asked, when the rank answered by its own clock, and when we heard.
    pub fn update(&mut self, rank: usize, times: Option<[u64; 3]>, mut reading: ProcessStats) {
        let Some(entry) = self.ranks.get_mut(&rank) else { return };
        if let Some([asked, theirs, heard]) = times {
            let trip = heard.saturating_sub(asked);
            // A time between our two is what a clock that is ours would show, and on one host it is.
            let ahead = if (asked..=heard).contains(&theirs) {
                0
            } else {
                theirs.wrapping_sub(heard - trip / 2) as i64
            };
            entry.clock = entry.clock.into_iter().chain([(trip, ahead)]).min();
            entry.answered = asked;
        }
        let kept = reading.records.len().min(RECORDS - self.records);
        self.records += kept;
        entry.reading.dropped = entry
            .reading
            .dropped
            .saturating_add(reading.dropped)
            .saturating_add((reading.records.len() - kept) as u64);
        entry.reading.records.extend(reading.records.drain(..kept));
        reading.activities.iter_mut().for_each(Activity::name_control_call);
        (entry.reading.activities, entry.reading.bytes) = (reading.activities, reading.bytes);
    }

    /// Whether every rank that is still there has answered a poll from `since` or later.
    pub fn has_heard(&self, since: u64) -> bool {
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
        let member = |rank| match self.ranks.get(&rank) {
            None => Member::absent(rank),
            Some(Entry { host, pid, ended, answered, reading, .. }) => {
                Member::new(rank, host, *pid, *ended, *answered >= since, reading)
            }
        };
        let activities = self.ranks.iter().filter(|(_, entry)| !entry.ended && entry.answered >= since);
        let activities = activities
            .flat_map(|(&rank, entry)| entry.reading.activities.iter().map(move |activity| (rank, activity)));
        Status::new(address, self.recording, (0..size).map(member).collect(), &Vec::from_iter(activities))
    }

    /// Takes all that has been recorded.
    fn take_profile(&mut self) -> Profile {
        self.records = 0;
        let row = |(&rank, entry): (&usize, &mut Entry)| {
            let mut records = std::mem::take(&mut entry.reading.records);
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
                dropped: std::mem::take(&mut entry.reading.dropped),
            }
        };
        Profile(self.ranks.iter_mut().map(row).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::Record;

    fn reading(start: u64, count: usize) -> ProcessStats {
        let record = Record { name: "barrier".into(), world: 0, number: 1, start, end: start + 5, bytes: 0 };
        ProcessStats { records: vec![record; count], ..ProcessStats::default() }
    }

    #[test]
    fn the_quickest_round_trip_aligns_a_clock() {
        let mut aggregator = Aggregator::default();
        (0..2).for_each(|rank| aggregator.add_rank(rank, "host", 1));
        aggregator.update(0, Some([100, 101, 190]), reading(150, 1));
        aggregator.update(1, Some([100, 9900, 1000]), reading(9150, 1));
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
        (0..2).for_each(|_| aggregator.update(0, None, reading(1, RECORDS / 2 + 3)));
        let row = &aggregator.take_profile().0[0];
        assert_eq!((row.records.len(), row.dropped), (RECORDS, 6));
    }
}
