//! The buffers that a plan's spans point into.

use super::{lists::Lists, work::Work};
use crate::{
    reduce::Reducer,
    schedule::step::{Buffer, Fold, Send, Source, Span},
    transport::{
        Progress,
        copy::{Cache, copy, kernel_is_slow},
        frame::Header,
        links::{BrokenLink, Links},
    },
};

pub(super) struct Memory<'a, 'work> {
    input: &'a [u8],
    output: &'a mut [u8],
    /// If there are any, they take the place of those two.
    lists: Option<&'a mut Lists<'work>>,
    scratch: &'a mut [u8],
    /// For copies into these.
    cache: Cache,
}

impl<'a, 'work> Memory<'a, 'work> {
    /// That of `work`, and its reducer.
    #[inline(always)]
    pub fn new(
        work: &'a mut Work<'work>,
        scratch: &'a mut [u8],
        cache: Cache,
    ) -> (Self, Option<&'a Reducer>) {
        let Work { input, output, lists, reducer, .. } = work;
        (Self { input, output, lists: lists.as_deref_mut(), scratch, cache }, reducer.as_ref())
    }

    /// The payload of a send, which must be [`release`](Self::release)d once it has gone.
    #[inline(always)]
    pub fn read(&mut self, span: Span) -> &[u8] {
        match (span.buffer, &mut self.lists) {
            (Buffer::Input, None) => &self.input[span.range()],
            (Buffer::Output, None) => &self.output[span.range()],
            (Buffer::Scratch, _) => &self.scratch[span.range()],
            (_, Some(lists)) => read_in_lists(lists, span),
        }
    }

    /// Frees what was joined for a step's `sends`, if all have been `sent`.
    #[inline(always)]
    pub fn release(&mut self, sends: &[Send], sent: usize) {
        if let Some(lists) = &mut self.lists
            && sent == sends.len()
        {
            for send in sends {
                release_in_lists(lists, send.from);
            }
        }
    }

    /// Whether a socket should copy `span`: because it does not last, or because a peer, whose buffers probably lie as
    /// ours do, would be slow to copy straight out of it.
    #[inline(always)]
    pub fn needs_copy(&self, span: Span) -> bool {
        match (span.buffer, &self.lists) {
            (Buffer::Input, None) => kernel_is_slow(self.output, self.input),
            (Buffer::Input, Some(lists)) => !lists.input.is_in_one_slice(&span.range()),
            (Buffer::Output, Some(lists)) => !lists.output.is_in_one_slice(&span.range()),
            _ => false,
        }
    }

    /// Receives `peer`'s frame with this `header`.
    #[inline(always)]
    pub fn receive(
        &mut self,
        links: &mut Links,
        peer: usize,
        header: &Header,
        into: Span,
    ) -> Result<Progress, BrokenLink> {
        let bytes = match (into.buffer, &mut self.lists) {
            (Buffer::Input, _) => unreachable!("no plan writes to the input"),
            (Buffer::Output, None) => &mut self.output[into.range()],
            (Buffer::Output, Some(lists)) => {
                return receive_in_lists(lists, links, peer, *header, into, self.cache);
            }
            (Buffer::Scratch, _) => &mut self.scratch[into.range()],
        };
        links.receive(peer, header, bytes, self.cache)
    }

    #[inline(always)]
    pub fn copy(&mut self, from: Span, into: Span) {
        if let Some(lists) = &mut self.lists {
            return copy_in_lists(lists, self.scratch, from, into, self.cache);
        }
        let (written, read): (&mut [u8], &[u8]) = match (from.buffer, into.buffer) {
            (Buffer::Input, Buffer::Output) => (self.output, self.input),
            (Buffer::Input, Buffer::Scratch) => (self.scratch, self.input),
            (Buffer::Scratch, Buffer::Output) => (self.output, self.scratch),
            _ => unreachable!("no plan copies away from the output"),
        };
        copy(&mut written[into.range()], &read[from.range()], self.cache);
    }

