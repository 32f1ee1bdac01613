//! Whether a listed host is the one that we run on.

use std::{
    fs,
    net::{IpAddr, ToSocketAddrs},
};

use super::{hosts::Slots, network};
use crate::{net::socket, sys};

pub(super) struct OwnHost {
    /// In lower case: our name, our addresses, and what `/etc/hosts` calls them.
    names: Vec<String>,
    addresses: Vec<IpAddr>,
    /// The system's name for this host, in lower case.
    name: String,
}

impl OwnHost {
    pub fn find() -> Self {
        let name = sys::host_name().to_ascii_lowercase();
        let addresses =
            Vec::from_iter(socket::interfaces().unwrap_or_default().into_iter().map(|(_, ip)| ip));
        let mut names = Vec::from_iter(network::own_names().iter().map(|name| name.to_ascii_lowercase()));
        let table = String::from_utf8_lossy(&fs::read("/etc/hosts").unwrap_or_default()).to_ascii_lowercase();
        for line in table.lines() {
            let words = Vec::from_iter(line.split('#').next().unwrap_or_default().split_whitespace());
            // Debian gives the host's own names to 127.0.1.1, which no interface has.
            if let [address, aliases @ ..] = &words[..]
                && let Ok(ip) = address.parse::<IpAddr>()
                && (addresses.contains(&ip) || ip.is_loopback() && aliases.contains(&name.as_str()))
            {
                names.extend(aliases.iter().map(|&alias| alias.to_owned()));
            }
        }
        Self { names, addresses, name }
    }

    /// Whether `host` needs no ssh. Another user does, and so does a port on loopback, which leads to a container
    /// or through a tunnel.
    pub fn is(&self, host: &Slots) -> bool {
        let forwarded =
            host.port.is_some_and(|port| port != 22) && socket::spelled_loopback(&host.name).is_some();
        host.user.is_none() && !forwarded && self.has_name(&host.name.to_ascii_lowercase())
    }

    /// Only a name that starts like ours is looked up, so a long list costs no time.
    fn has_name(&self, typed: &str) -> bool {
        let name = typed.strip_suffix('.').unwrap_or(typed);
        if let Ok(ip) = name.parse::<IpAddr>() {
            return self.addresses.contains(&ip) || self.names.contains(&ip.to_string());
        }
        if self.names.iter().any(|own| own == name) {
            return true;
        }
        // Another domain may have a host with the same short name.
        name.split('.').next() == self.name.split('.').next()
            && (typed, 0).to_socket_addrs().is_ok_and(|mut found| {
                found.any(|address| address.ip().is_loopback() || self.addresses.contains(&address.ip()))
            })
    }
}
