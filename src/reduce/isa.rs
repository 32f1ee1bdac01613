//! Instruction sets: the same kernels compiled once for each.

#![allow(unsafe_code)]

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::combine::Combine;
#[cfg(target_arch = "x86_64")]
use super::combine::each_lane;
use super::format::Format;
use super::kernel::{self, Node};

/// An instruction set. Its functions may be called only on a CPU that supports it.
pub(super) trait Isa {
    /// A [`Kernel`](kernel::Kernel).
    unsafe fn run<In, Out, C, const LANES: usize>(node: &Node, bytes: usize)
    where
        In: Format,
        Out: Format<Value = In::Value>,
        C: Combine<In::Value>;

    unsafe fn widen_f16<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES];

    /// Rounds to nearest even.
    unsafe fn narrow_f16<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES];

    /// Returns `values` by way of vector registers, at no cost.
    ///
    /// Left to itself, the compiler reorders lanes between operations and pays for it in shuffles:
    /// a sum of four `bf16` buffers took twice as long.
    #[inline(always)]
    unsafe fn keep_order<T: Copy, const LANES: usize>(values: [T; LANES]) -> [T; LANES] {
        values
    }
}

macro_rules! isa {
    ($(#[doc = $doc:literal])* $name:ident, $widen:path, $narrow:path $(, $vector:ident in $class:ident, $features:literal)?) => {
        $(#[doc = $doc])*
        pub(super) struct $name;

        impl Isa for $name {
            $(#[target_feature(enable = $features)])?
            unsafe fn run<In, Out, C, const LANES: usize>(node: &Node, bytes: usize)
            where
                In: Format,
                Out: Format<Value = In::Value>,
                C: Combine<In::Value>,
            {
                // SAFETY: the conditions are the caller's.
                unsafe { kernel::run::<Self, In, Out, C, LANES>(node, bytes) }
            }

            #[inline]
            $(#[target_feature(enable = $features)])?
            unsafe fn widen_f16<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
                $widen(stored)
            }

            #[inline]
            $(#[target_feature(enable = $features)])?
            unsafe fn narrow_f16<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
                $narrow(values)
            }

            $(
                #[inline]
                #[target_feature(enable = $features)]
                unsafe fn keep_order<T: Copy, const LANES: usize>(mut values: [T; LANES]) -> [T; LANES] {
                    use std::arch::{asm, x86_64::$vector};
                    let vectors = values.as_mut_ptr().cast::<$vector>();
                    // SAFETY: only whole vectors within `values` are read, and written back unchanged.
                    unsafe {
                        each_lane!(index < const { size_of::<[T; LANES]>() / size_of::<$vector>() } => {
                            let mut vector = vectors.add(index).read_unaligned();
                            asm!("/* {} */", inout($class) vector, options(pure, nomem, nostack, preserves_flags));
                            vectors.add(index).write_unaligned(vector);
                        });
                    }
                    values
                }
            )?
        }
    };
}

isa!(
    /// What every CPU of the target has: SSE2 on x86-64, NEON on AArch64.
    Baseline, widen_f16, narrow_f16
);
#[cfg(target_arch = "x86_64")]
isa!(Avx2, f16c::widen, f16c::narrow, __m256 in ymm_reg, "avx2,f16c");
#[cfg(target_arch = "x86_64")]
isa!(Avx512, f16c::widen, f16c::narrow, __m512 in zmm_reg, "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl");

#[cfg(target_arch = "x86_64")]
impl Avx2 {
    pub(super) fn is_supported() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }
}

#[cfg(target_arch = "x86_64")]
impl Avx512 {
    pub(super) fn is_supported() -> bool {
        Avx2::is_supported()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }
}

#[inline(never)]
fn widen_f16<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
    let mut values = [0.0; LANES];
    stored.reinterpret_cast::<f16>().convert_to_f32_slice(&mut values);
    values
}

#[inline(never)]
fn narrow_f16<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
    let mut stored = [0; LANES];
    stored.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&values);
    stored
}

/// Half-precision conversion in hardware, of one lane or of a multiple of eight.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    use super::each_lane;

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn widen<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
        const { assert!(LANES == 1 || LANES.is_multiple_of(8)) };
        if LANES == 1 {
            return [_mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(stored[0].into()))); LANES];
        }
        let mut values = [0.0; LANES];
        // SAFETY: both arrays hold `LANES / 8` groups of eight.
        unsafe {
            each_lane!(group < LANES / 8 => {
                let halves = _mm_loadu_si128(stored.as_ptr().add(8 * group).cast());
                _mm256_storeu_ps(values.as_mut_ptr().add(8 * group), _mm256_cvtph_ps(halves));
            });
        }
        values
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn narrow<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
        const { assert!(LANES == 1 || LANES.is_multiple_of(8)) };
        if LANES == 1 {
            return [_mm_cvtsi128_si32(_mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm_set_ss(values[0])))
                as u16; LANES];
        }
        let mut stored = [0; LANES];
        // SAFETY: both arrays hold `LANES / 8` groups of eight.
        unsafe {
            each_lane!(group < LANES / 8 => {
                let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(values.as_ptr().add(8 * group)));
                _mm_storeu_si128(stored.as_mut_ptr().add(8 * group).cast(), halves);
            });
        }
        stored
    }
}
