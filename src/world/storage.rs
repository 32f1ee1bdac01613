//! The memory of a gradient bucket.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use rustix::process::{Resource, getrlimit};

use super::arguments::{self, Checked};
use crate::{
    Element,
    transport::shm::memory::{Region, RingFile},
};

/// A shorter bucket is piggybacked, which copies it anyway.
const WORTH_SHARING: usize = 16 << 10;

pub(super) enum Storage<T> {
    Private(Vec<T>),
    /// The other ranks reduce it where it lies.
    Shared(Region),
}

impl<T> Default for Storage<T> {
    fn default() -> Self {
        Self::Private(Vec::new())
    }
}

impl<T: Element> Storage<T> {
    /// `len` zeros: in `file` if there is one and it has room.
    pub fn new(len: usize, file: Option<&Arc<RingFile>>) -> Checked<Self> {
        // The kernel refuses an absurd length of private memory, but would fill shared memory until none is left.
        let mut probe = Vec::<T>::new();
        let bytes = probe.try_reserve_exact(len).map_or(0, |()| len * size_of::<T>());
        drop(probe);
        // Every rank maps all the others' buckets, which a limit on address space would count.
        let file = file.filter(|_| bytes > WORTH_SHARING && getrlimit(Resource::As).current.is_none());
        match file.and_then(|file| Region::new(file.clone(), bytes).ok()) {
            Some(region) => Ok(Self::Shared(region)),
            None => arguments::allocate(len).map(Self::Private),
        }
    }

    pub fn offset_in(&self, file: &Arc<RingFile>) -> Option<usize> {
        match self {
            Self::Private(_) => None,
            Self::Shared(region) => region.offset_in(file),
        }
    }
}

impl<T: Element> Deref for Storage<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Private(elements) => elements,
            Self::Shared(region) => bytemuck::cast_slice(region.bytes()),
        }
    }
}

impl<T: Element> DerefMut for Storage<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Private(elements) => elements,
            Self::Shared(region) => bytemuck::cast_slice_mut(region.bytes_mut()),
        }
    }
}
