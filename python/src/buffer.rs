//! Arrays as the one slice that a call takes: their own memory if possible, and else a copy.

#![allow(unsafe_code)]

use std::{marker::PhantomData, ops::Range, slice};

use pyo3::{
    exceptions::{PyMemoryError, PyTypeError},
    prelude::*,
    types::PyList,
};
use rankwise::Element;

use crate::{
    dlpack::{Array, Direction},
    element::Dtype,
};

/// Arrays of one type, which count as joined.
#[derive(Default)]
pub struct Arrays(Vec<Array>);

impl Arrays {
    /// Takes a capsule, or a list of them.
    pub fn new(capsules: &Bound<'_, PyAny>) -> PyResult<Self> {
        let arrays = match capsules.cast::<PyList>() {
            Ok(list) => list.iter().map(|capsule| Array::new(&capsule)).collect::<PyResult<_>>()?,
            Err(_) => vec![Array::new(capsules)?],
        };
        Ok(Self(arrays))
    }

    /// The type of these arrays and of `others`.
    pub fn dtype_with(&self, others: &Self) -> PyResult<Dtype> {
        let mut dtypes = self.0.iter().chain(&others.0).map(|array| array.dtype);
        let first = dtypes.next().unwrap_or(Dtype::Bool);
        if dtypes.all(|dtype| dtype == first) {
            Ok(first)
        } else {
            Err(PyTypeError::new_err("all arrays of one call must have the same dtype"))
        }
    }

    /// The scalars in each array.
    pub fn counts(&self) -> Vec<usize> {
        self.0.iter().map(|array| array.bytes / array.dtype.scalar().size()).collect()
    }

    pub fn split(self) -> Vec<Self> {
        self.0.into_iter().map(|array| Self(vec![array])).collect()
    }

    fn bytes(&self) -> usize {
        self.0.iter().fold(0, |bytes, array| bytes.saturating_add(array.bytes))
    }

    fn filled(&self) -> impl Iterator<Item = &Array> {
        self.0.iter().filter(|array| array.bytes > 0)
    }

    /// Where the elements start, if there are any and they are one aligned slice.
    fn start(&self) -> Option<*mut u8> {
        let first = self.filled().next()?;
        let mut next = first.start;
        let are_adjacent = self.filled().all(|array| {
            let start = std::mem::replace(&mut next, array.start.wrapping_add(array.bytes));
            array.is_contiguous() && array.start == start
        });
        let is_aligned = first.start.addr().is_multiple_of(first.dtype.scalar().size());
        (are_adjacent && is_aligned).then_some(first.start)
    }

    /// Whether these are exactly block `index` of the `count` equal ones of `whole`.
    pub fn is_block_of(&self, whole: &Self, index: usize, count: usize) -> bool {
        let (Some(ours), Some(theirs)) = (self.start(), whole.start()) else { return false };
        self.bytes().checked_mul(count) == Some(whole.bytes())
            && ours == theirs.wrapping_add(index * self.bytes())
    }

    fn overlaps(&self, others: &Self) -> bool {
        let meet = |one: Range<usize>, other: Range<usize>| one.start < other.end && other.start < one.end;
        self.filled().any(|ours| others.filled().any(|theirs| meet(ours.extent(), theirs.extent())))
    }

    fn copy(&self, mut packed: &mut [u8], direction: Direction) {
        for array in &self.0 {
            array.copy(packed.split_off_mut(..array.bytes).expect("it is as long as all"), direction);
        }
    }
}

/// What a call does with a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Both,
}

/// If it is a copy, the arrays change only in [`Buffers::write_back`].
pub struct Buffer {
    arrays: Arrays,
    access: Access,
    copy: Option<Vec<u64>>,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: `start` points into `arrays` or `copy`, which are `Send`.
unsafe impl Send for Buffer {}
// SAFETY: writing through `start` takes `&mut self`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The buffers of a call that reads `input` and has this `access` to `output`. They share no memory.
    pub fn pair(input: Arrays, output: Arrays, access: Access) -> PyResult<(Self, Self)> {
        let aliases = output.start().is_some() && input.overlaps(&output);
        Ok((Self::new(input, Access::Read, aliases)?, Self::new(output, access, false)?))
    }

    /// A buffer for each array, to read and write. They share no memory.
    pub fn each(arrays: Arrays) -> PyResult<Vec<Self>> {
        let mut extents = Vec::from_iter(arrays.filled().map(Array::extent));
        extents.sort_by_key(|extent| extent.start);
        let alias = extents.windows(2).any(|pair| pair[1].start < pair[0].end);
        arrays.split().into_iter().map(|array| Self::new(array, Access::Both, alias)).collect()
    }

    fn new(arrays: Arrays, access: Access, must_copy: bool) -> PyResult<Self> {
        let bytes = arrays.bytes();
        if let Some(start) = arrays.start().filter(|_| !must_copy) {
            return Ok(Self { arrays, access, copy: None, start, bytes });
        }
        let mut copy = Vec::<u64>::new();
        copy.try_reserve_exact(bytes.div_ceil(8))
            .map_err(|_| PyMemoryError::new_err(format!("there is no memory for a copy of {bytes} bytes")))?;
        copy.resize(bytes.div_ceil(8), 0);
        let start = copy.as_mut_ptr().cast();
        let mut buffer = Self { arrays, access, copy: Some(copy), start, bytes };
        if access != Access::Write {
            buffer.transfer(Direction::Gather);
        }
        Ok(buffer)
    }

    fn transfer(&mut self, direction: Direction) {
        // SAFETY: this is only called with a copy, which has that many bytes.
        self.arrays.copy(unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }, direction);
    }

    /// # Panics
    ///
    /// If `T` is wider than the arrays' scalar, and the memory is not aligned for it.
    pub fn typed<T: Element>(self) -> Slice<T> {
        assert!(self.start.cast::<T>().is_aligned());
        Slice(self, PhantomData)
    }
}

pub struct Slice<T>(Buffer, PhantomData<T>);

/// What a call gives back.
pub trait Buffers {
    /// Moves what a call that has succeeded wrote to a copy into the arrays.
    fn write_back(self);
}

impl<T> Buffers for Slice<T> {
    fn write_back(mut self) {
        if self.0.copy.is_some() && self.0.access != Access::Read {
            self.0.transfer(Direction::Scatter);
        }
    }
}

/// An input and an output.
impl<T> Buffers for (Slice<T>, Slice<T>) {
    fn write_back(self) {
        self.1.write_back();
    }
}

impl<T> Buffers for Vec<Slice<T>> {
    fn write_back(self) {
        self.into_iter().for_each(Buffers::write_back);
    }
}

impl Buffers for () {
    fn write_back(self) {}
}

impl<T: Element> AsRef<[T]> for Slice<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: the buffer keeps these bytes alive, `typed` saw them aligned, and any bits are an `Element`.
        unsafe { slice::from_raw_parts(self.0.start.cast(), self.0.bytes / size_of::<T>()) }
    }
}

impl<T: Element> AsMut<[T]> for Slice<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `as_ref`, and `pair` and `each` let no other buffer of the call share the memory.
        unsafe { slice::from_raw_parts_mut(self.0.start.cast(), self.0.bytes / size_of::<T>()) }
    }
}
