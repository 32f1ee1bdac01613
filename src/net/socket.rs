//! Opening TCP sockets, for IPv4 and IPv6 alike.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    ops::RangeInclusive,
    os::fd::AsFd,
    time::Duration,
};

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpSocket, TcpStream};

pub(crate) use super::interfaces::{address_on, candidates, in_each_zone, interfaces};
use super::{
    handshake::{self, Established, Purpose, Refusal},
    interfaces::{is_link_local, with_own_zone},
    pacing,
    policy::Policy,
};
use crate::{Error, Result, config::Secret, sys::Tasks, text::escape};

/// Every interface, IPv4 and IPv6.
pub(crate) const ANYWHERE: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// What to try when there is no way to another host.
pub(crate) const ROUTE_ADVICE: &str = "to choose the network, use --interface or RANKWISE_INTERFACE";

/// 127.0.0.1, or ::1 on a host that has no IPv4.
pub(crate) fn loopback() -> IpAddr {
    match bind((Ipv4Addr::LOCALHOST, 0).into()) {
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Ipv6Addr::LOCALHOST.into(),
        _ => Ipv4Addr::LOCALHOST.into(),
    }
}

/// A non-blocking listener on the first free port of `ports`, or on any.
pub(crate) fn listen(ip: IpAddr, ports: Option<RangeInclusive<u16>>) -> Result<TcpListener> {
    let ports = ports.unwrap_or(0..=0);
    for port in ports.clone() {
        let attempt = match bind(SocketAddr::new(ip, port)) {
            // IPv6 may be switched off.
            Err(error) if ip == ANYWHERE && error.kind() != io::ErrorKind::AddrInUse => {
                bind(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), port))
            }
            other => other,
        };
        match attempt {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            other => {
                return other
                    .map_err(|cause| Error::io(&format!("listen on {}", SocketAddr::new(ip, port)), cause));
            }
        }
    }
    Err(Error::config(match ports.into_inner() {
        (first, last) if first == last => format!("port {first} is already in use on {ip}"),
        (first, last) => format!(
            "the port range {first}-{last} is too small: every port in it is in use, and each rank needs one"
        ),
    }))
}

