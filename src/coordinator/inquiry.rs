//! What the coordinator asks ranks about a long stall, and what it makes of their answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    group::Group,
    protocol::{AwaitedBy, ToRank},
    state::Coordinator,
};
use crate::{
    job::{
        WARN_AFTER, WorldKey,
        fault::{Blocked, Fault, at_site},
    },
    ordered::Map,
    telemetry::Activity,
    text::MAX_LISTED,
};

/// A rank is asked for a snapshot once it has waited this long.
const ASK_AFTER: Duration = Duration::from_millis(300);
/// How long before a warning or a timeout the late ranks are asked where they are.
const NOTICE: Duration = Duration::from_millis(500);

impl Coordinator {
    /// Asks for the snapshots that are due, and judges those that have come.
    pub(super) fn inquire(&mut self, elapsed: Duration) {
        self.snapshots.age(elapsed);
        let mut asked = BTreeSet::new();
        // Where callers wait in the only world, their reports suffice.
        let is_plain = self.groups.len() == 1
            && self
                .groups
                .values()
                .flat_map(Group::waits)
                .all(|(_, wait)| wait.awaited_by == AwaitedBy::Caller);
        for group in self.groups.values() {
            let mut is_nearly_due = false;
            for (rank, wait) in group.waits() {
                if !is_plain && wait.waited >= ASK_AFTER && self.snapshots.take_turn(rank) {
                    asked.insert(rank);
                }
                is_nearly_due |= [wait.timeout, WARN_AFTER]
                    .into_iter()
                    .map(|limit| limit.saturating_sub(wait.waited))
                    .any(|left| !left.is_zero() && left <= NOTICE);
            }
            if is_nearly_due {
                let waiting = BTreeSet::from_iter(group.waits().map(|(rank, _)| rank));
                asked.extend(group.members().iter().filter(|rank| !waiting.contains(rank)));
            }
        }
        asked.retain(|&rank| self.ranks[rank].is_listening());
        if !asked.is_empty() {
            self.send(asked.into_iter().collect(), ToRank::Inquire);
        }
        let Some(cycle) = self.snapshots.judge(&self.groups) else { return };
        let fault = Fault::Deadlock(cycle.blocked);
        if cycle.is_certain {
            return self.fail_worlds(&cycle.worlds, fault);
        }
        let message = match cycle.worlds[..] {
            [world] => self.describe_in(world, &fault, ""),
            _ => self.describe(&fault, "").message,
        };
        let doubt = "unless another thread or task makes one of the missing calls, this is a deadlock";
        self.warn(fault.culprits(), format!("{doubt}: {}", message.replacen("deadlock: ", "", 1)));
    }

    /// Breaks `worlds` with one verdict.
    fn fail_worlds(&mut self, worlds: &[WorldKey], fault: Fault) {
        let Fault::Deadlock(cycle) = &fault else { return };
        let mut by_rank: Map<usize, &Blocked> = Map::default();
        for blocked in cycle {
            by_rank.get_or_insert_with(blocked.rank, || blocked);
        }
        for &world in worlds {
            // Each world learns the waits that its error shows, and which of its own members are in the cycle.
            let members = self.groups[&world].members().iter().filter_map(|rank| by_rank.get(rank).copied());
            let shown = &cycle[..cycle.len().min(MAX_LISTED + 1)];
            let rest = members.filter(|member| shown.iter().all(|blocked| blocked.rank != member.rank));
            self.fail_world(world, 0, Fault::Deadlock(shown.iter().chain(rest).cloned().collect()), "");
        }
    }

    /// Adds to a timeout or a warning in `world` where the ranks are in their programs.
    pub(super) fn locate(&self, world: WorldKey, fault: &mut Fault) {
        let (Fault::Late { ranks, places, .. }, Some(group)) = (fault, self.groups.get(&world)) else {
            return;
        };
        let late = BTreeSet::from_iter(ranks.iter().copied());
        let mut by_place: BTreeMap<(bool, String), Vec<usize>> = BTreeMap::new();
        for (rank, wait) in group.waits().filter(|(rank, wait)| wait.site.is_some() && !late.contains(rank)) {
            by_place.entry((false, format!("waiting{}", at_site(&wait.site)))).or_default().push(rank);
        }
        for rank in late {
            if let Some(place) =
                self.snapshots.get(rank).and_then(|snapshot| place(world, &snapshot.activities))
            {
                by_place.entry((true, place)).or_default().push(rank);
            }
        }
        *places = by_place.into_iter().map(|((_, place), ranks)| (ranks, place)).collect();
    }
}

/// The call that a rank is in, or else the last that it has made in `world`, in words that follow "is".
fn place(world: WorldKey, activities: &[Activity]) -> Option<String> {
    let is_here = |activity: &&Activity| activity.world == world.digest();
    if let Some(activity) = activities.iter().find(|activity| activity.call.is_some() && !activity.is_hidden)
    {
        let is_elsewhere = !is_here(&activity) && !activity.is_control_call();
        let elsewhere = if is_elsewhere { format!(" of {}", activity.name) } else { String::new() };
        return Some(format!("in {}{elsewhere}{}", activity.call.as_ref()?, at_site(&activity.site)));
    }
    // Samples cannot order a collective and a message that were close in time, so both are shown.
    let ended =
        |activity: &Activity| Some(format!("{}{}", activity.ended.as_ref()?, at_site(&activity.site)));
    let calls = Vec::from_iter(activities.iter().filter(is_here).filter_map(ended));
    (!calls.is_empty()).then(|| format!("past {}", calls.join(" and ")))
}
