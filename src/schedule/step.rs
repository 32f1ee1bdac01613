//! The steps that plans are made of.
//!
//! Steps have the same numbers on every rank: a frame sent in a step is received in that step, and each link
//! carries its frames in the order of their steps. A step may start once those that it depends on are done,
//! so several can be in flight.

use std::ops::Range;

use crate::reduce::Stage;

/// The shared memory that a step with a fold may fill, with each payload rounded up to a [`CACHE_LINE`].
pub(crate) const STAGING: usize = 512 << 10;
pub(crate) const CACHE_LINE: usize = 64;
/// The most scratch that segments in flight may take.
pub(super) const MAX_SCRATCH: usize = 32 << 20;

/// One rank's part in a collective.
pub(crate) trait Algorithm {
    fn steps(&self) -> usize;

    /// Fills in the sends, receives, copy and fold of step number `index`. `step` is empty.
    fn plan(&self, index: usize, step: &mut Step);

    /// How many consecutive steps are independent of each other. Step `i` depends on those up to `i − window`,
    /// unless it asks to [depend on all](Step::depend_on_all).
    fn window(&self) -> usize;

    /// The bytes of scratch that the spans reach into.
    fn scratch(&self) -> usize {
        0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    /// The caller's, only read.
    Input,
    /// The caller's, written.
    Output,
    Scratch,
}

/// Bytes of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub buffer: Buffer,
    pub start: usize,
    pub len: usize,
}

impl Buffer {
    #[inline]
    pub fn span(self, range: Range<usize>) -> Span {
        Span { buffer: self, start: range.start, len: range.len() }
    }
}

impl Span {
    pub const EMPTY: Self = Self { buffer: Buffer::Output, start: 0, len: 0 };

    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// Piece number `index`, when cut into pieces of `size`. Past the end it is empty.
    #[inline]
    pub fn segment(self, index: usize, size: usize) -> Self {
        let skipped = (index * size).min(self.len);
        Self { buffer: self.buffer, start: self.start + skipped, len: size.min(self.len - skipped) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Send {
    pub peer: usize,
    pub from: Span,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    pub peer: usize,
    pub len: usize,
    /// Without a destination, the payload stays with the link and is a source of the fold.
    pub into: Option<Span>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Source {
    Peer(usize),
    /// Either the fold's destination itself, or apart from it.
    Local(Span),
}

/// Combines the step's sources, in tree order.
#[derive(Clone, Copy)]
pub(crate) struct Fold {
    /// The bytes of each source.
    pub len: usize,
    pub into: Span,
    pub stage: Stage,
}

/// At most one frame to and from each peer, all in flight together, then at most one fold.
///
/// A fold's sources stay where their senders put them until all have come. So in a step with a fold, a rank
/// sends at most [`STAGING`] bytes within its host.
#[derive(Default)]
pub(crate) struct Step {
    /// What it depends on: the plan's first `after` steps must be done before it starts.
    pub after: usize,
    /// Neighbouring sends of one span share a copy in shared memory.
    pub sends: Vec<Send>,
    pub receives: Vec<Receive>,
    /// From the input to scratch, or from either to the output. It is done while the frames travel.
    pub copy: Option<(Span, Span)>,
    pub sources: Vec<Source>,
    pub fold: Option<Fold>,
}

impl Step {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.sends.clear();
        self.receives.clear();
        self.sources.clear();
        (self.copy, self.fold) = (None, None);
    }

    /// Sends a frame, even an empty one.
    #[inline(always)]
    pub fn send(&mut self, peer: usize, from: Span) {
        self.sends.push(Send { peer, from });
    }

    #[inline(always)]
    pub fn receive(&mut self, peer: usize, into: Span) {
        self.receives.push(Receive { peer, len: into.len, into: Some(into) });
    }

    /// Sends a frame unless it would be empty.
    #[inline(always)]
    pub fn send_any(&mut self, peer: usize, from: Span) {
        if from.len > 0 {
            self.send(peer, from);
        }
    }

    #[inline(always)]
    pub fn receive_any(&mut self, peer: usize, into: Span) {
        if into.len > 0 {
            self.receive(peer, into);
        }
    }

    /// Combines `own`, which is `rank`'s, with as many bytes from each of the other `ranks`.
    #[inline(always)]
    pub fn fold(
        &mut self,
        ranks: impl Iterator<Item = usize>,
        rank: usize,
        own: Span,
        into: Span,
        stage: Stage,
    ) {
        for peer in ranks {
            if peer == rank {
                self.sources.push(Source::Local(own));
            } else {
                self.receives.push(Receive { peer, len: own.len, into: None });
                self.sources.push(Source::Peer(peer));
            }
        }
        self.fold_sources(own.len, into, stage);
    }

    /// Combines the sources that the step already has, of `len` bytes each.
    #[inline]
    pub fn fold_sources(&mut self, len: usize, into: Span, stage: Stage) {
        self.fold = Some(Fold { len, into, stage });
    }

    /// `rank`'s part when `holder` gives `span` to the rest of `ranks`.
    pub fn share(&mut self, ranks: Range<usize>, rank: usize, holder: usize, span: Span) {
        if rank != holder {
            return self.receive_any(holder, span);
        }
        for peer in others(rank - ranks.start, ranks.len()) {
            self.send_any(ranks.start + peer, span);
        }
    }

    /// Makes a body's step wait for every step before it, whatever the window.
    pub fn depend_on_all(&mut self) {
        self.after = usize::MAX;
    }
}

/// The other ranks, starting after `rank`, so that all do not turn to the same one first.
#[inline]
pub(super) fn others(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    (rank + 1..size).chain(0..rank)
}

/// What two ranges have in common. If that is nothing, it starts where the later one does.
pub(super) fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    let start = one.start.max(other.start);
    start..one.end.min(other.end).max(start)
}

/// How many segments of `size` hold `len`. A small call is spared the division.
#[inline]
pub(super) fn segments(len: usize, size: usize) -> usize {
    if len <= size { len.min(1) } else { len.div_ceil(size) }
}
