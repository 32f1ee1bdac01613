//! Posts and advances the messages to and from all of a world's peers. It never waits.

use std::sync::Arc;

use super::{
    envelope::{Envelope, MAX_WAITING, Pattern},
    incoming::ReceiveError,
    outgoing::Message,
    peer::Peer,
    request::{Exchange, RecvBuffer, SendBuffer, Unfinished},
};
use crate::{
    client::{comm::Comm, inbox::Lane, watchdog::Watchdog},
    engine::endpoint::Endpoint,
    job::fault::{Blocked, Fault, at_site},
    sys::{Site, describe_site},
    telemetry::stats::CallStats,
    transport::LinkError,
};

/// Every error here is a fault that only this rank knows of. A broken link goes to the `watchdog` instead.
pub(crate) struct Messages {
    /// By rank, once used.
    pub(super) peers: Vec<Option<Box<Peer>>>,
    /// The ranks with which there is anything to do.
    pub(super) active: Vec<usize>,
    /// Started receives from any rank that no message has matched, oldest first. While there are any, this rank
    /// itself counts as active.
    pub(super) from_any: Vec<(Pattern, Box<dyn RecvBuffer>)>,
    pub watchdog: Watchdog,
    /// For [`silent_peers`](Self::silent_peers).
    pub silence_watchdog: Watchdog,
    stats: Option<Arc<CallStats>>,
}

impl Default for Messages {
    fn default() -> Self {
        let (peers, active, from_any, watchdog, stats) = Default::default();
        Self { peers, active, from_any, watchdog, silence_watchdog: Watchdog::for_silent_peers(), stats }
    }
}

