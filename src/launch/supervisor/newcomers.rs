//! Ranks that start after the job has: when one replaces another, on which host, and when it is forgotten.

use std::collections::BTreeSet;

use super::state::{HostPhase, Phase, Rank, Standing, Supervisor};
use crate::{job::fault::Ending, launch::protocol::Command, text::list};

/// How many newcomers that are gone are still known by their numbers, for `status` and the summary.
const REMEMBERED: usize = 16;

impl Supervisor<'_> {
    pub(super) fn most_ranks(&self) -> usize {
        self.job.max_ranks.unwrap_or(self.ranks.launched())
    }

    /// How many more ranks may run.
    pub(super) fn room(&self) -> usize {
        self.most_ranks().saturating_sub(self.ranks.values().filter(|rank| rank.is_running()).count())
    }

    /// Starts a newcomer in each of these `slots` of `host`, with the program that is given for it. Returns their ranks.
    pub(super) fn start_newcomers(&mut self, host: usize, slots: &[(usize, usize)]) -> Vec<usize> {
        let ranks = Vec::from_iter(self.newcomers.next..self.newcomers.next + slots.len());
        self.newcomers.next += slots.len();
        for (&rank, &(slot, program)) in ranks.iter().zip(slots) {
            self.ranks.insert(rank, Rank { standing: Standing::Waiting, ..Rank::new(host, program, slot) });
            self.hosts[host].in_use = self.hosts[host].in_use.max(slot + 1);
            self.coordinator.invite(rank);
            if let Err(cause) = self.console.add_log(rank) {
                self.on_log_failure(rank, &cause);
            }
        }
        self.send_start(
            host,
            &ranks,
            self.addresses.for_host(self.hosts[host].route),
            &self.describe_to_pmi(),
        );
        ranks
    }

    pub(super) fn on_shrunk(&mut self, survivors: Vec<usize>) {
        self.print(&format!(
            "the job goes on with {} of its {} ranks",
            survivors.len(),
            self.newcomers.largest
        ));
        let kept = BTreeSet::from_iter(survivors.iter().copied());
        self.outcome.shrunk(survivors);
        for rank in self.ranks.those(|rank| rank.standing == Standing::Member) {
            if !kept.contains(&rank) {
                self.ranks[rank].standing = Standing::LeftOut;
                self.retire(rank);
            }
        }
    }

    pub(super) fn on_grown(&mut self, newcomers: &[usize]) {
        if self.phase > Phase::Running {
            return;
        }
        self.outcome.grown(newcomers);
        for &number in newcomers {
            let Some(rank) = self.ranks.get_mut(number) else { continue };
            rank.standing = Standing::Member;
            match rank.ending.clone() {
                None => self.left += 1,
                // The coordinator had yet to hear of it.
                Some(ending) => _ = self.outcome.ended(number, ending),
            }
        }
        let size = self.ranks.those(|rank| rank.standing == Standing::Member).len();
        self.newcomers.largest = self.newcomers.largest.max(size);
        self.print(&format!("the job has admitted {}, and has {size} ranks", name_ranks(newcomers)));
    }

    /// The end of a newcomer that has not been admitted is no failure of the job.
    pub(super) fn on_end_of_waiting(&mut self, rank: usize, ending: Ending) {
        if self.phase == Phase::Running {
            self.print(&format!("{} {}", self.describe(rank), ending.describe(" before it was admitted")));
        }
        self.coordinator.ended(rank, ending);
        self.retire(rank);
    }

    /// Kills the newcomers that nobody is left to admit. The coordinator is told first, so that they report nothing.
    pub(super) fn dismiss_waiting(&mut self) {
        let waiting = self.ranks.those(|rank| rank.standing == Standing::Waiting && rank.is_running());
        for &rank in &waiting {
            self.coordinator.ended(rank, Ending::Signal(libc::SIGKILL));
            self.send(self.host_of(rank), Command::Kill(Some(rank)));
        }
        if !waiting.is_empty() && self.phase == Phase::Running {
            self.print(&format!("the job has ended without admitting {}", name_ranks(&waiting)));
        }
    }

    /// Frees what a rank had, and replaces it, once its process has ended and the job has gone on without it.
    pub(super) fn retire(&mut self, number: usize) {
        let Some(rank) = self.ranks.get_mut(number) else { return };
        if rank.is_running()
            || rank.standing == Standing::Member
            || std::mem::replace(&mut rank.is_retired, true)
        {
            return;
        }
        let (host, has_failed) = (rank.host, rank.ending != Some(Ending::Status(0)));
        let is_newcomer = number >= self.ranks.launched();
        if is_newcomer {
            self.newcomers.gone.push_back(number);
        }
        // What a rank leaves behind may hold the memory or the device that its replacement needs.
        if has_failed && (is_newcomer || self.job.respawn > 0) {
            self.send(Some(host), Command::Release(number));
        }
        if has_failed || self.hosts[host].leaving.is_some() {
            self.replace(number);
        }
        while self.newcomers.gone.len() > REMEMBERED
            && let Some(&oldest) = self.newcomers.gone.front()
            && self.ranks[oldest].standing != Standing::Member
        {
            self.newcomers.gone.pop_front();
            self.send(self.host_of(oldest), Command::Release(oldest));
            self.ranks.remove(oldest);
            self.coordinator.forget(oldest);
            self.outcome.forget(oldest);
        }
        self.forget_nodes();
    }

    /// A host has come up, or never will.
    pub(super) fn replace_postponed(&mut self) {
        for dead in std::mem::take(&mut self.newcomers.postponed) {
            if self.ranks.get(dead).is_some() {
                self.replace(dead);
            }
        }
    }

    /// Starts a newcomer in place of `dead`, if the job may and a host has room.
    fn replace(&mut self, dead: usize) {
        let Rank { host, program, slot, .. } = self.ranks[dead];
        let limit = self.job.respawn;
        if self.phase != Phase::Running || self.newcomers.replaced >= limit || self.room() == 0 {
            return;
        }
        let taken = BTreeSet::from_iter(
            self.ranks.values().filter(|rank| rank.is_running()).map(|rank| (rank.host, rank.slot)),
        );
        let all =
            self.hosts.iter().flat_map(|(number, host)| (0..host.slots).map(move |slot| (number, slot)));
        let is_free = |&(host, slot): &(usize, usize)| {
            let state = &self.hosts[host];
            state.phase == HostPhase::Ready && state.leaving.is_none() && !taken.contains(&(host, slot))
        };
        let Some((host, slot)) = [(host, slot)].into_iter().chain(all).find(is_free) else {
            if !self.has_nodes() && self.hosts.values().any(|host| host.phase == HostPhase::Absent) {
                return self.newcomers.postponed.push(dead);
            }
            return self.print(&format!("no host has room to replace rank {dead}"));
        };
        self.newcomers.replaced += 1;
        let rank = self.start_newcomers(host, &[(slot, program)])[0];
        let (name, count) = (self.name(host), self.newcomers.replaced);
        self.print(&format!(
            "rank {rank} starts on {name} in place of rank {dead} (respawn {count} of {limit})"
        ));
    }
}

/// "rank 4", or "ranks 4, 5".
pub(super) fn name_ranks(ranks: &[usize]) -> String {
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, list(ranks))
}
