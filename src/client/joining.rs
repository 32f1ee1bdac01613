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
    bootstrap::{
        identity::Identity,
        meeting::{self, Marker},
    },
    config::Secret,
    coordinator::{Rules, protocol::Join, server::Server},
    error::Details,
    job::peers::PeerInfo,
    net::{
        Connection,
        acceptor::Acceptor,
        handshake::{Purpose, Refusal},
        pacing,
        retry::Backoff,
        socket::{self, ANYWHERE, ROUTE_ADVICE},
    },
    sys,
    text::{escape, list, seconds},
    transport::shm::{Layout, memory::MailboxMemory},
};

/// How long one attempt to reach the coordinator may go unanswered.
const ATTEMPT: Duration = Duration::from_secs(20);

/// How long a secret of the user's may be refused at a contact that could be stale, before it counts as wrong.
const STALE_FOR: Duration = Duration::from_secs(10);

/// The most further addresses of all ranks together, which keeps the peer table within one message.
const MAX_ADDRESSES: usize = 1 << 19;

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
    _marker: Option<Marker>,
}

impl Acceptors {
    /// [`Acceptor::try_next`] of either. Cancel safe.
    pub async fn next(&mut self) -> io::Result<(Caller, Purpose)> {
        tokio::select! {
            accepted = self.tcp.try_next() => accepted.map(|(stream, purpose)| (Caller::Tcp(stream), purpose)),
            Some(accepted) = async { Some(self.local.as_mut()?.try_next().await) } => {
                accepted.map(|(socket, purpose)| (Caller::Local(socket.stream), purpose))
            }
        }
    }
}

fn deadline(config: &Config) -> Instant {
    Instant::now() + config.timeout.min(Duration::from_secs(1 << 30))
}

/// Learns the job's secret and the coordinator's address, and starts the coordinator if this rank hosts it.
pub(super) async fn prepare(config: &Config, identity: &mut Identity) -> Result<(Secret, Option<Server>)> {
    let (hosting, deadline) = (identity.hosts_coordinator(), deadline(config));
    let (secret, listener);
    if hosting {
        warn_of_secret(config, identity);
    }
    if let Some(bootstrap) = &mut identity.bootstrap {
        listener = if hosting { Some(bootstrap.publish(config, deadline).await?) } else { None };
        (identity.addresses, secret) = bootstrap.look_up(config, deadline).await?;
    } else {
        secret = given_secret(config, identity)?;
        listener = hosting.then(|| meeting::listen(&identity.addresses[0], config)).transpose()?;
    }
    let Some(listener) = listener else { return Ok((secret, None)) };
    let bound = listener.local_addr().map_err(|cause| Error::io("host the coordinator", cause))?;
    identity.hosted_at = Some(socket::own_address(bound));
    let rules = Rules { supervised: false, ..Rules::supervised(identity.size, config.dead_after) };
    Ok((secret.clone(), Some(Server::start(vec![listener], secret, rules)?.0)))
}

/// Rank 0 warns if others could come by the secret. Under a launcher of ours, that does.
fn warn_of_secret(config: &Config, identity: &Identity) {
    let is_sent = config.encrypt && !identity.is_on_one_host(config) && identity.bootstrap.is_some();
    let sent = "the job's secret passes through its launcher or store, which may not encrypt it; \
                set RANKWISE_SECRET on every host";
    if let Some(warning) = config.secret.as_ref().map_or(is_sent.then_some(sent), Secret::warning) {
        tracing::warn!(target: "rankwise", "{warning}");
    }
}

fn given_secret(config: &Config, identity: &Identity) -> Result<Secret> {
    config.secret.clone().or_else(|| identity.loopback().map(|_| Secret::default())).ok_or_else(|| {
        Error::config(
            "a job that listens beyond loopback needs a secret: give every rank the same RANKWISE_SECRET",
        )
    })
}

/// Where this rank dials the coordinator.
fn coordinator_addresses(identity: &Identity) -> Vec<(String, u16)> {
    if let Some(own) = identity.hosted_at {
        return vec![socket::host_and_port(own)];
    }
    let mut addresses = identity.addresses.clone();
    if uses_marker(identity) && Marker::is_set(&addresses) {
        addresses.push((socket::loopback().to_string(), addresses[0].1));
    }
    addresses
}

