//! Counts what real plans cost, with the real tuning, and checks that they keep within their memory.

use crate::schedule::{
    Collective,
    selector::Selector,
    step::{CACHE_LINE, MAX_SCRATCH, STAGING, Span, Step},
    tuning::Tuning,
};

/// The worst rank's, and the worst host's. Bytes are payloads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Those in which any rank sends.
    pub steps: usize,
    pub links: usize,
    pub rank_sends: usize,
    pub host_sends: usize,
    pub host_receives: usize,
}

pub struct Cluster {
    pub selectors: Vec<Selector>,
    /// Each rank's host.
    pub hosts: Vec<usize>,
}

impl Cluster {
    /// Ranks fill hosts of `per_host`.
    pub fn new(size: usize, per_host: usize) -> Self {
        let hosts = (0..size).map(|rank| rank / per_host).collect();
        let across =
            Tuning::across_hosts(size.div_ceil(per_host), std::time::Duration::from_micros(100), None);
        Self::tuned(hosts, if size <= per_host { Tuning::SHARED } else { across })
    }

    pub fn tuned(hosts: Vec<usize>, tuning: Tuning) -> Self {
        let ids = Vec::from_iter(hosts.iter().map(|&host| Some(host as u64)));
        Self { selectors: Selector::new(0, &ids, tuning).of_every_rank(), hosts }
    }

    pub fn costs(&self, collective: Collective<'_>) -> Costs {
        let (size, host) = (self.selectors.len(), |rank: usize| self.hosts[rank]);
        let (mut costs, mut step, mut busy) = (Costs::default(), Step::default(), Vec::new());
        let (mut out, mut into) = (vec![0; size], vec![0; size]);
        // For each peer, the last rank that had a link to it.
        let mut linked = vec![usize::MAX; size];
        for (rank, selector) in self.selectors.iter().enumerate() {
            let plan = selector.plan(&collective);
            assert!(
                plan.scratch <= if host(size - 1) == 0 { 2 << 20 } else { MAX_SCRATCH },
                "{collective:?} needs {} bytes of scratch",
                plan.scratch
            );
            busy.resize(busy.len().max(plan.steps), false);
            let (mut links, mut sent) = (0, 0);
            for (index, busy) in busy.iter_mut().enumerate().take(plan.steps) {
                plan.write(index, &mut step);
                *busy |= !step.sends.is_empty();
                let (mut staged, mut last) = (0, Span::EMPTY);
                for send in &step.sends {
                    sent += send.from.len;
                    if host(send.peer) != host(rank) {
                        out[host(rank)] += send.from.len;
                        into[host(send.peer)] += send.from.len;
                    } else if std::mem::replace(&mut last, send.from) != send.from {
                        assert!(send.from.len <= STAGING, "{collective:?} has a frame of {}", send.from.len);
                        staged += send.from.len.next_multiple_of(CACHE_LINE);
                    }
                }
                if let Some(fold) = step.fold {
                    assert!(staged <= STAGING, "{collective:?} puts {staged} bytes in rank {rank}'s ring");
                    assert!(fold.len * step.sources.len() <= 4 << 20, "{collective:?} holds too much");
                }
                let receives = step.receives.iter().map(|receive| receive.peer);
                for peer in step.sends.iter().map(|send| send.peer).chain(receives) {
                    links += usize::from(std::mem::replace(&mut linked[peer], rank) != rank);
                }
            }
            (costs.links, costs.rank_sends) = (costs.links.max(links), costs.rank_sends.max(sent));
        }
        Costs {
            steps: busy.into_iter().filter(|&busy| busy).count(),
            host_sends: out.into_iter().max().unwrap(),
            host_receives: into.into_iter().max().unwrap(),
            ..costs
        }
    }
}
