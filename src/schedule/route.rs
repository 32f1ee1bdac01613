//! The steps by which a segment spreads over the ranks of a [`Tree`], until each holds a share of it.
//!
//! At each level, the ranks that hold the same share in each part of a group divide it among themselves.
//! A last part that is cut short takes no share: it hands its elements to whoever holds them. A few ranks
//! could not do that for thousands without a link to each. So they hand to a run of ranks about as few,
//! which relay the elements, uncombined, over the links that each level uses anyway.

use std::ops::Range;

use super::tree::Tree;

#[derive(Clone)]
pub(crate) struct Route {
    pub tree: Tree,
    pub steps: Vec<Step>,
}

/// What takes one round.
#[derive(Clone)]
pub(crate) struct Step {
    /// The level whose groups divide their shares.
    pub level: Option<usize>,
    pub handover: Option<Handover>,
}

/// The elements of a short part, on their way to the ranks that combine them.
#[derive(Clone)]
pub(crate) struct Handover {
    pub short: Range<usize>,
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
    /// A short part's elements are relayed if its group's full parts have over `short_ratio` times its ranks.
    pub fn new(tree: Tree, short_ratio: usize) -> Self {
        let groups = Vec::from_iter((0..tree.levels()).map(|level| tree.group(level, tree.size() - 1)));
        let mut steps: Vec<Step> = Vec::new();
        for (level, group) in groups.iter().enumerate() {
            let (full, short) = group.full_and_short();
            let holders = |ranks: &Range<usize>, levels| Holders { ranks: ranks.clone(), levels };
            let handover = |from, to, stride| Some(Handover { short: short.clone(), from, to, stride });
            let mut step = Step { level: Some(level), handover: None };
            if full.is_empty() || short.is_empty() {
                // There is nothing to hand over, or nobody to take it yet.
            } else if full.len().div_ceil(short.len()) <= short_ratio {
                step.handover = handover(holders(&short, level), holders(&full, level + 1), 1);
            } else {
                // From this level up, the short part is alone in its group.
                let first = (1..level).find(|&below| groups[below].width >= short.len()).unwrap_or(level);
                let run = |levels: usize| match levels > level {
                    true => holders(&full, levels),
                    false => holders(&(full.start..full.start + groups[levels].width), levels),
                };
                let mut relay = |before: usize, handover| {
                    let at = steps.iter().position(|step| step.level == Some(before));
                    steps.insert(at.unwrap_or(steps.len()), Step { level: None, handover });
                };
                relay(first, handover(holders(&short, first), run(first), 1));
                (first..=level).for_each(|at| relay(at, handover(run(at), run(at + 1), groups[at].width)));
            }
            steps.push(step);
        }
        Self { tree, steps }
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

impl Handover {
    pub fn is_relay(&self) -> bool {
        self.from.ranks != self.short
    }

    /// Those of `holders`, one of the two sides, that `rank` may have to deal with.
    pub fn peers(&self, holders: &Holders, rank: usize) -> impl Iterator<Item = usize> + use<> {
        let ranks = holders.ranks.start + rank % self.stride..holders.ranks.end;
        ranks.step_by(self.stride).filter(move |&peer| peer != rank)
    }
}
