//! Nested groups of consecutive ranks.
//!
//! Every group but the top one is an aligned run whose width is a power of two, cut short at the end
//! of the world. Such a run is a whole subtree of the pairwise tree, so combining each group's parts
//! pairwise, level by level, gives exactly the promised order.

use std::ops::Range;

#[derive(Clone)]
pub(crate) struct Tree {
    size: usize,
    /// The width of a part at each level, from 1 up; then the size, for the top group.
    widths: Vec<usize>,
}

/// A rank's group at one level.
pub(super) struct Group {
    pub ranks: Range<usize>,
    /// The ranks in each of its parts. The last part may have fewer.
    pub width: usize,
}

impl Tree {
    /// Groups have up to `fan` parts, a power of two, and the top one up to `top`. Runs of `host` ranks,
    /// a power of two too, are joined before any wider group, up to `host_fan` parts at a time.
    pub fn new(size: usize, host: usize, host_fan: usize, fan: usize, top: usize) -> Self {
        let mut widths = vec![1];
        let mut width = 1;
        while width < host || size > width * top {
            width = if width < host { (width * host_fan).min(host) } else { width * fan };
            if width >= size {
                break;
            }
            widths.push(width);
        }
        widths.push(size);
        Self { size, widths }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn levels(&self) -> usize {
        self.widths.len() - 1
    }

    #[inline]
    pub(super) fn group(&self, level: usize, rank: usize) -> Group {
        let span = self.widths[level + 1];
        let start = if level + 1 == self.levels() { 0 } else { rank & !(span - 1) };
        Group { ranks: start..(start + span).min(self.size), width: self.widths[level] }
    }
}

impl Group {
    /// The first rank of each part.
    #[inline]
    pub fn leaders(&self) -> impl Iterator<Item = usize> + use<> {
        let (start, shift) = (self.ranks.start, self.width.trailing_zeros());
        (0..(self.ranks.len() + self.width - 1) >> shift).map(move |part| start + (part << shift))
    }

    /// The ranks of the full parts, and those of a last part that has fewer.
    pub fn full_and_remainder(&self) -> (Range<usize>, Range<usize>) {
        let boundary = self.ranks.end - self.ranks.len() % self.width;
        (self.ranks.start..boundary, boundary..self.ranks.end)
    }

    /// The part that `leader` leads.
    #[inline]
    pub fn part(&self, leader: usize) -> Range<usize> {
        leader..(leader + self.width).min(self.ranks.end)
    }
}
