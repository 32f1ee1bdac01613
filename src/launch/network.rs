//! This host's addresses.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    Error, Result, sys,
    text::{escape, list},
};

/// Each usable address with its interface's name, IPv4 first.
fn interfaces() -> Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs().map_err(|cause| Error::io("list the network interfaces", cause))?;
    let mut all = Vec::from_iter(all.into_iter().map(|interface| (interface.name.clone(), interface.ip())));
    // Such an address means nothing without an interface number, which differs from host to host.
    all.retain(|(_, ip)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    all.sort_by_key(|(_, ip)| ip.is_ipv6());
    Ok(all)
}

/// The ways to spell this host that need no look-up.
pub(super) fn own_names() -> Vec<String> {
    let name = sys::host_name();
    let short = name.split('.').next().unwrap_or_default().to_owned();
    let addresses = interfaces().unwrap_or_default().into_iter().map(|(_, ip)| ip.to_string());
    ["localhost".into(), "::1".into(), name, short].into_iter().chain(addresses).collect()
}

/// This host's address on an interface or in a subnet.
pub(super) fn address_on(interface: &str) -> Result<IpAddr> {
    let all = interfaces()?;
    let subnet = interface.parse::<IpNet>().ok().or(interface.parse::<IpAddr>().ok().map(IpNet::from));
    let found = all.iter().find(|(name, ip)| subnet.map_or(name == interface, |subnet| subnet.contains(ip)));
    found.map(|(_, ip)| *ip).ok_or_else(|| {
        let present = list(all.iter().map(|(name, ip)| format!("{name} ({ip})")));
        Error::config(format!("no network interface matches `{}`; there are {present}", escape(interface)))
    })
}

/// Where others might reach a listener that is bound to `ip`.
pub(super) fn candidates(ip: IpAddr) -> Result<Vec<IpAddr>> {
    if !ip.is_unspecified() {
        return Ok(vec![ip]);
    }
    let all = interfaces()?.into_iter().map(|(_, ip)| ip);
    let (inner, outer): (Vec<_>, Vec<_>) = all.partition(IpAddr::is_loopback);
    Ok(if outer.is_empty() { inner } else { outer })
}
