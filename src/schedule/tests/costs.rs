//! Counts what real plans cost, with the real tuning, and checks that they keep within their memory.

use crate::{
    schedule::{
        Request,
        round::{Algorithm, Round, Span},
        selector::Selector,
        tuning::Tuning,
    },
    transport::shm::{ALIGN, RING},
};

/// The worst rank's, and the worst host's. Bytes are payloads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Those in which any rank sends.
    pub rounds: usize,
    pub links: usize,
    pub rank_sends: usize,
    pub host_sends: usize,
    pub host_receives: usize,
}

/// Ranks fill hosts of `per_host`.
pub struct Cluster {
    selectors: Vec<Selector>,
    per_host: usize,
}

impl Cluster {
    pub fn new(size: usize, per_host: usize) -> Self {
        let homes = Vec::from_iter((0..size).map(|rank| Some((rank / per_host) as u64)));
        Self {
            selectors: Selector::new(0, &homes, Tuning::suiting(size <= per_host, true)).of_every_rank(),
            per_host,
        }
    }

    pub fn costs(&self, request: Request<'_>) -> Costs {
        let (size, host) = (self.selectors.len(), |rank| rank / self.per_host);
        let (mut costs, mut round, mut busy) = (Costs::default(), Round::default(), Vec::new());
        let (mut out, mut into) = (vec![0; host(size) + 1], vec![0; host(size) + 1]);
        // For each peer, the last rank that had a link to it.
        let mut linked = vec![usize::MAX; size];
        for (rank, selector) in self.selectors.iter().enumerate() {
            let plan = selector.plan(&request);
            assert!(plan.scratch() <= 2 << 20, "{request:?} needs {} bytes of scratch", plan.scratch());
            busy.resize(busy.len().max(plan.rounds()), false);
            let (mut links, mut sent) = (0, 0);
            for (index, busy) in busy.iter_mut().enumerate().take(plan.rounds()) {
                round.clear();
                plan.plan(index, &mut round);
                *busy |= !round.sends.is_empty();
                let (mut staged, mut last) = (0, Span::EMPTY);
                for send in &round.sends {
                    sent += send.from.len;
                    if host(send.peer) != host(rank) {
                        out[host(rank)] += send.from.len;
                        into[host(send.peer)] += send.from.len;
                    } else if std::mem::replace(&mut last, send.from) != send.from {
                        assert!(send.from.len <= RING / 2, "{request:?} has a frame of {}", send.from.len);
                        staged += send.from.len.next_multiple_of(ALIGN);
                    }
                }
                if let Some(fold) = round.fold {
                    assert!(staged <= RING / 2, "{request:?} puts {staged} bytes in rank {rank}'s ring");
                    assert!(fold.len * round.sources.len() <= 4 << 20, "{request:?} holds too much");
                }
                let receives = round.receives.iter().map(|receive| receive.peer);
                for peer in round.sends.iter().map(|send| send.peer).chain(receives) {
                    links += usize::from(std::mem::replace(&mut linked[peer], rank) != rank);
                }
            }
            (costs.links, costs.rank_sends) = (costs.links.max(links), costs.rank_sends.max(sent));
        }
        Costs {
            rounds: busy.into_iter().filter(|&busy| busy).count(),
            host_sends: out.into_iter().max().unwrap(),
            host_receives: into.into_iter().max().unwrap(),
            ..costs
        }
    }
}
