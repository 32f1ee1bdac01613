//! A recording, and how it is written as a Chrome trace, which Perfetto opens.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use serde::{Deserialize, Serialize};

use super::Record;
use crate::{Error, Result, job::WorldName, ordered::sort_by_key, text::escape};

#[derive(Default)]
pub(crate) struct Profile(pub Vec<Row>);

/// One rank's calls, on the common clock.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Row {
    pub rank: usize,
    pub host: String,
    pub pid: u32,
    pub records: Vec<Record>,
    /// Of the worlds in the records.
    pub names: Vec<(u64, WorldName)>,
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
    pub(super) fn records(&self) -> impl Iterator<Item = (&Row, &Record)> {
        self.0.iter().flat_map(|row| row.records.iter().map(move |record| (row, record)))
    }

    /// A name that any member has given a world holds for all.
    pub(super) fn world_names(&self) -> HashMap<u64, WorldName> {
        let mut names = HashMap::<u64, WorldName>::new();
        for (world, name) in self.0.iter().flat_map(|row| &row.names) {
            if names.get(world).is_none_or(|known| known.given.is_none()) {
                names.insert(*world, name.clone());
            }
        }
        names
    }

    fn write_trace(&mut self, mut out: impl Write) -> io::Result<()> {
        let origin = self.records().map(|(_, record)| record.start).min().unwrap_or(0);
        let names = self.world_names();
        // Perfetto reads a `tid` of 0 as the `pid`, and one that equals a `pid` as that process's main thread.
        let mut last_tid = self.0.iter().map(|row| row.rank).max().unwrap_or(0);
        let mut separator = "";
        write!(out, "{{\"traceEvents\":[")?;
        for Row { rank, host, pid, records, .. } in &mut self.0 {
            let name = quote(&format!("rank {rank} ({host}, pid {pid})"));
            writeln!(out, "{separator}")?;
            write!(out, r#"{{"ph":"M","name":"process_name","pid":{rank},"args":{{"name":{name}}}}}"#)?;
            separator = ",";
            sort_by_key(records, |record| record.start);
            // Each world has a lane, and more if its calls overlap. These are their `tid`s, and when each is free.
            let mut lanes: HashMap<&str, Vec<(usize, u64)>> = HashMap::new();
            for record in records {
                let world =
                    names.get(&record.world).and_then(|name| name.given.as_ref().or(name.origin.as_ref()));
                let world = world.map_or("world", String::as_str);
                let (lanes, quoted) = (lanes.entry(world).or_default(), quote(world));
                let lane = lanes.iter().position(|&(_, free)| free <= record.start).unwrap_or(lanes.len());
                if lane == lanes.len() {
                    last_tid += 1;
                    lanes.push((last_tid, 0));
                    writeln!(out, ",")?;
                    write!(out, r#"{{"ph":"M","name":"thread_name","pid":{rank},"tid":{last_tid},"#)?;
                    write!(out, r#""args":{{"name":{quoted}}}}}"#)?;
                }
                lanes[lane].1 = record.end;
                let (ts, dur) = ((record.start - origin) as f64 / 1e3, record.seconds() * 1e6);
                let (tid, hidden) = (lanes[lane].0, record.hidden as f64 / 1e3);
                let (name, Record { number, bytes, .. }) = (quote(&record.name), record);
                writeln!(out, ",")?;
                write!(
                    out,
                    r#"{{"ph":"X","name":{name},"pid":{rank},"tid":{tid},"ts":{ts:.3},"dur":{dur:.3},"#
                )?;
                write!(
                    out,
                    r#""args":{{"world":{quoted},"number":{number},"bytes":{bytes},"hidden_us":{hidden:.3}}}}}"#
                )?;
            }
        }
        writeln!(out, "\n]}}")?;
        out.flush()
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
    pub(super) fn seconds(&self) -> f64 {
        self.end.saturating_sub(self.start) as f64 / 1e9
    }
}
