//! Reaching the coordinator, after starting it if this rank hosts it, and listening for other ranks.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpStream, UnixListener},
    time::{Instant, timeout_at},
};

use super::dialling::Caller;
use crate::{
    Config, Error, ErrorKind, Result, Transport,
    bootstrap::identity::Identity,
    config::Secret,
    coordinator::{Rules, protocol::Join, server::Server},
    error::Details,
    job::peers::PeerInfo,
    net::{
        Connection,
        acceptor::Acceptor,
        handshake::{Purpose, Refusal},
        retry::Backoff,
        socket::{self, ANYWHERE},
    },
    sys,
    text::{escape, list, seconds},
    transport::shm::{Layout, memory::MailboxMemory},
};

/// How long one attempt to reach the coordinator may go unanswered.
const ATTEMPT: Duration = Duration::from_secs(20);

/// A connection on which the coordinator's answer to `Join` has begun to arrive.
pub(super) struct Reached {
    pub connection: Connection,
    pub address: SocketAddr,
    pub acceptors: Acceptors,
}

/// Where other ranks open links to this one.
pub(super) struct Acceptors {
    tcp: Acceptor<TcpListener>,
    local: Option<Acceptor<UnixListener>>,
}

impl Acceptors {
    /// [`Acceptor::try_next`] of either. Cancel safe.
    pub async fn next(&mut self) -> io::Result<(Caller, Purpose)> {
        tokio::select! {
            accepted = self.tcp.try_next() => accepted.map(|(stream, purpose)| (Caller::Tcp(stream), purpose)),
            Some(accepted) = async { Some(self.local.as_mut()?.try_next().await) } => {
                accepted.map(|(socket, purpose)| (Caller::Local(socket), purpose))
            }
        }
    }
}

/// The loopback address of a job that stays on one host.
pub(super) fn loopback(identity: &Identity) -> Option<IpAddr> {
    let all: Option<Vec<IpAddr>> =
        identity.addresses.iter().map(|(host, _)| socket::spelled_loopback(host)).collect();
    all?.first().copied()
}

fn deadline(config: &Config) -> Instant {
    Instant::now() + config.timeout.min(Duration::from_secs(1 << 30))
}

/// Learns the job's secret and the coordinator's address, and starts the coordinator if this rank hosts it.
pub(super) async fn prepare(config: &Config, identity: &mut Identity) -> Result<(Secret, Option<Server>)> {
    let (hosting, deadline) = (identity.hosts_coordinator(), deadline(config));
    let (secret, listener);
    if let Some(bootstrap) = &mut identity.bootstrap {
        listener = if hosting { Some(bootstrap.publish(config, deadline).await?) } else { None };
        (identity.addresses, secret) = bootstrap.look_up(config, deadline).await?;
    } else {
        secret = given_secret(config, identity)?;
        listener = hosting.then(|| listen_at_given_address(identity)).transpose()?;
    }
    let Some(listener) = listener else { return Ok((secret, None)) };
    let rules = Rules { supervised: false, ..Rules::supervised(identity.size, config.dead_after) };
    Ok((secret.clone(), Some(Server::start(vec![listener], secret, rules)?.0)))
}

fn given_secret(config: &Config, identity: &Identity) -> Result<Secret> {
    config.secret.clone().or_else(|| loopback(identity).map(|_| Secret::default())).ok_or_else(|| {
        Error::config(
            "a job that listens beyond loopback needs a secret: give every rank the same RANKWISE_SECRET",
        )
    })
}

fn listen_at_given_address(identity: &Identity) -> Result<std::net::TcpListener> {
    let (host, port) = &identity.addresses[0];
    let listener =
        socket::listen(host.parse().ok().or(loopback(identity)).unwrap_or(ANYWHERE), Some(*port..=*port));
    listener.map_err(|cause| {
        let hint = "another job, or another process that claims rank 0, may be there";
        let hint = if cause.kind() == ErrorKind::Config { format!("; {hint}") } else { String::new() };
        Error::new(cause.kind(), format!("rank 0 cannot host the coordinator: {cause}{hint}"))
    })
}

