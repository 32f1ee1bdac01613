//! What the coordinator is told of messages that do not move.

use std::time::Duration;

use super::{
    peers::Messages,
    request::{Exchange, Unfinished},
};
use crate::{
    client::{
        comm::{Comm, Tell},
        inbox::Lane,
        watchdog::Stall,
    },
    coordinator::protocol::{AwaitedBy, MessageCounts, MessageWait, Need, Peers},
    engine::endpoint::Endpoint,
    job::fault::{Blocked, Fault},
    ordered::Map,
    signature::{Kind, Signature},
    sys::describe_site,
    transport::{LinkError, frame::Header},
};

/// How long a peer that has left gets for its last frames to arrive, where no closing link can show their end.
const LAST_FRAMES: Duration = Duration::from_secs(2);

/// Who is waiting for messages.
#[derive(Clone, Copy)]
pub(crate) enum Waiting<'a, 'b> {
    Caller(&'a Exchange<'b>),
    /// The caller, for all the started ones.
    ForAll,
    /// Whoever has their `Pending`s, if anybody.
    Pendings,
}

impl Messages {
    /// Reports a long stall. Fails with a verdict, and with the title of the call that meets it.
    /// This rank has begun that many `collectives`.
    pub fn check(
        &mut self,
        endpoint: &Endpoint,
        waiting: Waiting<'_, '_>,
        collectives: u64,
    ) -> Result<(), Box<(Tell, Fault, String)>> {
        let comm = &endpoint.comm;
        if !self.watchdog.is_due() && comm.inbox.message_verdict().is_none() {
            return Ok(());
        }
        let stall = self.stall(comm, waiting, collectives);
        let (title, peers) = (stall.call.title(), stall.on.clone());
        let rank = comm.job_rank();
        let mut own = None;
        if self.watchdog.is_due() {
            if stall.awaited_by == AwaitedBy::Caller && stall.on.contains(&rank) {
                let itself = Blocked {
                    rank,
                    call: stall.call,
                    note: stall.note,
                    site: stall.site,
                    world: None,
                    on: vec![rank],
                };
                return Err(Box::new((Tell::World, Fault::Deadlock(vec![itself]), title)));
            }
            self.find_lost_peer(endpoint, &stall);
            if !stall.on.is_empty() || self.watchdog.is_broken() {
                own = self.watchdog.check(comm, stall).err();
            }
        }
        let Some(fault) = comm.inbox.message_verdict().or(own) else { return Ok(()) };
        let title = if fault.misses_others_than(&peers) { String::new() } else { title };
        Err(Box::new((Tell::Nobody, fault, title)))
    }

    fn stall(&self, comm: &Comm, waiting: Waiting<'_, '_>, collectives: u64) -> Stall {
        // `collect` would compile this long chain of iterators several times over.
        let mut requests = Vec::new();
        for request in self.unfinished() {
            requests.push(request);
        }
        // A wait for particular ranks says more than one for any.
        let is_awaited = |(_, request): &(usize, Unfinished)| request.is_awaited();
        let started_any = self.unfinished_from_any(comm);
        let takes_any = !started_any.is_empty()
            && !matches!(waiting, Waiting::Caller(_))
            && (requests.is_empty()
                || started_any.iter().any(is_awaited) && !requests.iter().any(is_awaited));
        if takes_any {
            requests = started_any;
        }
        let awaited_by = match waiting {
            Waiting::Caller(exchange) => {
                requests.retain(|(_, request)| request.awaited.is_none());
                if let Some(recv) = exchange.recv.as_ref().filter(|recv| recv.matched.is_none()) {
                    let is_sender =
                        |&rank: &usize| recv.from.map_or(may_send(comm, rank), |from| from == rank);
                    let request = || Unfinished {
                        signature: exchange.signature,
                        tag: recv.pattern.tag,
                        needs_call: true,
                        site: None,
                        awaited: None,
                    };
                    requests.extend((0..comm.size()).filter(is_sender).map(|rank| (rank, request())));
                }
                AwaitedBy::Caller
            }
            Waiting::ForAll => AwaitedBy::Caller,
            Waiting::Pendings if requests.iter().any(is_awaited) => {
                requests.retain(is_awaited);
                AwaitedBy::Pending
            }
            Waiting::Pendings => AwaitedBy::Nobody,
        };
        let mut stall = Self::stall_of(comm, &requests, awaited_by, collectives);
        let mut any = takes_any;
        if let Waiting::Caller(exchange) = waiting {
            (stall.call, stall.site) = (exchange.signature, self.callers_site());
            any = exchange.takes_any() && exchange.sender().is_none();
        }
        Stall { messages: stall.messages.map(|messages| MessageWait { any, ..messages }), ..stall }
    }

    /// A wait for all of `requests`, each with its peer. It is named after the first.
    pub(super) fn stall_of(
        comm: &Comm,
        requests: &[(usize, Unfinished)],
        awaited_by: AwaitedBy,
        collectives: u64,
    ) -> Stall {
        let mut peers = Map::<usize, bool>::default();
        for (rank, request) in requests {
            *peers.get_or_default(comm.members[*rank]) |= request.needs_call;
        }
        let first =
            requests.iter().min_by_key(|(rank, request)| (*rank, request.tag)).map(|(_, request)| request);
        let needs_call = peers.iter().filter(|(_, needs_call)| **needs_call).map(|(&peer, _)| peer).collect();
        Stall {
            call: first.map_or(Signature::new(Kind::Send), |request| request.signature),
            note: first.map_or_else(String::new, |request| format!("tag {}", request.tag)),
            site: first.and_then(|request| describe_site(request.site)),
            all_arrived: false,
            on: peers.keys().copied().collect(),
            awaited_by,
            messages: Some(MessageWait { collectives, needs_call, any: false }),
        }
    }

