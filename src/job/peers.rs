//! What each rank tells the others about itself.

use std::{
    cmp::Ordering,
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::numbered::Numbered;
use crate::{Config, signature::digest, sys, text::escape};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub host: String,
    pub pid: u32,
    /// Random. Rank 0's is the id of a job that no launcher of ours has named.
    pub nonce: u128,
    /// Equal for ranks that seem to share a host. Plans rely on it, but a link may still fall back to TCP.
    pub host_id: u64,
    /// Where the rank listens. An unspecified IP means the coordinator's own host.
    pub addr: Option<SocketAddr>,
    /// Its other addresses with the same port, for peers that have no route to that one.
    pub other_ips: Vec<IpAddr>,
    /// See [`Config::attempt`].
    pub attempt: Option<u32>,
    /// The name of its Unix socket, if it offers shared memory.
    pub local: Option<String>,
    /// Its round trip to the coordinator, and its `RANKWISE_WINDOW`. Every rank derives the same window from all of them.
    pub round_trip: Duration,
    pub window: Option<usize>,
    /// Its `RANKWISE_ENCRYPT`, on which all ranks must agree.
    pub encrypt: bool,
    /// The CPUs that it may run on, as a bit mask.
    cpus: Vec<u8>,
    /// How many of them a cgroup lets it keep busy, if not all.
    quota: Option<usize>,
}

impl PeerInfo {
    /// Describes this process, with the calling thread's CPUs and no addresses yet.
    pub fn ours(config: &Config) -> Self {
        let name = sys::host_name();
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let allowed = sys::allowed_cpus().unwrap_or_else(|| (0..usable).collect());
        let mut cpus = vec![0; allowed.last().map_or(0, |last| last / 8 + 1)];
        for cpu in &allowed {
            cpus[cpu / 8] |= 1 << (cpu % 8);
        }
        let host = config.host.clone().unwrap_or_else(|| name.clone());
        Self {
            host_id: digest(format!("{name} {host} {}", sys::network_id()).bytes().map(u64::from)),
            host,
            pid: std::process::id(),
            nonce: sys::random().map_or(0, u128::from_le_bytes),
            addr: None,
            other_ips: Vec::new(),
            attempt: config.attempt,
            local: None,
            round_trip: Duration::ZERO,
            window: config.window,
            encrypt: config.encrypt,
            cpus,
            quota: (usable < allowed.len()).then_some(usable),
        }
    }

    pub fn shares_memory_with(&self, other: &Self) -> bool {
        self.host_id == other.host_id && self.local.is_some() && other.local.is_some()
    }
}

/// Every rank's [`PeerInfo`], by job rank. A rank that never joined has none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct PeerTable(pub Numbered<PeerInfo>);

impl PeerTable {
    pub fn info(&self, job_rank: usize) -> Option<&PeerInfo> {
        self.0.get(job_rank)
    }

    pub fn host_id(&self, job_rank: usize) -> Option<u64> {
        self.info(job_rank).map(|info| info.host_id)
    }

    /// How the number of ranks on this rank's host compares with the cores that they have between them.
    pub fn load(&self, job_rank: usize) -> Ordering {
        let host_id = self.host_id(job_rank);
        let neighbours = Vec::from_iter(self.0.values().filter(|info| Some(info.host_id) == host_id));
        let masks: HashSet<&[u8]> = neighbours.iter().map(|info| &info.cpus[..]).collect();
        let longest = masks.iter().map(|mask| mask.len()).max().unwrap_or(0);
        let union =
            (0..longest).map(|at| masks.iter().fold(0, |bits, mask| bits | mask.get(at).unwrap_or(&0)));
        let cores = union.map(|bits| bits.count_ones() as usize).sum();
        neighbours.len().cmp(&neighbours.iter().filter_map(|info| info.quota).fold(cores, usize::min))
    }
}

/// Names ranks as the members of one world know them.
#[derive(Clone, Copy)]
pub(crate) struct RankNames<'a> {
    pub peer_table: &'a PeerTable,
    /// The job rank of each of the world's ranks.
    pub members: &'a [usize],
}

impl RankNames<'_> {
    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        if self.members.get(job_rank) == Some(&job_rank) {
            return Some(job_rank);
        }
        self.members.iter().position(|&member| member == job_rank)
    }

    /// "rank 3 (node-b, pid 4411)", or in a subgroup "rank 1 (rank 3 of the job, node-b, pid 4411)".
    pub fn name(&self, job_rank: usize) -> String {
        let in_job = format!("rank {job_rank} of the job");
        let (name, alias) = match self.rank_of(job_rank) {
            Some(rank) => (format!("rank {rank}"), (rank != job_rank).then_some(in_job)),
            None => (in_job, None),
        };
        let place =
            self.peer_table.info(job_rank).map(|info| format!("{}, pid {}", escape(&info.host), info.pid));
        match Vec::from_iter(alias.into_iter().chain(place)).join(", ") {
            notes if notes.is_empty() => name,
            notes => format!("{name} ({notes})"),
        }
    }

    /// [`list`](Self::list), without hosts and process ids.
    pub fn brief_list(&self, job_ranks: &[usize]) -> String {
        RankNames { peer_table: &PeerTable::default(), ..*self }.list(job_ranks)
    }

    pub fn list(&self, job_ranks: &[usize]) -> String {
        crate::text::list(job_ranks.iter().map(|&rank| self.name(rank)))
    }
}