impl Messages {
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.active.is_empty()
    }

    /// Whether that work is more than answers.
    pub fn has_requests(&self) -> bool {
        !self.from_any.is_empty()
            || self.active().any(|(_, peer)| peer.incoming.has_receives() || peer.outgoing.has_messages())
    }

    /// The messages that `rank`, which is ours, has sent to others, less those that it has received from them.
    /// Those to itself count until they are received.
    pub fn balance(&self, rank: usize) -> i64 {
        let of_peer = |(other, peer): (usize, &Option<Box<Peer>>)| {
            let Peer { outgoing, incoming, .. } = peer.as_deref()?;
            let (arrived, unexpected) = incoming.counts();
            let sent = if other == rank { arrived } else { outgoing.messages() };
            Some(sent as i64 - arrived as i64 + unexpected as i64)
        };
        self.peers.iter().enumerate().filter_map(of_peer).sum()
    }

    /// Whether somebody waits for the `Pending` of a started one.
    pub fn is_awaited(&self) -> bool {
        self.unfinished().any(|(_, request)| request.is_awaited())
            || self.from_any.iter().any(|(_, buffer)| buffer.is_awaited())
    }

    /// Each with its peer. A receive of the caller's, or from any rank, is among them only once it has matched.
    pub(super) fn unfinished(&self) -> impl Iterator<Item = (usize, Unfinished)> {
        self.active().flat_map(|(rank, peer)| peer.unfinished().map(move |request| (rank, request)))
    }

    /// Where the latest ordinary send or receive was called.
    pub(super) fn callers_site(&self) -> Option<String> {
        describe_site(self.stats.as_ref()?.site.get())
    }

    pub fn is_transferring(&self) -> bool {
        self.active().any(|(_, peer)| peer.incoming.is_transferring() || peer.outgoing.has_frames())
    }

    fn active(&self) -> impl Iterator<Item = (usize, &Peer)> {
        self.active.iter().filter_map(|&rank| Some((rank, self.peers[rank].as_deref()?)))
    }

    #[inline(always)]
    fn activate(&mut self, comm: &Comm, rank: usize) -> &mut Peer {
        if self.peers.len() <= rank {
            self.peers.resize_with(rank + 1, || None);
        }
        let peer = match &mut self.peers[rank] {
            Some(peer) => peer,
            unused => unused.insert(Peer::new(comm, rank)),
        };
        if !std::mem::replace(&mut peer.is_active, true) {
            self.active.push(rank);
        }
        peer
    }

    /// Posts the caller's send. Its receive is matched as it [advances](Self::advance).
    #[inline]
    pub fn begin(&mut self, endpoint: &mut Endpoint, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        let comm = &endpoint.comm;
        let stats = match &self.stats {
            Some(stats) => stats,
            None => self.stats.insert(comm.stats(false)),
        };
        stats.wait_for(comm.members[exchange.sender().or(exchange.receiver()).unwrap_or(comm.rank)]);
        stats.site.set(exchange.site);
        stats.begin(&exchange.signature);
        self.watchdog.progress(comm);
        let Some((to, envelope, data)) = exchange.send else { return Ok(()) };
        if let Some(Some(peer)) = self.peers.get_mut(to)
            && let Some(site) = peer.outgoing.sites.number(exchange.site)
            && let (link, envelope) = (peer.outgoing_link(endpoint, to), Envelope { site, ..envelope })
            && peer.outgoing.try_send(&mut endpoint.links, link, envelope, data, &mut peer.incoming.owed)
        {
            return Ok(());
        }
        self.send(endpoint, to, Message { envelope, started: None }, exchange.site, Some(data))?;
        if to == endpoint.comm.rank {
            self.match_caller(&endpoint.comm, exchange)?;
            self.match_from_any(endpoint)?;
            // No receive can come while this call waits.
            let incoming = &self.activate(&endpoint.comm, to).incoming;
            if incoming.is_over_eager_limit() && incoming.arrival(envelope.tag).is_some() {
                let (rank, note) = (endpoint.comm.job_rank(), format!("tag {}", envelope.tag));
                return Err(Fault::Deadlock(vec![Blocked {
                    rank,
                    call: exchange.signature,
                    note,
                    site: self.callers_site(),
                    world: None,
                    on: vec![rank],
                }]));
            }
        }
        Ok(())
    }

    #[inline]
    pub fn has_finished(&self, exchange: &Exchange<'_>) -> bool {
        let is_sending = |to: usize| self.peers[to].as_ref().is_some_and(|peer| peer.outgoing.has_callers);
        exchange.recv.as_ref().is_none_or(|recv| recv.done) && !exchange.receiver().is_some_and(is_sending)
    }

    #[inline]
    pub fn end(&mut self, exchange: &Exchange<'_>) {
        let received = exchange.recv.as_ref().and_then(|recv| recv.matched);
        let bytes = exchange.send.map_or(0, |(_, envelope, _)| envelope.len)
            + received.map_or(0, |envelope| envelope.len);
        if let Some(stats) = &self.stats {
            stats.end(&exchange.signature, bytes);
        }
    }

    pub fn start_send(
        &mut self,
        endpoint: &mut Endpoint,
        to: usize,
        envelope: Envelope,
        buffer: Box<dyn SendBuffer>,
    ) -> Result<(), Fault> {
        let site = buffer.site();
        self.send(endpoint, to, Message { envelope, started: Some(buffer) }, site, None)
    }

    pub fn start_recv(
        &mut self,
        endpoint: &mut Endpoint,
        from: Option<usize>,
        pattern: Pattern,
        buffer: Box<dyn RecvBuffer>,
    ) -> Result<(), Fault> {
        let Some(from) = from else {
            self.from_any.push((pattern, buffer));
            self.activate(&endpoint.comm, endpoint.comm.rank);
            return self.match_from_any(endpoint).map(drop);
        };
        let (incoming, mut context) = self.activate(&endpoint.comm, from).split(&endpoint.comm, from, None);
        let posted = incoming.post(pattern, buffer, &mut context);
        posted.or_else(|error| self.on_error(&endpoint.comm, from, error))
    }

    #[inline(never)]
    fn send(
        &mut self,
        endpoint: &mut Endpoint,
        to: usize,
        mut message: Message,
        site: Site,
        callers: Option<&[u8]>,
    ) -> Result<(), Fault> {
        let peer = self.activate(&endpoint.comm, to);
        message.envelope.site = peer.number_site(site, to == endpoint.comm.rank);
        if to == endpoint.comm.rank {
            let data = message.bytes(callers).unwrap_or_default().to_vec();
            if let Some(started) = &mut message.started {
                started.succeed();
            }
            let (incoming, mut context) = peer.split(&endpoint.comm, to, None);
            let taken = incoming.take_own(message.envelope, data, &mut context);
            return taken.or_else(|error| self.on_error(&endpoint.comm, to, error));
        }
        // Credit that is already here saves a round trip.
        let mut read = Ok(true);
        while peer.outgoing.lacks_credit_for(&message.envelope) && matches!(read, Ok(true)) {
            read = peer.read(endpoint, to, None);
            if matches!(read, Ok(true)) {
                peer.silence.end();
            }
        }
        peer.outgoing.post(message, &mut peer.incoming.owed);
        if peer.outgoing.waiting() > MAX_WAITING {
            let why = format!("more than {MAX_WAITING} messages are waiting for rank {to} to receive them");
            return Err(Fault::Invalid { rank: endpoint.comm.job_rank(), call: "send".into(), why });
        }
        self.withdraw_silence(&endpoint.comm);
        read.map(drop).or_else(|error| self.on_error(&endpoint.comm, to, error))
    }

    /// Tries once whatever can be done, and returns whether anything moved.
    #[inline(always)]
    pub fn advance(
        &mut self,
        endpoint: &mut Endpoint,
        mut exchange: Option<&mut Exchange<'_>>,
    ) -> Result<bool, Fault> {
        if self.watchdog.is_broken() {
            return Ok(false);
        }
        let mut moved = match &mut exchange {
            Some(exchange) => self.listen(endpoint, exchange)?,
            None => false,
        };
        // While the caller waits, only its own peers end its stall.
        let mut ends_stall = moved;
        let hears_all = !self.from_any.is_empty();
        if hears_all {
            self.activate_senders(endpoint);
        }
        for at in 0..self.active.len() {
            let rank = self.active[at];
            let Some(peer) = self.peers[rank].as_mut().filter(|_| rank != endpoint.comm.rank) else {
                continue;
            };
            match peer.advance(endpoint, rank, exchange.as_deref_mut(), hears_all) {
                Ok(false) => {}
                Ok(true) => {
                    peer.silence.end();
                    moved = true;
                    ends_stall |= exchange.as_ref().is_some_and(|exchange| exchange.involves(rank));
                }
                Err(error) => self.on_error(&endpoint.comm, rank, error)?,
            }
        }
        if hears_all {
            moved |= self.match_from_any(endpoint)?;
        }
        // A link that broke during an ordinary call keeps its peer here, so that the verdict is waited for.
        let (peers, is_broken) = (&mut self.peers, self.watchdog.is_broken());
        for at in (0..self.active.len()).rev() {
            if let Some(peer) = &mut peers[self.active[at]]
                && !(is_broken || peer.listens() || peer.outgoing.has_frames())
            {
                peer.is_active = false;
                self.active.swap_remove(at);
            }
        }
        if !self.from_any.is_empty() {
            self.activate(&endpoint.comm, endpoint.comm.rank);
        }
        if ends_stall || moved && exchange.is_none() {
            self.watchdog.progress(&endpoint.comm);
        }
        if moved {
            self.withdraw_silence(&endpoint.comm);
        }
        Ok(moved)
    }

    /// Activates the peers that the caller's receive reads from, and returns whether it has just matched an unexpected
    /// message.
    #[inline(always)]
    fn listen(&mut self, endpoint: &mut Endpoint, exchange: &mut Exchange<'_>) -> Result<bool, Fault> {
        // Even if a message is here already: a rank that always has one must not keep the others unread.
        if exchange.takes_any() && exchange.sender().is_none() {
            self.activate_senders(endpoint);
        }
        let matched = self.match_caller(&endpoint.comm, exchange)?;
        if let Some(from) = exchange.sender().filter(|&from| exchange.listens_to(from)) {
            self.activate(&endpoint.comm, from);
        }
        Ok(matched)
    }

    /// Activates every peer that has a link to this rank.
    #[inline(never)]
    fn activate_senders(&mut self, endpoint: &mut Endpoint) {
        endpoint.install_links();
        for rank in 0..endpoint.comm.size() {
            if endpoint.links.is_open(endpoint.link(Lane::Incoming, rank)) {
                self.activate(&endpoint.comm, rank);
            }
        }
    }

    /// Posts each started receive from any rank for which a message is here, and returns whether there was one.
    #[inline(never)]
    fn match_from_any(&mut self, endpoint: &mut Endpoint) -> Result<bool, Fault> {
        let (mut at, before) = (0, self.from_any.len());
        while let Some((pattern, _)) = self.from_any.get(at) {
            let Some(from) = self.first_sender(0..self.peers.len(), pattern.tag) else {
                at += 1;
                continue;
            };
            let (pattern, mut buffer) = self.from_any.remove(at);
            buffer.set_sender(from);
            self.start_recv(endpoint, Some(from), pattern, buffer)?;
        }
        Ok(self.from_any.len() < before)
    }

    /// Of `ranks`, the one whose unexpected message with `tag` came first.
    #[inline(always)]
    fn first_sender(&self, ranks: impl IntoIterator<Item = usize>, tag: u32) -> Option<usize> {
        let arrival = |rank: usize| Some((self.peers.get(rank)?.as_ref()?.incoming.arrival(tag)?, rank));
        ranks.into_iter().filter_map(arrival).min().map(|(_, rank)| rank)
    }

    /// Returns whether the caller's receive has just matched an unexpected message.
    #[inline(always)]
    fn match_caller(&mut self, comm: &Comm, exchange: &mut Exchange<'_>) -> Result<bool, Fault> {
        let Some(recv) = exchange.recv.as_ref().filter(|recv| recv.matched.is_none()) else {
            return Ok(false);
        };
        let tag = recv.pattern.tag;
        let first = match recv.from {
            Some(from) => self.first_sender(Some(from), tag),
            None => self.first_sender(0..self.peers.len(), tag),
        };
        let Some(from) = first else { return Ok(false) };
        let (incoming, mut context) = self.activate(comm, from).split(comm, from, Some(exchange));
        let matched = incoming.match_unexpected(tag, &mut context);
        matched.or_else(|error| self.on_error(comm, from, error)).map(|()| true)
    }

    #[cold]
    fn on_error(&mut self, comm: &Comm, peer: usize, error: ReceiveError) -> Result<(), Fault> {
        let rank = comm.job_rank();
        match error {
            ReceiveError::Link(broken) => match *broken.error {
                LinkError::NoMemory(cause) => Err(Fault::unable_to(rank, "get shared memory", &cause)),
                LinkError::Damaged => Err(Fault::damaged_link(rank, comm.members[peer])),
                error => {
                    self.watchdog.link_broke(comm.members[peer], error);
                    Ok(())
                }
            },
            ReceiveError::NoMemory(why) => Err(Fault::Unable { rank, why, errno: None }),
            ReceiveError::Mismatch(sent, expected, site) => Err(Fault::PairMismatch {
                ends: [comm.members[peer], rank],
                collective: None,
                what: format!("a message with tag {}", sent.tag),
                sent: sent.pattern().contents()
                    + &at_site(&self.activate(comm, peer).incoming.sites.text(sent.site)),
                expected: expected.contents()
                    + &at_site(&describe_site(site).or_else(|| self.callers_site())),
            }),
        }
    }

    /// Drops every request, which fails the started ones.
    pub fn abandon(&mut self) {
        self.active.clear();
        self.peers.clear();
        self.from_any.clear();
        if let Some(stats) = &self.stats {
            stats.abandon();
        }
    }
}
