//! Runs all ranks' plans on symbols, one step at a time, and checks the rules that plans must keep.
//!
//! That order stands for every other that a window allows, since steps that may overlap have no [`hazards`](super::hazards).

use super::{
    hazards::{self, overlap},
    zero_copy::ZeroCopy,
};
use crate::schedule::{
    Collective, Widths,
    selector::Selector,
    step::{Buffer, Source, Span, Step},
};

/// A set of ranks, as bits.
type Ranks = [u128; 2];

/// A hash of an expression. Combining is neither associative nor commutative, so any other order shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term(u64);

impl Term {
    pub const UNSET: Self = Self(0);
    /// The further bytes of a wide partial result.
    pub const TAIL: Self = Self(1);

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

pub struct Prover {
    widths: Widths,
    /// The bytes of a final result.
    result_width: usize,
    /// Each rank's input, output and scratch.
    buffers: Vec<[Vec<Term>; 3]>,
    /// By sender, then by receiver: the bytes sent so far, and the frame of this step.
    bytes: Vec<Vec<usize>>,
    frames: Vec<Vec<Option<Vec<Term>>>>,
}

impl Prover {
    pub fn new(
        size: usize,
        widths: Widths,
        input: impl Fn(usize) -> Vec<Term>,
        output: impl Fn(usize) -> Vec<Term>,
    ) -> Self {
        let buffers = (0..size).map(|rank| [input(rank), output(rank), Vec::new()]).collect();
        Self {
            widths,
            result_width: widths.element,
            buffers,
            bytes: vec![vec![0; size]; size],
            frames: vec![vec![None; size]; size],
        }
    }

    /// Final results are as wide as partial ones.
    pub fn widening(self) -> Self {
        Self { result_width: self.widths.partial, ..self }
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

    pub fn run<'a>(&mut self, selectors: &'a [Selector], collective: impl Fn(usize) -> Collective<'a>) {
        let plans = Vec::from_iter(
            selectors.iter().enumerate().map(|(rank, selector)| selector.plan(&collective(rank))),
        );
        for (buffers, plan) in self.buffers.iter_mut().zip(&plans) {
            buffers[Buffer::Scratch as usize] = vec![Term::UNSET; plan.scratch];
            hazards::check(plan);
        }
        // Whose signatures have reached each rank, directly or not.
        let mut heard = Vec::from_iter((0..plans.len()).map(|rank| set([rank])));
        let mut steps = Vec::from_iter(plans.iter().map(|_| Step::default()));
        let (lengths, mut barrier) = (Vec::from_iter(plans.iter().map(|plan| plan.steps)), Step::default());
        // Its clocks take time in the cube of the ranks.
        let mut zero_copy =
            (plans.len() <= 20 && plans[0].has_completion_barrier()).then(|| ZeroCopy::new(plans.len()));
        for index in 0..*lengths.iter().max().unwrap() {
            for (rank, step) in steps.iter_mut().enumerate() {
                step.clear();
                if index < lengths[rank] {
                    plans[rank].write(index, step);
                }
            }
            if index < plans[0].exchange_steps() {
                let before = heard.clone();
                for (rank, step) in steps.iter().enumerate() {
                    selectors[rank].plan(&Collective::Barrier).write(index, &mut barrier);
                    assert_eq!(peers(step), peers(&barrier), "rank {rank} does not start as a barrier does");
                    for receive in &step.receives {
                        let (ours, theirs) = (heard[rank], before[receive.peer]);
                        heard[rank] = [ours[0] | theirs[0], ours[1] | theirs[1]];
                    }
                }
            }
            self.step(&steps);
            if let Some(zero_copy) = &mut zero_copy {
                zero_copy.step(index, &plans, &steps);
            }
        }
        if let Some(zero_copy) = zero_copy {
            zero_copy.finish();
        }
        assert_eq!(heard, vec![set(0..plans.len()); plans.len()], "a rank ended without hearing from all");
    }

    fn step(&mut self, steps: &[Step]) {
        let mut unused = 0;
        for (rank, step) in steps.iter().enumerate() {
            let mut checked = Span::EMPTY;
            for send in &step.sends {
                if send.from.buffer != Buffer::Input && send.from.len > 0 && send.from != checked {
                    let mut written = step.receives.iter().filter_map(|receive| receive.into);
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
            unused += step.sends.len();
        }
        for (rank, step) in steps.iter().enumerate() {
            if let Some((from, into)) = step.copy {
                assert!(from.buffer != Buffer::Output && from.buffer != into.buffer);
                // It may happen before or after any frame has gone or come.
                assert!(step.sends.iter().all(|send| !overlap(send.from, into)));
                let mut written = step.receives.iter().filter_map(|receive| receive.into);
                assert!(!written.any(|written| overlap(written, from) || overlap(written, into)));
                let zero_copy_above = self.span(rank, from).to_vec();
                self.write(rank, into, &zero_copy_above);
            }
            let mut held = Vec::new();
            for receive in &step.receives {
                let Some(frame) = self.frames[receive.peer][rank].take() else {
                    panic!("rank {rank} waits in vain for {}", receive.peer)
                };
                assert_eq!(frame.len(), receive.len, "from {} to {rank}", receive.peer);
                match receive.into {
                    Some(into) => self.write(rank, into, &frame),
                    None => held.push((receive.peer, frame)),
                }
            }
            unused -= step.receives.len();
            self.fold(rank, step, held);
        }
        assert_eq!(unused, 0, "frames that nobody receives");
    }

    fn fold(&mut self, rank: usize, step: &Step, held: Vec<(usize, Vec<Term>)>) {
        let mut held = held.into_iter();
        if let Some(fold) = step.fold {
            let sources = Vec::from_iter(step.sources.iter().map(|source| match *source {
                Source::Peer(peer) => held.next().filter(|(from, _)| *from == peer).unwrap().1,
                Source::Local(span) => {
                    assert!(span == fold.into || !overlap(span, fold.into));
                    self.span(rank, span).to_vec()
                }
            }));
            assert!(sources.iter().all(|source| source.len() == fold.len));
            let read = if fold.stage.first { self.widths.element } else { self.widths.partial };
            let written = if fold.stage.last { self.result_width } else { self.widths.partial };
            let mut out = Vec::new();
            for at in (0..fold.len).step_by(read) {
                let term = super::pairwise(0, sources.len(), &|source| sources[source][at]);
                out.push(if fold.stage.last { term.rounded() } else { term });
                out.extend(std::iter::repeat_n(Term::TAIL, written - 1));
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

fn peers(step: &Step) -> [Ranks; 2] {
    [set(step.sends.iter().map(|send| send.peer)), set(step.receives.iter().map(|receive| receive.peer))]
}
