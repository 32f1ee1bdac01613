//! The pairwise tree, cut into the largest subtrees that lie within hosts, and the folds that join them.
//!
//! Two hosts of three ranks have the subtrees `01`, `2`, `3` and `45`, which join as `(01 + (2 + 3)) + 45`.

use std::ops::Range;

use super::hosts::Hosts;

pub(crate) struct Subtrees {
    pub hosts: Hosts,
    /// The ranks of each subtree, in order.
    pub ranks: Vec<Range<usize>>,
    /// Each fold combines these subtrees' values pairwise, and replaces the first. The last gives the result.
    pub folds: Vec<Vec<usize>>,
    /// The most subtrees on a host, and the fewest and the most ranks.
    pub most_on_a_host: usize,
    pub fewest_ranks: usize,
    pub most_ranks: usize,
}

impl Subtrees {
    /// For two hosts or more.
    pub fn new(hosts: &Hosts) -> Self {
        let mut subtrees = Self {
            hosts: hosts.clone(),
            ranks: Vec::new(),
            folds: Vec::new(),
            most_on_a_host: 0,
            fewest_ranks: hosts.sizes().min().unwrap_or(1),
            most_ranks: hosts.sizes().max().unwrap_or(1),
        };
        let last = subtrees.cut(0..hosts.size());
        subtrees.folds.push(last);
        subtrees.most_on_a_host = (0..hosts.count()).map(|host| subtrees.on(host).len()).max().unwrap_or(1);
        subtrees
    }

    /// The numbers of the subtrees on `host`.
    pub fn on(&self, host: usize) -> Range<usize> {
        let (ranks, at) = (self.hosts.ranks(host), |rank| self.ranks.partition_point(|of| of.start < rank));
        at(ranks.start)..at(ranks.end)
    }

    /// Cuts up the node over `ranks`, and returns the values that one more fold would combine into it.
    fn cut(&mut self, ranks: Range<usize>) -> Vec<usize> {
        if self.hosts.of(ranks.start) == self.hosts.of(ranks.end - 1) {
            self.ranks.push(ranks);
            return vec![self.ranks.len() - 1];
        }
        let middle = ranks.start + ranks.len().next_power_of_two() / 2;
        let (mut left, mut right) = (self.cut(ranks.start..middle), self.cut(middle..ranks.end));
        // One fold serves both sides if it would split its sources between them.
        if !left.len().is_power_of_two() {
            left = self.fold(left);
        }
        if right.len() > left.len() {
            right = self.fold(right);
        }
        [left, right].concat()
    }

    fn fold(&mut self, values: Vec<usize>) -> Vec<usize> {
        let result = vec![values[0]];
        self.folds.push(values);
        result
    }
}
