//! Which ranks lie together on a host.

use std::{ops::Range, sync::Arc};

/// The runs of consecutive ranks that share memory. A host whose ranks are not consecutive counts as several.
#[derive(Clone)]
pub(crate) struct Hosts {
    /// Where each run starts, and then where the last one ends.
    starts: Arc<[usize]>,
}

impl Hosts {
    /// Ranks with equal `ids` share memory; a rank with none shares with nobody.
    pub fn new(ids: &[Option<u64>]) -> Self {
        let is_start = |&rank: &usize| rank == 0 || ids[rank].is_none() || ids[rank] != ids[rank - 1];
        Self { starts: (0..ids.len()).filter(is_start).chain([ids.len()]).collect() }
    }

    /// Each rank as a host of its own.
    pub fn singles(size: usize) -> Self {
        Self { starts: (0..=size).collect() }
    }

    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    /// The number of ranks on all hosts.
    pub fn size(&self) -> usize {
        self.starts[self.count()]
    }

    pub fn any_has_several(&self) -> bool {
        self.count() < self.size()
    }

    pub fn of(&self, rank: usize) -> usize {
        self.starts.partition_point(|&start| start <= rank) - 1
    }

    pub fn ranks(&self, host: usize) -> Range<usize> {
        self.starts[host]..self.starts[host + 1]
    }

    /// The number of ranks on each host.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.starts.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// The rank that uses the network for `host` in that turn. Its ranks take turns, which spreads the work.
    pub fn proxy(&self, host: usize, turn: usize) -> usize {
        let ranks = self.ranks(host);
        ranks.start + turn % ranks.len()
    }
}