fn bind(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    if addr.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // A fixed port is free again at once, although the last job's connections linger.
    socket.set_reuse_address(addr.port() != 0)?;
    socket.set_nonblocking(true)?;
    socket.bind(&with_own_zone(addr).into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

/// The listener for those who dial `host` at `port`. It is on every interface, since `host` may be a public or a
/// service address, and others may know this host by another. Only an `interface` that is loopback narrows it.
pub(crate) fn listen_for(host: &str, port: u16, interface: Option<IpAddr>) -> Result<TcpListener> {
    let named = spelled_loopback(host).or(host.parse().ok());
    if let Some(loopback) = interface.filter(IpAddr::is_loopback) {
        return listen(spelled_loopback(host).unwrap_or(loopback), Some(port..=port));
    }
    // Another program may have the port on another address.
    listen(ANYWHERE, Some(port..=port))
        .or_else(|error| named.and_then(|ip| listen(ip, Some(port..=port)).ok()).ok_or(error))
}

/// Where this host reaches its own listener at `bound`.
pub(crate) fn own_address(bound: SocketAddr) -> SocketAddr {
    if bound.ip().is_unspecified() { SocketAddr::new(loopback(), bound.port()) } else { bound }
}

/// The host and the port that [`dial_any`] takes for `addr`, with the zone if it has one.
pub(crate) fn host_and_port(addr: SocketAddr) -> (String, u16) {
    match addr {
        SocketAddr::V6(addr) if addr.scope_id() != 0 => {
            (format!("{}%{}", addr.ip(), addr.scope_id()), addr.port())
        }
        _ => (addr.ip().to_string(), addr.port()),
    }
}

/// Splits `host:port`, `[v6]:port` or `[v6%interface]:port`.
pub(crate) fn split_address(address: &str) -> Result<(&str, u16)> {
    let parts = address.trim().rsplit_once(':').and_then(|(host, port)| {
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = bracketed.or(Some(host).filter(|host| !host.contains(':')))?;
        Some((host, port.parse().ok()?)).filter(|_| !host.is_empty())
    });
    let wrong = |problem| Err(Error::config(format!("`{}` {problem}", escape(address))));
    let Some((host, port)) = parts else { return wrong("is not an address: write host:port or [IPv6]:port") };
    match host.split_once('%') {
        None if host.parse().is_ok_and(is_link_local) => {
            wrong("is link-local, so it needs this host's interface, as in [fe80::1%eth0]:29500")
        }
        // No name server is asked about a numeric address.
        Some((ip, _)) if ip.parse().is_ok_and(is_link_local) && (host, port).to_socket_addrs().is_err() => {
            wrong("names an interface that this host does not have")
        }
        _ => Ok((host, port)),
    }
}

/// The loopback address that `host` spells out. A name that merely resolves to one does not count:
/// many systems map their own name to 127.0.1.1, and other hosts must still get in.
pub(crate) fn spelled_loopback(host: &str) -> Option<IpAddr> {
    let named = host.eq_ignore_ascii_case("localhost").then(loopback);
    named.or(host.parse().ok().filter(IpAddr::is_loopback))
}

pub(crate) async fn connect(addr: SocketAddr) -> io::Result<TcpStream> {
    connect_from(unconnected(addr)?, addr).await
}

/// A socket that can connect to `addr`.
pub(crate) fn unconnected(addr: SocketAddr) -> io::Result<TcpSocket> {
    if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

pub(crate) async fn connect_from(socket: TcpSocket, addr: SocketAddr) -> io::Result<TcpStream> {
    let stream = socket.connect(addr).await?;
    // With nobody listening on a local port, TCP can connect a socket to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// [`dial_any_with`], for a control connection.
pub(crate) async fn dial_any(
    hosts: &[(String, u16)],
    secret: &Secret,
    purpose: Purpose,
) -> Result<Established<TcpStream>, Refusal> {
    dial_any_with(hosts, secret, purpose, false).await
}

/// Dials every address of every host at once, so that a dead one costs nothing, and keeps the first
/// to answer. Of several refusals it returns one by a live peer, which is the most informative.
pub(crate) async fn dial_any_with(
    hosts: &[(String, u16)],
    secret: &Secret,
    purpose: Purpose,
    encrypts_data: bool,
) -> Result<Established<TcpStream>, Refusal> {
    const REDIAL: Duration = Duration::from_millis(100);
    let mut lookups = Tasks::new();
    for host in hosts.iter().cloned() {
        lookups.spawn(async { tokio::net::lookup_host(host).await.map(Vec::from_iter) });
    }
    let dial = |addr: SocketAddr, pause: Duration| {
        let secret = secret.clone();
        let attempt = async move {
            let stream = connect(addr).await?;
            let policy = Policy::tcp(encrypts_data).sparing(&stream);
            handshake::dial(stream, &secret, purpose, policy).await
        };
        async move {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            (addr, attempt.await)
        }
    };
    let (mut dials, mut redials) = (Tasks::new(), Tasks::new());
    let mut worst = Refusal::Io(io::Error::other("the name has no address"));
    while !lookups.is_empty() || !dials.is_empty() {
        let (addr, dialled) = tokio::select! {
            Some(Ok(found)) = lookups.join_next() => match found {
                Ok(addrs) => {
                    for addr in addrs {
                        dials.spawn(dial(addr, Duration::ZERO));
                    }
                    continue;
                }
                Err(cause) => (None, Err(cause.into())),
            },
            Some(Ok((addr, dialled))) = dials.join_next() => (Some(addr), dialled),
            Some(Ok((addr, dialled))) = redials.join_next() => (Some(addr), dialled),
            else => break,
        };
        let refusal = match dialled {
            Ok(stream) => return Ok(stream),
            Err(refusal) => refusal,
        };
        // A host that is not listening yet may begin to, long before a dead address gives up.
        if let (Some(addr), Refusal::Io(cause)) = (addr, &refusal)
            && cause.kind() == io::ErrorKind::ConnectionRefused
        {
            redials.spawn(dial(addr, REDIAL));
        }
        if matches!(worst, Refusal::Io(_)) && !worst.is_transient() {
            worst = refusal;
        }
    }
    Err(worst)
}

/// A future that ends when the peer's host has acknowledged nothing for `dead_after`. Keepalives do not
/// find that while data is on its way, and unlike a heartbeat it spares a peer that is only busy.
pub(crate) fn host_lost(
    stream: &TcpStream,
    dead_after: Option<Duration>,
) -> io::Result<impl Future<Output = io::Error> + use<>> {
    let (socket, limit) = (stream.as_fd().try_clone_to_owned()?, dead_after.unwrap_or(Duration::MAX));
    Ok(async move {
        while crate::sys::unanswered_for(socket.as_fd()) < limit {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        io::ErrorKind::TimedOut.into()
    })
}

/// Readies a connection for frames. Keepalives stop a NAT from forgetting an idle link, and find
/// one that drops everything in about `dead_after`.
pub(crate) fn tune(
    stream: &impl AsFd,
    dead_after: Option<Duration>,
    send_buffer: Option<usize>,
) -> io::Result<()> {
    const PROBES: u32 = 5;
    let socket = SockRef::from(stream);
    let second = Duration::from_secs(1);
    let interval = dead_after.map_or(60 * second, |limit| (limit / PROBES).clamp(second, 3600 * second));
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(interval).with_interval(interval).with_retries(PROBES),
    )?;
    pacing::settle(stream);
    if let Some(size) = send_buffer {
        socket.set_send_buffer_size(size)?;
    }
    Ok(())
}