/// Whether the user has given the coordinator an address that its own host may be unable to reach.
pub(super) fn uses_marker(identity: &Identity) -> bool {
    !identity.launched && identity.bootstrap.is_none() && identity.loopback().is_none()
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
    let mut cause = format!("no answer; {ROUTE_ADVICE}");
    let mut backoff = Backoff::new(config.timeout, Duration::from_millis(100));
    let (who, ranks) = if identity.launched { ("the launcher", vec![]) } else { ("rank 0", vec![0]) };
    let mut warn_at = Some(began + crate::job::WARN_AFTER);
    let mut refused_since = None;
    loop {
        let addresses = coordinator_addresses(identity);
        let dial = socket::dial_any(&addresses, secret, Purpose::Coordinator);
        match timeout_at(deadline.min(Instant::now() + ATTEMPT), dial).await {
            Err(_) => {}
            Ok(Ok(stream)) => {
                let acceptors = listen_for_ranks(config, identity, secret, &stream, info)?;
                info.round_trip = sys::round_trip(stream.as_fd());
                info.attempt = info.attempt.max(identity.bootstrap.as_ref().and_then(|found| found.restarts));
                let (rank, size, timeout) = (identity.rank, identity.size, config.timeout);
                let answer = async {
                    let (address, mut connection) = (stream.peer_addr().ok()?, Connection::from(stream));
                    connection
                        .send(&Join { rank, size, timeout, info: info.clone(), job: config.job.clone() })
                        .await
                        .ok()?;
                    connection.has_more().await.then_some(Reached { connection, address, acceptors })
                };
                match timeout_at(deadline, answer).await {
                    Ok(Some(reached)) => {
                        if let Some(bootstrap) = &identity.bootstrap {
                            bootstrap.mark_used(config);
                        }
                        return Ok(reached);
                    }
                    Ok(None) => cause = "an earlier job's coordinator is still there".into(),
                    Err(_) => {}
                }
            }
            Ok(Err(Refusal::Io(error))) if sys::is_out_of_descriptors(&error) => {
                return Err(Error::io("join the job", error));
            }
            Ok(Err(refusal @ Refusal::Io(_))) if !identity.launched || refusal.is_transient() => {
                cause = advise(&refusal)
            }
            Ok(Err(refusal)) => {
                cause = advise(&refusal);
                let stale = identity.bootstrap.as_ref().is_some_and(|found| found.may_be_stale());
                let may_be_wrong = config.secret.is_some() || matches!(refusal, Refusal::Version(_));
                if !stale
                    || may_be_wrong && refused_since.get_or_insert_with(Instant::now).elapsed() > STALE_FOR
                {
                    return Err(Error::config(format!("cannot join the job at {place}: {cause}")));
                }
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

/// The refusal, with what to try if there is no route.
fn advise(refusal: &Refusal) -> String {
    use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    match refusal {
        Refusal::Io(cause) if matches!(cause.kind(), HostUnreachable | NetworkUnreachable | TimedOut) => {
            format!("{refusal}; {ROUTE_ADVICE}")
        }
        _ => refusal.to_string(),
    }
}

/// The address to listen on for other ranks, when `ours` is the one from which this rank reached the coordinator.
fn listening_ip(config: &Config, identity: &Identity, ours: IpAddr) -> Result<IpAddr> {
    match &config.interface {
        _ if identity.is_on_one_host(config) => Ok(ours),
        // The launcher listens on that network alone, whatever this host calls its interface to it.
        Some(interface) if identity.launched => Ok(socket::address_on(interface).unwrap_or(ours)),
        Some(interface) => socket::address_on(interface),
        None => Ok(ANYWHERE),
    }
}

/// Listens for other ranks, and enters the addresses in `info`.
fn listen_for_ranks(
    config: &Config,
    identity: &Identity,
    secret: &Secret,
    coordinator: &TcpStream,
    info: &mut PeerInfo,
) -> Result<Acceptors> {
    let failed = |cause| Error::io("listen for other ranks", cause);
    let ours = coordinator.local_addr().map_err(failed)?.ip().to_canonical();
    let mut ip = listening_ip(config, identity, ours)?;
    let listener = TcpListener::from_std(socket::listen(ip, config.ports.clone())?).map_err(failed)?;
    pacing::defer(&listener);
    if ip == ANYWHERE {
        info.other_ips = socket::candidates(ip)?;
        info.other_ips.truncate(MAX_ADDRESSES / identity.size);
        // Within the coordinator's host any of its addresses works, even one that other hosts cannot reach.
        if !ours.is_loopback() && coordinator.peer_addr().map_err(failed)?.ip().to_canonical() != ours {
            ip = ours;
        }
    }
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
    let is_marked = identity.hosts_coordinator() && uses_marker(identity);
    let marker = if is_marked { Marker::set(&identity.addresses) } else { None };
    let tcp = Acceptor::new(listener, secret.of_rank(info.nonce)).encrypting_data(config.encrypt);
    Ok(Acceptors { tcp, local, _marker: marker })
}
