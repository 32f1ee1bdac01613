//! A reduction on buffers other than those that its algorithm is written for: out of place, in place, or widening.
//!
//! The algorithm plans each step as usual, and the spans are then moved. Cost: that of the algorithm. In or out of
//! place the frames are the same, so ranks may differ in it.

use super::{
    hierarchical::Hierarchical,
    piggyback::Piggybacked,
    radix::RadixK,
    reduce_scatter::ReduceScatter,
    signature_exchange::SignatureExchange,
    step::{Algorithm, Buffer, Source, Span, Step},
};

pub(crate) struct Adapted<'a> {
    pub reduction: Reduction<'a>,
    pub buffers: Buffers,
}

/// The algorithms that combine.
pub(crate) enum Reduction<'a> {
    Exchange(SignatureExchange<'a>),
    Piggybacked(Piggybacked<'a>),
    Direct(ReduceScatter<'a>),
    RadixK(RadixK<'a>),
    Hierarchical(Hierarchical<'a>),
}

#[derive(Clone, Copy)]
pub(crate) enum Buffers {
    /// An allreduce whose elements start in the input.
    OutOfPlace,
    /// A reduce-scatter whose elements start in the output, where our block starts at this byte.
    InPlace { block: usize },
    /// A reduce-scatter that is planned for elements as wide as the results, and whose input is narrower by this factor.
    Widening { factor: usize },
}

impl Adapted<'_> {
    /// Whether its first steps are the signature exchange.
    pub fn is_piggybacked(&self) -> bool {
        matches!(self.reduction, Reduction::Exchange(_) | Reduction::Piggybacked(_))
    }

    fn algorithm(&self) -> &dyn Algorithm {
        match &self.reduction {
            Reduction::Exchange(algorithm) => algorithm,
            Reduction::Piggybacked(algorithm) => algorithm,
            Reduction::Direct(algorithm) => algorithm,
            Reduction::RadixK(algorithm) => algorithm,
            Reduction::Hierarchical(algorithm) => algorithm,
        }
    }

    /// Whether step number `index` reads the rank's own elements. It then reads nothing else, and no other step does.
    fn reads_elements(&self, index: usize) -> bool {
        match &self.reduction {
            Reduction::Exchange(exchange) => index.is_multiple_of(exchange.pass()),
            Reduction::Piggybacked(_) => index == 0,
            Reduction::Direct(_) => true,
            Reduction::RadixK(radix) => radix.reads_elements(index),
            Reduction::Hierarchical(hierarchical) => hierarchical.reads_elements(index),
        }
    }
}

impl Algorithm for Adapted<'_> {
    fn steps(&self) -> usize {
        self.algorithm().steps()
    }

    fn window(&self) -> usize {
        self.algorithm().window()
    }

    fn scratch(&self) -> usize {
        self.algorithm().scratch()
    }

    fn plan(&self, index: usize, step: &mut Step) {
        self.algorithm().plan(index, step);
        if let Buffers::InPlace { block } = self.buffers {
            for span in written(step).filter(|span| span.buffer == Buffer::Output) {
                span.start += block;
            }
        }
        if !self.reads_elements(index) {
            return;
        }
        for span in read(step) {
            match self.buffers {
                Buffers::OutOfPlace => span.buffer = Buffer::Input,
                Buffers::InPlace { .. } => span.buffer = Buffer::Output,
                Buffers::Widening { factor } => {
                    (span.start, span.len) = (span.start / factor, span.len / factor);
                }
            }
        }
        if let (Buffers::Widening { factor }, Some(fold)) = (self.buffers, &mut step.fold) {
            fold.len /= factor;
            for receive in &mut step.receives {
                receive.len /= factor;
            }
        }
    }
}

/// What the step sends or combines.
fn read(step: &mut Step) -> impl Iterator<Item = &mut Span> {
    let combined = step.sources.iter_mut().filter_map(|source| match source {
        Source::Local(span) => Some(span),
        Source::Peer(_) => None,
    });
    step.sends.iter_mut().map(|send| &mut send.from).chain(combined)
}

fn written(step: &mut Step) -> impl Iterator<Item = &mut Span> {
    let received = step.receives.iter_mut().filter_map(|receive| receive.into.as_mut());
    received
        .chain(step.copy.as_mut().map(|(_, into)| into))
        .chain(step.fold.as_mut().map(|fold| &mut fold.into))
}
