//! Drives all of a world's messages. One thread has it at a time: the caller during a call, and
//! otherwise, while anything is unsent, a courier.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, atomic::Ordering},
};

pub(crate) use super::inbound::Receiving;
use super::{Counter, Envelope, MAX_OFFERS, Message, inbound::Inbound, outbound::Outbound};
use crate::{
    Error, Result,
    client::{
        comm::Comm,
        inbox::mail_lane,
        watchdog::{Stall, Watchdog},
    },
    coordinator::protocol::MessageWait,
    job::fault::{Blocked, Fault},
    signature::{Kind, Signature},
    sys::lock,
    transport::{
        Break, Want,
        frame::Header,
        links::{Broken, Links},
        wait::{Mode, Pause, give_turn},
    },
};

/// An async caller's runtime gets a turn after this many frames.
const FRAMES_PER_TURN: usize = 8;

/// What the caller is waiting for.
pub(crate) struct Errand<'a> {
    pub call: Signature,
    /// How many collectives this rank has begun.
    pub collectives: u64,
    pub send: Option<(usize, Envelope, &'a [u8])>,
    pub recv: Option<Receiving<'a>>,
}

pub(crate) struct Post {
    /// The link to rank `r` is number `r`, and the one from it `size + r`.
    links: Links,
    watchdog: Watchdog,
    peers: BTreeMap<usize, Peer>,
    counter: Arc<Counter>,
}

#[derive(Default)]
struct Peer {
    outbound: Outbound,
    inbound: Inbound,
}

enum Trouble {
    Link(Broken),
    /// Only this rank can know of it.
    Own(Fault),
}

impl From<Broken> for Trouble {
    fn from(broken: Broken) -> Self {
        Self::Link(broken)
    }
}

impl Errand<'_> {
    /// Waits until all messages have gone.
    pub fn flush(collectives: u64) -> Self {
        Self { call: Signature::new(Kind::Send), collectives, send: None, recv: None }
    }

    fn is_flush(&self) -> bool {
        self.send.is_none() && self.recv.is_none()
    }

    fn tag(&self) -> Option<u32> {
        self.send.map(|(_, envelope, _)| envelope.tag).or(self.recv.as_ref().map(|recv| recv.envelope.tag))
    }

    fn receives_from(&self, rank: usize) -> bool {
        self.recv.as_ref().is_some_and(|recv| recv.from == rank && !recv.done)
    }
}

impl Post {
    pub fn new(comm: Arc<Comm>, counter: Arc<Counter>) -> Result<Self> {
        Ok(Self {
            links: Links::new(2 * comm.size()),
            watchdog: Watchdog::for_mail(comm)?,
            peers: BTreeMap::new(),
            counter,
        })
    }

    /// Whether a courier is needed.
    pub fn has_work(&self) -> bool {
        self.peers.values().any(|peer| peer.outbound.has_frames() || peer.outbound.has_messages())
    }

    /// Runs until the errand is done. A courier's errand is a flush, which ends early if it is recalled.
    /// An error has broken the world.
    pub async fn run(&mut self, mode: Mode, errand: &mut Errand<'_>) -> Result<()> {
        self.watchdog.waiter.mode = mode;
        let outcome = match self.watchdog.comm.error.get() {
            Some(error) => Err(error.clone()),
            None => {
                self.drive(errand).await.map_err(|fault| self.watchdog.comm.fail(0, &fault, &errand.call))
            }
        };
        self.links.flush();
        self.watchdog.progress();
        lock(&self.watchdog.comm.counts).read.clear();
        outcome.inspect_err(|error| self.abandon(error))
    }

    /// Fails every message, and tells the peers that no more will come.
    pub fn abandon(&mut self, error: &Error) {
        self.links.hang_up(None);
        self.peers.values_mut().for_each(|peer| peer.outbound.abandon(error));
        let waiting = std::mem::take(&mut *lock(&self.counter.messages));
        waiting
            .into_iter()
            .filter_map(|(_, message)| message.parcel)
            .for_each(|parcel| parcel.settle(Err(error.clone())));
    }

