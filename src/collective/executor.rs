//! Carries out plans, on the caller's thread.

use std::{collections::BTreeMap, io, sync::Arc};

use super::{
    Request,
    memory::Memory,
    round::{Algorithm, Round, Source},
    table::{Switches, Table},
};
use crate::{
    Result,
    control::{
        call::Call,
        fault::Fault,
        inbox::COLLECTIVES,
        seat::Seat,
        vigil::{Stall, Vigil},
    },
    reduce::Reducer,
    transport::{
        Break, Step, Want,
        frame::{Header, Label},
        links::{Broken, Links},
        wait::{Pause, give_turn},
    },
};

/// An async caller's runtime gets a turn after about this many bytes.
const BYTES_PER_TURN: usize = 1 << 20;

/// One run of a plan.
pub(crate) struct Work<'a> {
    pub request: Request<'a>,
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    pub reducer: Option<Reducer>,
    /// The counts that the call's digest stands for, to be shown if ranks disagree.
    pub counts: &'a [usize],
}

pub(crate) struct Executor {
    table: Table,
    scratch: Vec<u8>,
    wiring: Wiring,
}

/// The links, and the round in progress on them.
struct Wiring {
    links: Links,
    vigil: Vigil,
    dialled: Vec<bool>,
    /// Receives leave it as they finish.
    round: Round,
    sent: usize,
}

impl Executor {
    pub fn new(seat: Arc<Seat>, switches: Option<Switches>) -> Result<Self> {
        let home = |rank| Some(seat.card(rank)).filter(|card| card.local.is_some()).map(|card| card.site);
        let table = Table::new(seat.rank, &Vec::from_iter((0..seat.size()).map(home)), switches);
        let (links, dialled) = (Links::new(seat.size()), vec![false; seat.size()]);
        let mut wiring =
            Wiring { links, vigil: Vigil::new(seat)?, dialled, round: Round::default(), sent: 0 };
        // The opening's links open now, while the caller gets ready for its first call.
        let barrier = table.plan(Request::Barrier);
        (0..barrier.rounds()).for_each(|index| barrier.plan(index, &mut wiring.round));
        wiring.dial();
        Ok(Self { table, scratch: Vec::new(), wiring })
    }

    /// Says whether waits may block the thread.
    pub fn set_blocking(&mut self, blocking: bool) {
        self.wiring.vigil.waiter.blocking = blocking;
    }

    /// Tells every peer that nothing more will come.
    pub fn hang_up(&mut self, last: Option<&Header>) {
        self.wiring.links.hang_up(last);
    }

    /// After an error, or if it is dropped midway, the links are of no further use.
    pub async fn run(&mut self, call: &Call, work: Work<'_>) -> Result<(), Box<Fault>> {
        let Self { table, scratch, wiring } = self;
        let plan = table.plan(work.request);
        if scratch.len() < plan.scratch() {
            scratch.resize(plan.scratch(), 0);
        }
        let mut memory = Memory { input: work.input, output: work.output, scratch };
        let label = call.label();
        let mut since_turn = 0;
        for index in 0..plan.rounds() {
            if since_turn >= BYTES_PER_TURN && !wiring.vigil.waiter.blocking {
                since_turn = 0;
                give_turn().await;
            }
            wiring.round.clear();
            plan.plan(index, &mut wiring.round);
            wiring.sent = 0;
            since_turn += wiring.round.weight();
            loop {
                let broken = match wiring.spin(&mut memory, label) {
                    Ok(None) => break,
                    Ok(Some(Pause::Turn)) => {
                        give_turn().await;
                        continue;
                    }
                    Ok(Some(_)) => None,
                    Err(broken) => Some(broken),
                };
                // Boxed, to keep the future of a quick call small.
                Box::pin(wiring.stall(call, work.counts, index >= plan.opening_rounds(), broken)).await?;
            }
            wiring.finish(&mut memory, work.reducer.as_ref());
        }
        Ok(())
    }
}

impl Wiring {
    /// Works on the round until all its frames have gone and come, or until a pause that needs an `await`.
    #[inline]
    fn spin(&mut self, memory: &mut Memory<'_>, label: Label) -> Result<Option<Pause>, Broken> {
        loop {
            match self.advance(memory, label)? {
                Step::Done => return Ok(None),
                Step::Moved => self.vigil.progress(),
                Step::Stuck => match self.vigil.waiter.pause() {
                    Pause::None => {}
                    pause => {
                        self.links.flush();
                        if self.peers().any(|peer| !self.links.is_open(peer)) {
                            if !self.open_links()? {
                                return Ok(Some(Pause::Sleep));
                            }
                        } else if pause == Pause::Relax {
                            self.vigil.waiter.relax();
                        } else {
                            return Ok(Some(pause));
                        }
                    }
                },
            }
        }
    }

