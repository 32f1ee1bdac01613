//! The messages to and from one peer, and the links that they take.

use std::time::Duration;

use super::{
    incoming::{Context, Incoming, ReceiveError},
    outgoing::Outgoing,
    request::{Exchange, Unfinished},
};
use crate::{
    client::{comm::Comm, inbox::Lane},
    engine::endpoint::Endpoint,
    sys::Site,
    transport::{
        LinkError, Progress,
        frame::{Header, Kind},
        links::{BrokenLink, Payload},
    },
};

pub(super) struct Peer {
    pub outgoing: Outgoing,
    pub incoming: Incoming,
    pub is_active: bool,
    /// Whether we have switched to the link that it opened.
    has_switched: bool,
    /// Its link to us has closed. That is no fault until we need a frame from this very peer.
    pub has_ended: bool,
    /// Why an answer could not go. The peer may have needed none, and left.
    pub lost_answer: Option<LinkError>,
    pub silence: Silence,
}

/// For how long nothing has moved to or from a peer. Each time counts from the first review that saw its beginning.
#[derive(Default)]
pub(super) struct Silence {
    pub total: Option<Duration>,
    /// The part during which somebody has waited for one of its messages.
    pub awaited: Option<Duration>,
}

impl Silence {
    #[inline]
    pub fn end(&mut self) {
        self.total = None;
    }

    pub fn add(&mut self, elapsed: Duration, is_awaited: bool) {
        let longer = |time: Option<Duration>| time.map_or(Duration::ZERO, |time| time + elapsed);
        self.awaited = is_awaited.then(|| longer(self.total.and(self.awaited)));
        self.total = Some(longer(self.total));
    }
}

impl Peer {
    #[cold]
    pub fn new(comm: &Comm, rank: usize) -> Box<Self> {
        let outgoing = Outgoing::new(comm.view.count_sent(comm.members[rank]));
        let (incoming, is_active, has_switched, has_ended, lost_answer, silence) = Default::default();
        Box::new(Self { outgoing, incoming, is_active, has_switched, has_ended, lost_answer, silence })
    }

    /// The number of `site`. If that is new, the peer is told its text first.
    pub fn number_site(&mut self, site: Site, is_own: bool) -> u8 {
        self.outgoing.sites.number(site).unwrap_or_else(|| {
            let (number, text) = self.outgoing.sites.add(site);
            if is_own {
                self.incoming.sites.add(text)
            } else {
                self.outgoing.announce_site(text)
            }
            number
        })
    }

    pub fn unfinished(&self) -> impl Iterator<Item = Unfinished> {
        self.outgoing.unfinished().chain(self.incoming.unfinished())
    }

    /// Whether any request needs a frame from it, apart from a caller's receive that has not matched.
    #[inline]
    pub fn listens(&self) -> bool {
        self.outgoing.waiting() > 0 || self.incoming.has_receives()
    }

    #[inline(always)]
    pub fn split<'a, 'b>(
        &'a mut self,
        comm: &Comm,
        peer: usize,
        exchange: Option<&'a mut Exchange<'b>>,
    ) -> (&'a mut Incoming, Context<'a, 'b>) {
        let caller =
            exchange.filter(|exchange| exchange.listens_to(peer)).and_then(|exchange| exchange.recv.as_mut());
        (
            &mut self.incoming,
            Context { peer, answers: (peer != comm.rank).then_some(&mut self.outgoing), caller },
        )
    }

    #[inline(always)]
    pub fn advance(
        &mut self,
        endpoint: &mut Endpoint,
        rank: usize,
        exchange: Option<&mut Exchange<'_>>,
        hears_all: bool,
    ) -> Result<bool, ReceiveError> {
        let callers = exchange.as_ref().and_then(|exchange| exchange.send).map(|(.., data)| data);
        let wrote = self.write(endpoint, rank, callers)?;
        let named = exchange
            .as_ref()
            .is_some_and(|exchange| exchange.listens_to(rank) && exchange.sender().is_some());
        // `recv_any` reads a frame from every peer even after one has matched, so that none is passed over for ever.
        let any =
            !self.has_ended && (hears_all || exchange.as_ref().is_some_and(|exchange| exchange.takes_any()));
        if !(named || any || self.listens()) {
            return Ok(wrote);
        }
        match self.read(endpoint, rank, exchange) {
            // An answer goes at once, which may spare the progress thread.
            Ok(true) => self.write(endpoint, rank, callers).map(|_| true),
            Err(ReceiveError::Link(BrokenLink { error, .. }))
                if !(named || self.listens() || error.has_lost_data()) =>
            {
                self.has_ended = true;
                Ok(true)
            }
            read => read.map(|_| wrote),
        }
    }

    #[inline]
    pub fn read(
        &mut self,
        endpoint: &mut Endpoint,
        rank: usize,
        exchange: Option<&mut Exchange<'_>>,
    ) -> Result<bool, ReceiveError> {
        let link =
            endpoint.link(if self.incoming.has_switched { Lane::Outgoing } else { Lane::Incoming }, rank);
        let (incoming, mut context) = self.split(&endpoint.comm, rank, exchange);
        incoming.read(&mut endpoint.links, link, &mut context)
    }

    #[inline]
    pub fn outgoing_link(&mut self, endpoint: &mut Endpoint, rank: usize) -> usize {
        self.has_switched = self.has_switched || rank < endpoint.comm.rank && switch_link(endpoint, rank);
        endpoint.link(if self.has_switched { Lane::Incoming } else { Lane::Outgoing }, rank)
    }

    #[inline(always)]
    fn write(
        &mut self,
        endpoint: &mut Endpoint,
        rank: usize,
        callers: Option<&[u8]>,
    ) -> Result<bool, ReceiveError> {
        if self.outgoing.has_frames() { self.write_frame(endpoint, rank, callers) } else { Ok(false) }
    }

    #[inline(never)]
    fn write_frame(
        &mut self,
        endpoint: &mut Endpoint,
        rank: usize,
        callers: Option<&[u8]>,
    ) -> Result<bool, ReceiveError> {
        endpoint.dial(Lane::Outgoing, rank);
        let link = self.outgoing_link(endpoint, rank);
        // When long messages go both ways on one link, the peer's next segment brings a ping-pong slot back. Waiting
        // for it keeps the data in the cache, which running ahead through the ring would not.
        let takes_turns =
            (self.has_switched || self.incoming.has_switched) && self.incoming.expects_segments();
        if takes_turns && self.outgoing.has_only_segments() && endpoint.links.has_passed_on_slots(link) {
            return Ok(false);
        }
        match self.outgoing.write(&mut endpoint.links, link, callers) {
            Err(BrokenLink { error, .. }) if !self.outgoing.has_messages() => {
                self.outgoing.drop_answers();
                self.lost_answer = Some(*error);
                Ok(true)
            }
            wrote => wrote.map_err(ReceiveError::Link),
        }
    }
}

/// Tells `peer` that our frames now come over its own link, if both are in shared memory. Returns whether it has.
fn switch_link(endpoint: &mut Endpoint, peer: usize) -> bool {
    let [ours, theirs] = [Lane::Outgoing, Lane::Incoming].map(|lane| endpoint.link(lane, peer));
    let (links, header) = (&mut endpoint.links, Header { len: 0, kind: Kind::SWITCH_LINK, label: [0; 3] });
    links.is_shm(ours)
        && links.is_shm(theirs)
        && matches!(links.send(ours, &header, &[], &mut Payload::default()), Ok(Progress::Done))
}
