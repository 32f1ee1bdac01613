//! Finding the meeting point, or opening it, and getting ready for other ranks to call.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tokio::{
    net::{TcpListener, TcpStream, UnixListener},
    time::{Instant, sleep, timeout_at},
};

use crate::{
    Config, Error, ErrorKind, Result, Transport,
    bootstrap::identity::Identity,
    config::Secret,
    coordinator::{Rules, protocol::Join, server::Server},
    error::Details,
    job::peers::PeerInfo,
    net::{
        acceptor::Acceptor,
        codec,
        handshake::{Purpose, Refusal},
        socket::{self, ANYWHERE},
    },
    sys,
    text::{escape, list, seconds},
    transport::shm::memory::MailboxMemory,
};

/// How long one try at the meeting point may go unanswered.
const ATTEMPT: Duration = Duration::from_secs(20);

/// The doors at which other ranks knock.
pub(super) struct Acceptors {
    pub tcp: Acceptor<TcpListener>,
    pub local: Option<Acceptor<UnixListener>>,
}

/// The loopback address of a job that stays on one host.
fn loopback(identity: &Identity) -> Option<IpAddr> {
    let all: Option<Vec<IpAddr>> =
        identity.meeting.iter().map(|(host, _)| socket::spelled_loopback(host)).collect();
    all?.first().copied()
}

fn deadline(config: &Config) -> Instant {
    Instant::now() + config.timeout.min(Duration::from_secs(1 << 30))
}

/// Learns the job's secret and where it meets, and opens the meeting point if that is this rank's duty.
pub(super) async fn prepare(config: &Config, identity: &mut Identity) -> Result<(Secret, Option<Server>)> {
    let (hosting, deadline) = (identity.hosts_meeting(), deadline(config));
    let (secret, listener);
    if let Some(courier) = &mut identity.courier {
        listener = if hosting { Some(courier.invite(config, deadline).await?) } else { None };
        (identity.meeting, secret) = courier.latest(config, deadline).await?;
    } else {
        secret = given_secret(config, identity)?;
        listener = hosting.then(|| listen_as_told(identity)).transpose()?;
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

fn listen_as_told(identity: &Identity) -> Result<std::net::TcpListener> {
    let (host, port) = &identity.meeting[0];
    let listener =
        socket::listen(host.parse().ok().or(loopback(identity)).unwrap_or(ANYWHERE), Some(*port..=*port));
    listener.map_err(|cause| {
        let hint = "another job, or another process that claims rank 0, may be there";
        let hint = if cause.kind() == ErrorKind::Config { format!("; {hint}") } else { String::new() };
        Error::new(cause.kind(), format!("rank 0 cannot host the meeting point: {cause}{hint}"))
    })
}

/// Connects to the meeting point, asks to join, and returns once the answer is there to read.
/// Rank 0 may come up late, and so may its name; a launcher is there first.
pub(super) async fn reach_meeting(
    config: &Config,
    identity: &mut Identity,
    secret: &mut Secret,
    card: &mut PeerInfo,
) -> Result<(TcpStream, Acceptors, IpAddr)> {
    let (began, deadline) = (Instant::now(), deadline(config));
    let name = |meeting: &[(String, u16)]| {
        list(meeting.iter().map(|(host, port)| format!("{}:{port}", escape(host))))
    };
    let mut place = name(&identity.meeting);
    let mut cause = String::from("no answer");
    let mut pause = Duration::from_millis(1);
    let (who, ranks) = if identity.launched { ("the launcher", vec![]) } else { ("rank 0", vec![0]) };
    let mut warn_at = Some(began + crate::job::WARN_AFTER);
    loop {
        let dial = socket::dial_any(&identity.meeting, secret, Purpose::Coordinator);
        match timeout_at(deadline.min(Instant::now() + ATTEMPT), dial).await {
            Err(_) => {}
            Ok(Ok(mut stream)) => {
                let doors = open_doors(config, identity, secret, &stream, card)?;
                let (rank, size, timeout) = (identity.rank, identity.size, config.timeout);
                let answer = async {
                    let ip = stream.peer_addr()?.ip();
                    codec::write(&mut stream, &Join { rank, size, timeout, info: card.clone() }).await?;
                    stream.peek(&mut [0]).await.map(|len| (len, ip))
                };
                match timeout_at(deadline, answer).await {
                    Ok(Ok((1.., ip))) => return Ok((stream, doors, ip)),
                    Ok(_) => cause = "an earlier job still meets there".into(),
                    Err(_) => {}
                }
            }
            Ok(Err(Refusal::Io(error))) if sys::is_out_of_descriptors(&error) => {
                return Err(Error::io("join the job", error));
            }
            Ok(Err(refusal @ Refusal::Io(_))) if !identity.launched || refusal.is_passing() => {
                cause = refusal.to_string()
            }
            Ok(Err(refusal)) => {
                return Err(Error::config(format!("cannot join the job at {place}: {refusal}")));
            }
        }
        if Instant::now() >= deadline {
            break;
        }
        if warn_at.take_if(|at| Instant::now() >= *at).is_some() {
            tracing::warn!(target: "rankwise", "{who} has not arrived at init: {place}: {cause}");
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(100));
        if let Some(courier) = &mut identity.courier {
            (identity.meeting, *secret) = courier.latest(config, deadline).await?;
            place = name(&identity.meeting);
        }
    }
    let message = format!(
        "{who} has not arrived at init after {} of waiting: {place}: {cause}",
        seconds(config.timeout)
    );
    Err(Details { kind: ErrorKind::Timeout, ranks, message }.into_error())
}

/// Listens where the meeting point saw us come from, and writes the addresses on `card`.
fn open_doors(
    config: &Config,
    identity: &Identity,
    secret: &Secret,
    meeting: &TcpStream,
    card: &mut PeerInfo,
) -> Result<Acceptors> {
    let failed = |cause| Error::io("listen for other ranks", cause);
    let ours = meeting.local_addr().map_err(failed)?.ip().to_canonical();
    // Within the meeting point's host any of its addresses works, even one that other hosts cannot reach.
    let within = ours.is_loopback() || meeting.peer_addr().map_err(failed)?.ip().to_canonical() == ours;
    let chosen = matches!(&identity.meeting[..], [(host, _)] if host.parse::<IpAddr>().is_ok());
    let ip = if within && !chosen && loopback(identity).is_none() { ANYWHERE } else { ours };
    let listener = TcpListener::from_std(socket::listen(ip, config.ports.clone())?).map_err(failed)?;
    card.addr = Some(SocketAddr::new(ip, listener.local_addr().map_err(failed)?.port()));

    let mut local = None;
    if config.transport != Transport::Tcp {
        // An abstract name leaves no file, and only processes in this network namespace can reach it.
        let name = format!("\0rankwise-{}", sys::random_hex()?);
        match sys::shared_file(MailboxMemory::size(0)).and_then(|_| UnixListener::bind(&name)) {
            Ok(listener) => (local, card.local) = (Some(Acceptor::new(listener, secret.clone())), Some(name)),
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
