//! Copying payloads.
//!
//! The C library turns to `rep movsb` from 2 KiB up. On AMD's Zen 3 that ran three times slower
//! than a vector loop when source and destination were aligned differently, as a `Vec` and a ring are.

#![allow(unsafe_code)]

/// Whether a destination is worth keeping in the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cache {
    Keep,
    /// The whole buffer would not fit, so reading each line in before overwriting it is wasted.
    Bypass,
}

#[inline]
pub(crate) fn copy(to: &mut [u8], from: &[u8], cache: Cache) {
    // Only AMD's CPUs have SSE4a.
    #[cfg(target_arch = "x86_64")]
    if from.len() >= 2048
        && is_x86_feature_detected!("avx")
        && (cache == Cache::Bypass || is_x86_feature_detected!("sse4a"))
    {
        // SAFETY: the CPU has AVX.
        return unsafe { by_lines(to, from, cache) };
    }
    let _ = cache;
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn by_lines(to: &mut [u8], from: &[u8], cache: Cache) {
    use std::arch::{asm, x86_64::*};

    assert_eq!(to.len(), from.len());
    let start = to.as_ptr().align_offset(64).min(to.len());
    let end = start + (to.len() - start) / 64 * 64;
    to[..start].copy_from_slice(&from[..start]);
    for (to, from) in to[start..end].chunks_exact_mut(64).zip(from[start..end].chunks_exact(64)) {
        let (to, from) = (to.as_mut_ptr().cast::<__m256i>(), from.as_ptr().cast::<__m256i>());
        // SAFETY: both chunks hold two vectors, and `to` is aligned. The empty `asm` only stops the
        // compiler from turning the loop back into `memcpy`.
        unsafe {
            let (mut low, mut high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
            asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(pure, nomem, nostack, preserves_flags));
            if cache == Cache::Bypass {
                _mm256_stream_si256(to, low);
                _mm256_stream_si256(to.add(1), high);
            } else {
                _mm256_store_si256(to, low);
                _mm256_store_si256(to.add(1), high);
            }
        }
    }
    if cache == Cache::Bypass {
        _mm_sfence();
    }
    to[end..].copy_from_slice(&from[end..]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_is_copied_exactly() {
        let from = Vec::from_iter((0..2300u32).map(|at| (at % 251) as u8));
        for (offset, cache) in (0..64).flat_map(|offset| [(offset, Cache::Keep), (offset, Cache::Bypass)]) {
            let (from, mut to) = (&from[offset % 5..][..2048 + 3 * offset], vec![255; 2400]);
            copy(&mut to[offset..][..from.len()], from, cache);
            assert_eq!(to, [&vec![255; offset], from, &vec![255; 2400 - offset - from.len()]].concat());
        }
    }
}
