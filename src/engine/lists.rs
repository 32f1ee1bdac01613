//! An input and an output that are each a list of slices, and that plans address as if the slices were joined.
//!
//! Nearly every span lies within one slice, and is used there. A frame that covers several is joined in a buffer of
//! its own before it is sent, and split from where its link holds it when it is received.

use std::ops::{Deref, Range};

use crate::{
    Element,
    reduce::{ElementType, bytes_of, bytes_of_mut, type_of},
    transport::copy::{Cache, copy},
};

pub(crate) struct Lists<'a> {
    pub element: ElementType,
    pub(super) input: List<&'a [u8]>,
    pub(super) output: List<&'a mut [u8]>,
}

impl<'a> Lists<'a> {
    pub fn new<T: Element>(
        input: impl IntoIterator<Item = &'a [T]>,
        output: impl IntoIterator<Item = &'a mut [T]>,
    ) -> Self {
        Self {
            element: type_of::<T>(),
            input: List::new(input.into_iter().map(bytes_of).collect()),
            output: List::new(output.into_iter().map(bytes_of_mut).collect()),
        }
    }

    /// The elements in each slice of the input.
    pub fn input_counts(&self) -> Vec<usize> {
        self.input.counts(self.element)
    }

    pub fn output_counts(&self) -> Vec<usize> {
        self.output.counts(self.element)
    }
}

/// Ranges count the bytes of all slices.
pub(super) struct List<S> {
    slices: Vec<S>,
    /// Where each slice ends.
    ends: Vec<usize>,
    /// The ranges that cover several slices and are being [`read`](Self::read), with their bytes.
    joined: Vec<(Range<usize>, Vec<u8>)>,
}

impl<S: Deref<Target = [u8]>> List<S> {
    fn new(slices: Vec<S>) -> Self {
        let mut end = 0;
        let ends = Vec::from_iter(slices.iter().map(|slice| {
            end += slice.len();
            end
        }));
        Self { slices, ends, joined: Vec::new() }
    }

    fn counts(&self, element: ElementType) -> Vec<usize> {
        self.slices.iter().map(|slice| slice.len() / element.size()).collect()
    }

    pub fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The slice in which `range` starts, and the part of that which it covers. An empty range has none.
    fn first_piece(&self, range: &Range<usize>) -> Option<(usize, Range<usize>)> {
        (!range.is_empty()).then(|| {
            let index = self.ends.partition_point(|&end| end <= range.start);
            let start = self.ends[index] - self.slices[index].len();
            (index, range.start - start..range.end.min(self.ends[index]) - start)
        })
    }

    /// The bytes of `range`, a slice at a time.
    pub fn pieces(&self, mut range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let (index, piece) = self.first_piece(&range)?;
            range.start += piece.len();
            Some(&self.slices[index][piece])
        })
    }

    pub fn is_in_one_slice(&self, range: &Range<usize>) -> bool {
        self.first_piece(range).is_none_or(|(_, piece)| piece.len() == range.len())
    }

    /// The bytes of `range`. If they had to be joined, they stay as they were then until [`release`](Self::release).
    pub fn read(&mut self, range: Range<usize>) -> &[u8] {
        if self.is_in_one_slice(&range) {
            return self.pieces(range).next().unwrap_or_default();
        }
        let index = self.joined.iter().position(|(joined, _)| *joined == range).unwrap_or_else(|| {
            let bytes = Vec::from_iter(self.pieces(range.clone())).concat();
            self.joined.push((range, bytes));
            self.joined.len() - 1
        });
        &self.joined[index].1
    }

    pub fn release(&mut self, range: Range<usize>) {
        self.joined.retain(|(joined, _)| *joined != range);
    }
}

impl List<&mut [u8]> {
    /// The bytes of `range`, if they lie in one slice.
    pub fn slice_mut(&mut self, range: Range<usize>) -> Option<&mut [u8]> {
        match self.first_piece(&range) {
            Some((index, piece)) => (piece.len() == range.len()).then(|| &mut self.slices[index][piece]),
            None => Some(&mut []),
        }
    }

    pub fn write(&mut self, mut start: usize, mut bytes: &[u8], cache: Cache) {
        while let Some((index, piece)) = self.first_piece(&(start..start + bytes.len())) {
            let (first, rest) = bytes.split_at(piece.len());
            copy(&mut self.slices[index][piece], first, cache);
            (start, bytes) = (start + first.len(), rest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTHS: [usize; 7] = [0, 3, 0, 0, 1, 5, 0];

    #[test]
    fn every_range_is_written_and_read_as_if_the_slices_were_joined() {
        for range in (0..=9).flat_map(|end| (0..=end).map(move |start| start..end)) {
            let mut slices = LENGTHS.map(|len| vec![0u8; len]);
            let mut list = List::new(slices.iter_mut().map(Vec::as_mut_slice).collect());
            // The second round would read the first's bytes if those were kept.
            for round in [10, 20] {
                let bytes = Vec::from_iter(range.clone().map(|at| round + at as u8));
                list.write(range.start, &bytes, Cache::Keep);
                assert_eq!(list.read(range.clone()), bytes);
                list.release(range.clone());
            }
            let is_whole = [3, 4].iter().all(|&cut| cut <= range.start || range.end <= cut);
            assert_eq!(list.is_in_one_slice(&range), is_whole);
            assert_eq!(
                list.slice_mut(range.clone()).map(|slice| slice.len()),
                is_whole.then_some(range.len())
            );
            let expected = (0..9).map(|at| if range.contains(&at) { 20 + at as u8 } else { 0 });
            assert!(slices.concat().into_iter().eq(expected), "{range:?}");
        }
    }
}
