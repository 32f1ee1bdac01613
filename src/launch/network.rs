//! This host's addresses.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    Error, Result,
    net::socket::interfaces,
    sys,
    text::{escape, list},
};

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
