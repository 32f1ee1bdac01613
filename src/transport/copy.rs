//! Copying payloads.
//!
//! The C library turns to `rep movsb` from 2 KiB up. On AMD's Zen 3 that ran three times slower than a
//! vector loop when the destination lay a few bytes further into its page than the source, as a `Vec` does.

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
    #[cfg(target_arch = "x86_64")]
    if from.len() >= 2048 {
        return x86::copy(to, from, cache);
    }
    let _ = cache;
    to.copy_from_slice(from);
}

/// Whether the kernel, which always uses `rep movsb`, would hit that case. Two buffers of whole pages do
/// when `malloc` has put one after the other.
#[inline]
pub(crate) fn kernel_is_slow(to: &[u8], from: &[u8]) -> bool {
    (1..32).contains(&(to.as_ptr().addr().wrapping_sub(from.as_ptr().addr()) % 4096))
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::{asm, x86_64::*};

    use super::Cache;
    use crate::reduce::walk::{CACHE_LINE, PARTS, part_len};

    pub fn copy(to: &mut [u8], from: &[u8], cache: Cache) {
        // Only AMD's CPUs have SSE4a.
        if !is_x86_feature_detected!("avx") || cache == Cache::Keep && !is_x86_feature_detected!("sse4a") {
            return to.copy_from_slice(from);
        }
        // SAFETY: the CPU has AVX.
        unsafe {
            match cache {
                Cache::Keep => by_lines::<false>(to, from),
                Cache::Bypass => by_lines::<true>(to, from),
            }
        }
    }

    /// Streaming stores go in one sweep, since the CPU combines few of them at once.
    #[target_feature(enable = "avx")]
    fn by_lines<const BYPASS: bool>(to: &mut [u8], from: &[u8]) {
        assert_eq!(to.len(), from.len());
        let start = to.as_ptr().align_offset(CACHE_LINE).min(to.len());
        let rest = to.len() - start;
        let (parts, part) = if BYPASS { (1, rest - rest % CACHE_LINE) } else { (PARTS, part_len(rest)) };
        let end = start + parts * part;
        to[..start].copy_from_slice(&from[..start]);
        for line in (start..start + part).step_by(CACHE_LINE) {
            for at in (0..parts).map(|index| line + index * part) {
                // SAFETY: the line ends by `end` in both buffers, and is aligned in `to`. The empty `asm` only
                // stops the compiler from turning the loop back into `memcpy`.
                unsafe {
                    let (to, from) =
                        (to.as_mut_ptr().add(at).cast::<__m256i>(), from.as_ptr().add(at).cast::<__m256i>());
                    let (mut low, mut high) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                    asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(pure, nomem, nostack, preserves_flags));
                    if BYPASS {
                        _mm256_stream_si256(to, low);
                        _mm256_stream_si256(to.add(1), high);
                    } else {
                        _mm256_store_si256(to, low);
                        _mm256_store_si256(to.add(1), high);
                    }
                }
            }
        }
        if BYPASS {
            // SAFETY: every x86-64 CPU has SSE.
            #[allow(unused_unsafe, reason = "Rust 1.89 declares it unsafe")]
            unsafe {
                _mm_sfence();
            }
        }
        to[end..].copy_from_slice(&from[end..]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_is_copied_exactly() {
        let from = Vec::from_iter((0..9000u32).map(|at| (at % 251) as u8));
        for (offset, cache) in (0..64).flat_map(|offset| [(offset, Cache::Keep), (offset, Cache::Bypass)]) {
            let (from, mut to) = (&from[offset % 5..][..2048 + 99 * offset], vec![255; 9000]);
            copy(&mut to[offset..][..from.len()], from, cache);
            assert_eq!(to, [&vec![255; offset], from, &vec![255; 9000 - offset - from.len()]].concat());
        }
    }
}
