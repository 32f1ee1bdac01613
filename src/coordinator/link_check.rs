//! What an elastic job does when a link fails between two ranks that are alive.
//!
//! Both ends dial each other and a sample of the other members, and the next membership waits for the results. If the
//! ends can reach each other again, all stay. If not, they cannot be in one world, and the one that reaches fewer goes.

use std::time::Duration;

use super::{
    presence::Liveness,
    protocol::ToRank,
    state::{Coordinator, LinkCheck},
};
use crate::job::{fault::Fault, peers::RankNames};

/// How many other members each end dials.
const SAMPLE: usize = 16;
/// The longest wait for the results. Only a rank that is frozen with heartbeats turned off takes it.
const LIMIT: Duration = Duration::from_secs(60);
/// A link may pass a handshake and still lose data. So a rank goes once this many of its links have failed lately.
const MOST_FAILURES: u32 = 3;

impl Coordinator {
    /// Breaks every world with `fault`, and has the link's `ends` find out whom they can reach.
    pub(super) fn check_link(&mut self, ends: [usize; 2], fault: Fault) {
        self.fail_job(fault);
        let others = Vec::from_iter(self.survivors().into_iter().filter(|rank| !ends.contains(rank)));
        let sample = others.iter().copied().step_by(others.len().div_ceil(SAMPLE).max(1));
        for [end, other] in [ends, [ends[1], ends[0]]] {
            self.ranks[end].link_failures.add();
            let with_info = |rank| Some((rank, self.peer_table.info(rank)?.clone()));
            let peers = sample.clone().chain([other]).filter_map(with_info).collect();
            self.send(vec![end], ToRank::Probe(peers));
        }
        self.link_check = Some(LinkCheck { ends, unreachable: [None, None], waited: Duration::ZERO });
    }

    pub(super) fn set_unreachable(&mut self, rank: usize, peers: Vec<usize>) {
        if let Some(check) = &mut self.link_check
            && let Some(end) = check.ends.iter().position(|&end| end == rank)
        {
            check.unreachable[end] = Some(peers);
        }
    }

    pub(super) fn age_link_check(&mut self, elapsed: Duration) {
        if let Some(check) = &mut self.link_check {
            check.waited += elapsed;
        }
        self.link_check.take_if(|check| check.waited >= LIMIT);
    }

    /// Ends the check, if both results are in or an end has gone. Returns whether none is under way any more.
    pub(super) fn conclude_link_check(&mut self) -> bool {
        let Some(LinkCheck { ends, unreachable, .. }) = &self.link_check else { return true };
        let ends @ [lower, higher] = *ends;
        if ends.iter().any(|&end| self.liveness(end) != Liveness::Alive) {
            self.link_check = None;
            return true;
        }
        let [Some(from_lower), Some(from_higher)] = unreachable else { return false };
        let failures = ends.map(|end| self.ranks[end].link_failures.count);
        // Links for collectives are dialled by the lower rank, so a firewall may always have kept the higher one out.
        let is_cut = from_lower.contains(&higher);
        let lower_is_worse = match is_cut {
            true => (from_lower.len(), failures[0]) > (from_higher.len(), failures[1]),
            false => failures[0] > failures[1],
        };
        let (worse, better) = if lower_is_worse { (lower, higher) } else { (higher, lower) };
        self.link_check = None;
        let everyone = Vec::from_iter(0..self.rules.size);
        let names = RankNames { peer_table: &self.peer_table, members: &everyone };
        let (name, other) = (names.name(worse), names.name(better));
        if is_cut {
            self.evict(
                &[worse],
                &format!("{name} is cut off from {other}, and reaches no more ranks than that does"),
            );
        } else if failures.iter().any(|&count| count >= MOST_FAILURES) {
            self.evict(&[worse], &format!("the links of {name} keep failing"));
        }
        true
    }
}
