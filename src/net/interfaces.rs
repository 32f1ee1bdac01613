//! This host's addresses.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;

use crate::{
    Error, Result,
    ordered::sort_by_key,
    text::{escape, list},
};

/// The most addresses that a host offers. A node of Kubernetes may have one for each service.
const MAX_OFFERED: usize = 32;

/// Whether `ip` means nothing without a *zone*: the number of an interface, which differs from host to host.
pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Each usable address with its interface's name, IPv4 first.
pub(crate) fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs().map_err(|cause| Error::io("list the network interfaces", cause))?;
    let usable =
        all.into_iter().filter(|interface| !interface.is_link_local() && !is_link_local(interface.ip()));
    let mut all = Vec::from_iter(usable.map(|interface| (interface.name.clone(), interface.ip())));
    sort_by_key(&mut all, |(_, ip)| ip.is_ipv6());
    Ok(all)
}

/// Where others might reach a listener that is bound to `ip`. Each interface's first address comes before any second.
pub(crate) fn candidates(ip: IpAddr) -> Result<Vec<IpAddr>> {
    if !ip.is_unspecified() {
        return Ok(vec![ip]);
    }
    let (inner, outer): (Vec<_>, Vec<_>) = interfaces()?.into_iter().partition(|(_, ip)| ip.is_loopback());
    let mut seen = HashSet::new();
    let all = if outer.is_empty() { inner } else { outer };
    let (first, later): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|(name, ip)| seen.insert((name.clone(), ip.is_ipv6())));
    Ok(first.into_iter().chain(later).map(|(_, ip)| ip).take(MAX_OFFERED).collect())
}

/// This host's address on an interface or in a subnet.
pub(crate) fn address_on(interface: &str) -> Result<IpAddr> {
    let all = interfaces()?;
    let subnet = interface.parse::<IpNet>().ok().or(interface.parse::<IpAddr>().ok().map(IpNet::from));
    let found = all.iter().find(|(name, ip)| subnet.map_or(name == interface, |subnet| subnet.contains(ip)));
    found.map(|(_, ip)| *ip).ok_or_else(|| {
        let present = list(all.iter().map(|(name, ip)| format!("{name} ({ip})")));
        Error::config(format!("no network interface matches `{}`; there are {present}", escape(interface)))
    })
}

/// Whether one of this host's interfaces has `ip`.
pub(crate) fn is_own(ip: IpAddr) -> bool {
    ip.is_loopback() || if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|own| own.ip() == ip))
}

/// `addr`, which is this host's, with its zone if it needs one.
pub(crate) fn with_own_zone(addr: SocketAddr) -> SocketAddr {
    in_zones(addr, |own| own == addr.ip()).first().copied().unwrap_or(addr)
}

/// The ways to dial `addr`, which another host has offered: if it needs a zone, each of this host's.
pub(crate) fn in_each_zone(addr: SocketAddr) -> Vec<SocketAddr> {
    in_zones(addr, is_link_local)
}

/// `addr` in the zone of each interface that has a `wanted` address.
fn in_zones(addr: SocketAddr, wanted: impl Fn(IpAddr) -> bool) -> Vec<SocketAddr> {
    let (SocketAddr::V6(mut zoned), true) = (addr, is_link_local(addr.ip())) else { return vec![addr] };
    let mut all = Vec::new();
    for interface in if_addrs::get_if_addrs().unwrap_or_default() {
        zoned.set_scope_id(interface.index.unwrap_or(0));
        if wanted(interface.ip()) && !all.contains(&zoned.into()) {
            all.push(zoned.into());
        }
    }
    all
}
