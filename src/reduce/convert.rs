//! Conversion between `f16` and `f32`.

#![allow(unsafe_code)]

/// On any CPU.
pub(super) mod portable {
    use half::f16;
    use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

    #[inline(never)]
    pub fn widen<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
        let mut values = [0.0; LANES];
        stored.reinterpret_cast::<f16>().convert_to_f32_slice(&mut values);
        values
    }

    #[inline(never)]
    pub fn narrow<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
        let mut stored = [0; LANES];
        stored.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&values);
        stored
    }
}

/// In hardware, of one lane or of a multiple of eight.
#[cfg(target_arch = "x86_64")]
pub(super) mod f16c {
    use std::arch::x86_64::*;

    use crate::reduce::combine::each_lane;

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    pub fn widen<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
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
    pub fn narrow<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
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
