//! The variables that torchrun would set, so that a PyTorch script runs under our launcher as it is.

use std::{
    collections::HashSet,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
};

use super::{layout::Layout, listeners::CoordinatorAddresses};
use crate::{
    bootstrap::{TORCH_MARKER, inherited_torch_store},
    net::socket::split_address,
    signature::digest,
};

/// Below the ports that systems hand out, so that none of ours takes it before PyTorch's rank 0 listens there.
const PORTS: Range<u16> = 24_000..29_000;

/// What a job's ranks are told of PyTorch's store, which rank 0 hosts if it is a PyTorch script.
pub(super) struct TorchVariables {
    size: usize,
    /// The hosts that have ranks, in the order of those.
    hosts: Vec<usize>,
    /// `MASTER_ADDR`, unless rank 0 is on the launcher's host and the user has given none.
    addr: Option<String>,
    port: String,
    is_users_port: bool,
}

impl TorchVariables {
    pub fn new(job_id: &str, layout: &Layout, addresses: &CoordinatorAddresses) -> Self {
        let all = layout.placements.iter().map(|placement| placement.host);
        let mut seen = HashSet::new();
        let hosts = Vec::from_iter(all.filter(|&host| seen.insert(host)));
        let (addr, port) = inherited_torch_store();
        Self {
            size: layout.placements.len(),
            addr: addr.or_else(|| addresses.of_remote(hosts[0]).map(|ip| ip.to_string())),
            is_users_port: port.is_some(),
            port: port.unwrap_or_else(|| free_port(job_id).to_string()),
            hosts,
        }
    }

    /// For the ranks on `host`, which reach the launcher at the addresses in `coordinator`.
    pub fn for_host(&self, host: usize, coordinator: &str) -> Vec<(String, String)> {
        let launcher = coordinator.split(',').find_map(|address| split_address(address).ok());
        let addr = self.addr.as_deref().or(launcher.map(|(host, _)| host)).unwrap_or("localhost");
        let variables = [
            (TORCH_MARKER, format!("{}:{}", self.size, if self.is_users_port { "" } else { &self.port })),
            ("WORLD_SIZE", self.size.to_string()),
            ("GROUP_RANK", self.hosts.iter().take_while(|&&other| other != host).count().to_string()),
            ("MASTER_ADDR", addr.into()),
            ("MASTER_PORT", self.port.clone()),
        ];
        variables.map(|(name, value)| (name.into(), value)).into()
    }
}

/// A port that is free on this host. On another it cannot be tried, but few of these are ever in use.
fn free_port(job_id: &str) -> u16 {
    let first = digest(job_id.bytes().map(u64::from)) as usize % PORTS.len();
    let is_free = |&port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    PORTS.cycle().skip(first).take(64).find(is_free).unwrap_or(PORTS.start)
}
