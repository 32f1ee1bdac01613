//! Mapped memory.

#![allow(unsafe_code)]

use std::{
    io,
    os::fd::AsFd,
    ptr::{self, NonNull},
};

use rustix::{
    io::Errno,
    mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap},
};

/// Page-aligned memory that is unmapped on drop.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and it hands out only a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a file from [`shared_file`](super::shared_file), which must be `len` bytes long.
    pub fn shared(file: impl AsFd, len: usize, writable: bool) -> io::Result<Self> {
        if rustix::fs::fstat(&file)?.st_size as u64 != len as u64 {
            return Err(io::Error::other("the peer's shared memory has the wrong size"));
        }
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks the address, so nothing in use is replaced.
        match unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) } {
            // As it is, this would pass for a socket that is not ready yet.
            Err(Errno::AGAIN) => Err(io::Error::other("too much memory is locked; see `ulimit -l`")),
            mapped => Self::at(mapped?, len),
        }
    }

    /// Zeroed memory of this process alone.
    #[cfg_attr(not(all(target_os = "linux", not(rankwise_portable))), expect(dead_code))]
    pub fn private(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing in use is replaced.
        Self::at(unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)? }, len)
    }

    fn at(start: *mut std::ffi::c_void, len: usize) -> io::Result<Self> {
        let start = NonNull::new(start.cast()).ok_or_else(|| io::Error::other("mapped at address zero"))?;
        Ok(Self { start, len })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and every view of it borrows `self`.
        let _ = unsafe { munmap(self.start().cast(), self.len) };
    }
}
