//! Carries out plans, on the caller's thread.

use std::{collections::BTreeMap, io, sync::Arc};

use super::{
    Request,
    memory::Memory,
    plan::Plan,
    round::{Algorithm, Round, Source},
    selector::Selector,
    tuning::Tuning,
};
use crate::{
    Element, Result,
    client::{
        comm::Comm,
        inbox::COLLECTIVES,
        watchdog::{Stall, Watchdog},
    },
    job::fault::Fault,
    reduce::{Reducer, bytes_of, bytes_of_mut},
    signature::{Label, Signature},
    transport::{
        Break, Step, Want,
        frame::Header,
        links::{Broken, Links, Payload},
        wait::{Mode, Pause, give_turn},
    },
};

/// An async caller's runtime gets a turn after about this many bytes.
const BYTES_PER_TURN: usize = 1 << 20;

/// One run of a plan.
pub(crate) struct Work<'a> {
    request: Request<'a>,
    input: &'a [u8],
    output: &'a mut [u8],
    reducer: Option<Reducer>,
    note: Note<'a>,
}

/// What a call's digest stands for, to be shown if ranks disagree.
#[derive(Clone, Copy)]
pub(crate) enum Note<'a> {
    None,
    Counts(&'a [usize]),
    Text(&'a str),
}

impl<'a> Work<'a> {
    #[inline]
    pub fn new<T: Element>(request: Request<'a>, input: &'a [T], output: &'a mut [T]) -> Self {
        Self {
            request,
            input: bytes_of(input),
            output: bytes_of_mut(output),
            reducer: None,
            note: Note::None,
        }
    }

    #[inline]
    pub fn barrier() -> Self {
        Self::new::<u8>(Request::Barrier, &[], &mut [])
    }

    /// The size of the caller's larger buffer.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.input.len().max(self.output.len())
    }

    #[inline]
    pub fn reducing(self, reducer: Reducer) -> Self {
        Self { reducer: Some(reducer), ..self }
    }

    #[inline]
    pub fn noting(self, note: Note<'a>) -> Self {
        Self { note, ..self }
    }
}

pub(crate) struct Executor {
    selector: Selector,
    scratch: Vec<u8>,
    wiring: Wiring,
    /// The number of the round in progress, and why it has stopped.
    index: usize,
    halt: Option<Halt>,
}

/// What needs an `await`.
enum Halt {
    Turn,
    Sleep,
    Broken(Broken),
}

/// The links, and the round in progress on them.
struct Wiring {
    links: Links,
    watchdog: Watchdog,
    dialled: Vec<bool>,
    /// Receives leave it as they finish.
    round: Round,
    planned: bool,
    sent: usize,
}

impl Executor {
    /// Only tests pass `tuning`.
    pub fn new(comm: Arc<Comm>, tuning: Option<Tuning>) -> Result<Self> {
        let home = |rank| Some(comm.info(rank)).filter(|card| card.local.is_some()).map(|card| card.host_id);
        let homes = Vec::from_iter((0..comm.size()).map(home));
        let suiting = || Tuning::suiting(comm.local_ranks().count() == comm.size(), !homes.contains(&None));
        let selector = Selector::new(comm.rank, &homes, tuning.unwrap_or_else(suiting));
        let (links, dialled) = (Links::new(comm.size()), vec![false; comm.size()]);
        let mut wiring = Wiring {
            links,
            watchdog: Watchdog::new(comm)?,
            dialled,
            round: Round::default(),
            planned: false,
            sent: 0,
        };
        // The opening's links open now, while the caller gets ready for its first call.
        let barrier = selector.plan(&Request::Barrier);
        (0..barrier.rounds()).for_each(|index| barrier.plan(index, &mut wiring.round));
        wiring.dial();
        Ok(Self { selector, scratch: Vec::new(), wiring, index: 0, halt: None })
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.wiring.watchdog.waiter.mode = mode;
    }

    /// Tells every peer that nothing more will come.
    pub fn hang_up(&mut self, last: Option<&Header>) {
        self.wiring.links.hang_up(last);
    }

    /// Starts on `work`, and returns whether it is done. If not, [`resume`](Self::resume) comes next.
    #[inline]
    pub fn start(&mut self, call: &Signature, work: &mut Work<'_>) -> bool {
        (self.index, self.wiring.planned) = (0, false);
        self.drive(call, work)
    }

    /// After an error, or if it is dropped midway, the links are of no further use.
    pub async fn resume(&mut self, call: &Signature, work: &mut Work<'_>) -> Result<(), Fault> {
        loop {
            let opened = self.index >= self.selector.plan(&work.request).opening_rounds();
            match self.halt.take() {
                None | Some(Halt::Turn) => give_turn().await,
                Some(Halt::Sleep) => self.wiring.stall(call, work.note, opened, None).await?,
                Some(Halt::Broken(broken)) => {
                    self.wiring.stall(call, work.note, opened, Some(broken)).await?
                }
            }
            if self.drive(call, work) {
                return Ok(());
            }
        }
    }

