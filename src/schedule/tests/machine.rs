//! A machine that runs all ranks' plans in step, on symbols, and checks the rules that plans must keep.

use super::steadiness::Steadiness;
use crate::schedule::{
    Request, Widths,
    round::{Algorithm, Buffer, Round, Source, Span},
    selector::Selector,
};

/// A set of ranks, as bits.
type Ranks = [u128; 2];

/// A hash of an expression. Combining is neither associative nor commutative, so any other order shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term(u64);

impl Term {
    pub const UNSET: Self = Self(0);
    /// The further bytes of a wide partial result.
    const TAIL: Self = Self(1);

    pub fn element(rank: usize, at: usize) -> Self {
        Self(rank as u64 + 2).with(Self(at as u64))
    }

    pub fn buffer(rank: usize, len: usize) -> Vec<Self> {
        (0..len).map(|at| Self::element(rank, at)).collect()
    }

    pub fn with(self, right: Self) -> Self {
        let mixed =
            (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ right.0).wrapping_mul(0xd6e8_feb8_6659_fd93);
        Self(mixed ^ mixed >> 29)
    }

    /// The last step of a reduction, which must happen exactly once.
    pub fn rounded(self) -> Self {
        self.with(Self::TAIL)
    }
}

pub struct Machine {
    widths: Widths,
    /// Each rank's input, output and scratch.
    buffers: Vec<[Vec<Term>; 3]>,
    /// By sender, then by receiver: the bytes sent so far, and the frame of this round.
    bytes: Vec<Vec<usize>>,
    frames: Vec<Vec<Option<Vec<Term>>>>,
}

impl Machine {
    pub fn new(
        size: usize,
        widths: Widths,
        input: impl Fn(usize) -> Vec<Term>,
        output: impl Fn(usize) -> Vec<Term>,
    ) -> Self {
        let buffers = (0..size).map(|rank| [input(rank), output(rank), Vec::new()]).collect();
        Self { widths, buffers, bytes: vec![vec![0; size]; size], frames: vec![vec![None; size]; size] }
    }

    pub fn output(&self, rank: usize) -> &[Term] {
        &self.buffers[rank][Buffer::Output as usize]
    }

    /// The bytes sent between the pairs of ranks that `counts` picks.
    pub fn traffic(&self, counts: impl Fn(usize, usize) -> bool) -> usize {
        let size = self.bytes.len();
        let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
        pairs.filter(|&(from, to)| counts(from, to)).map(|(from, to)| self.bytes[from][to]).sum()
    }

