//! A recording: as a Chrome trace, which Perfetto opens, and as a summary.

use std::{
    collections::HashMap,
    fmt,
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::{Record, status::amount};
use crate::{
    Error, Result,
    ordered::{Map, sort_by, sort_by_key},
    text::escape,
};

#[derive(Default)]
pub(crate) struct Profile(pub Vec<Row>);

/// One rank's calls, on the common clock.
#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub rank: usize,
    pub host: String,
    pub pid: u32,
    pub records: Vec<Record>,
    pub dropped: u64,
}

/// Where a trace will go. It is opened first, so that a bad path costs no recording.
pub(crate) struct TraceFile(File, String);

impl TraceFile {
    pub fn open(path: &Path) -> Result<Self> {
        let attempt = format!("write the trace to {}", escape(&path.to_string_lossy()));
        let file = File::options().write(true).create(true).truncate(false).open(path);
        Ok(Self(file.map_err(|cause| Error::io(&attempt, cause))?, attempt))
    }

    pub fn write(&mut self, profile: &mut Profile) -> Result<()> {
        // A pipe or a terminal cannot be truncated.
        let _ = self.0.set_len(0).and_then(|()| io::Seek::rewind(&mut self.0));
        profile.write_trace(BufWriter::new(&self.0)).map_err(|cause| Error::io(&self.1, cause))
    }
}

impl Profile {
    fn records(&self) -> impl Iterator<Item = (usize, &Record)> {
        self.0.iter().flat_map(|row| row.records.iter().map(|record| (row.rank, record)))
    }

    fn write_trace(&mut self, mut out: impl Write) -> io::Result<()> {
        let origin = self.records().map(|(_, record)| record.start).min().unwrap_or(0);
        let mut separator = "";
        write!(out, "{{\"traceEvents\":[")?;
        for Row { rank, host, pid, records, .. } in &mut self.0 {
            let name = quote(&format!("rank {rank} ({host}, pid {pid})"));
            writeln!(out, "{separator}")?;
            write!(out, r#"{{"ph":"M","name":"process_name","pid":{rank},"args":{{"name":{name}}}}}"#)?;
            separator = ",";
            sort_by_key(records, |record| record.start);
            // Calls that overlap need lanes of their own. These are the times at which each is free.
            let mut lanes: Vec<u64> = Vec::new();
            for record in records {
                let lane = lanes.iter().position(|&free| free <= record.start).unwrap_or(lanes.len());
                lanes.resize(lanes.len().max(lane + 1), 0);
                lanes[lane] = record.end;
                let (ts, dur) = ((record.start - origin) as f64 / 1e3, record.seconds() * 1e6);
                let (name, Record { number, bytes, .. }) = (quote(&record.name), record);
                writeln!(out, ",")?;
                write!(
                    out,
                    r#"{{"ph":"X","name":{name},"pid":{rank},"tid":{lane},"ts":{ts:.3},"dur":{dur:.3},"#
                )?;
                write!(out, r#""args":{{"number":{number},"bytes":{bytes}}}}}"#)?;
            }
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    }

    /// For each rank, how often it came last to a collective and how long the others waited for it in all; worst first.
    fn stragglers(&self) -> Vec<(usize, u64, f64)> {
        let mut arrivals: HashMap<_, Vec<(u64, usize)>> = HashMap::new();
        for (rank, record) in self.records().filter(|(_, record)| record.number > 0) {
            arrivals.entry((record.world, record.number)).or_default().push((record.start, rank));
        }
        let mut blame: Map<usize, (u64, f64)> = Map::default();
        for arrivals in arrivals.values().filter(|arrivals| arrivals.len() > 1) {
            let Some(&(last, rank)) = arrivals.iter().max() else { continue };
            let (times, waited) = blame.get_or_default(rank);
            *times += 1;
            *waited += arrivals.iter().map(|(start, _)| (last - start) as f64 / 1e9).sum::<f64>();
        }
        let mut worst = Vec::from_iter(blame.iter().map(|(&rank, &(times, waited))| (rank, times, waited)));
        sort_by(&mut worst, |one, other| other.2.total_cmp(&one.2));
        worst
    }
}

/// A JSON string.
fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' | ..' ' => quoted += &format!("\\u{:04x}", u32::from(c)),
            _ => quoted.push(c),
        }
    }
    quoted + "\""
}

impl Record {
    fn seconds(&self) -> f64 {
        self.end.saturating_sub(self.start) as f64 / 1e9
    }
}

/// The summary. Calls and times are summed over the ranks.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds: Map<&str, (u64, f64, f64)> = Map::default();
        for (_, record) in self.records() {
            let (calls, seconds, bytes) = kinds.get_or_default(&record.name);
            (*calls, *seconds, *bytes) =
                (*calls + 1, *seconds + record.seconds(), *bytes + record.bytes as f64);
        }
        writeln!(
            f,
            "{:18}{:>10}{:>12}{:>13}{:>11}{:>13}",
            "call", "count", "time", "each", "bytes", "bandwidth"
        )?;
        for (name, &(calls, seconds, bytes)) in kinds.iter() {
            let (each, rate) = (seconds * 1e6 / calls as f64, amount(bytes / seconds.max(1e-9)));
            writeln!(
                f,
                "{:18}{calls:10}{seconds:10.3} s{each:10.1} µs{:>11}{rate:>11}/s",
                escape(name),
                amount(bytes)
            )?;
        }
        for (rank, times, waited) in self.stragglers().into_iter().take(3) {
            writeln!(
                f,
                "the others waited {waited:.3} s for rank {rank}, which came last to {times} collectives"
            )?;
        }
        match self.0.iter().fold(0, |dropped, row| row.dropped.saturating_add(dropped)) {
            0 => Ok(()),
            dropped => writeln!(f, "{dropped} more calls did not fit the recording, and are left out"),
        }
    }
}
