//! The summary of a recording. Calls and times are summed over the ranks.
//!
//! A collective waits until the last rank has entered it. For a message, the longest time in which nothing moved counts
//! as the wait for its peer.

use std::{collections::HashMap, fmt};

use super::{Record, profile::Profile, status::amount};
use crate::{
    ordered::{Map, sort_by},
    text::escape,
};

/// In seconds.
#[derive(Clone, Copy, Default)]
struct Totals {
    count: u64,
    time: f64,
    exposed: f64,
    hidden: f64,
    bytes: f64,
}

impl Totals {
    /// Adds a call that spent `waited` nanoseconds waiting.
    fn add(&mut self, record: &Record, waited: u64) {
        self.count += 1;
        self.time += record.seconds();
        self.exposed += waited.saturating_sub(record.hidden) as f64 / 1e9;
        self.hidden += waited.min(record.hidden) as f64 / 1e9;
        self.bytes += record.bytes as f64;
    }
}

/// The last rank to enter a collective.
#[derive(Clone, Copy)]
struct Last {
    start: u64,
    rank: usize,
    /// How many ranks have recorded the call.
    ranks: usize,
}

impl Profile {
    /// By world and number.
    fn last_arrivals(&self) -> HashMap<(u64, u64), Last> {
        let mut arrivals = HashMap::new();
        for (row, record) in self.records().filter(|(_, record)| record.number > 0) {
            let this = Last { start: record.start, rank: row.rank, ranks: 0 };
            let last = arrivals.entry((record.world, record.number)).or_insert(this);
            *last = Last { ranks: last.ranks + 1, ..if this.start > last.start { this } else { *last } };
        }
        arrivals
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (arrivals, names) = (self.last_arrivals(), self.world_names());
        let mut kinds: Map<(&str, Option<&str>), Totals> = Map::default();
        // The calls that waited for each rank, and how often it came last.
        let mut blame: Map<usize, (Totals, u64)> = Map::default();
        for (row, record) in self.records() {
            let last = arrivals.get(&(record.world, record.number)).filter(|last| last.ranks > 1);
            let waited = last.map_or(record.stalled, |last| last.start - record.start);
            let waited = waited.min(record.end.saturating_sub(record.start));
            let world = names.get(&record.world).and_then(|name| name.given.as_deref());
            kinds.get_or_default((&record.name, world)).add(record, waited);
            if let Some(last) = last {
                let (others, times) = blame.get_or_default(last.rank);
                others.add(record, waited);
                *times += u64::from(last.rank == row.rank);
            }
        }
        write_table(f, &kinds)?;
        let mut worst = Vec::from_iter(blame.iter());
        sort_by(&mut worst, |(_, (one, _)), (_, (other, _))| {
            other.exposed.total_cmp(&one.exposed).then(other.hidden.total_cmp(&one.hidden))
        });
        for (rank, (Totals { exposed, hidden, .. }, times)) in worst.into_iter().take(3) {
            write!(
                f,
                "the others waited {exposed:.3} s for rank {rank}, which came last to {times} collectives"
            )?;
            if *hidden >= 0.0005 {
                write!(f, "; another {hidden:.3} s was hidden behind their own work")?;
            }
            writeln!(f)?;
        }
        match self.0.iter().fold(0, |dropped, row| row.dropped.saturating_add(dropped)) {
            0 => Ok(()),
            dropped => writeln!(f, "{dropped} more calls did not fit the recording, and are left out"),
        }
    }
}

fn write_table(f: &mut fmt::Formatter<'_>, kinds: &Map<(&str, Option<&str>), Totals>) -> fmt::Result {
    let labels = Vec::from_iter(kinds.keys().map(|(call, world)| match world {
        Some(world) => escape(&format!("{call} in {world}")),
        None => escape(call),
    }));
    let width = labels.iter().map(|label| label.chars().count()).fold(18, usize::max);
    writeln!(
        f,
        "{:width$}{:>10}{:>12}{:>13}{:>14}{:>13}{:>11}{:>13}",
        "call", "count", "time", "each", "exposed wait", "hidden wait", "bytes", "bandwidth"
    )?;
    for (label, &Totals { count, time, exposed, hidden, bytes }) in labels.iter().zip(kinds.values()) {
        let (each, rate) = (time * 1e6 / count as f64, amount(bytes / (time - exposed - hidden).max(1e-9)));
        writeln!(
            f,
            "{label:width$}{count:10}{time:10.3} s{each:10.1} µs{exposed:12.3} s{hidden:11.3} s{:>11}{rate:>11}/s",
            amount(bytes)
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::profile::Row;

    /// One call of 1 MB on each rank, each with its start, end and hidden part in milliseconds.
    fn summary(number: u64, stalled: u64, calls: &[[u64; 3]]) -> String {
        let row = |(rank, times): (usize, &[u64; 3])| {
            let [start, end, hidden] = times.map(|time| time * 1_000_000);
            let (name, bytes, stalled) = ("call".into(), 1_000_000, stalled * 1_000_000);
            let records = vec![Record { name, world: 9, number, start, end, bytes, hidden, stalled }];
            Row { rank, records, ..Row::default() }
        };
        let text = Profile(calls.iter().enumerate().map(row).collect()).to_string();
        Vec::from_iter(text.split_whitespace()).join(" ")
    }

    #[test]
    fn waiting_is_split_into_exposed_and_hidden_and_left_out_of_the_bandwidth() {
        let text = summary(1, 0, &[[0, 1010, 900], [1000, 1010, 0]]);
        assert!(text.contains("call 2 1.020 s 510000.0 µs 0.100 s 0.900 s 2.0 MB 100.0 MB/s"), "{text}");
        assert!(
            text.contains("waited 0.100 s for rank 1, which came last to 1 collectives; another 0.900 s")
        );
        let text = summary(0, 500, &[[0, 510, 0]]);
        assert!(text.ends_with("0.500 s 0.000 s 1.0 MB 100.0 MB/s"), "{text}");
    }
}
