//! Opening links to other ranks, and answering theirs. It all runs on the control thread, so that a
//! link never waits for user code.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::net::{TcpStream, UnixStream};

use super::{inbox::Inbox, shared::Shared};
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
    transport::{links::Link, shm::attach, tcp::TcpLink},
};

/// Opens a link to the rank with card `peer`, and leaves it, or the reason for failing, in `inbox`.
pub(super) async fn dial(
    shared: Arc<Shared>,
    inbox: Arc<Inbox>,
    id: LinkId,
    peer: PeerInfo,
    tray_size: usize,
) {
    let link = open(&shared, &inbox, id, &peer, tray_size).await;
    inbox.post_link(id.lane, id.to as usize, link);
}

async fn open(
    shared: &Shared,
    inbox: &Inbox,
    id: LinkId,
    peer: &PeerInfo,
    tray_size: usize,
) -> Result<Link, String> {
    let purpose = Purpose::Link(id);
    if let Some(name) = peer.local.as_ref().filter(|_| shared.card.shares_memory_with(peer)) {
        let attempt = async {
            let ring = inbox.ring(id.lane, true)?;
            let socket = dial_local(name, &shared.secret, purpose).await?;
            Ok::<_, Refusal>(attach::offer(socket, ring, tray_size, &shared.in_flight).await?)
        };
        match attempt.await {
            Ok(link) => return Ok(Link::Shm(link)),
            Err(cause) if shared.config.transport == Transport::Shm => {
                return Err(failure(shared, inbox, "share memory", &cause));
            }
            Err(cause) => {
                tracing::debug!(target: "rankwise", "cannot share memory with rank {}: {cause}", id.to)
            }
        }
    }
    let addr = match peer.addr.ok_or("the peer has no address")? {
        addr if addr.ip().is_unspecified() => SocketAddr::new(shared.meeting_ip, addr.port()),
        addr => addr,
    };
    let limit = shared.config.dead_after.unwrap_or(Duration::MAX);
    let stream = retry(|| async move {
        // Only the connecting has a deadline. The peer's kernel answers it, however busy the peer is.
        let silent = || {
            io::Error::new(
                io::ErrorKind::TimedOut,
                format!("no answer in {}; is a firewall in the way?", seconds(limit)),
            )
        };
        let mut stream = tokio::time::timeout(limit, socket::connect(addr)).await.map_err(|_| silent())??;
        handshake::dial(&mut stream, &shared.secret, purpose).await.map(|()| stream)
    });
    let link = async { Ok::<_, Refusal>(tcp_link(shared, stream.await?)?) };
    link.await.map_err(|cause| failure(shared, inbox, &format!("connect to {addr}"), &cause))
}

/// Says why `attempt` failed. A lack of descriptors is this rank's fault, and not the link's.
fn failure(shared: &Shared, inbox: &Inbox, attempt: &str, cause: &Refusal) -> String {
    let why = format!("cannot {attempt}: {cause}");
    if matches!(cause, Refusal::Io(cause) if sys::is_out_of_descriptors(cause)) {
        inbox.post_verdict(0, Fault::Unable { rank: shared.rank, why: why.clone() });
    }
    why
}

fn tcp_link(shared: &Shared, stream: TcpStream) -> io::Result<Link> {
    socket::tune(&stream, shared.config.dead_after, shared.config.send_buffer)?;
    Ok(Link::Tcp(TcpLink::new(stream.into_std()?)))
}

pub(super) enum Caller {
    Tcp(TcpStream),
    Local(UnixStream),
}

/// Gives a link that a peer has opened to its world. One for a world that is closed, or of an
/// earlier generation, is dropped. The only error is a lack of descriptors: the peer deals with any other.
pub(super) async fn answer(shared: Arc<Shared>, caller: Caller, purpose: Purpose) -> io::Result<()> {
    let Purpose::Link(id) = purpose else { return Ok(()) };
    let Some(inbox) = addressee(&shared, id).await else { return Ok(()) };
    let link = async {
        match caller {
            Caller::Tcp(stream) => tcp_link(&shared, stream),
            Caller::Local(socket) => {
                attach::accept(socket, inbox.ring(id.lane, false)?, &shared.in_flight).await.map(Link::Shm)
            }
        }
    };
    match link.await {
        Ok(link) => inbox.post_link(id.lane, id.from as usize, Ok(link)),
        Err(cause) if sys::is_out_of_descriptors(&cause) => return Err(cause),
        Err(cause) => tracing::debug!(target: "rankwise", "cannot answer rank {}: {cause}", id.from),
    }
    Ok(())
}

async fn addressee(shared: &Shared, id: LinkId) -> Option<Arc<Inbox>> {
    if id.to as usize != shared.rank {
        return None;
    }
    // The peer's welcome may have come before ours.
    shared.generation.subscribe().wait_for(|&ours| ours >= id.generation).await.ok()?;
    shared.inbox(WorldId { generation: id.generation, number: id.world })
}
