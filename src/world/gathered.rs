//! The result of a gather whose parts differ in length.

/// One part from each rank, joined in rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gathered<T> {
    data: Vec<T>,
    counts: Vec<usize>,
    starts: Vec<usize>,
}

impl<T> Gathered<T> {
    pub(super) fn new(data: Vec<T>, counts: Vec<usize>) -> Self {
        let starts =
            counts.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count))).collect();
        Self { data, counts, starts }
    }

    /// What a started call has until it succeeds.
    pub(super) fn empty() -> Self {
        Self::new(Vec::new(), Vec::new())
    }

    /// The length of each rank's part.
    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// What `rank` gave.
    ///
    /// # Panics
    ///
    /// If `rank` is not in the world.
    pub fn part(&self, rank: usize) -> &[T] {
        &self.data[self.starts[rank]..][..self.counts[rank]]
    }

    /// All the parts.
    pub fn as_slice(&self) -> &[T] {
        &self.data
    }

    /// All the parts, to change.
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        &mut self.data
    }

    /// All the parts, without a copy.
    pub fn into_vec(self) -> Vec<T> {
        self.data
    }
}