    async fn drive(&mut self, errand: &mut Errand<'_>) -> Result<(), Fault> {
        if let Some(fault) = self.watchdog.comm.inbox.firm_verdict() {
            return Err(fault);
        }
        let courier = self.watchdog.waiter.mode == Mode::Background;
        let mut outcome = self.begin(errand);
        let mut frames = 0;
        loop {
            let moved = match outcome {
                Ok(moved) => moved,
                Err(Trouble::Link(broken)) => return self.stall(errand, Some(broken)).await,
                Err(Trouble::Own(fault)) => {
                    self.watchdog.comm.confess(0, fault.clone());
                    return Err(fault);
                }
            };
            let done = if courier { !self.has_work() } else { self.awaited(errand).next().is_none() };
            // An answer that can go at once does, which spares a courier.
            if done && !(moved && self.has_work()) || courier && self.counter.recalled.load(Ordering::Relaxed)
            {
                return Ok(());
            }
            if moved {
                self.links.flush();
                self.watchdog.progress();
                frames += 1;
                if frames % FRAMES_PER_TURN == 0 && self.watchdog.waiter.mode == Mode::Async {
                    give_turn().await;
                }
            } else if !self.watchdog.waiter.is_fresh() {
                match self.watchdog.waiter.pause() {
                    Pause::Over => {}
                    Pause::Turn => give_turn().await,
                    Pause::Sleep => Box::pin(self.stall(errand, None)).await?,
                }
            }
            outcome = if courier { self.take_from_counter(errand) } else { Ok(()) }
                .and_then(|()| self.advance(errand));
        }
    }

    /// Posts the messages that are due, in the order of their calls.
    fn begin(&mut self, errand: &mut Errand<'_>) -> Result<bool, Trouble> {
        self.take_from_counter(errand)?;
        if let Some((to, envelope, data)) = errand.send {
            self.post(to, Message { envelope, parcel: None }, data, &errand.call)?;
        }
        if let Some(recv) = &mut errand.recv {
            let peer = self.peers.entry(recv.from).or_default();
            peer.serve(&self.watchdog.comm, recv)?;
        }
        // Nothing that this rank asks of itself can be waited for.
        let comm = &self.watchdog.comm;
        let overdrawn = errand
            .send
            .is_some_and(|(to, ..)| to == comm.rank && self.peers[&to].inbound.is_over_allowance());
        if overdrawn || errand.receives_from(comm.rank) {
            let (rank, call) = (comm.job_rank(), errand.call);
            return Err(Trouble::Own(Fault::Deadlock(vec![Blocked {
                rank,
                call,
                note: note(errand),
                on: vec![rank],
            }])));
        }
        self.advance(errand)
    }

    fn take_from_counter(&mut self, errand: &Errand<'_>) -> Result<(), Trouble> {
        loop {
            let Some((to, message)) = lock(&self.counter.messages).pop_front() else { return Ok(()) };
            self.post(to, message, &[], &errand.call)?;
        }
    }

    fn post(
        &mut self,
        to: usize,
        message: Message,
        borrowed: &[u8],
        call: &Signature,
    ) -> Result<(), Trouble> {
        let (comm, peer) = (&self.watchdog.comm, self.peers.entry(to).or_default());
        if to == comm.rank {
            peer.inbound
                .keep(message.envelope, message.parcel.as_ref().map_or(borrowed, |parcel| parcel.bytes()));
            message.parcel.into_iter().for_each(|parcel| parcel.settle(Ok(())));
            return Ok(());
        }
        peer.outbound.post(message);
        if peer.outbound.offers() <= MAX_OFFERS {
            return Ok(());
        }
        let why = format!("more than {MAX_OFFERS} messages are waiting for rank {to} to receive them");
        Err(Trouble::Own(Fault::Invalid { rank: comm.job_rank(), call: call.title(), why }))
    }

    /// Tries once whatever can be done, and returns whether anything moved.
    fn advance(&mut self, errand: &mut Errand<'_>) -> Result<bool, Trouble> {
        let Self { links, watchdog: Watchdog { comm, .. }, peers, .. } = self;
        let mut moved = false;
        for (&rank, peer) in peers.iter_mut().filter(|(rank, _)| **rank != comm.rank) {
            if peer.outbound.has_frames() {
                let borrowed = errand.send.map_or(&[][..], |(.., data)| data);
                match peer.write(comm, links, rank, borrowed) {
                    Ok(wrote) => moved |= wrote,
                    // A peer that has left needs no credit.
                    Err(_) if peer.outbound.shrug() => {}
                    Err(broken) => return Err(broken.into()),
                }
            }
            let link = comm.size() + rank;
            if peer.listens(errand, rank) && open(comm, links, link, mail_lane(rank, comm.rank), rank)? {
                let mut recv = errand.recv.as_mut().filter(|recv| recv.from == rank);
                if peer.inbound.read(links, link, &mut peer.outbound, recv.as_deref_mut())? {
                    moved = true;
                    recv.map_or(Ok(()), |recv| peer.serve(comm, recv))?;
                }
            }
        }
        Ok(moved)
    }

