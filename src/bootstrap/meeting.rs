//! A coordinator at an address that the user has given.
//!
//! The address says where to dial. Rank 0 may know its host by another than the others do, and it may be a public or
//! a service address that no interface has, and that the host itself cannot reach.

use std::{io, net::TcpListener};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::{Config, Error, ErrorKind, Result, net::socket, signature::digest};

/// Opens the coordinator's port: on loopback if the job has no secret, and otherwise everywhere.
pub(crate) fn listen((host, port): &(String, u16), config: &Config) -> Result<TcpListener> {
    let interface = config.interface.as_deref().map(socket::address_on).transpose()?;
    let listener = match socket::spelled_loopback(host) {
        Some(ip) if config.secret.is_none() => socket::listen(ip, Some(*port..=*port)),
        _ => socket::listen_for(host, *port, interface),
    };
    listener.map_err(|cause| {
        let hint = "another job, or another process that claims rank 0, may be there";
        let hint = if cause.kind() == ErrorKind::Config { format!("; {hint}") } else { String::new() };
        Error::new(cause.kind(), format!("rank 0 cannot host the coordinator: {cause}{hint}"))
    })
}

/// Shows the other ranks of this host that the coordinator at some addresses is here, so that they can dial loopback.
/// It is a socket with an abstract name, on systems that have those.
pub(crate) struct Marker {
    _socket: Socket,
}

impl Marker {
    pub fn set(addresses: &[(String, u16)]) -> Option<Self> {
        let (socket, name) = socket_and_name(addresses).ok()?;
        socket.bind(&name).ok()?;
        Some(Self { _socket: socket })
    }

    pub fn is_set(addresses: &[(String, u16)]) -> bool {
        socket_and_name(addresses).and_then(|(socket, name)| socket.connect(&name)).is_ok()
    }
}

fn socket_and_name(addresses: &[(String, u16)]) -> io::Result<(Socket, SockAddr)> {
    let words =
        addresses.iter().flat_map(|(host, port)| host.bytes().map(u64::from).chain([u64::from(*port)]));
    let name = SockAddr::unix(format!("\0rankwise-meeting-{:x}", digest(words)))?;
    Ok((Socket::new(Domain::UNIX, Type::DGRAM, None)?, name))
}
