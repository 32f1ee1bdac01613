//! What `rankwise status` shows. The field names are those of `--json`.

use std::{collections::HashMap, fmt};

use serde::{Deserialize, Serialize};

use super::{Activity, ControlCall, ProcessStats};
use crate::text::{escape, list};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub address: String,
    /// The process that answers for it: the launcher, rank 0 or the service.
    pub pid: u32,
    recording: bool,
    ranks: Vec<RankStatus>,
    /// The ranks that others wait for, and that wait for nobody themselves.
    holding_up: Vec<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RankStatus {
    rank: usize,
    host: Option<String>,
    pid: Option<u32>,
    state: State,
    call: Option<String>,
    /// In that call, or else since the last.
    seconds: Option<f64>,
    bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Absent,
    Joining,
    Calling,
    Computing,
    Silent,
    Ended,
}

impl RankStatus {
    pub fn absent(rank: usize) -> Self {
        Self { rank, host: None, pid: None, state: State::Absent, call: None, seconds: None, bytes: 0 }
    }

    pub fn new(rank: usize, host: &str, pid: u32, ended: bool, answered: bool, stats: &ProcessStats) -> Self {
        let activities = stats.activities.iter().filter(|_| answered && !ended);
        let longest_call = activities
            .clone()
            .filter(|activity| activity.call.is_some())
            .max_by_key(|activity| activity.lasted);
        let shown = longest_call.or(activities.min_by_key(|activity| activity.lasted));
        let state = match shown {
            _ if ended => State::Ended,
            _ if !answered => State::Silent,
            None => State::Joining,
            Some(Activity { call: Some(_), .. }) => State::Calling,
            Some(_) => State::Computing,
        };
        let (call, seconds) =
            (shown.and_then(|shown| shown.call.clone()), shown.map(|shown| shown.lasted.as_secs_f64()));
        Self { rank, host: Some(host.into()), pid: Some(pid), state, call, seconds, bytes: stats.bytes }
    }
}

impl Status {
    pub fn new(
        address: &str,
        recording: bool,
        ranks: Vec<RankStatus>,
        activities: &[(usize, &Activity)],
    ) -> Self {
        let calls =
            || activities.iter().map(|(_, activity)| activity).filter(|activity| activity.call.is_some());
        // The earliest collective in progress in each world is the one that everything else waits for.
        let mut current = HashMap::new();
        for (world, number) in calls().filter_map(|activity| Some((activity.world, activity.begun?))) {
            current
                .entry(world)
                .and_modify(|earliest: &mut u64| *earliest = number.min(*earliest))
                .or_insert(number);
        }
        let behind = |activity: &Activity| {
            activity.begun.zip(current.get(&activity.world)).is_some_and(|(begun, current)| begun < *current)
        };
        let mut awaited =
            Vec::from_iter(activities.iter().filter(|(_, activity)| behind(activity)).map(|(rank, _)| *rank));
        awaited.extend(calls().filter_map(|activity| activity.peer));
        let anyone_waits = ranks.iter().any(|status| matches!(status.state, State::Calling | State::Joining));
        let shrinking = calls().any(|activity| activity.is(ControlCall::Shrink));
        let holds_up = |status: &&RankStatus| match status.state {
            State::Absent | State::Silent => anyone_waits,
            State::Computing => shrinking || awaited.contains(&status.rank),
            State::Joining | State::Calling | State::Ended => false,
        };
        let holding_up = ranks.iter().filter(holds_up).map(|status| status.rank).collect();
        Self { address: address.into(), pid: std::process::id(), recording, ranks, holding_up }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recording = if self.recording { ", recording" } else { "" };
        writeln!(f, "{} (pid {}{recording})", escape(&self.address), self.pid)?;
        let hosts =
            Vec::from_iter(self.ranks.iter().map(|status| escape(status.host.as_deref().unwrap_or("-"))));
        let width = hosts.iter().map(|host| host.chars().count()).fold(4, usize::max);
        writeln!(f, "{:>6}  {:width$}  {:>8}  {:>10}  {:>9}  doing", "rank", "host", "pid", "moved", "for")?;
        for (status, host) in self.ranks.iter().zip(hosts) {
            let doing = match status.state {
                State::Absent => "has not called init",
                State::Joining => "init",
                State::Calling => status.call.as_deref().unwrap_or_default(),
                State::Computing => "its own work",
                State::Silent => "does not answer: stopped, or out of reach",
                State::Ended => "has ended",
            };
            let pid = status.pid.map_or("-".into(), |pid| pid.to_string());
            let time = status.seconds.map_or("-".into(), |seconds| format!("{seconds:.1} s"));
            writeln!(
                f,
                "{:6}  {host:width$}  {pid:>8}  {:>10}  {time:>9}  {}",
                status.rank,
                amount(status.bytes as f64),
                escape(doing)
            )?;
        }
        match self.holding_up[..] {
            [] => Ok(()),
            [rank] => writeln!(f, "rank {rank} is holding the others up"),
            _ => writeln!(f, "ranks {} are holding the others up", list(&self.holding_up)),
        }
    }
}

/// "1.5 MB".
pub(super) fn amount(bytes: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    let unit = units.into_iter().find(|(size, _)| bytes >= *size);
    unit.map_or_else(|| format!("{bytes:.0} B"), |(size, unit)| format!("{:.1} {unit}", bytes / size))
}
