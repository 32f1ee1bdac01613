//! Ranks that a debugger has stopped. They send no heartbeat, and only their own host can tell why.

use std::time::Duration;

use super::state::Coordinator;

impl Coordinator {
    /// The time between heartbeats, for a `limit` on silence.
    pub(super) fn beat_interval(limit: Duration) -> Duration {
        (limit / 5).min(Duration::from_secs(1))
    }

    /// The ranks that have missed a heartbeat, each with its process id. With no launcher to ask about them, only
    /// those on the coordinator's own host.
    pub fn overdue(&self) -> Vec<(usize, u32)> {
        let Some(limit) = self.rules.dead_after else { return Vec::new() };
        let mut overdue = Vec::new();
        for (rank, presence) in self.ranks.iter().enumerate() {
            if presence.silence > 2 * Self::beat_interval(limit)
                && presence.is_listening()
                && let Some(info) = self.peer_table.info(rank)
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
