//! A machine that runs all ranks' plans in step, on symbols, and checks the rules that plans must keep.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    collective::{
        Request, Widths,
        round::{Algorithm, Buffer, Round, Source, Span},
        table::Table,
    },
    control::call::digest,
};

/// A hash of an expression. Combining is neither associative nor commutative, so any other order shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term(u64);

impl Term {
    pub const UNSET: Self = Self(0);
    /// The further bytes of a wide partial result.
    const TAIL: Self = Self(1);

    pub fn element(rank: usize, at: usize) -> Self {
        Self(digest([rank as u64, at as u64]))
    }

    pub fn buffer(rank: usize, len: usize) -> Vec<Self> {
        (0..len).map(|at| Self::element(rank, at)).collect()
    }

    pub fn with(self, right: Self) -> Self {
        Self(digest([self.0, right.0]))
    }

    /// The last step of a reduction, which must happen exactly once.
    pub fn rounded(self) -> Self {
        Self(digest([self.0]))
    }
}

pub struct Machine {
    widths: Widths,
    /// Each rank's input, output and scratch.
    buffers: Vec<[Vec<Term>; 3]>,
    bytes: BTreeMap<(usize, usize), usize>,
}

impl Machine {
    pub fn new(
        size: usize,
        widths: Widths,
        input: impl Fn(usize) -> Vec<Term>,
        output: impl Fn(usize) -> Vec<Term>,
    ) -> Self {
        let buffers = (0..size).map(|rank| [input(rank), output(rank), Vec::new()]).collect();
        Self { widths, buffers, bytes: BTreeMap::new() }
    }

    pub fn output(&self, rank: usize) -> &[Term] {
        &self.buffers[rank][Buffer::Output as usize]
    }

    /// The bytes sent between the pairs of ranks that `counts` picks.
    pub fn traffic(&self, counts: impl Fn(usize, usize) -> bool) -> usize {
        self.bytes.iter().filter(|((from, to), _)| counts(*from, *to)).map(|(_, bytes)| bytes).sum()
    }

    pub fn run<'a>(&mut self, tables: &'a [Table], request: impl Fn(usize) -> Request<'a>) {
        let plans = Vec::from_iter(tables.iter().enumerate().map(|(rank, table)| table.plan(&request(rank))));
        for (buffers, plan) in self.buffers.iter_mut().zip(&plans) {
            buffers[Buffer::Scratch as usize] = vec![Term::UNSET; plan.scratch()];
        }
        // Whose signatures have reached each rank, directly or not.
        let mut heard = Vec::from_iter((0..plans.len()).map(|rank| BTreeSet::from([rank])));
        for index in 0..plans.iter().map(Algorithm::rounds).max().unwrap() {
            let rounds = Vec::from_iter(plans.iter().map(|plan| round_of(plan, index)));
            if index < plans[0].opening_rounds() {
                let before = heard.clone();
                for (rank, round) in rounds.iter().enumerate() {
                    let barrier = round_of(&tables[rank].plan(&Request::Barrier), index);
                    assert_eq!(peers(round), peers(&barrier), "rank {rank} does not open as a barrier does");
                    round.receives.iter().for_each(|receive| heard[rank].extend(&before[receive.peer]));
                }
            }
            self.step(&rounds);
        }
        assert!(
            heard.iter().all(|heard| heard.len() == plans.len()),
            "a rank ended without hearing from all"
        );
    }

    fn step(&mut self, rounds: &[Round]) {
        let mut frames = BTreeMap::new();
        for (rank, round) in rounds.iter().enumerate() {
            for send in &round.sends {
                let overwritten = round
                    .receives
                    .iter()
                    .filter_map(|receive| receive.into)
                    .any(|into| overlap(into, send.from));
                assert!(!overwritten, "rank {rank} receives into what it is sending");
                let earlier = frames.insert((rank, send.peer), self.span(rank, send.from).to_vec());
                assert!(earlier.is_none() && send.peer != rank, "rank {rank} sends twice to {}", send.peer);
                *self.bytes.entry((rank, send.peer)).or_default() += send.from.len;
            }
        }
        for (rank, round) in rounds.iter().enumerate() {
            if let Some((from, into)) = round.copy {
                let copied = self.span(rank, from).to_vec();
                self.write(rank, into, &copied);
            }
            let mut held = BTreeMap::new();
            for receive in &round.receives {
                let frame = frames.remove(&(receive.peer, rank));
                let frame = frame.unwrap_or_else(|| panic!("rank {rank} waits in vain for {}", receive.peer));
                assert_eq!(frame.len(), receive.len, "from {} to {rank}", receive.peer);
                match receive.into {
                    Some(into) => self.write(rank, into, &frame),
                    None => drop(held.insert(receive.peer, frame)),
                }
            }
            self.fold(rank, round, &mut held);
            assert!(held.is_empty(), "rank {rank} holds a frame that it never releases");
        }
        assert!(frames.is_empty(), "nobody receives {:?}", frames.keys());
    }

    fn fold(&mut self, rank: usize, round: &Round, held: &mut BTreeMap<usize, Vec<Term>>) {
        let Some(fold) = round.fold else { return };
        let sources = Vec::from_iter(round.sources.iter().map(|source| match *source {
            Source::Peer(peer) => held.remove(&peer).unwrap(),
            Source::Local(span) => {
                assert!(span == fold.into || !overlap(span, fold.into));
                self.span(rank, span).to_vec()
            }
        }));
        assert!(sources.iter().all(|source| source.len() == fold.len));
        let width = |elements: bool| if elements { self.widths.element } else { self.widths.partial };
        let mut out = Vec::new();
        for at in (0..fold.len).step_by(width(fold.stage.first)) {
            let term = super::pairwise(sources.iter().map(|source| source[at]).collect());
            out.push(if fold.stage.last { term.rounded() } else { term });
            out.extend(std::iter::repeat_n(Term::TAIL, width(fold.stage.last) - 1));
        }
        self.write(rank, fold.into, &out);
    }

    fn span(&self, rank: usize, span: Span) -> &[Term] {
        &self.buffers[rank][span.buffer as usize][span.range()]
    }

    fn write(&mut self, rank: usize, span: Span, terms: &[Term]) {
        assert_ne!(span.buffer, Buffer::Input);
        self.buffers[rank][span.buffer as usize][span.range()].copy_from_slice(terms);
    }
}

fn round_of(plan: &impl Algorithm, index: usize) -> Round {
    let mut round = Round::default();
    if index < plan.rounds() {
        plan.plan(index, &mut round);
    }
    round
}

fn peers(round: &Round) -> [BTreeSet<usize>; 2] {
    [
        round.sends.iter().map(|send| send.peer).collect(),
        round.receives.iter().map(|receive| receive.peer).collect(),
    ]
}

fn overlap(one: Span, other: Span) -> bool {
    one.buffer == other.buffer && one.start.max(other.start) < one.range().end.min(other.range().end)
}
