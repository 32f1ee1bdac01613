//! Opening links to other ranks, and answering theirs. It all runs on the control thread, so that a
//! link never waits for user code.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::net::{TcpStream, UnixStream};

use super::{
    inbox::{Inbox, Lane},
    process::Process,
};
use crate::{
    Transport,
    job::{WorldId, fault::Fault, peers::PeerInfo},
    net::retry::{dial_local, retry},
    net::{
        handshake::{self, LinkId, Purpose, Refusal},
        socket,
    },
    sys,
    text::seconds,
    transport::{
        links::Link,
        shm::{Layout, attach},
        tcp::TcpLink,
    },
};

/// The `lane` of a [`LinkId`].
pub(super) const COLLECTIVES: u16 = 0;
pub(super) const MESSAGES: u16 = 1;

/// Opens a link to `peer`, and leaves it in `inbox`. If it is through shared memory, that has this `layout`.
pub(super) async fn dial(
    process: Arc<Process>,
    inbox: Arc<Inbox>,
    id: LinkId,
    peer: PeerInfo,
    layout: Layout,
) {
    let lane = if id.lane == COLLECTIVES { Lane::Collectives } else { Lane::Outgoing };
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
    let addr = match peer.addr.ok_or("the peer has no address")? {
        addr if addr.ip().is_unspecified() => SocketAddr::new(process.coordinator.ip(), addr.port()),
        addr => addr,
    };
    let limit = process.config.dead_after.unwrap_or(Duration::MAX);
    let stream = retry(|| async move {
        // Only the connecting has a deadline. The peer's kernel answers it, however busy the peer is.
        let silent = || {
            io::Error::new(
                io::ErrorKind::TimedOut,
                format!("no answer in {}; is a firewall in the way?", seconds(limit)),
            )
        };
        let mut stream = tokio::time::timeout(limit, socket::connect(addr)).await.map_err(|_| silent())??;
        handshake::dial(&mut stream, &process.secret, purpose).await.map(|()| stream)
    });
    let link = async { Ok::<_, Refusal>(Link::Tcp(tcp_link(process, stream.await?)?)) };
    link.await.map_err(|cause| failure(process, inbox, &format!("connect to {addr}"), &cause))
}

/// Says why `attempt` failed. A lack of descriptors is this rank's fault, and not the link's.
fn failure(process: &Process, inbox: &Inbox, attempt: &str, cause: &Refusal) -> String {
    let why = format!("cannot {attempt}: {cause}");
    if matches!(cause, Refusal::Io(cause) if sys::is_out_of_descriptors(cause)) {
        inbox.post_verdict(0, Fault::Unable { rank: process.rank, why: why.clone() });
    }
    why
}

fn tcp_link(process: &Process, stream: TcpStream) -> io::Result<TcpLink> {
    socket::tune(&stream, process.config.dead_after, process.config.send_buffer)?;
    Ok(TcpLink::new(stream.into_std()?))
}

pub(super) enum Caller {
    Tcp(TcpStream),
    Local(UnixStream),
}

/// Gives a link that a peer has opened to its world. One for a world that is closed, or of an
/// earlier generation, is dropped. The only error is a lack of descriptors: the peer deals with any other.
pub(super) async fn answer(process: Arc<Process>, caller: Caller, purpose: Purpose) -> io::Result<()> {
    let Purpose::Link(id) = purpose else { return Ok(()) };
    let Some(inbox) = addressee(&process, id).await else { return Ok(()) };
    let lane = if id.lane == COLLECTIVES { Lane::Collectives } else { Lane::Incoming };
    let link = async {
        match caller {
            Caller::Tcp(stream) => {
                let mut link = tcp_link(&process, stream)?;
                if lane == Lane::Incoming {
                    let inbox = Arc::downgrade(&inbox);
                    sys::spawn(link.keep_backlog(move || {
                        if let Some(inbox) = inbox.upgrade() {
                            inbox.ring_bell();
                        }
                    }));
                }
                Ok(Link::Tcp(link))
            }
            Caller::Local(socket) => {
                attach::accept(socket, inbox.ring(lane)?, lane == Lane::Incoming, &process.in_flight)
                    .await
                    .map(Link::Shm)
            }
        }
    };
    match link.await {
        Ok(link) => inbox.post_link(lane, id.from as usize, link),
        Err(cause) if sys::is_out_of_descriptors(&cause) => return Err(cause),
        Err(cause) => tracing::debug!(target: "rankwise", "cannot answer rank {}: {cause}", id.from),
    }
    Ok(())
}

async fn addressee(process: &Process, id: LinkId) -> Option<Arc<Inbox>> {
    if id.to as usize != process.rank {
        return None;
    }
    // The peer's welcome may have come before ours.
    process.generation.subscribe().wait_for(|&ours| ours >= id.generation).await.ok()?;
    process.inbox(WorldId { generation: id.generation, number: id.world })
}
