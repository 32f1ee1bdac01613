//! How values lie in memory, and their conversion to and from the type they are combined in.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::combine::each_lane;
use super::isa::Isa;

/// A way of storing values.
///
/// Both functions need a CPU that supports `I`, and room for `LANES` values at the pointer, which
/// need not be aligned.
pub(super) trait Format {
    /// What is in memory. Every bit pattern is valid.
    type Stored: bytemuck::Pod;
    /// What is combined.
    type Value: Copy;

    unsafe fn load<I: Isa, const LANES: usize>(from: *const Self::Stored) -> [Self::Value; LANES];

    unsafe fn store<I: Isa, const LANES: usize>(to: *mut Self::Stored, values: [Self::Value; LANES]);
}

/// Combined as stored.
pub(super) struct Plain<T>(PhantomData<T>);

impl<T: bytemuck::Pod> Format for Plain<T> {
    type Stored = T;
    type Value = T;

    #[inline(always)]
    unsafe fn load<I: Isa, const LANES: usize>(from: *const T) -> [T; LANES] {
        // SAFETY: the caller guarantees the length.
        unsafe { from.cast::<[T; LANES]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const LANES: usize>(to: *mut T, values: [T; LANES]) {
        // SAFETY: the caller guarantees the length.
        unsafe { to.cast::<[T; LANES]>().write_unaligned(values) }
    }
}

/// IEEE half precision.
pub(super) struct F16;

impl Format for F16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    unsafe fn load<I: Isa, const LANES: usize>(from: *const u16) -> [f32; LANES] {
        // SAFETY: the caller guarantees the length and the CPU's support.
        unsafe { I::pin_lanes(I::widen_f16(Plain::load::<I, LANES>(from))) }
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const LANES: usize>(to: *mut u16, values: [f32; LANES]) {
        // SAFETY: the caller guarantees the length and the CPU's support.
        unsafe { Plain::store::<I, LANES>(to, I::narrow_f16(values)) }
    }
}

/// The upper half of an `f32`.
///
/// In rounding, a NaN needs no case of its own. It came from a `bf16` or from the CPU, so its lower
/// half is zero and nothing carries.
pub(super) struct Bf16;

impl Format for Bf16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    unsafe fn load<I: Isa, const LANES: usize>(from: *const u16) -> [f32; LANES] {
        let mut values = [0.0; LANES];
        // SAFETY: the caller guarantees the length and the CPU's support.
        unsafe {
            each_lane!(lane < LANES => values[lane] = f32::from_bits((from.add(lane).read_unaligned() as u32) << 16));
            I::pin_lanes(values)
        }
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const LANES: usize>(to: *mut u16, values: [f32; LANES]) {
        each_lane!(lane < LANES => {
            let bits = values[lane].to_bits();
            let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16;
            // SAFETY: the caller guarantees the length.
            unsafe { to.add(lane).write_unaligned(rounded as u16) };
        });
    }
}

/// [`Bf16`] for a kernel that both reads and writes it, and so is free to order the lanes.
///
/// Elements are taken two to a 32-bit word, so that a shift and a mask replace every shuffle: the
/// words' lower halves fill the first lanes and their upper halves the rest.
pub(super) struct PairedBf16;

const UPPER: u32 = 0xffff_0000;

impl Format for PairedBf16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    unsafe fn load<I: Isa, const LANES: usize>(from: *const u16) -> [f32; LANES] {
        if const { LANES % 2 == 1 } {
            // SAFETY: the caller meets the same conditions.
            return unsafe { Bf16::load::<I, LANES>(from) };
        }
        let mut values = [0.0; LANES];
        each_lane!(pair < LANES / 2 => {
            // SAFETY: the caller guarantees `LANES / 2` words.
            let word = unsafe { from.cast::<u32>().add(pair).read_unaligned() };
            values[pair] = f32::from_bits(word << 16);
            values[LANES / 2 + pair] = f32::from_bits(word & UPPER);
        });
        values
    }

    /// Rounds in 16-bit lanes, of which a vector holds twice as many.
    #[inline(always)]
    unsafe fn store<I: Isa, const LANES: usize>(to: *mut u16, values: [f32; LANES]) {
        if const { LANES % 2 == 1 } {
            // SAFETY: the caller meets the same conditions.
            return unsafe { Bf16::store::<I, LANES>(to, values) };
        }
        let (mut kept, mut dropped) = ([0u16; LANES], [0u16; LANES]);
        // SAFETY: each array holds `LANES / 2` words; the caller guarantees the length and the CPU's support.
        unsafe {
            each_lane!(pair < LANES / 2 => {
                let (lower, upper) = (values[pair].to_bits(), values[LANES / 2 + pair].to_bits());
                (&raw mut kept).cast::<u32>().add(pair).write_unaligned(upper & UPPER | lower >> 16);
                (&raw mut dropped).cast::<u32>().add(pair).write_unaligned(upper << 16 | lower & !UPPER);
            });
            let (mut kept, dropped) = (I::pin_lanes(kept), I::pin_lanes(dropped));
            each_lane!(lane < LANES => {
                // An odd value goes up from half-way, and an even one from just beyond.
                let carry = dropped[lane].saturating_sub(!kept[lane] & 1) >> 15;
                kept[lane] = kept[lane].wrapping_add(carry);
            });
            Plain::store::<I, LANES>(to, kept);
        }
    }
}