    /// Runs rounds to the end, or to a halt.
    fn drive(&mut self, call: &Signature, work: &mut Work<'_>) -> bool {
        let Self { selector, scratch, wiring, index, halt } = self;
        let plan = selector.plan(&work.request);
        if scratch.len() < plan.scratch() {
            scratch.resize(plan.scratch(), 0);
        }
        let mut memory = Memory { input: work.input, output: work.output, scratch, cache: plan.cache };
        let label = call.label();
        let mut since_turn = 0;
        let rounds = plan.rounds();
        while *index < rounds {
            if !wiring.planned {
                if since_turn >= BYTES_PER_TURN && wiring.watchdog.waiter.mode == Mode::Async {
                    *halt = Some(Halt::Turn);
                    return false;
                }
                wiring.round.clear();
                plan.plan(*index, &mut wiring.round);
                (wiring.planned, wiring.sent) = (true, 0);
                if rounds > 1 {
                    since_turn += wiring.round.weight();
                }
            }
            if let Err(why) = wiring.spin(&plan, &mut memory, label) {
                *halt = Some(why);
                return false;
            }
            wiring.finish(&mut memory, work.reducer.as_ref());
            *index += 1;
        }
        wiring.links.end_steady_sends();
        true
    }
}

impl Wiring {
    /// Works on the round until all its frames have gone and come.
    #[inline]
    fn spin(&mut self, plan: &Plan<'_>, memory: &mut Memory<'_>, label: Label) -> Result<(), Halt> {
        loop {
            match self.advance(plan, memory, label).map_err(Halt::Broken)? {
                Step::Done => return Ok(()),
                Step::Moved => self.watchdog.progress(),
                Step::Stuck if self.watchdog.waiter.is_fresh() => self.sample(),
                Step::Stuck => self.pause()?,
            }
        }
    }

    /// Does while frames travel what would otherwise delay the next call, and then watches for one of them.
    #[inline]
    fn sample(&mut self) {
        self.links.flush();
        if let Some(receive) = self.round.receives.first().filter(|_| self.sent == self.round.sends.len()) {
            self.links.watch(receive.peer);
        }
    }

    #[inline(never)]
    fn pause(&mut self) -> Result<(), Halt> {
        self.links.flush();
        if self.peers().any(|peer| !self.links.is_open(peer)) {
            return if self.open_links().map_err(Halt::Broken)? { Ok(()) } else { Err(Halt::Sleep) };
        }
        match self.watchdog.waiter.pause() {
            Pause::Over => Ok(()),
            Pause::Turn => Err(Halt::Turn),
            Pause::Sleep => Err(Halt::Sleep),
        }
    }

    /// Tries once whatever is left of the round: sends in their order, and every receive.
    #[inline]
    fn advance(&mut self, plan: &Plan<'_>, memory: &mut Memory<'_>, label: Label) -> Result<Step, Broken> {
        let Self { links, round, sent, .. } = self;
        let mut moved = false;
        while let Some(send) = round.sends.get(*sent) {
            if *sent == 0 || round.sends[*sent - 1].from != send.from {
                let shared = round.sends.get(*sent + 1).is_some_and(|next| next.from == send.from);
                let steady = plan.keeps_steady(send.from.buffer) && !memory.is_slow_source(send.from.buffer);
                links.next_payload(Payload { shared, steady });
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
        let (mut at, cache) = (0, memory.cache);
        while let Some(receive) = round.receives.get(at) {
            let header = Header::data(label, receive.len);
            let step = match receive.into {
                Some(span) => links.receive(receive.peer, &header, memory.write(span), cache)?,
                None => links.hold(receive.peer, &header)?,
            };
            moved |= step != Step::Stuck;
            if step != Step::Done {
                at += 1;
            } else if at + 1 == round.receives.len() {
                // Swapping it with itself would stall on the stores that planned it.
                round.receives.truncate(at);
            } else {
                round.receives.swap_remove(at);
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
        self.planned = false;
        self.watchdog.progress();
        if let (Some(fold), Some(reducer)) = (&self.round.fold, reducer) {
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
        let comm = &self.watchdog.comm;
        for peer in Vec::from_iter(self.peers().filter(|&peer| peer > comm.rank)) {
            if !std::mem::replace(&mut self.dialled[peer], true) {
                comm.dial(COLLECTIVES, peer);
            }
        }
    }

    /// Asks for the links that the round lacks, and returns whether any has come.
    #[cold]
    fn open_links(&mut self) -> Result<bool, Broken> {
        self.dial();
        let comm = &self.watchdog.comm;
        let mut any = false;
        for peer in Vec::from_iter(self.peers().filter(|&peer| !self.links.is_open(peer))) {
            if let Some(link) = comm.take_link(COLLECTIVES, peer) {
                let link = link.map_err(|why| Broken { peer, how: Break::Closed(io::Error::other(why)) })?;
                self.links.install(peer, link);
                any = true;
            }
        }
        if any {
            self.watchdog.progress();
        }
        Ok(any)
    }

    /// Sleeps or, after a break, waits for the verdict on it.
    #[cold]
    async fn stall(
        &mut self,
        call: &Signature,
        note: Note<'_>,
        opened: bool,
        broken: Option<Broken>,
    ) -> Result<(), Fault> {
        self.links.flush();
        let mut wants = BTreeMap::<usize, Want>::new();
        if let Some(send) = self.round.sends.get(self.sent) {
            wants.entry(self.links.holding_up_send(send.peer)).or_default().room = true;
        }
        self.round.receives.iter().for_each(|receive| wants.entry(receive.peer).or_default().frame = true);
        let note = || match note {
            Note::None => String::new(),
            // A list in prose is cut short, perhaps before the difference.
            Note::Counts(counts) if counts.len() > 8 => format!("counts {counts:?}"),
            Note::Counts(counts) => format!("counts {}", crate::text::list(counts)),
            Note::Text(text) => text.into(),
        };
        let stall = Stall { call, note: &note, opened, wants: &Vec::from_iter(wants), mail: None };
        match broken {
            Some(broken) => Err(self.watchdog.verdict_on(&broken, &stall).await),
            None => self.watchdog.sleep(&mut self.links, &stall).await,
        }
    }
}
