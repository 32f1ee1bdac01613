//! Finds started messages that are stuck with one peer while the engine is busy with others.
//!
//! Any message that moves resets the watchdog of [`Messages`], so this one times each peer by itself.

use std::time::Duration;

use super::{peers::Messages, request::Unfinished};
use crate::{
    client::{comm::Comm, watchdog::Stall},
    coordinator::protocol::AwaitedBy,
};

/// A peer is reported once it has been silent for this much longer than all the messages have.
const REPORT_AFTER: Duration = Duration::from_millis(500);

impl Messages {
    /// Counts `elapsed` against the peers that have not moved. Returns what waits for them, and for how long.
    /// This rank has begun that many `collectives`.
    pub fn silent_peers(
        &mut self,
        comm: &Comm,
        elapsed: Duration,
        collectives: u64,
    ) -> Option<(Stall, Duration)> {
        let (threshold, timeout) = (self.watchdog.waited() + REPORT_AFTER, comm.timeout());
        let (mut requests, mut shortest) = (Vec::new(), Duration::MAX);
        for &rank in self.active.iter().filter(|&&rank| rank != comm.rank) {
            let Some(peer) = &mut self.peers[rank] else { continue };
            // One request stands for the peer.
            let started = peer.unfinished().filter(|request| request.awaited.is_some());
            let Some(request) =
                started.max_by_key(|request| (Unfinished::is_awaited(request), request.needs_call))
            else {
                peer.silence.end();
                continue;
            };
            peer.silence.add(elapsed, Unfinished::is_awaited(&request));
            let Some(total) = peer.silence.total.filter(|&total| total >= threshold) else { continue };
            if let Some(awaited) = peer.silence.awaited.filter(|&awaited| awaited >= timeout) {
                return Some((
                    Self::stall_of(comm, &[(rank, request)], AwaitedBy::Pending, collectives),
                    awaited,
                ));
            }
            requests.push((rank, request));
            shortest = shortest.min(total);
        }
        // Until one has timed out, the coordinator only has to look whether they are still there.
        (!requests.is_empty())
            .then(|| (Self::stall_of(comm, &requests, AwaitedBy::Nobody, collectives), shortest))
    }

    /// Withdraws the report if a peer in it has moved. That must come before the coordinator hears new counts.
    #[inline]
    pub(super) fn withdraw_silence(&mut self, comm: &Comm) {
        let has_moved = |&job_rank: &usize| {
            let peer = comm.names().rank_of(job_rank).and_then(|rank| self.peers.get(rank)?.as_ref());
            peer.is_none_or(|peer| peer.silence.total.is_none())
        };
        if self.silence_watchdog.reported().is_some_and(|stall| stall.on.iter().any(has_moved)) {
            self.silence_watchdog.progress(comm);
        }
    }
}
