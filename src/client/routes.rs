//! Choosing among the addresses that another rank offers.
//!
//! The first is on the network by which that rank reached the coordinator, and so usually on the one that the user
//! means. It is tried first, and the others all at once if it fails or is slow. What works is kept for that host.

use std::{
    collections::{HashMap, HashSet},
    io,
    net::SocketAddr,
    sync::Mutex,
    time::Duration,
};

use crate::{
    job::peers::{PeerInfo, PeerTable},
    net::{handshake::Refusal, socket},
    sys::{Tasks, lock},
};

/// How long the first address is tried alone, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);

/// The address that has worked, by host id.
#[derive(Default)]
pub(super) struct Routes(Mutex<HashMap<u64, SocketAddr>>);

/// Where `peer` may be reached by the rank `ours`, which has reached the coordinator at `coordinator`.
pub(super) fn candidates(ours: &PeerInfo, coordinator: SocketAddr, peer: &PeerInfo) -> Vec<SocketAddr> {
    let Some(offered) = peer.addr else { return Vec::new() };
    let mut all =
        if offered.ip().is_unspecified() { vec![coordinator] } else { socket::in_each_zone(offered) };
    if ours.host_id != peer.host_id || !all.iter().any(|addr| addr.ip().is_loopback()) {
        let first = all.first().map(SocketAddr::ip);
        all.extend(peer.other_ips.iter().filter(|&&ip| Some(ip) != first).map(|&ip| SocketAddr::new(ip, 0)));
    }
    for addr in &mut all {
        addr.set_port(offered.port());
    }
    all
}

impl Routes {
    /// Forgets the hosts that have no rank in `peer_table`.
    pub fn keep_only(&self, peer_table: &PeerTable) {
        let hosts = HashSet::<u64>::from_iter(peer_table.0.values().map(|info| info.host_id));
        lock(&self.0).retain(|host_id, _| hosts.contains(host_id));
    }

    /// Has the next link to each host try all addresses again.
    pub fn forget(&self) {
        lock(&self.0).clear();
    }

    /// One of the `candidates` of a rank on the host `host_id`, at which `probe` has found a rank of that host.
    /// If it finds none, this returns why the first failed.
    pub async fn choose<F: Future<Output = Result<(), Refusal>> + Send + 'static>(
        &self,
        host_id: u64,
        candidates: &[SocketAddr],
        probe: impl Fn(SocketAddr) -> F,
    ) -> Result<SocketAddr, Refusal> {
        let mut refusal = Refusal::Io(io::Error::other("the rank has no address"));
        let Some((&first, mut others)) = candidates.split_first() else { return Err(refusal) };
        if others.is_empty() {
            return Ok(first);
        }
        if let Some(mut known) = lock(&self.0).get(&host_id).copied() {
            known.set_port(first.port());
            if candidates.contains(&known) {
                return Ok(known);
            }
        }
        let attempt = |addr| {
            let probing = probe(addr);
            async move { (addr, probing.await) }
        };
        let mut probes = Tasks::new();
        probes.spawn(attempt(first));
        while !probes.is_empty() {
            tokio::select! {
                biased;
                Some(joined) = probes.join_next() => match joined.map_err(io::Error::other)? {
                    (addr, Ok(())) => {
                        if addr != first {
                            tracing::info!(target: "rankwise", "{first} failed or was slow, so links to that host use {addr}");
                        }
                        lock(&self.0).insert(host_id, addr);
                        return Ok(addr);
                    }
                    (addr, Err(cause)) if addr == first => refusal = cause,
                    _ => {}
                },
                () = tokio::time::sleep(HEAD_START), if !others.is_empty() => {}
            }
            for &addr in std::mem::take(&mut others) {
                probes.spawn(attempt(addr));
            }
        }
        Err(refusal)
    }
}
