//! How values lie in memory, and their conversion to and from the type they are combined in.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::combine::each_lane;
use super::isa::Isa;

/// A way of storing values, `LANES` at a time.
pub(super) trait Format {
    /// What is in memory. Every bit pattern is valid.
    type Stored: bytemuck::Pod;
    /// What is combined.
    type Value: Copy;

    /// # Safety
    ///
    /// The CPU must support `I`.
    unsafe fn widen<I: Isa, const LANES: usize>(stored: [Self::Stored; LANES]) -> [Self::Value; LANES];

    /// # Safety
    ///
    /// The CPU must support `I`.
    unsafe fn narrow<I: Isa, const LANES: usize>(values: [Self::Value; LANES]) -> [Self::Stored; LANES];
}

/// Combined as stored.
pub(super) struct Plain<T>(PhantomData<T>);

impl<T: bytemuck::Pod> Format for Plain<T> {
    type Stored = T;
    type Value = T;

    #[inline(always)]
    unsafe fn widen<I: Isa, const LANES: usize>(stored: [T; LANES]) -> [T; LANES] {
        stored
    }

    #[inline(always)]
    unsafe fn narrow<I: Isa, const LANES: usize>(values: [T; LANES]) -> [T; LANES] {
        values
    }
}

/// IEEE half precision.
pub(super) struct F16;

impl Format for F16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    unsafe fn widen<I: Isa, const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
        // SAFETY: the caller vouches for the CPU.
        unsafe { I::widen_f16(stored) }
    }

    #[inline(always)]
    unsafe fn narrow<I: Isa, const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
        // SAFETY: the caller vouches for the CPU.
        unsafe { I::narrow_f16(values) }
    }
}

/// The upper half of an `f32`.
pub(super) struct Bf16;

/// Rounds the upper half of `value` to nearest even; the lower half of the result means nothing.
///
/// A NaN needs no case of its own. It came from a `bf16` or from the CPU, so its lower half is zero
/// and nothing carries.
#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
}

impl Format for Bf16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    unsafe fn widen<I: Isa, const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
        let mut values = [0.0; LANES];
        each_lane!(lane < LANES => values[lane] = f32::from_bits((stored[lane] as u32) << 16));
        values
    }

    #[inline(always)]
    unsafe fn narrow<I: Isa, const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
        let mut stored = [0; LANES];
        each_lane!(lane < LANES => stored[lane] = (round_to_bf16(values[lane]) >> 16) as u16);
        stored
    }
}

/// [`Bf16`] for kernels that both read and write it, where the order of the lanes is free.
///
/// Elements are taken two to a 32-bit word, so that a shift and a mask replace every shuffle. The
/// words' lower halves fill the first lanes and their upper halves the rest.
pub(super) struct Bf16Pairs;

impl Format for Bf16Pairs {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    unsafe fn widen<I: Isa, const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
        if LANES % 2 == 1 {
            // SAFETY: the caller vouches for the CPU.
            return unsafe { Bf16::widen::<I, LANES>(stored) };
        }
        let words = stored.as_ptr().cast::<u32>();
        let mut values = [0.0; LANES];
        each_lane!(pair < LANES / 2 => {
            // SAFETY: `stored` holds `LANES / 2` words.
            let word = unsafe { words.add(pair).read_unaligned() };
            values[pair] = f32::from_bits(word << 16);
            values[LANES / 2 + pair] = f32::from_bits(word & 0xffff_0000);
        });
        values
    }

    #[inline(always)]
    unsafe fn narrow<I: Isa, const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
        if LANES % 2 == 1 {
            // SAFETY: the caller vouches for the CPU.
            return unsafe { Bf16::narrow::<I, LANES>(values) };
        }
        let mut stored = [0; LANES];
        let words = stored.as_mut_ptr().cast::<u32>();
        each_lane!(pair < LANES / 2 => {
            let lower = round_to_bf16(values[pair]) >> 16;
            let upper = round_to_bf16(values[LANES / 2 + pair]) & 0xffff_0000;
            // SAFETY: `stored` holds `LANES / 2` words.
            unsafe { words.add(pair).write_unaligned(upper | lower) };
        });
        stored
    }
}
