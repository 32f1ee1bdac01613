//! Ranks that a debugger has stopped. They send no heartbeat, and only their own host can tell why.

use std::time::Duration;

use super::{presence::Presence, state::Coordinator};

impl Coordinator {
    /// The time between heartbeats, for a `limit` on silence.
    pub(super) fn beat_interval(limit: Duration) -> Duration {
        (limit / 5).min(Duration::from_secs(1))
    }

    /// Whether it has missed a heartbeat.
    pub(super) fn is_overdue(&self, presence: &Presence) -> bool {
        self.rules.dead_after.is_some_and(|limit| presence.silence > 2 * Self::beat_interval(limit))
    }

    /// The ranks that have missed a heartbeat, each with its process id. With no launcher to ask about them, only
    /// those on the coordinator's own host.
    pub fn overdue(&self) -> Vec<(usize, u32)> {
        let mut overdue = Vec::new();
        for rank in self.ranks.those(|presence| self.is_overdue(presence) && presence.is_listening()) {
            if let Some(info) = self.peer_table.info(rank)
                && (self.rules.supervised || self.peer_table.host_id(0) == Some(info.host_id))
            {
                overdue.push((rank, info.pid));
            }
        }
        overdue
    }

    /// A debugger has `rank`, which counts as a heartbeat.
    pub fn excuse(&mut self, rank: usize) {
        if let Some(presence) = self.ranks.get_mut(rank) {
            presence.silence = Duration::ZERO;
        }
    }
}
