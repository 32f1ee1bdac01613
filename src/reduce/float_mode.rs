//! The thread's floating-point mode.
//!
//! Numerical libraries switch on flush-to-zero, and some programs change the rounding. Either would
//! change a reduction's bits on that rank alone, so kernels run in the default mode.

#![allow(unsafe_code)]

/// Whether this thread is in the default mode.
#[inline]
pub(super) fn is_default() -> bool {
    let found = register::read();
    found == register::with_defaults(found)
}

/// Keeps this thread in the default mode until dropped.
///
/// The compiler does not order arithmetic against a change of mode. It does order memory accesses,
/// which is enough for work that reads its operands from memory and writes its results there.
pub(super) struct DefaultMode {
    /// The register's earlier contents, if they had to change.
    saved: Option<register::Bits>,
}

impl DefaultMode {
    #[inline]
    pub(super) fn enter() -> Self {
        let found = register::read();
        let wanted = register::with_defaults(found);
        if found == wanted {
            return Self { saved: None };
        }
        // SAFETY: the default mode is the one that Rust code expects.
        unsafe { register::write(wanted) };
        Self { saved: Some(found) }
    }
}

impl Drop for DefaultMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(saved) = self.saved {
            // SAFETY: this is the mode in which the caller was running.
            unsafe { register::write(saved) };
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
pub(super) mod register {
    use std::arch::asm;
    use std::mem::MaybeUninit;

    pub type Bits = u32;

    /// Keeps the record of past exceptions; masks them all, rounds to nearest and flushes nothing.
    #[inline]
    pub fn with_defaults(bits: Bits) -> Bits {
        bits & 0x3f | 0x1f80
    }

    #[inline]
    pub fn read() -> Bits {
        let mut bits = MaybeUninit::uninit();
        // SAFETY: the instruction fills the four bytes of `bits`.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) bits.as_mut_ptr(), options(nostack, preserves_flags));
            bits.assume_init()
        }
    }

    /// # Safety
    ///
    /// No reserved bit may be set, and the code that follows must be fit to run in this mode.
    #[inline]
    pub unsafe fn write(bits: Bits) {
        // SAFETY: loads four bytes from `bits`; the caller guarantees that they are valid.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
pub(super) mod register {
    use std::arch::asm;

    pub type Bits = u64;

    /// Every field's default is zero.
    #[inline]
    pub fn with_defaults(_: Bits) -> Bits {
        0
    }

    #[inline]
    pub fn read() -> Bits {
        let bits;
        // SAFETY: reads a register that is open to user code.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    /// # Safety
    ///
    /// No reserved bit may be set, and the code that follows must be fit to run in this mode.
    #[inline]
    pub unsafe fn write(bits: Bits) {
        // SAFETY: writes a register that is open to user code; the caller guarantees a valid value.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// On other CPUs the mode is left as it is found.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(super) mod register {
    pub type Bits = u8;

    pub fn with_defaults(bits: Bits) -> Bits {
        bits
    }

    pub fn read() -> Bits {
        0
    }

    pub unsafe fn write(_: Bits) {}
}
