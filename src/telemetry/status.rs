//! What `rankwise status` shows. The field names are those of `--json`.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    Activity, ControlCall, Period, ProcessStats,
    straggler::{self, Straggler},
};
use crate::{
    job::fault::at_site,
    text::{MAX_LISTED, escape, list},
};

/// In seconds. A shorter hold-up says less than the running totals do.
const MOMENT: f64 = 1.0;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub address: String,
    /// The process that answers for it: the launcher, rank 0 or the service.
    pub pid: u32,
    recording: bool,
    ranks: Vec<RankStatus>,
    /// The ranks that others wait for, and that wait for nobody themselves; or else the recent stragglers.
    holding_up: Vec<usize>,
    /// Those of the last seconds, or else of the whole run.
    stragglers: Vec<Straggler>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct RankStatus {
    rank: usize,
    host: Option<String>,
    pid: Option<u32>,
    state: State,
    call: Option<String>,
    /// A started call that goes on while the rank computes.
    background: Option<String>,
    /// The world of either call, unless it is the one from `init` and has no name, and the place of the call.
    world: Option<String>,
    at: Option<String>,
    /// In that call, or else since the last.
    seconds: Option<f64>,
    bytes: u64,
    /// Running totals.
    exposed_seconds: f64,
    hidden_seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    Absent,
    Joining,
    /// A newcomer, until the others call `admit`.
    Waiting,
    Calling,
    Computing,
    Silent,
    Ended,
}

impl RankStatus {
    pub fn absent(rank: usize) -> Self {
        Self { rank, ..Self::default() }
    }

    pub fn new(rank: usize, host: &str, pid: u32, ended: bool, answered: bool, stats: &ProcessStats) -> Self {
        let activities = stats.activities.iter().filter(|_| answered && !ended);
        let longest_call = activities
            .clone()
            .filter(|activity| activity.call.is_some())
            .max_by_key(|activity| (!activity.is_hidden, activity.lasted));
        let shown = longest_call.or(activities.min_by_key(|activity| activity.lasted));
        let state = match shown {
            _ if ended => State::Ended,
            _ if !answered => State::Silent,
            None => State::Joining,
            Some(Activity { call: Some(_), is_hidden: false, .. }) => State::Calling,
            Some(_) => State::Computing,
        };
        let call = longest_call.and_then(|activity| activity.call.clone());
        let (call, background) = if state == State::Calling { (call, None) } else { (None, call) };
        let world = longest_call.map(|activity| &activity.name);
        Self {
            rank,
            host: Some(host.into()),
            pid: Some(pid),
            state,
            call,
            background,
            world: world.and_then(|name| name.given.clone().or_else(|| name.origin.clone())),
            at: longest_call.and_then(|activity| activity.site.clone()),
            seconds: shown.map(|shown| shown.lasted.as_secs_f64()),
            bytes: stats.bytes,
            exposed_seconds: stats.waited.exposed.as_secs_f64(),
            hidden_seconds: stats.waited.hidden.as_secs_f64(),
        }
    }

    /// That of a newcomer which has `waited` to be admitted.
    pub fn waiting(self, waited: Duration) -> Self {
        Self { state: State::Waiting, seconds: Some(waited.as_secs_f64()), ..self }
    }

    fn doing(&self) -> String {
        let world = self.world.as_ref().map_or_else(String::new, |world| format!(" in {world}"));
        let in_full = |call: &String| format!("{call}{world}{}", at_site(&self.at));
        match (self.state, &self.background) {
            (State::Absent, _) => "has not called init".into(),
            (State::Joining, _) => "init".into(),
            (State::Waiting, _) => "init, waiting to be admitted".into(),
            (State::Calling, _) => self.call.as_ref().map(in_full).unwrap_or_default(),
            (State::Computing, None) => "its own work".into(),
            (State::Computing, Some(call)) => {
                format!("its own work, and in the background {}", in_full(call))
            }
            (State::Silent, _) => "does not answer: stopped, or out of reach".into(),
            (State::Ended, _) => "has ended".into(),
        }
    }
}

impl Status {
    pub fn has_rank_with_pid(&self, pid: u32) -> bool {
        self.ranks.iter().any(|rank| rank.pid == Some(pid) && rank.state != State::Ended)
    }

