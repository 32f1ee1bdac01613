//! The phases in which a segment spreads over the ranks of a [`Tree`], until each holds a share of it.
//!
//! At each level, the ranks that hold the same share in each part of a group divide it among themselves.
//! A last part with fewer ranks than the others, the *remainder*, takes no share: it sends its elements to the ranks
//! that do. A few ranks could not do that for thousands without a link to each. So they send to a run of
//! about as few, which relay the elements, uncombined, over the links that each level uses anyway.

use std::ops::Range;

use super::tree::Tree;

#[derive(Clone)]
pub(crate) struct Route {
    pub tree: Tree,
    pub phases: Vec<Phase>,
}

/// What one segment does in one step.
#[derive(Clone)]
pub(crate) struct Phase {
    /// The level whose groups divide their shares.
    pub level: Option<usize>,
    pub transfer: Option<Transfer>,
}

/// The elements of a remainder, on their way to the ranks that combine them.
#[derive(Clone)]
pub(crate) struct Transfer {
    pub remainder: Range<usize>,
    pub from: Holders,
    pub to: Holders,
    /// Only ranks that are a multiple of this apart have elements in common.
    stride: usize,
}

/// Ranks whose shares after that many levels make up a segment.
#[derive(Clone)]
pub(crate) struct Holders {
    pub ranks: Range<usize>,
    pub levels: usize,
}

impl Route {
    /// A remainder's elements are relayed if its group's full parts have over `relay_ratio` times its ranks.
    pub fn new(tree: Tree, relay_ratio: usize) -> Self {
        let groups = Vec::from_iter((0..tree.levels()).map(|level| tree.group(level, tree.size() - 1)));
        let mut phases: Vec<Phase> = Vec::new();
        for (level, group) in groups.iter().enumerate() {
            let (full, remainder) = group.full_and_remainder();
            let holders = |ranks: &Range<usize>, levels| Holders { ranks: ranks.clone(), levels };
            let transfer =
                |from, to, stride| Some(Transfer { remainder: remainder.clone(), from, to, stride });
            let mut phase = Phase { level: Some(level), transfer: None };
            if full.is_empty() || remainder.is_empty() {
                // There is no remainder, or no full part to send it to yet.
            } else if full.len().div_ceil(remainder.len()) <= relay_ratio {
                phase.transfer = transfer(holders(&remainder, level), holders(&full, level + 1), 1);
            } else {
                // From this level up, the remainder is alone in its group.
                let first = (1..level).find(|&below| groups[below].width >= remainder.len()).unwrap_or(level);
                let run = |levels: usize| match levels > level {
                    true => holders(&full, levels),
                    false => holders(&(full.start..full.start + groups[levels].width), levels),
                };
                let mut relay = |before: usize, transfer| {
                    let at = phases.iter().position(|phase| phase.level == Some(before));
                    phases.insert(at.unwrap_or(phases.len()), Phase { level: None, transfer });
                };
                relay(first, transfer(holders(&remainder, first), run(first), 1));
                (first..=level).for_each(|at| relay(at, transfer(run(at), run(at + 1), groups[at].width)));
            }
            phases.push(phase);
        }
        Self { tree, phases }
    }

    /// The elements, of a segment of `len`, that `rank` holds after that many levels.
    pub fn share(&self, rank: usize, levels: usize, len: usize) -> Range<usize> {
        (0..levels).fold(0..len, |share, level| {
            let group = self.tree.group(level, rank);
            let (parts, part) = (group.ranks.len() / group.width, (rank - group.ranks.start) / group.width);
            let cut = |part: usize| share.start + share.len() * part.min(parts) / parts;
            if parts == 0 { share.clone() } else { cut(part)..cut(part + 1) }
        })
    }
}

impl Transfer {
    pub fn is_relay(&self) -> bool {
        self.from.ranks != self.remainder
    }

    /// Those of `holders`, one of the two sides, that `rank` may have to deal with.
    pub fn peers(&self, holders: &Holders, rank: usize) -> impl Iterator<Item = usize> + use<> {
        let ranks = holders.ranks.start + rank % self.stride..holders.ranks.end;
        ranks.step_by(self.stride).filter(move |&peer| peer != rank)
    }
}
