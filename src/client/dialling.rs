//! Opening links to other ranks, and answering theirs. It all runs on the control thread, so that a
//! link never waits for user code.

use std::{
    io,
    net::SocketAddr,
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::net::{TcpStream, UnixStream};

use super::{
    inbox::{Inbox, Lane},
    process::Process,
    routes,
};
use crate::{
    Transport,
    config::Secret,
    coordinator::protocol::ToCoordinator,
    job::{WorldId, fault::Fault, peers::PeerInfo},
    net::retry::{dial_local, retry, within},
    net::{
        handshake::{self, Established, LinkId, Purpose, Refusal},
        pacing,
        policy::Policy,
        socket,
    },
    sys,
    text::{list, seconds},
    transport::{
        links::Link,
        shm::{Layout, attach},
        stripes::Stripes,
        tcp::TcpLink,
    },
};

/// The bytes a second that a link's connections should be able to carry, and what one can have in flight by default.
const FAST_LINK: f64 = 1.25e9;
const SOCKET_BUFFER: f64 = (4 << 20) as f64;

/// How long a rank that is probed has to answer. It covers two lost packets.
const PROBE_LIMIT: Duration = Duration::from_secs(5);

/// The most connections of a link in a job of `size` ranks. All of a rank's links together take at most 24 more than one each.
pub(super) fn most_connections(size: usize) -> usize {
    (1 + 24 / size.saturating_sub(1).max(1)).min(8)
}

/// Opens a link to `peer`, and leaves it in `inbox`. If it is through shared memory, that has this `layout`.
pub(super) async fn dial(
    process: Arc<Process>,
    inbox: Arc<Inbox>,
    id: LinkId,
    peer: PeerInfo,
    layout: Layout,
) {
    let lane = if id.messages { Lane::Outgoing } else { Lane::Collectives };
    let link = open(&process, &inbox, id, lane, &peer, layout).await;
    inbox.post_link(lane, id.to as usize, link.unwrap_or_else(Link::Failed));
}

async fn open(
    process: &Process,
    inbox: &Inbox,
    id: LinkId,
    lane: Lane,
    peer: &PeerInfo,
    layout: Layout,
) -> Result<Link, String> {
    let purpose = Purpose::Link(id);
    if let Some(name) = peer.local.as_ref().filter(|_| process.info.shares_memory_with(peer)) {
        let attempt = async {
            let ring = inbox.ring(lane)?;
            let socket = dial_local(name, &process.secret, purpose).await?;
            Ok::<_, Refusal>(attach::offer(socket, ring, layout, &process.in_flight).await?)
        };
        match attempt.await {
            Ok(link) => return Ok(Link::Shm(link)),
            Err(cause) if process.config.transport == Transport::Shm => {
                return Err(failure(process, inbox, "share memory", &cause));
            }
            Err(cause) => {
                tracing::debug!(target: "rankwise", "cannot share memory with rank {}: {cause}", id.to)
            }
        }
    }
    let secret = process.secret.of_rank(peer.nonce);
    let limit = process.config.dead_after.unwrap_or(Duration::MAX);
    let failed = |addrs: &[SocketAddr], cause: Refusal| {
        let why = failure(process, inbox, &format!("connect to {}", list(addrs)), &cause);
        let is_local = matches!(&cause, Refusal::Io(cause) if sys::is_out_of_descriptors(cause))
            || process.info.host_id == peer.host_id;
        if is_local { why } else { format!("{why}; {}", socket::ROUTE_ADVICE) }
    };
    let probe = |addr| probe(addr, secret.clone(), process.config.encrypt, limit, id);
    let candidates = routes::candidates(&process.info, process.coordinator, peer);
    let addr = process.routes.choose(peer.host_id, &candidates, probe).await;
    let addr = addr.map_err(|cause| failed(&candidates, cause))?;
    open_tcp(process, id, addr, secret, limit).await.map_err(|cause| failed(&[addr], cause))
}

/// Dials each of `peers` as a new link would, and tells the coordinator which do not answer.
pub(super) async fn report_unreachable(process: Arc<Process>, peers: Vec<(usize, PeerInfo)>) {
    process.routes.forget();
    let mut unreachable = Vec::from_iter(peers.iter().map(|(rank, _)| *rank));
    let mut probes = sys::Tasks::new();
    for (rank, peer) in peers {
        let process = process.clone();
        probes.spawn(within(PROBE_LIMIT, async move {
            let (secret, from) = (process.secret.of_rank(peer.nonce), process.rank as u32);
            let id = LinkId {
                world: 0,
                generation: 0,
                from,
                to: 0,
                messages: false,
                connection: 0,
                connections: 1,
            };
            let probe = |addr| probe(addr, secret.clone(), process.config.encrypt, PROBE_LIMIT, id);
            let candidates = routes::candidates(&process.info, process.coordinator, &peer);
            probe(process.routes.choose(peer.host_id, &candidates, probe).await?).await.map(|()| rank)
        }));
    }
    while let Some(outcome) = probes.join_next().await {
        if let Ok(Ok(reached)) = outcome {
            unreachable.retain(|&rank| rank != reached);
        }
    }
    process.report(ToCoordinator::Unreachable(unreachable));
}

/// Opens a connection that the peer drops, since it is for no rank.
async fn probe(
    addr: SocketAddr,
    secret: Secret,
    encrypt: bool,
    limit: Duration,
    id: LinkId,
) -> Result<(), Refusal> {
    connect(addr, secret, encrypt, limit, move |_| LinkId { to: u32::MAX, ..id }).await.map(drop)
}

/// The first connection's round trip decides how many there are.
async fn open_tcp(
    process: &Process,
    id: LinkId,
    addr: SocketAddr,
    secret: Secret,
    limit: Duration,
) -> Result<Link, Refusal> {
    let config = &process.config;
    let needed =
        |round_trip: Duration| (round_trip.as_secs_f64() * FAST_LINK / SOCKET_BUFFER).ceil() as usize;
    let choose = |round_trip| {
        config
            .connections
            .unwrap_or_else(|| needed(round_trip).clamp(1, most_connections(process.job_size.load(Relaxed))))
    };
    let (first, id) = connect(addr, secret.clone(), config.encrypt, limit, |round_trip| LinkId {
        connections: choose(round_trip) as u8,
        ..id
    })
    .await?;
    let mut others = sys::Tasks::new();
    for connection in 1..id.connections {
        others.spawn(connect(addr, secret.clone(), config.encrypt, limit, move |_| LinkId {
            connection,
            ..id
        }));
    }
    let mut streams = Vec::from_iter((0..id.connections).map(|_| None));
    streams[0] = Some(first);
    while let Some(joined) = others.join_next().await {
        let (stream, id) = joined.map_err(io::Error::other)??;
        streams[usize::from(id.connection)] = Some(stream);
    }
    let connections =
        streams.into_iter().flatten().map(|stream| tcp_link(process, stream)).collect::<io::Result<_>>()?;
    Ok(Link::Tcp(Stripes::new(connections, config.connections.is_some())))
}

/// Opens one connection, whose id `name` gives from its round trip.
async fn connect(
    addr: SocketAddr,
    secret: Secret,
    encrypt: bool,
    limit: Duration,
    name: impl Fn(Duration) -> LinkId,
) -> Result<(Established<TcpStream>, LinkId), Refusal> {
    retry(|| async {
        // Only the connecting has a deadline. The peer's kernel answers it, however busy the peer is.
        let silent = || {
            io::Error::new(
                io::ErrorKind::TimedOut,
                format!("no answer in {}; is a firewall in the way?", seconds(limit)),
            )
        };
        let socket = socket::unconnected(addr)?;
        pacing::defer(&socket);
        let stream =
            tokio::time::timeout(limit, socket::connect_from(socket, addr)).await.map_err(|_| silent())??;
        let id = name(sys::round_trip(stream.as_fd()));
        handshake::dial(stream, &secret, Purpose::Link(id), Policy::tcp(encrypt))
            .await
            .map(|stream| (stream, id))
    })
    .await
}

/// Says why `attempt` failed. A lack of descriptors is this rank's fault, and not the link's.
fn failure(process: &Process, inbox: &Inbox, attempt: &str, cause: &Refusal) -> String {
    if let Refusal::Io(cause) = cause
        && sys::is_out_of_descriptors(cause)
    {
        inbox.post_verdict(0, Fault::unable_to(process.rank, attempt, cause));
    }
    format!("cannot {attempt}: {cause}")
}

fn tcp_link(process: &Process, Established { stream, keys }: Established<TcpStream>) -> io::Result<TcpLink> {
    socket::tune(&stream, process.config.dead_after, process.config.send_buffer)?;
    Ok(TcpLink::new(stream.into_std()?).with_keys(keys))
}

pub(super) enum Caller {
    Tcp(Established<TcpStream>),
    Local(UnixStream),
}

/// Gives a link that a peer has opened to its world. One for a world that is closed, or of an
/// earlier generation, is dropped. The only error is a lack of descriptors: the peer deals with any other.
pub(super) async fn answer(process: Arc<Process>, caller: Caller, purpose: Purpose) -> io::Result<()> {
    let Purpose::Link(id) = purpose else { return Ok(()) };
    let Some(inbox) = addressee(&process, id).await else { return Ok(()) };
    let lane = if id.messages { Lane::Incoming } else { Lane::Collectives };
    let link = async {
        match caller {
            Caller::Tcp(stream) => {
                let Some(mut all) = inbox.add_connection(id, tcp_link(&process, stream)?) else {
                    return Ok(None);
                };
                if lane == Lane::Incoming {
                    keep_backlogs(&mut all, &inbox);
                }
                Ok(Some(Link::Tcp(Stripes::new(all, process.config.connections.is_some()))))
            }
            Caller::Local(socket) => {
                attach::accept(socket, inbox.ring(lane)?, lane == Lane::Incoming, &process.in_flight)
                    .await
                    .map(|link| Some(Link::Shm(link)))
            }
        }
    };
    match link.await {
        Ok(Some(link)) => inbox.post_link(lane, id.from as usize, link),
        Ok(None) => {}
        Err(cause) if sys::is_out_of_descriptors(&cause) => return Err(cause),
        Err(cause) => tracing::debug!(target: "rankwise", "cannot answer rank {}: {cause}", id.from),
    }
    Ok(())
}

/// Has this thread read a link's `connections` whenever the engine does not.
fn keep_backlogs(connections: &mut [TcpLink], inbox: &Arc<Inbox>) {
    let link = Arc::default();
    for connection in connections {
        let inbox = Arc::downgrade(inbox);
        sys::spawn(connection.keep_backlog(Arc::clone(&link), move || {
            if let Some(inbox) = inbox.upgrade() {
                inbox.ring_bell();
            }
        }));
    }
}

async fn addressee(process: &Process, id: LinkId) -> Option<Arc<Inbox>> {
    if id.to as usize != process.rank {
        return None;
    }
    // The peer's welcome may have come before ours.
    process.generation.subscribe().wait_for(|&ours| ours >= id.generation).await.ok()?;
    process.inbox(WorldId { generation: id.generation, number: id.world })
}
