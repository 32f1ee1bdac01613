//! Hosts that come and go in an elastic job: starting without some, and taking in nodes that arrive later.
//!
//! A job that seems full may hold the ranks of a host that has gone silent, which the new node is there to replace.
//! So a node is refused only after every agent has answered a probe.

use std::{collections::BTreeSet, time::Duration};

use super::{
    newcomers::name_ranks,
    state::{Host, HostPhase, Phase, Supervisor},
};
use crate::{
    job::fault::Ending,
    launch::{
        job::Hosts,
        outcome::Cause,
        protocol::{Command, Route, Summary},
        tree,
    },
    text::{escape, signal_name},
};

/// How long a restart waits for missing nodes, if it has enough ranks without them.
pub(super) const REJOIN: Duration = Duration::from_secs(5);

impl Supervisor<'_> {
    pub(super) fn has_nodes(&self) -> bool {
        matches!(self.job.hosts, Hosts::Nodes { .. })
    }

    pub(super) fn on_ready(&mut self, host: usize, node: usize, name: &str, route: Option<Route>) {
        let is_late = host >= self.hosts.launched();
        if is_late && self.has_nodes() && self.hosts.get(host).is_none() {
            self.hosts.insert(host, Host::new(String::new(), node, 0));
        }
        let (has_nodes, is_waited_for) = (self.has_nodes(), !is_late && self.phase == Phase::Gathering);
        let Some(state) = self.hosts.get_mut(host).filter(|state| state.phase == HostPhase::Absent) else {
            return;
        };
        state.phase = if has_nodes && !is_waited_for { HostPhase::Queued } else { HostPhase::Ready };
        if has_nodes {
            state.name = escape(name);
        }
        if has_nodes || tree::is_below_root(host, self.layout.hosts.len()) {
            self.hosts[host].route = route;
            self.addresses.set_route(host, route);
        }
        if is_late && self.job.max_ranks.is_none() && node >= self.hosts.launched() {
            let why = format!("the job has no node {node}, and takes new nodes only under --max-ranks");
            return self.dismiss(host, 2, why);
        }
        self.start_if_ready();
        self.replace_postponed();
        if self.hosts.get(host).is_some_and(|state| state.phase == HostPhase::Queued) {
            self.take_in_nodes();
        }
    }

    /// Whether the job can start without `host`, if enough others are there.
    pub(super) fn may_start_without(&self, host: usize) -> bool {
        self.is_elastic() && (self.has_nodes() || self.attempt > 0 || self.hosts[host].in_use == 0)
    }

    /// Returns whether the ranks can start now. If so, nodes that are queued take the places of missing ones.
    pub(super) fn fill_places(&mut self) -> bool {
        let has_nodes = self.has_nodes();
        let is_missing = |&host: &usize| {
            let state = &self.hosts[host];
            state.phase != HostPhase::Ready && (state.in_use > 0 || host == 0 || has_nodes)
        };
        let missing = Vec::from_iter((0..self.hosts.launched()).filter(is_missing));
        let may_come = missing.iter().any(|&host| self.hosts[host].phase == HostPhase::Absent);
        let queued = self.hosts.those(|host| host.phase == HostPhase::Queued);
        // After a restart, a node that has replaced another is as good as that one.
        let is_complete = self.attempt > 0 && queued.len() >= missing.len() && missing.first() != Some(&0);
        if may_come && !is_complete && !self.has_waited_for_nodes {
            return false;
        }
        let size = self.ranks.launched();
        let present =
            size - missing.iter().skip(queued.len()).map(|&host| self.hosts[host].in_use).sum::<usize>();
        let least = self.job.least_ranks(size).unwrap_or(size);
        if present < least {
            if !may_come {
                let message =
                    format!("only {present} of {size} ranks have a host, and --min-ranks is {least}");
                self.outcome.set_cause(Cause::Fault { message, status: 1 });
                self.finish();
            }
            return false;
        }
        for (&place, &host) in missing.iter().zip(&queued) {
            let Host { slots, in_use, .. } = self.hosts[place];
            let state = &mut self.hosts[host];
            (state.phase, state.slots, state.in_use) = (HostPhase::Ready, slots, in_use);
            for rank in self.ranks.values_mut().filter(|rank| rank.host == place) {
                rank.host = host;
            }
        }
        true
    }

    /// Ends the ranks whose hosts the job has started without.
    pub(super) fn give_up_missing(&mut self) {
        let missing = self.ranks.those(|rank| self.hosts[rank.host].phase != HostPhase::Ready);
        if !missing.is_empty() {
            self.print(&format!("the job starts without {}, for lack of a host", name_ranks(&missing)));
        }
        for rank in missing {
            let why = format!("host {} was not there", self.name(self.ranks[rank].host));
            self.on_end(rank, Ending::HostLost(why));
        }
    }

    /// Starts the queued nodes for which there is room, and probes the agents if that leaves any.
    pub(super) fn take_in_nodes(&mut self) {
        self.start_nodes(false);
        if self.hosts.values().any(|host| host.phase == HostPhase::Queued) {
            self.probed = self.hosts.those(|host| host.phase == HostPhase::Ready).into_iter().collect();
            self.send(None, Command::Probe);
        }
    }

    /// The agent of `host` has answered a probe, or never will.
    pub(super) fn on_probed(&mut self, host: usize) {
        let was_last = self.probed.remove(&host) && self.probed.is_empty();
        self.start_nodes(was_last);
        if !was_last {
            return;
        }
        for host in self.hosts.those(|host| host.phase == HostPhase::Queued) {
            let node = self.hosts[host].node;
            let is_second = self.job.max_ranks.is_none()
                && self.hosts.values().any(|other| other.node == node && other.phase == HostPhase::Ready);
            if is_second && (self.phase == Phase::Running || self.attempt == 0) {
                self.dismiss(host, 2, format!("node {node} has joined already"));
            } else if self.phase == Phase::Running {
                let most = self.most_ranks();
                self.dismiss(
                    host,
                    2,
                    format!("the job is full: it has {most} ranks, and --max-ranks is {most}"),
                );
            }
        }
    }

    /// A node runs what the one of its number did at launch, or else what the last did. With `in_part` it runs
    /// fewer ranks if not all fit.
    fn start_nodes(&mut self, in_part: bool) {
        if self.phase != Phase::Running {
            return;
        }
        for host in self.hosts.those(|host| host.phase == HostPhase::Queued) {
            let placements = &self.layout.placements;
            let like = placements.last().map_or(0, |last| last.host.min(self.hosts[host].node));
            let programs = placements.iter().filter(|placement| placement.host == like);
            let mut slots = Vec::from_iter(programs.map(|placement| placement.program).enumerate());
            let (room, wanted) = (self.room(), slots.len());
            if room >= wanted || in_part && room > 0 {
                slots.truncate(room);
                (self.hosts[host].phase, self.hosts[host].slots) = (HostPhase::Ready, wanted);
                let ranks = name_ranks(&self.start_newcomers(host, &slots));
                self.print(&format!(
                    "node {} has joined from {}, with {ranks}",
                    self.hosts[host].node,
                    self.name(host)
                ));
            }
        }
    }

    /// The agent of `host` has been sent `signal`, so no rank starts there any more.
    pub(super) fn on_leaving(&mut self, host: usize, signal: i32) {
        if let Some(state) = self.hosts.get_mut(host) {
            state.leaving = Some(signal);
            self.let_go(host);
        }
    }

    /// Lets the launcher of a node that is leaving exit, once its ranks have.
    pub(super) fn let_go(&mut self, host: usize) {
        let Some(signal) = self.hosts.get(host).and_then(|state| state.leaving) else { return };
        let ranks = || self.ranks.values().filter(|rank| rank.host == host);
        let goes_on = self.phase == Phase::Running || self.hosts[host].phase == HostPhase::Queued;
        if self.has_nodes() && goes_on && !ranks().any(|rank| rank.is_running()) {
            let is_clean = ranks().all(|rank| rank.is_retired || rank.ending == Some(Ending::Status(0)));
            let why = format!("this node has left the job after {}", signal_name(signal));
            self.dismiss(host, if is_clean { 0 } else { 128 + signal }, why);
        }
    }

    /// Ends the launcher of one node, with `status`.
    pub(super) fn dismiss(&mut self, host: usize, status: i32, why: String) {
        if std::mem::replace(&mut self.hosts[host].phase, HostPhase::Gone) != HostPhase::Gone {
            self.print(&format!("host {}: {why}", self.name(host)));
            self.send(Some(host), Command::Finish(Summary { status, lines: vec![why], restart: false }));
            self.on_probed(host);
            self.forget_nodes();
        }
    }

    /// Handles a host's failure to start ranks, if those are newcomers. Returns whether they are.
    pub(super) fn on_failure_of_newcomers(&mut self, host: usize, problem: &str, status: i32) -> bool {
        let running = self.ranks.those(|rank| rank.host == host && rank.is_running());
        let unstarted =
            Vec::from_iter(running.iter().copied().filter(|&rank| self.ranks[rank].pid.is_none()));
        if self.phase == Phase::Gathering || unstarted.iter().any(|&rank| rank < self.ranks.launched()) {
            return false;
        }
        if self.has_nodes() && host > 0 && unstarted == running && self.hosts.get(host).is_some() {
            self.dismiss(host, status, escape(problem));
        } else {
            self.print(&format!("host {}: {}", self.name(host), escape(problem)));
        }
        for rank in unstarted {
            self.on_end(rank, Ending::Status(status));
        }
        true
    }

    /// Drops the nodes that came later and are gone, unless a rank that is still known ran there.
    pub(super) fn forget_nodes(&mut self) {
        let gone = self.hosts.later().filter(|(_, host)| host.phase == HostPhase::Gone);
        let mut gone = BTreeSet::from_iter(gone.map(|(number, _)| number));
        if !gone.is_empty() {
            for rank in self.ranks.values() {
                gone.remove(&rank.host);
            }
        }
        for host in gone {
            self.hosts.remove(host);
        }
    }
}
