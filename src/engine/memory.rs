//! The buffers that a plan's spans point into.

use crate::{
    reduce::Reducer,
    schedule::step::{Buffer, Fold, Source, Span},
    transport::{
        copy::{Cache, copy, kernel_is_slow},
        links::Links,
    },
};

pub(super) struct Memory<'a> {
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    pub scratch: &'a mut [u8],
    /// For copies into these.
    pub cache: Cache,
}

impl Memory<'_> {
    #[inline]
    pub fn read(&self, span: Span) -> &[u8] {
        match span.buffer {
            Buffer::Input => &self.input[span.range()],
            Buffer::Output => &self.output[span.range()],
            Buffer::Scratch => &self.scratch[span.range()],
        }
    }

    #[inline]
    pub fn write(&mut self, span: Span) -> &mut [u8] {
        match span.buffer {
            Buffer::Input => unreachable!("no plan writes to the input"),
            Buffer::Output => &mut self.output[span.range()],
            Buffer::Scratch => &mut self.scratch[span.range()],
        }
    }

    #[inline(always)]
    pub fn copy(&mut self, from: Span, into: Span) {
        let (written, read): (&mut [u8], &[u8]) = match (from.buffer, into.buffer) {
            (Buffer::Input, Buffer::Output) => (self.output, self.input),
            (Buffer::Input, Buffer::Scratch) => (self.scratch, self.input),
            (Buffer::Scratch, Buffer::Output) => (self.output, self.scratch),
            _ => unreachable!("no plan copies away from the output"),
        };
        copy(&mut written[into.range()], &read[from.range()], self.cache);
    }

    /// Whether a peer, whose buffers probably lie as ours do, would be slow to copy straight out of `buffer`.
    #[inline]
    pub fn is_slow_source(&self, buffer: Buffer) -> bool {
        buffer == Buffer::Input && kernel_is_slow(self.output, self.input)
    }

    /// Combines `sources`, reading the peers' straight from where their links hold them.
    #[inline(always)]
    pub fn fold(
        &mut self,
        reducer: &Reducer,
        &Fold { len, into, stage }: &Fold,
        sources: &[Source],
        links: &Links,
    ) {
        let (written, other) = match into.buffer {
            Buffer::Scratch => (&mut *self.scratch, &*self.output),
            _ => (&mut *self.output, &*self.scratch),
        };
        let (before, rest) = written.split_at_mut(into.start);
        let (out, after) = rest.split_at_mut(into.len);
        let (input, before, after) = (self.input, &*before, &*after);
        let source = std::convert::identity(
            #[inline(always)]
            |index: usize| match sources[index] {
                Source::Peer(peer) => Some(links.held(peer, len)),
                Source::Local(span) if span == into => None,
                Source::Local(span) if span.buffer == Buffer::Input => Some(&input[span.range()]),
                Source::Local(span) if span.buffer != into.buffer => Some(&other[span.range()]),
                Source::Local(span) if span.start < into.start => Some(&before[span.range()]),
                Source::Local(span) => Some(&after[span.start - into.range().end..][..span.len]),
            },
        );
        reducer.fold(sources.len(), &source, stage, out);
    }
}
