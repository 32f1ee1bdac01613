//! Arrays as the slices that a call takes: their own memory if possible, and else a copy.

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

/// A call's input or its output: nothing, one array, or a list of them.
#[derive(Default)]
pub struct Arrays {
    arrays: Vec<Array>,
    pub is_list: bool,
}

impl Arrays {
    pub fn one(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { arrays: vec![Array::new(capsule)?], is_list: false })
    }

    pub fn list(capsules: &Bound<'_, PyList>) -> PyResult<Self> {
        let arrays = capsules.iter().map(|capsule| Array::new(&capsule)).collect::<PyResult<_>>()?;
        Ok(Self { arrays, is_list: true })
    }

    pub fn dtype(&self) -> PyResult<Dtype> {
        self.dtype_with(&Self::default())
    }

    /// The type of these arrays and of `others`.
    pub fn dtype_with(&self, others: &Self) -> PyResult<Dtype> {
        let mut dtypes = self.arrays.iter().chain(&others.arrays).map(|array| array.dtype);
        let first = dtypes.next().unwrap_or(Dtype::BYTE);
        if dtypes.all(|dtype| dtype == first) {
            Ok(first)
        } else {
            Err(PyTypeError::new_err("all arrays of one call must have the same dtype"))
        }
    }

    /// The elements in each array.
    pub fn counts(&self) -> Vec<usize> {
        self.arrays.iter().map(|array| array.bytes / array.dtype.size).collect()
    }

    /// Whether this is exactly block `index` of `whole`: a list's array, or one of an array's `count` equal parts.
    pub fn is_block_of(&self, whole: &Self, index: usize, count: usize) -> bool {
        let (array, index, count) = if whole.is_list { (index, 0, 1) } else { (0, index, count) };
        let (Some(ours), Some(theirs)) = (self.arrays.first(), whole.arrays.get(array)) else { return false };
        ours.is_slice()
            && theirs.is_slice()
            && ours.bytes.checked_mul(count) == Some(theirs.bytes)
            && ours.start == theirs.start.wrapping_add(index * ours.bytes)
    }
}

/// What a call does with a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Both,
}

/// If it is a copy, the array changes only in [`Buffers::write_back`].
pub struct Buffer {
    array: Array,
    access: Access,
    copy: Option<Vec<u64>>,
}

impl Buffer {
    /// The buffers of a call that reads `input`, and has `access(index)` to each array of `output`. No output shares
    /// memory with any other buffer. Where arrays of `output` overlap, the later one's result stays.
    pub fn of_call(
        input: Arrays,
        output: Arrays,
        access: impl Fn(usize) -> Access,
    ) -> PyResult<(Vec<Self>, Vec<Self>)> {
        // The memory of the outputs that are used where they lie, in ascending order.
        let mut taken = Vec::<Range<usize>>::new();
        let place = |taken: &[Range<usize>], array: &Array| {
            let at = taken.partition_point(|range| range.end <= array.addresses().start);
            let is_free = taken.get(at).is_none_or(|range| array.addresses().end <= range.start);
            (array.is_slice() && is_free).then_some(at)
        };
        // The memory of the other outputs. It is written last, so a later output within it must be too.
        let mut deferred = Vec::<Range<usize>>::new();
        let outputs = output.arrays.into_iter().enumerate().map(|(index, array)| {
            let ours = array.addresses();
            let is_apart = |theirs: &Range<usize>| theirs.end <= ours.start || ours.end <= theirs.start;
            match place(&taken, &array).filter(|_| deferred.iter().all(is_apart)) {
                Some(at) => {
                    taken.insert(at, ours);
                    Ok(Self { array, access: access(index), copy: None })
                }
                None => {
                    deferred.extend(Some(ours).filter(|ours| !ours.is_empty()));
                    Self::copied(array, access(index))
                }
            }
        });
        let outputs = outputs.collect::<PyResult<_>>()?;
        let inputs = input.arrays.into_iter().map(|array| match place(&taken, &array) {
            Some(_) => Ok(Self { array, access: Access::Read, copy: None }),
            None => Self::copied(array, Access::Read),
        });
        Ok((inputs.collect::<PyResult<_>>()?, outputs))
    }

    fn copied(array: Array, access: Access) -> PyResult<Self> {
        let (bytes, mut copy) = (array.bytes, Vec::<u64>::new());
        copy.try_reserve_exact(bytes.div_ceil(8))
            .map_err(|_| PyMemoryError::new_err(format!("there is no memory for a copy of {bytes} bytes")))?;
        copy.resize(bytes.div_ceil(8), 0);
        let mut buffer = Self { array, access, copy: Some(copy) };
        if access != Access::Write {
            buffer.transfer(Direction::Gather);
        }
        Ok(buffer)
    }

    /// Moves the elements between the array and the copy, if there is one.
    fn transfer(&mut self, direction: Direction) {
        if let Some(copy) = &mut self.copy {
            // SAFETY: the copy has that many bytes.
            let packed = unsafe { slice::from_raw_parts_mut(copy.as_mut_ptr().cast(), self.array.bytes) };
            self.array.copy(packed, direction);
        }
    }
}

/// A buffer as elements of its array's scalar type. With no buffer it is empty.
pub struct Slice<T>(Option<Buffer>, PhantomData<T>);

impl<T: Element> Slice<T> {
    /// The only one of `buffers`, if there is any.
    pub fn one(mut buffers: Vec<Buffer>) -> Self {
        Self::new(buffers.pop())
    }

    pub fn list(buffers: Vec<Buffer>) -> Vec<Self> {
        buffers.into_iter().map(Some).map(Self::new).collect()
    }

    fn new(buffer: Option<Buffer>) -> Self {
        assert!(buffer.as_ref().is_none_or(|buffer| buffer.array.dtype.scalar.size() == size_of::<T>()));
        Self(buffer, PhantomData)
    }
}

/// What a call gives back.
pub trait Buffers {
    /// Moves what a call that has succeeded wrote to a copy into the arrays.
    fn write_back(self);
}

impl<T> Buffers for Slice<T> {
    fn write_back(self) {
        if let Some(mut buffer) = self.0.filter(|buffer| buffer.access != Access::Read) {
            buffer.transfer(Direction::Scatter);
        }
    }
}

/// An input and an output.
impl<I, O: Buffers> Buffers for (I, O) {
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
        let Some(Buffer { array, copy, .. }) = &self.0 else { return &[] };
        let start = copy.as_ref().map_or(array.start.cast_const().cast(), |copy| copy.as_ptr().cast());
        // SAFETY: the buffer keeps these bytes alive, they are aligned for a scalar as wide as `T`, and any bits are
        // an `Element`.
        unsafe { slice::from_raw_parts(start, array.bytes / size_of::<T>()) }
    }
}

impl<T: Element> AsMut<[T]> for Slice<T> {
    fn as_mut(&mut self) -> &mut [T] {
        let Some(Buffer { array, copy, .. }) = &mut self.0 else { return &mut [] };
        let start = copy.as_mut().map_or(array.start.cast(), |copy| copy.as_mut_ptr().cast());
        // SAFETY: as for `as_ref`, and `of_call` lets no other buffer of the call share an output's memory.
        unsafe { slice::from_raw_parts_mut(start, array.bytes / size_of::<T>()) }
    }
}
