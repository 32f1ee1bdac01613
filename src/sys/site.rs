//! The place in a program's source from which a call was made.

#![allow(unsafe_code)]

use std::{
    panic::Location,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

pub(crate) type Site = Option<&'static Location<'static>>;

/// "src/main.rs:12".
pub(crate) fn describe_site(site: Site) -> Option<String> {
    site.map(|site| format!("{}:{}", site.file(), site.line()))
}

/// A [`Site`] that one store replaces, and that any thread can read.
#[derive(Default)]
pub(crate) struct AtomicSite(AtomicPtr<Location<'static>>);

impl AtomicSite {
    #[inline(always)]
    pub fn set(&self, site: Site) {
        self.0.store(site.map_or(std::ptr::null(), std::ptr::from_ref).cast_mut(), Relaxed);
    }

    pub fn get(&self) -> Site {
        // SAFETY: it is null or a `&'static Location`, and those are constants of the program.
        unsafe { self.0.load(Relaxed).as_ref() }
    }
}
