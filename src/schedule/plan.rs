//! A whole call: the opening, a body for whatever does not ride in it, and sometimes a closing.
//!
//! A closing lets sockets send the caller's buffers without copying them. It is the opening's pattern
//! twice more. The first pass proves that every frame has been read, so callers may have their buffers
//! back. The second proves that no rank had left the call before then, by an error or a forgotten future,
//! so nothing that was read had been overwritten.

use super::{
    blockwise::Blockwise,
    direct::DirectGather,
    exchange::Exchange,
    opening::Opening,
    reduce_scatter::ReduceScatter,
    ring::RingGather,
    round::{Algorithm, Buffer, Round, Span, others},
};
use crate::transport::copy::Cache;

pub(crate) struct Plan<'a> {
    pub(super) opening: Opening<'a>,
    pub(super) body: Option<Body<'a>>,
    /// The rounds before the closing, and in it.
    rounds: usize,
    closing: usize,
    scratch: usize,
    /// How to copy into the output.
    pub cache: Cache,
}

pub(super) enum Body<'a> {
    Blockwise(Blockwise<'a>),
    DirectGather(DirectGather<'a>),
    RingGather(RingGather<'a>),
    ReduceScatter(ReduceScatter<'a>),
    Exchange(Exchange<'a>),
}

impl Body<'_> {
    #[inline(always)]
    fn algorithm(&self) -> &dyn Algorithm {
        match self {
            Self::Blockwise(body) => body,
            Self::DirectGather(body) => body,
            Self::RingGather(body) => body,
            Self::ReduceScatter(body) => body,
            Self::Exchange(body) => body,
        }
    }
}

impl<'a> Plan<'a> {
    #[inline(always)]
    pub(super) fn riding(opening: Opening<'a>) -> Self {
        let (rounds, scratch) = (opening.rounds(), opening.scratch());
        Self { opening, body: None, rounds, closing: 0, scratch, cache: Cache::Keep }
    }

    /// The `opening` carries nothing.
    #[inline(always)]
    pub(super) fn with_body(opening: Opening<'a>, body: Body<'a>, closes: bool, cache: Cache) -> Self {
        let rounds = (body_start(&opening) + body.algorithm().rounds()).max(1);
        let (closing, scratch) = (if closes { 2 * opening.pass() } else { 0 }, body.algorithm().scratch());
        Self { opening, body: Some(body), rounds, closing, scratch, cache }
    }

    /// After this many rounds, all ranks are known to be in the same call.
    pub fn opening_rounds(&self) -> usize {
        self.opening.pass()
    }

    /// Whether what is sent from `buffer` stays as it is until the peer has received it.
    #[inline]
    pub fn keeps_steady(&self, buffer: Buffer) -> bool {
        self.closing > 0 && buffer != Buffer::Scratch
    }

    #[inline(never)]
    fn plan_with_body(&self, body: &Body<'_>, index: usize, round: &mut Round) {
        let start = body_start(&self.opening);
        if !(start..self.rounds).contains(&index) {
            return self.opening.plan(index.checked_sub(self.rounds).unwrap_or(index), round);
        }
        body.algorithm().plan(index - start, round);
        let (rank, size) = (self.opening.rank, self.opening.tree.size());
        if index == 0 && round.sends.len() + round.receives.len() < 2 * (size - 1) {
            // Empty frames complete the body's first round to the opening's: everyone to everyone.
            for peer in others(rank, size) {
                if !round.sends.iter().any(|send| send.peer == peer) {
                    round.send(peer, Span::EMPTY);
                }
                if !round.receives.iter().any(|receive| receive.peer == peer) {
                    round.receive(peer, Span::EMPTY);
                }
            }
        }
    }
}

/// An opening of one round shares that round with the body.
#[inline]
fn body_start(opening: &Opening<'_>) -> usize {
    if opening.pass() > 1 { opening.pass() } else { 0 }
}

impl Algorithm for Plan<'_> {
    #[inline]
    fn rounds(&self) -> usize {
        self.rounds + self.closing
    }

    #[inline(always)]
    fn plan(&self, index: usize, round: &mut Round) {
        match &self.body {
            None => self.opening.plan(index, round),
            Some(body) => self.plan_with_body(body, index, round),
        }
    }

    #[inline]
    fn scratch(&self) -> usize {
        self.scratch
    }
}
