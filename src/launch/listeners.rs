//! Where a job listens, and how its hosts find it.

use std::{
    net::{IpAddr, SocketAddr, TcpListener},
    time::Duration,
};

use super::{
    job::{Hosts, Job},
    layout::Layout,
    network,
    protocol::{Network, Route},
    remote, ssh,
};
use crate::{Config, Error, Result, config::Secret, net::socket, ordered::sort};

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
        let chosen = job.interface.as_deref().map(network::address_on).transpose()?;
        let ports = job.ports.clone().or(config.ports.clone());
        if ports.as_ref().is_some_and(|ports| ports.is_empty() || *ports.start() == 0) {
            return Err(Error::config("a port range runs upwards from at least 1, as in 5000-5100"));
        }
        let (secret, agent_listener, ip, join_timeout) = match &job.hosts {
            _ if layout.hosts.len() == 1 => (Secret::random()?, None, socket::loopback(), Duration::ZERO),
            Hosts::Nodes { addr, .. } => {
                let secret = remote::shared_secret(config)?;
                let (host, port) = socket::split_address(addr)?;
                let ip = socket::spelled_loopback(host).unwrap_or(socket::ANYWHERE);
                (secret, Some(socket::listen(ip, Some(port..=port))?), chosen.unwrap_or(ip), config.timeout)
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
            interface: job.interface.clone(),
            ports,
            dead_after: config.dead_after,
            join_timeout,
        };
        let addresses = CoordinatorAddresses { bound, routes: vec![None; layout.hosts.len()] };
        Ok(Self { secret, network, coordinator, addresses, agent_listener })
    }
}

/// The coordinator's address, for each host.
///
/// A rank advertises the address from which it reached the coordinator, so it must take one that other hosts can
/// use too. An address by which an agent has reached us from another host is known to be one.
pub(super) struct CoordinatorAddresses {
    bound: SocketAddr,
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
        let address = |ip: IpAddr| SocketAddr::new(ip, self.bound.port()).to_string();
        if !self.bound.ip().is_unspecified() {
            return vec![self.bound.to_string(); self.routes.len()];
        }
        let any_remote = self.routes.iter().flatten().any(|route| !route.within_host);
        let good = |route: &&Route| !route.within_host || !any_remote;
        let mut all =
            Vec::from_iter(self.routes.iter().flatten().filter(good).map(|route| address(route.ip)));
        sort(&mut all);
        all.dedup();
        let own = |route: &Option<Route>| route.as_ref().filter(good).map(|route| address(route.ip));
        self.routes.iter().map(|route| own(route).unwrap_or_else(|| all.join(","))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_that_worked_from_another_host_are_given_out() {
        let route = |ip: &str, within_host| Some(Route { ip: ip.parse().unwrap(), within_host });
        let routes = vec![None, route("172.17.0.1", true), route("10.0.0.1", false), route("fd00::1", false)];
        let addresses = CoordinatorAddresses { bound: "[::]:7".parse().unwrap(), routes };
        let either = "10.0.0.1:7,[fd00::1]:7";
        assert_eq!(addresses.for_hosts(), [either, either, "10.0.0.1:7", "[fd00::1]:7"]);
    }
}