    /// Combines `sources`, reading the peers' straight from where their links hold them.
    #[inline(always)]
    pub fn fold(&mut self, reducer: &Reducer, fold: &Fold, sources: &[Source], links: &Links) {
        match &mut self.lists {
            None => fold_in_slices((self.input, self.output, self.scratch), reducer, fold, sources, links),
            Some(lists) => fold_in_lists(lists, self.scratch, reducer, *fold, sources, links),
        }
    }
}

#[inline(always)]
fn fold_in_slices(
    (input, output, scratch): (&[u8], &mut [u8], &mut [u8]),
    reducer: &Reducer,
    &Fold { len, into, stage }: &Fold,
    sources: &[Source],
    links: &Links,
) {
    let (written, other) = match into.buffer {
        Buffer::Scratch => (scratch, &*output),
        _ => (output, &*scratch),
    };
    let (before, rest) = written.split_at_mut(into.start);
    let (out, after) = rest.split_at_mut(into.len);
    let (before, after) = (&*before, &*after);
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

#[inline(never)]
fn read_in_lists<'a>(lists: &'a mut Lists<'_>, span: Span) -> &'a [u8] {
    match span.buffer {
        Buffer::Input => lists.input.read(span.range()),
        _ => lists.output.read(span.range()),
    }
}

#[inline(never)]
fn release_in_lists(lists: &mut Lists<'_>, span: Span) {
    match span.buffer {
        Buffer::Input => lists.input.release(span.range()),
        Buffer::Output => lists.output.release(span.range()),
        Buffer::Scratch => {}
    }
}

#[inline(never)]
fn receive_in_lists(
    lists: &mut Lists<'_>,
    links: &mut Links,
    peer: usize,
    header: Header,
    into: Span,
    cache: Cache,
) -> Result<Progress, BrokenLink> {
    if let Some(bytes) = lists.output.slice_mut(into.range()) {
        return links.receive(peer, &header, bytes, cache);
    }
    let progress = links.hold(peer, &header)?;
    if progress == Progress::Done {
        lists.output.write(into.start, links.held(peer, into.len), cache);
        links.release(peer);
    }
    Ok(progress)
}

#[inline(never)]
fn copy_in_lists(lists: &mut Lists<'_>, scratch: &mut [u8], from: Span, into: Span, cache: Cache) {
    if from.buffer == Buffer::Scratch {
        return lists.output.write(into.start, &scratch[from.range()], cache);
    }
    let mut start = into.start;
    for piece in lists.input.pieces(from.range()) {
        match into.buffer {
            Buffer::Scratch => copy(&mut scratch[start..][..piece.len()], piece, cache),
            _ => lists.output.write(start, piece, cache),
        }
        start += piece.len();
    }
}

/// A reduce-scatter's fold has at most one source outside scratch, the rank's own elements, and writes outside
/// scratch only to the rank's own block. Those two spans become its whole input and its whole output.
#[inline(never)]
fn fold_in_lists(
    lists: &mut Lists<'_>,
    scratch: &mut [u8],
    reducer: &Reducer,
    mut fold: Fold,
    sources: &[Source],
    links: &Links,
) {
    let (mut sources, mut own, into) = (sources.to_vec(), Buffer::Input.span(0..0), fold.into);
    if into.buffer == Buffer::Output {
        fold.into.start = 0;
    }
    for source in &mut sources {
        match source {
            Source::Local(span) if *span == into => *span = fold.into,
            Source::Local(span) if span.buffer != Buffer::Scratch => {
                own = std::mem::replace(span, Buffer::Input.span(0..span.len));
            }
            _ => {}
        }
    }
    let (input, output): (&[u8], &mut [u8]) = match (own.buffer, into.buffer) {
        (_, Buffer::Scratch) => (read_in_lists(lists, own), &mut []),
        (Buffer::Input, _) => (
            lists.input.read(own.range()),
            lists.output.slice_mut(into.range()).expect("a block is one slice"),
        ),
        _ => unreachable!("no reduce-scatter combines one part of the output into another"),
    };
    fold_in_slices((input, output, scratch), reducer, &fold, &sources, links);
    release_in_lists(lists, own);
}