/// Connects to the coordinator, asks to join, and returns once the answer is there to read.
/// Rank 0 may come up late, and so may its name; a launcher is there first.
pub(super) async fn reach_coordinator(
    config: &Config,
    identity: &mut Identity,
    secret: &mut Secret,
    info: &mut PeerInfo,
) -> Result<Reached> {
    let (began, deadline) = (Instant::now(), deadline(config));
    let name = |addresses: &[(String, u16)]| {
        list(addresses.iter().map(|(host, port)| format!("{}:{port}", escape(host))))
    };
    let mut place = name(&identity.addresses);
    let mut cause = String::from("no answer");
    let mut backoff = Backoff::new(config.timeout, Duration::from_millis(100));
    let (who, ranks) = if identity.launched { ("the launcher", vec![]) } else { ("rank 0", vec![0]) };
    let mut warn_at = Some(began + crate::job::WARN_AFTER);
    loop {
        let dial = socket::dial_any(&identity.addresses, secret, Purpose::Coordinator);
        match timeout_at(deadline.min(Instant::now() + ATTEMPT), dial).await {
            Err(_) => {}
            Ok(Ok(stream)) => {
                let acceptors = listen_for_ranks(config, identity, secret, &stream, info)?;
                info.round_trip = sys::round_trip(stream.as_fd());
                let (rank, size, timeout) = (identity.rank, identity.size, config.timeout);
                let answer = async {
                    let (address, mut connection) = (stream.peer_addr().ok()?, Connection::from(stream));
                    connection.send(&Join { rank, size, timeout, info: info.clone() }).await.ok()?;
                    connection.has_more().await.then_some(Reached { connection, address, acceptors })
                };
                match timeout_at(deadline, answer).await {
                    Ok(Some(reached)) => return Ok(reached),
                    Ok(None) => cause = "an earlier job's coordinator is still there".into(),
                    Err(_) => {}
                }
            }
            Ok(Err(Refusal::Io(error))) if sys::is_out_of_descriptors(&error) => {
                return Err(Error::io("join the job", error));
            }
            Ok(Err(refusal @ Refusal::Io(_))) if !identity.launched || refusal.is_transient() => {
                cause = refusal.to_string()
            }
            Ok(Err(refusal)) => {
                return Err(Error::config(format!("cannot join the job at {place}: {refusal}")));
            }
        }
        if !backoff.wait().await || backoff.left().is_zero() {
            break;
        }
        if warn_at.take_if(|at| Instant::now() >= *at).is_some() {
            tracing::warn!(target: "rankwise", "{who} has not arrived at init: {place}: {cause}");
        }
        if let Some(bootstrap) = &mut identity.bootstrap {
            (identity.addresses, *secret) = bootstrap.look_up(config, deadline).await?;
            place = name(&identity.addresses);
        }
    }
    let message = format!(
        "{who} has not arrived at init after {} of waiting: {place}: {cause}",
        seconds(config.timeout)
    );
    Err(Details { kind: ErrorKind::Timeout, ranks, message }.into_error())
}

/// Listens at the address from which we reached the coordinator, and enters the addresses in `info`.
fn listen_for_ranks(
    config: &Config,
    identity: &Identity,
    secret: &Secret,
    coordinator: &TcpStream,
    info: &mut PeerInfo,
) -> Result<Acceptors> {
    let failed = |cause| Error::io("listen for other ranks", cause);
    let ours = coordinator.local_addr().map_err(failed)?.ip().to_canonical();
    // Within the coordinator's host any of its addresses works, even one that other hosts cannot reach.
    let within = ours.is_loopback() || coordinator.peer_addr().map_err(failed)?.ip().to_canonical() == ours;
    let chosen = matches!(&identity.addresses[..], [(host, _)] if host.parse::<IpAddr>().is_ok());
    let ip = if within && !chosen && loopback(identity).is_none() { ANYWHERE } else { ours };
    let listener = TcpListener::from_std(socket::listen(ip, config.ports.clone())?).map_err(failed)?;
    info.addr = Some(SocketAddr::new(ip, listener.local_addr().map_err(failed)?.port()));

    let mut local = None;
    if config.transport != Transport::Tcp {
        // An abstract name leaves no file, and only processes in this network namespace can reach it.
        let name = format!("\0rankwise-{}", sys::random_hex()?);
        match MailboxMemory::create(Layout::Collectives(0)).and_then(|_| UnixListener::bind(&name)) {
            Ok(listener) => (local, info.local) = (Some(Acceptor::new(listener, secret.clone())), Some(name)),
            Err(cause) if config.transport == Transport::Shm => {
                return Err(Error::io("use shared memory", cause));
            }
            Err(cause) => {
                tracing::warn!(target: "rankwise", "shared memory is not available, so this rank uses TCP: {cause}")
            }
        }
    }
    Ok(Acceptors { tcp: Acceptor::new(listener, secret.clone()), local })
}
