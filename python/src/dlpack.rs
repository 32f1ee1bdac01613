//! An array that PyTorch or NumPy lends through a DLPack capsule.

#![allow(unsafe_code)]

use std::{ops::Range, ptr::copy_nonoverlapping, slice};

use pyo3::{exceptions::PyValueError, ffi, prelude::*};

use crate::element::Dtype;

const CPU: i32 = 1;

/// `DLTensor`, with which the contents of a capsule named "dltensor" begin.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

pub struct Array {
    /// Keeps the memory alive. If a thread without the GIL drops it, PyO3 releases it later.
    _capsule: Py<PyAny>,
    pub dtype: Dtype,
    pub start: *mut u8,
    /// The bytes of all elements.
    pub bytes: usize,
    /// How many bytes follow each other with no gap.
    run: usize,
    /// The length and the stride, in bytes, of each dimension beyond a run, innermost first.
    dimensions: Vec<(usize, isize)>,
}

// SAFETY: the capsule keeps the memory valid for every thread. As with any backend, the program must leave an array
// alone while a call uses it.
unsafe impl Send for Array {}
// SAFETY: as above, and only `copy` with `Direction::Scatter` writes.
unsafe impl Sync for Array {}

#[derive(Clone, Copy)]
pub enum Direction {
    Gather,
    Scatter,
}

impl Array {
    pub fn new(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        // SAFETY: this takes any object, and fails unless it is a capsule of this name, which DLPack defines.
        let tensor = unsafe {
            ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dltensor".as_ptr()).cast::<Tensor>().as_ref()
        };
        let tensor = tensor.ok_or_else(|| PyErr::fetch(capsule.py()))?;
        if tensor.device_type != CPU {
            return Err(PyValueError::new_err("rankwise takes only arrays in the CPU's memory"));
        }
        let dtype = Dtype::from_dlpack(tensor.code, tensor.bits, tensor.lanes)?;
        let read = |list: *const i64| match list.is_null() {
            true => &[][..],
            // SAFETY: a shape, and strides if there are any, have `ndim` entries.
            false => unsafe { slice::from_raw_parts(list, tensor.ndim as usize) },
        };
        let (shape, strides) = (read(tensor.shape), read(tensor.strides));
        let bytes = shape.iter().try_fold(dtype.size, |bytes, &len| bytes.checked_mul(len as usize));
        let bytes = bytes.ok_or_else(|| PyValueError::new_err("the array is too large"))?;
        if tensor.data.is_null() && bytes > 0 {
            return Err(PyValueError::new_err("the array has no memory behind it"));
        }

        let (mut run, mut dimensions) = (bytes, Vec::new());
        if bytes > 0 && !strides.is_empty() {
            run = dtype.size;
            for (&len, &stride) in shape.iter().zip(strides).rev().filter(|(len, _)| **len > 1) {
                let (len, stride) = (len as usize, stride as isize * dtype.size as isize);
                if dimensions.is_empty() && stride == run as isize {
                    run *= len;
                } else {
                    dimensions.push((len, stride));
                }
            }
        }
        let start = tensor.data.wrapping_add(tensor.byte_offset as usize);
        Ok(Self { _capsule: capsule.clone().unbind(), dtype, start, bytes, run, dimensions })
    }

    /// Whether there are elements, and they are contiguous and aligned.
    pub fn is_slice(&self) -> bool {
        self.bytes > 0
            && self.dimensions.is_empty()
            && self.start.addr().is_multiple_of(self.dtype.scalar.size())
    }

    /// From the lowest address of any element to the end of the highest.
    pub fn addresses(&self) -> Range<usize> {
        let first_run = self.start.addr()..self.start.addr() + self.run;
        self.dimensions.iter().fold(first_run, |Range { start, end }, &(len, stride)| {
            let reach = (len - 1) as isize * stride;
            start.saturating_add_signed(reach.min(0))..end.saturating_add_signed(reach.max(0))
        })
    }

    /// Copies the elements to or from `packed`, where they lie in row-major order.
    pub fn copy(&self, packed: &mut [u8], direction: Direction) {
        assert_eq!(packed.len(), self.bytes);
        if self.bytes > 0 {
            self.copy_block(self.start, &self.dimensions, packed, direction);
        }
    }

    fn copy_block(
        &self,
        at: *mut u8,
        dimensions: &[(usize, isize)],
        packed: &mut [u8],
        direction: Direction,
    ) {
        let copy_runs = |packed: &mut [u8], run: usize, stride: isize| {
            for (index, packed) in packed.chunks_exact_mut(run).enumerate() {
                let (ours, packed) = (at.wrapping_offset(index as isize * stride), packed.as_mut_ptr());
                let (from, to) = match direction {
                    Direction::Gather => (ours, packed),
                    Direction::Scatter => (packed, ours),
                };
                // SAFETY: by the array's shape and strides, `ours` starts a run. `packed` is other memory.
                unsafe { copy_nonoverlapping(from, to, run) };
            }
        };
        match (dimensions, self.run) {
            ([], run) => copy_runs(packed, run, 0),
            // With a constant length the copy is one instruction.
            (&[(_, stride)], 2) => copy_runs(packed, 2, stride),
            (&[(_, stride)], 4) => copy_runs(packed, 4, stride),
            (&[(_, stride)], 8) => copy_runs(packed, 8, stride),
            (&[(_, stride)], run) => copy_runs(packed, run, stride),
            (&[ref inner @ .., (len, stride)], _) => {
                for (index, packed) in packed.chunks_exact_mut(packed.len() / len).enumerate() {
                    self.copy_block(at.wrapping_offset(index as isize * stride), inner, packed, direction);
                }
            }
        }
    }
}
