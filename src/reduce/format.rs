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
        // SAFETY: the caller vouches for the room.
        unsafe { from.cast::<[T; LANES]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const LANES: usize>(to: *mut T, values: [T; LANES]) {
        // SAFETY: the caller vouches for the room.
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
        // SAFETY: the caller vouches for the room and the CPU.
        unsafe { I::widen_f16(Plain::load::<I, LANES>(from)) }
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const LANES: usize>(to: *mut u16, values: [f32; LANES]) {
        // SAFETY: the caller vouches for the room and the CPU.
        unsafe { Plain::store::<I, LANES>(to, I::narrow_f16(values)) }
    }
}

/// The upper half of an `f32`.
///
/// A kernel that both reads and writes this format is free to order the lanes, and sets `PAIRED`.
/// Elements are then taken two to a 32-bit word, so that a shift and a mask replace every shuffle:
/// the words' lower halves fill the first lanes and their upper halves the rest.
pub(super) struct Bf16<const PAIRED: bool>;

/// Rounds the upper half of `value` to nearest even; the lower half of the result means nothing.
///
/// A NaN needs no case of its own. It came from a `bf16` or from the CPU, so its lower half is zero
/// and nothing carries.
#[inline(always)]
fn round_to_bf16(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
}

impl<const PAIRED: bool> Format for Bf16<PAIRED> {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    unsafe fn load<I: Isa, const LANES: usize>(from: *const u16) -> [f32; LANES] {
        let mut values = [0.0; LANES];
        if const { PAIRED && LANES.is_multiple_of(2) } {
            each_lane!(pair < LANES / 2 => {
                // SAFETY: the caller vouches for `LANES / 2` words.
                let word = unsafe { from.cast::<u32>().add(pair).read_unaligned() };
                values[pair] = f32::from_bits(word << 16);
                values[LANES / 2 + pair] = f32::from_bits(word & 0xffff_0000);
            });
        } else {
            each_lane!(lane < LANES => {
                // SAFETY: the caller vouches for the room.
                let stored = unsafe { from.add(lane).read_unaligned() };
                values[lane] = f32::from_bits((stored as u32) << 16);
            });
        }
        values
    }

    #[inline(always)]
    unsafe fn store<I: Isa, const LANES: usize>(to: *mut u16, values: [f32; LANES]) {
        if const { PAIRED && LANES.is_multiple_of(2) } {
            each_lane!(pair < LANES / 2 => {
                let lower = round_to_bf16(values[pair]) >> 16;
                let upper = round_to_bf16(values[LANES / 2 + pair]) & 0xffff_0000;
                // SAFETY: the caller vouches for `LANES / 2` words.
                unsafe { to.cast::<u32>().add(pair).write_unaligned(upper | lower) };
            });
        } else {
            each_lane!(lane < LANES => {
                // SAFETY: the caller vouches for the room.
                unsafe { to.add(lane).write_unaligned((round_to_bf16(values[lane]) >> 16) as u16) };
            });
        }
    }
}