    pub fn run<'a>(&mut self, selectors: &'a [Selector], request: impl Fn(usize) -> Request<'a>) {
        let plans = Vec::from_iter(
            selectors.iter().enumerate().map(|(rank, selector)| selector.plan(&request(rank))),
        );
        for (buffers, plan) in self.buffers.iter_mut().zip(&plans) {
            buffers[Buffer::Scratch as usize] = vec![Term::UNSET; plan.scratch()];
        }
        // Whose signatures have reached each rank, directly or not.
        let mut heard = Vec::from_iter((0..plans.len()).map(|rank| set([rank])));
        let mut rounds = Vec::from_iter(plans.iter().map(|_| Round::default()));
        let (lengths, mut barrier) = (Vec::from_iter(plans.iter().map(Algorithm::rounds)), Round::default());
        // Its clocks take time in the cube of the ranks.
        let mut steadiness = (plans.len() <= 20).then(|| Steadiness::new(plans.len()));
        for index in 0..*lengths.iter().max().unwrap() {
            for (rank, round) in rounds.iter_mut().enumerate() {
                round.clear();
                if index < lengths[rank] {
                    plans[rank].plan(index, round);
                }
            }
            if index < plans[0].opening_rounds() {
                let before = heard.clone();
                for (rank, round) in rounds.iter().enumerate() {
                    barrier.clear();
                    selectors[rank].plan(&Request::Barrier).plan(index, &mut barrier);
                    assert_eq!(peers(round), peers(&barrier), "rank {rank} does not open as a barrier does");
                    for receive in &round.receives {
                        let (ours, theirs) = (heard[rank], before[receive.peer]);
                        heard[rank] = [ours[0] | theirs[0], ours[1] | theirs[1]];
                    }
                }
            }
            self.step(&rounds);
            steadiness.iter_mut().for_each(|steadiness| steadiness.step(index, &plans, &rounds));
        }
        steadiness.into_iter().for_each(Steadiness::finish);
        assert_eq!(heard, vec![set(0..plans.len()); plans.len()], "a rank ended without hearing from all");
    }

    fn step(&mut self, rounds: &[Round]) {
        let mut unused = 0;
        for (rank, round) in rounds.iter().enumerate() {
            let mut checked = Span::EMPTY;
            for send in &round.sends {
                if send.from.buffer != Buffer::Input && send.from.len > 0 && send.from != checked {
                    let mut written = round.receives.iter().filter_map(|receive| receive.into);
                    assert!(
                        !written.any(|into| overlap(into, send.from)),
                        "rank {rank} receives into what it sends"
                    );
                    checked = send.from;
                }
                let frame = self.span(rank, send.from).to_vec();
                let earlier = self.frames[rank][send.peer].replace(frame);
                assert!(earlier.is_none() && send.peer != rank, "rank {rank} sends twice to {}", send.peer);
                self.bytes[rank][send.peer] += send.from.len;
            }
            unused += round.sends.len();
        }
        for (rank, round) in rounds.iter().enumerate() {
            if let Some((from, into)) = round.copy {
                assert!(from.buffer != Buffer::Output && from.buffer != into.buffer);
                // It may happen before or after any frame has gone or come.
                assert!(round.sends.iter().all(|send| !overlap(send.from, into)));
                let mut written = round.receives.iter().filter_map(|receive| receive.into);
                assert!(!written.any(|written| overlap(written, from) || overlap(written, into)));
                let copied = self.span(rank, from).to_vec();
                self.write(rank, into, &copied);
            }
            let mut held = Vec::new();
            for receive in &round.receives {
                let Some(frame) = self.frames[receive.peer][rank].take() else {
                    panic!("rank {rank} waits in vain for {}", receive.peer)
                };
                assert_eq!(frame.len(), receive.len, "from {} to {rank}", receive.peer);
                match receive.into {
                    Some(into) => self.write(rank, into, &frame),
                    None => held.push((receive.peer, frame)),
                }
            }
            unused -= round.receives.len();
            self.fold(rank, round, held);
        }
        assert_eq!(unused, 0, "frames that nobody receives");
    }

    fn fold(&mut self, rank: usize, round: &Round, held: Vec<(usize, Vec<Term>)>) {
        let mut held = held.into_iter();
        if let Some(fold) = round.fold {
            let sources = Vec::from_iter(round.sources.iter().map(|source| match *source {
                Source::Peer(peer) => held.next().filter(|(from, _)| *from == peer).unwrap().1,
                Source::Local(span) => {
                    assert!(span == fold.into || !overlap(span, fold.into));
                    self.span(rank, span).to_vec()
                }
            }));
            assert!(sources.iter().all(|source| source.len() == fold.len));
            let width = |elements: bool| if elements { self.widths.element } else { self.widths.partial };
            let mut out = Vec::new();
            for at in (0..fold.len).step_by(width(fold.stage.first)) {
                let term = super::pairwise(0, sources.len(), &|source| sources[source][at]);
                out.push(if fold.stage.last { term.rounded() } else { term });
                out.extend(std::iter::repeat_n(Term::TAIL, width(fold.stage.last) - 1));
            }
            self.write(rank, fold.into, &out);
        }
        assert!(held.next().is_none(), "rank {rank} holds a frame that it never releases");
    }

    fn span(&self, rank: usize, span: Span) -> &[Term] {
        &self.buffers[rank][span.buffer as usize][span.range()]
    }

    fn write(&mut self, rank: usize, span: Span, terms: &[Term]) {
        assert_ne!(span.buffer, Buffer::Input);
        self.buffers[rank][span.buffer as usize][span.range()].copy_from_slice(terms);
    }
}

fn set(ranks: impl IntoIterator<Item = usize>) -> Ranks {
    let mut set = [0; 2];
    for rank in ranks {
        set[rank / 128] |= 1 << (rank % 128);
    }
    set
}

fn peers(round: &Round) -> [Ranks; 2] {
    [set(round.sends.iter().map(|send| send.peer)), set(round.receives.iter().map(|receive| receive.peer))]
}

pub fn overlap(one: Span, other: Span) -> bool {
    one.buffer == other.buffer && one.start.max(other.start) < one.range().end.min(other.range().end)
}