    /// Tries once whatever is left of the round: sends in their order, and every receive.
    #[inline]
    fn advance(&mut self, memory: &mut Memory<'_>, label: Label) -> Result<Step, Broken> {
        let Self { links, round, sent, .. } = self;
        let mut moved = false;
        while let Some(send) = round.sends.get(*sent) {
            if *sent == 0 || round.sends[*sent - 1].from != send.from {
                links.next_payload();
            }
            let step = links.send(send.peer, &Header::data(label, send.from.len), memory.read(send.from))?;
            moved |= step != Step::Stuck;
            if step != Step::Done {
                break;
            }
            *sent += 1;
        }
        if let Some((from, into)) = round.copy.take() {
            memory.copy(from, into);
        }
        let mut at = 0;
        while let Some(receive) = round.receives.get(at) {
            let header = Header::data(label, receive.len);
            let step = match receive.into {
                Some(span) => links.receive(receive.peer, &header, memory.write(span))?,
                None => links.hold(receive.peer, &header)?,
            };
            moved |= step != Step::Stuck;
            if step == Step::Done {
                round.receives.swap_remove(at);
            } else {
                at += 1;
            }
        }
        Ok(match moved {
            _ if *sent == round.sends.len() && round.receives.is_empty() => Step::Done,
            true => Step::Moved,
            false => Step::Stuck,
        })
    }

    /// Ends a round whose frames have all gone and come.
    #[inline]
    fn finish(&mut self, memory: &mut Memory<'_>, reducer: Option<&Reducer>) {
        self.vigil.progress();
        if let Some((fold, reducer)) = self.round.fold.zip(reducer) {
            memory.fold(reducer, fold, &self.round.sources, &self.links);
            for source in &self.round.sources {
                if let Source::Peer(peer) = *source {
                    self.links.release(peer);
                }
            }
        }
        self.links.flush();
    }

    /// The peers of what is left of the round.
    fn peers(&self) -> impl Iterator<Item = usize> {
        let receivers = self.round.sends[self.sent..].iter().map(|send| send.peer);
        receivers.chain(self.round.receives.iter().map(|receive| receive.peer))
    }

    /// Of two ranks, the lower dials.
    fn dial(&mut self) {
        let seat = &self.vigil.seat;
        for peer in Vec::from_iter(self.peers().filter(|&peer| peer > seat.rank)) {
            if !std::mem::replace(&mut self.dialled[peer], true) {
                seat.dial(COLLECTIVES, peer);
            }
        }
    }

    /// Asks for the links that the round lacks, and returns whether any has come.
    #[cold]
    fn open_links(&mut self) -> Result<bool, Broken> {
        self.dial();
        let seat = &self.vigil.seat;
        let mut any = false;
        for peer in Vec::from_iter(self.peers().filter(|&peer| !self.links.is_open(peer))) {
            if let Some(link) = seat.inbox.take_link(COLLECTIVES, seat.members[peer]) {
                let link = link.map_err(|why| Broken { peer, how: Break::Closed(io::Error::other(why)) })?;
                self.links.install(peer, link);
                any = true;
            }
        }
        if any {
            self.vigil.progress();
        }
        Ok(any)
    }

    /// Sleeps or, after a break, waits for the verdict on it.
    #[cold]
    async fn stall(
        &mut self,
        call: &Call,
        counts: &[usize],
        opened: bool,
        broken: Option<Broken>,
    ) -> Result<(), Box<Fault>> {
        self.links.flush();
        let mut wants = BTreeMap::<usize, Want>::new();
        if let Some(send) = self.round.sends.get(self.sent) {
            wants.entry(self.links.holding_up_send(send.peer)).or_default().room = true;
        }
        self.round.receives.iter().for_each(|receive| wants.entry(receive.peer).or_default().frame = true);
        let note = || {
            if counts.is_empty() { String::new() } else { format!("counts {}", crate::text::list(counts)) }
        };
        let stall = Stall { call, note: &note, opened, wants: &Vec::from_iter(wants) };
        match broken {
            Some(broken) => Err(self.vigil.verdict_on(&broken, &stall).await.into()),
            None => Ok(self.vigil.sleep(&mut self.links, &stall).await?),
        }
    }
}