    /// `heard` has the statistics of the ranks that have answered.
    pub fn new(
        address: &str,
        recording: bool,
        ranks: Vec<RankStatus>,
        heard: &[(usize, &ProcessStats)],
    ) -> Self {
        let stragglers_in = |period: fn(&ProcessStats) -> Period| {
            straggler::find(&Vec::from_iter(heard.iter().map(|&(rank, stats)| (rank, period(stats)))))
        };
        let mut stragglers = stragglers_in(|stats| stats.recent);
        let mut holding_up = Self::holding_up_now(&ranks, heard);
        if !stragglers.is_empty() {
            // Any rank is waited for now and then, if only because it has waited for the straggler.
            let seconds = |rank| ranks[ranks.binary_search_by_key(&rank, |status| status.rank).ok()?].seconds;
            holding_up.retain(|&rank| seconds(rank).is_none_or(|seconds| seconds >= MOMENT));
        }
        if holding_up.is_empty() {
            holding_up.extend(stragglers.iter().map(|straggler| straggler.rank));
        }
        if stragglers.is_empty() {
            stragglers =
                stragglers_in(|stats| Period { length: stats.lifetime, exposed: stats.waited.exposed });
        }
        Self { address: address.into(), pid: std::process::id(), recording, ranks, holding_up, stragglers }
    }

    fn holding_up_now(ranks: &[RankStatus], heard: &[(usize, &ProcessStats)]) -> Vec<usize> {
        let activities = heard
            .iter()
            .flat_map(|&(rank, stats)| stats.activities.iter().map(move |activity| (rank, activity)));
        let activities = Vec::from_iter(activities);
        let calls = || {
            let activities = activities.iter().map(|(_, activity)| activity);
            activities.filter(|activity| activity.call.is_some() && !activity.is_hidden)
        };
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
        let mut awaited = BTreeSet::from_iter(
            activities.iter().filter(|(_, activity)| behind(activity)).map(|(rank, _)| *rank),
        );
        awaited.extend(calls().filter_map(|activity| activity.peer));
        let anyone_waits = ranks.iter().any(|status| matches!(status.state, State::Calling | State::Joining));
        let shrinking = calls().any(|activity| activity.is(ControlCall::Shrink));
        let holds_up = |status: &&RankStatus| match status.state {
            State::Absent | State::Silent => anyone_waits,
            State::Computing => shrinking || awaited.contains(&status.rank),
            State::Joining | State::Waiting | State::Calling | State::Ended => false,
        };
        ranks.iter().filter(holds_up).map(|status| status.rank).collect()
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recording = if self.recording { ", recording" } else { "" };
        writeln!(f, "{} (pid {}{recording})", escape(&self.address), self.pid)?;
        let hosts =
            Vec::from_iter(self.ranks.iter().map(|status| escape(status.host.as_deref().unwrap_or("-"))));
        let width = hosts.iter().map(|host| host.chars().count()).fold(4, usize::max);
        let mut row = |cells: [&str; 8]| {
            let [rank, host, pid, moved, exposed, hidden, time, doing] = cells;
            writeln!(
                f,
                "{rank:>6}  {host:width$}  {pid:>8}  {moved:>10}  {exposed:>9}  {hidden:>9}  {time:>9}  {doing}"
            )
        };
        row(["rank", "host", "pid", "moved", "exposed", "hidden", "for", "doing"])?;
        let time = |seconds: f64| format!("{seconds:.1} s");
        for (status, host) in self.ranks.iter().zip(hosts) {
            row([
                &status.rank.to_string(),
                &host,
                &status.pid.map_or("-".into(), |pid| pid.to_string()),
                &amount(status.bytes as f64),
                &time(status.exposed_seconds),
                &time(status.hidden_seconds),
                &status.seconds.map_or("-".into(), time),
                &escape(&status.doing()),
            ])?;
        }
        for Straggler { rank, seconds, period } in self.stragglers.iter().take(MAX_LISTED) {
            writeln!(
                f,
                "rank {rank} is a straggler: it has cost the others {seconds:.1} s of the last {period:.1} s"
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