    /// The peers that the errand waits for, and whether it needs a call of theirs.
    fn awaited(&self, errand: &Errand<'_>) -> impl Iterator<Item = (usize, bool)> {
        self.peers.iter().filter_map(move |(&rank, Peer { outbound, .. })| {
            if errand.is_flush() {
                return outbound
                    .has_messages()
                    .then_some((rank, outbound.offers() > 0 && !outbound.has_frames()));
            }
            let unmatched = errand.recv.as_ref().is_some_and(|recv| recv.from == rank && recv.is_unmatched());
            (outbound.borrowing || errand.receives_from(rank))
                .then(|| (rank, unmatched || outbound.caller_is_on_offer()))
        })
    }

    fn mail_wait(&self, errand: &Errand<'_>, broken: Option<&Broken>) -> MessageWait {
        let comm = &self.watchdog.comm;
        let mut awaited = BTreeMap::from_iter(self.awaited(errand));
        if let Some(broken) = broken {
            awaited.entry(broken.peer % comm.size()).or_default();
        }
        let heard = |rank| self.peers.get(&rank).map_or(0, |peer| peer.inbound.heard);
        lock(&comm.counts).read = awaited.keys().map(|&rank| (comm.members[rank], heard(rank))).collect();
        let needs_call = awaited.iter().filter(|(_, needs)| **needs).map(|(&rank, _)| comm.members[rank]);
        MessageWait { collectives: errand.collectives, needs_call: needs_call.collect(), any: false }
    }

    /// Sleeps or, after a break, waits for the verdict on it.
    async fn stall(&mut self, errand: &Errand<'_>, broken: Option<Broken>) -> Result<(), Fault> {
        self.links.flush();
        let comm = &self.watchdog.comm;
        let mut wants = Vec::new();
        for (&rank, peer) in &self.peers {
            wants.extend(peer.outbound.has_frames().then_some((rank, Want { frame: false, room: true })));
            wants.extend(
                peer.listens(errand, rank).then_some((comm.size() + rank, Want { frame: true, room: false })),
            );
        }
        let mail = self.mail_wait(errand, broken.as_ref());
        let note = note(errand);
        let stall = Stall {
            call: &errand.call,
            note: &|| note.clone(),
            opened: false,
            wants: &wants,
            mail: Some(&mail),
        };
        match broken {
            Some(broken) => Err(self.watchdog.verdict_on(&broken, &stall).await),
            None => self.watchdog.sleep(&mut self.links, &stall).await,
        }
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        self.watchdog.comm.fail_job_if_panicking();
        self.links.hang_up(Some(&Header::goodbye(0)));
    }
}

impl Peer {
    fn listens(&self, errand: &Errand<'_>, rank: usize) -> bool {
        self.outbound.offers() > 0 || errand.receives_from(rank)
    }

    fn serve(&mut self, comm: &Comm, recv: &mut Receiving<'_>) -> Result<(), Trouble> {
        let answer = self.inbound.serve(recv).map_err(|sent| {
            let (ends, tag) = ([comm.members[recv.from], comm.job_rank()], sent.tag);
            Trouble::Own(Fault::PairMismatch {
                ends,
                what: format!("a message with tag {tag}"),
                sent: sent.contents(),
                expected: recv.envelope.contents(),
            })
        })?;
        if let Some((kind, value)) = answer.filter(|_| recv.from != comm.rank) {
            comm.tell(recv.from);
            self.outbound.answer(kind, value);
        }
        Ok(())
    }

    fn write(
        &mut self,
        comm: &Comm,
        links: &mut Links,
        rank: usize,
        borrowed: &[u8],
    ) -> Result<bool, Broken> {
        let lane = mail_lane(comm.rank, rank);
        if !links.is_open(rank) && !std::mem::replace(&mut self.outbound.dialled, true) {
            comm.dial(lane, rank);
        }
        if !open(comm, links, rank, lane, rank)? {
            return Ok(false);
        }
        let moved = self.outbound.write(links, rank, borrowed)?;
        if !moved && self.outbound.borrowing {
            self.outbound.free_caller(borrowed);
        }
        Ok(moved)
    }
}

/// Whether a link is open, once it is taken from the inbox if it has come.
fn open(comm: &Comm, links: &mut Links, link: usize, lane: u16, rank: usize) -> Result<bool, Broken> {
    if !links.is_open(link) {
        let Some(arrival) = comm.take_link(lane, rank) else { return Ok(false) };
        links.install(
            link,
            arrival.map_err(|why| Broken { peer: link, how: Break::Closed(io::Error::other(why)) })?,
        );
    }
    Ok(true)
}

fn note(errand: &Errand<'_>) -> String {
    errand.tag().map_or_else(String::new, |tag| format!("tag {tag}"))
}
