//! Where a job listens, and how its hosts find it.

use std::{
    net::{IpAddr, SocketAddr, SocketAddrV6, TcpListener},
    time::Duration,
};

use super::{
    job::{Hosts, Job},
    layout::Layout,
    protocol::{Network, Route},
    remote, ssh,
};
use crate::{
    Config, Error, Result,
    config::Secret,
    net::{interfaces, socket},
    ordered::sort,
};

/// How long ssh may take to start an agent.
const SSH_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Listeners {
    pub secret: Secret,
    pub network: Network,
    pub coordinator: TcpListener,
    pub addresses: CoordinatorAddresses,
    /// Where nodes that the user starts connect.
    pub agent_listener: Option<TcpListener>,
}

impl Listeners {
    pub fn open(job: &Job, layout: &Layout, config: &Config) -> Result<Self> {
        let interface = job.interface.clone().or(config.interface.clone());
        let chosen = interface.as_deref().map(socket::address_on).transpose()?;
        let ports = job.ports.clone().or(config.ports.clone());
        if ports.as_ref().is_some_and(|ports| ports.is_empty() || *ports.start() == 0) {
            return Err(Error::config("a port range runs upwards from at least 1, as in 5000-5100"));
        }
        let size = layout.placements.len();
        let takes_nodes = matches!(job.hosts, Hosts::Nodes { .. })
            && job.least_ranks(size).is_some()
            && (layout.hosts.len() > 1 || job.max_ranks > Some(size));
        let (secret, agent_listener, ip, join_timeout) = match &job.hosts {
            _ if layout.hosts.len() == 1 && !takes_nodes => {
                (Secret::random()?, None, socket::loopback(), Duration::ZERO)
            }
            Hosts::Nodes { addr, .. } => {
                let secret = remote::shared_secret(config)?;
                let (host, port) = socket::split_address(addr)?;
                let listener = socket::listen_for(host, port, chosen)?;
                (secret, Some(listener), chosen.unwrap_or(socket::ANYWHERE), config.timeout)
            }
            _ => {
                (Secret::random()?, None, chosen.unwrap_or(socket::ANYWHERE), config.timeout.min(SSH_TIMEOUT))
            }
        };
        let coordinator = socket::listen(ip, ports.clone())?;
        let bound = coordinator.local_addr().map_err(|cause| Error::io("listen for ranks", cause))?;
        let network = Network {
            ssh: ssh::command(job)?,
            agent: ssh::agent_command(job)?,
            interface,
            ports,
            dead_after: config.dead_after,
            join_timeout,
            takes_nodes,
        };
        let offered = socket::candidates(ip)?;
        let addresses = CoordinatorAddresses { bound, offered, routes: vec![None; layout.hosts.len()] };
        Ok(Self { secret, network, coordinator, addresses, agent_listener })
    }
}

/// The coordinator's address, for each host.
///
/// Other ranks first try the address from which a rank reached the coordinator, so it should take one that other hosts
/// can use too. An address by which an agent has reached us from another host is known to be one.
pub(super) struct CoordinatorAddresses {
    bound: SocketAddr,
    /// This host's addresses.
    offered: Vec<IpAddr>,
    /// By host, for those that connected to the launcher itself.
    routes: Vec<Option<Route>>,
}

impl CoordinatorAddresses {
    pub fn set_route(&mut self, host: usize, route: Option<Route>) {
        if let Some(known) = self.routes.get_mut(host) {
            *known = route;
        }
    }

    /// `RANKWISE_ADDR` for each host.
    pub fn for_hosts(&self) -> Vec<String> {
        self.with_own(interfaces::is_own)
    }

    /// The address from which `host` has reached us, if it is another machine.
    pub fn of_remote(&self, host: usize) -> Option<IpAddr> {
        self.routes.get(host)?.filter(|route| !route.within_host).map(|route| route.from)
    }

    /// The same for one more host, which has reached us by `route`.
    pub fn for_host(&self, route: Option<Route>) -> String {
        let routes = self.routes.iter().copied().chain([route]).collect();
        Self { bound: self.bound, offered: self.offered.clone(), routes }
            .for_hosts()
            .pop()
            .unwrap_or_default()
    }

    fn with_own(&self, is_own: impl Fn(IpAddr) -> bool) -> Vec<String> {
        if !self.bound.ip().is_unspecified() {
            return vec![self.bound.to_string(); self.routes.len()];
        }
        let address = |ip| interfaces::with_own_zone(SocketAddr::new(ip, self.bound.port())).to_string();
        let all = |ips: &[IpAddr]| Vec::from_iter(ips.iter().copied().map(address)).join(",");
        let any_remote = self.routes.iter().flatten().any(|route| !route.within_host);
        let good = |route: &&Route| !route.within_host || !any_remote;
        let mut proven = Vec::from_iter(self.routes.iter().flatten().filter(good).map(|route| route.ip));
        sort(&mut proven);
        proven.dedup();
        // A public or a service address may forward only the agents' port, and may not work from this host.
        proven.retain(|&ip| is_own(ip));
        let any = all(if proven.is_empty() { &self.offered } else { &proven });
        let for_host = |route: &Option<Route>| {
            let Some(route) = route.as_ref().filter(good) else { return any.clone() };
            let dialled = match route.ip {
                IpAddr::V6(ip) => SocketAddrV6::new(ip, self.bound.port(), 0, route.zone).to_string(),
                ip => address(ip),
            };
            if proven.contains(&route.ip) { dialled } else { format!("{dialled},{}", all(&self.offered)) }
        };
        self.routes.iter().map(for_host).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUBLIC: &str = "203.0.113.1";

    /// The addresses for the launcher's host, and for hosts that have reached it at `routes`.
    fn given_out(routes: &[(&str, bool)]) -> Vec<String> {
        let route = |&(ip, within_host): &(&str, _)| {
            Some(Route { ip: ip.parse().unwrap(), zone: 0, within_host, from: socket::loopback() })
        };
        let routes = [None].into_iter().chain(routes.iter().map(route)).collect();
        let offered = vec!["10.0.0.1".parse().unwrap()];
        CoordinatorAddresses { bound: "[::]:7".parse().unwrap(), offered, routes }
            .with_own(|ip| ip.to_string() != PUBLIC)
    }

    #[test]
    fn only_addresses_that_worked_from_another_host_are_given_out() {
        let either = "10.0.0.1:7,[fd00::1]:7";
        assert_eq!(
            given_out(&[("172.17.0.1", true), ("10.0.0.1", false), ("fd00::1", false)]),
            [either, either, "10.0.0.1:7", "[fd00::1]:7"]
        );
    }

    #[test]
    fn a_public_address_is_never_the_only_one() {
        assert_eq!(given_out(&[(PUBLIC, false)]), ["10.0.0.1:7", "203.0.113.1:7,10.0.0.1:7"]);
    }
}
