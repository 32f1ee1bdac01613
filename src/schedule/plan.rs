//! A whole call: the signature exchange, a body for data that is not piggybacked, and sometimes a completion barrier.
//!
//! The body does not wait for the signature exchange: a call succeeds only once all its steps are done.
//!
//! A completion barrier lets sockets send the caller's buffers without copying them. It is the signature exchange
//! twice more. The first pass proves that every frame has been read, so callers may have their buffers
//! back. The second proves that no rank had left the call before then, by an error or a forgotten future,
//! so nothing that was read had been overwritten.

use super::{
    adapted::{Adapted, Buffers, Reduction},
    alltoall::Alltoall,
    bruck::Bruck,
    chain::Chain,
    direct::DirectGather,
    direct_scan::DirectScan,
    doubling_scan::DoublingScan,
    hierarchical::Hierarchical,
    multicast::Multicast,
    piggyback::Piggybacked,
    radix::RadixK,
    reduce_scatter::ReduceScatter,
    ring::RingGather,
    scatter_allgather::ScatterAllgather,
    signature_exchange::{Piggyback, SignatureExchange},
    step::{Algorithm, Buffer, Span, Step, others},
};

pub(crate) struct Plan<'a> {
    pub(super) exchange: SignatureExchange<'a>,
    pub(super) body: Option<Body<'a>>,
    /// Where the completion barrier starts, and where it ends.
    barrier: usize,
    pub steps: usize,
    /// The most steps that are in flight at once.
    pub window: usize,
    pub scratch: usize,
    /// Whether to write the output past the cache.
    pub bypass_cache: bool,
}

pub(super) enum Body<'a> {
    RadixK(RadixK<'a>),
    DirectGather(DirectGather<'a>),
    RingGather(RingGather<'a>),
    ReduceScatter(ReduceScatter<'a>),
    Alltoall(Alltoall<'a>),
    Bruck(Bruck),
    Chain(Chain<'a>),
    Multicast(Multicast<'a>),
    ScatterAllgather(ScatterAllgather<'a>),
    Hierarchical(Hierarchical<'a>),
    /// Its first steps are the signature exchange.
    Piggybacked(Piggybacked<'a>),
    Adapted(Adapted<'a>),
    DirectScan(DirectScan),
    DoublingScan(DoublingScan),
}

impl Body<'_> {
    #[inline(always)]
    fn algorithm(&self) -> &dyn Algorithm {
        match self {
            Self::RadixK(body) => body,
            Self::DirectGather(body) => body,
            Self::RingGather(body) => body,
            Self::ReduceScatter(body) => body,
            Self::Alltoall(body) => body,
            Self::Bruck(body) => body,
            Self::Chain(body) => body,
            Self::Multicast(body) => body,
            Self::ScatterAllgather(body) => body,
            Self::Hierarchical(body) => body,
            Self::Piggybacked(body) => body,
            Self::Adapted(body) => body,
            Self::DirectScan(body) => body,
            Self::DoublingScan(body) => body,
        }
    }

    #[inline(always)]
    fn is_piggybacked(&self) -> bool {
        match self {
            Self::Piggybacked(_) => true,
            Self::Adapted(body) => body.is_piggybacked(),
            _ => false,
        }
    }
}

impl<'a> Plan<'a> {
    #[inline(always)]
    pub(super) fn piggybacked(exchange: SignatureExchange<'a>) -> Self {
        let (steps, scratch) = (exchange.steps(), exchange.scratch());
        Self { exchange, body: None, barrier: steps, steps, window: 1, scratch, bypass_cache: false }
    }

    /// The `exchange` carries no data.
    #[inline(always)]
    pub(super) fn with_body(
        exchange: SignatureExchange<'a>,
        body: Body<'a>,
        zero_copy: bool,
        bypass_cache: bool,
    ) -> Self {
        let (start, algorithm) = (body_start(&exchange, &body), body.algorithm());
        let barrier = (start + algorithm.steps()).max(1);
        let steps = barrier + if zero_copy { 2 * exchange.pass() } else { 0 };
        let (window, scratch) = (start + algorithm.window(), algorithm.scratch());
        Self { exchange, body: Some(body), barrier, steps, window, scratch, bypass_cache }
    }

    /// The same reduction, on other `buffers`.
    pub(super) fn adapted(self, buffers: Buffers) -> Self {
        let reduction = match self.body {
            None => Reduction::Exchange(self.exchange),
            Some(Body::Piggybacked(body)) => Reduction::Piggybacked(body),
            Some(Body::ReduceScatter(body)) => Reduction::Direct(body),
            Some(Body::RadixK(body)) => Reduction::RadixK(body),
            Some(Body::Hierarchical(body)) => Reduction::Hierarchical(body),
            Some(_) => unreachable!("no other algorithm makes an allreduce or a reduce-scatter"),
        };
        let exchange = SignatureExchange { piggyback: Piggyback::Nothing, ..self.exchange };
        Self { exchange, body: Some(Body::Adapted(Adapted { reduction, buffers })), ..self }
    }

    /// After this many steps, all ranks are known to be in the same call.
    pub fn exchange_steps(&self) -> usize {
        self.exchange.pass()
    }

    #[inline]
    pub fn has_completion_barrier(&self) -> bool {
        self.steps > self.barrier
    }

    /// Whether what is sent from `buffer` stays as it is until the peer has received it.
    #[inline]
    pub fn is_zero_copy(&self, buffer: Buffer) -> bool {
        self.has_completion_barrier() && buffer != Buffer::Scratch
    }

    /// Replaces `step` with step number `index`.
    #[inline(always)]
    pub fn write(&self, index: usize, step: &mut Step) {
        step.clear();
        step.after = index;
        match &self.body {
            None => self.exchange.plan(index, step),
            Some(body) => self.write_with_body(body, index, step),
        }
    }

    #[inline(always)]
    fn write_with_body(&self, body: &Body<'_>, index: usize, step: &mut Step) {
        let start = body_start(&self.exchange, body);
        if !(start..self.barrier).contains(&index) {
            return self.exchange.plan(index.checked_sub(self.barrier).unwrap_or(index), step);
        }
        step.after = if index < self.window { 0 } else { start + index + 1 - self.window };
        body.algorithm().plan(index - start, step);
        step.after = step.after.min(index);
        let (rank, size) = (self.exchange.rank, self.exchange.tree.size());
        if index == 0 && self.exchange.pass() == 1 && step.sends.len() + step.receives.len() < 2 * (size - 1)
        {
            // Empty frames make the body's first step a signature exchange: everyone to everyone.
            for peer in others(rank, size) {
                if !step.sends.iter().any(|send| send.peer == peer) {
                    step.send(peer, Span::EMPTY);
                }
                if !step.receives.iter().any(|receive| receive.peer == peer) {
                    step.receive(peer, Span::EMPTY);
                }
            }
        }
    }
}

/// A signature exchange of one step shares that step with the body.
#[inline]
fn body_start(exchange: &SignatureExchange<'_>, body: &Body<'_>) -> usize {
    if exchange.pass() > 1 && !body.is_piggybacked() { exchange.pass() } else { 0 }
}