    /// One of the started receives from any rank, an awaited one if there is any, for each rank that may send.
    fn unfinished_from_any(&self, comm: &Comm) -> Vec<(usize, Unfinished)> {
        let Some((pattern, buffer)) = self.from_any.iter().min_by_key(|(_, buffer)| !buffer.is_awaited())
        else {
            return Vec::new();
        };
        let request = || Unfinished {
            signature: pattern.signature(Kind::RecvAny),
            tag: pattern.tag,
            needs_call: true,
            site: buffer.site(),
            awaited: Some(buffer.is_awaited()),
        };
        (0..comm.size()).filter(|&rank| may_send(comm, rank)).map(|rank| (rank, request())).collect()
    }

    /// The waits for messages whose end would let the program go on.
    pub fn needs(&self, comm: &Comm, waiting: Waiting<'_, '_>) -> Vec<Need> {
        // Of the started ones with each peer, one that can end without its call matters most.
        let mut awaited = Map::<usize, Unfinished>::default();
        for (rank, request) in self.unfinished().filter(|(_, request)| request.is_awaited()) {
            if !request.needs_call || !awaited.contains_key(&rank) {
                awaited.insert(rank, request);
            }
        }
        let mut needs = Vec::from_iter(awaited.iter().map(|(&rank, request)| Need {
            call: request.signature,
            note: format!("tag {}", request.tag),
            site: describe_site(request.site),
            peers: Peers::All(Vec::from_iter(request.needs_call.then_some(comm.members[rank]))),
        }));
        let started_any = self.unfinished_from_any(comm);
        if let Some((_, request)) = started_any.first().filter(|(_, request)| request.is_awaited()) {
            needs.push(Need {
                call: request.signature,
                note: format!("tag {}", request.tag),
                site: describe_site(request.site),
                peers: Peers::Any(started_any.iter().map(|&(rank, _)| comm.members[rank]).collect()),
            });
        }
        if !matches!(waiting, Waiting::Pendings)
            && let Stall { call, note, site, messages: Some(MessageWait { needs_call, any, .. }), .. } =
                self.stall(comm, waiting, 0)
        {
            let peers = if any { Peers::Any(needs_call) } else { Peers::All(needs_call) };
            needs.push(Need { call, note, site, peers });
        }
        needs
    }

    /// Counts a link as broken if a peer that we wait for cannot be answered, or has left with the coordinator.
    fn find_lost_peer(&mut self, endpoint: &Endpoint, stall: &Stall) {
        let comm = &endpoint.comm;
        if self.watchdog.waited() < LAST_FRAMES {
            return;
        }
        for &rank in &self.active {
            let peer = self.peers[rank].as_mut().filter(|peer| peer.incoming.is_transferring());
            if let Some(error) = peer.and_then(|peer| peer.lost_answer.take()) {
                self.watchdog.link_broke(comm.members[rank], error);
            }
        }
        let coordinator_left = comm.process.as_ref().is_some_and(|process| process.closed().is_some());
        let Some(messages) = stall.messages.as_ref().filter(|_| coordinator_left) else { return };
        // Rank 0 may have left without ever opening a link to us.
        let is_gone = |&job_rank: &usize| {
            comm.names().rank_of(job_rank).is_some_and(|rank| {
                match endpoint.links.is_open(endpoint.link(Lane::Incoming, rank)) {
                    true => self.peers.get(rank).and_then(Option::as_ref).is_some_and(|peer| peer.has_ended),
                    false => job_rank == 0,
                }
            })
        };
        let gone = messages.needs_call.iter().copied().find(is_gone);
        if let Some(gone) = gone.filter(|_| !messages.any || stall.on.iter().all(is_gone)) {
            self.watchdog.link_broke(gone, LinkError::Unexpected(Header::goodbye(messages.collectives)));
        }
    }

    pub fn counts(&self, comm: &Comm, exchange: Option<&Exchange<'_>>) -> MessageCounts {
        let mut counts = MessageCounts::default();
        let hears_all = !self.from_any.is_empty();
        let known = if exchange.is_some() || hears_all { comm.size() } else { self.peers.len() };
        for rank in 0..known {
            let (job_rank, peer) = (comm.members[rank], self.peers.get(rank).and_then(Option::as_ref));
            if let Some(peer) = peer.filter(|peer| peer.outgoing.sent() > 0) {
                counts.sent.insert(job_rank, peer.outgoing.sent());
            }
            if hears_all
                || peer.is_some_and(|peer| peer.listens())
                || exchange.is_some_and(|exchange| exchange.listens_to(rank))
            {
                counts.read.insert(job_rank, peer.map_or(0, |peer| peer.incoming.read));
            }
        }
        counts
    }
}

/// Whether a receive from any rank waits for `rank`.
fn may_send(comm: &Comm, rank: usize) -> bool {
    rank != comm.rank || comm.size() == 1
}
