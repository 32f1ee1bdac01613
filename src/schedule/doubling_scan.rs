//! Prefix scan by recursive doubling, in place.
//!
//! At level `k` a rank has the *total* of its aligned run of `2^k` ranks, and swaps it with its partner in the
//! neighbouring run. A total from the left is joined to the left of the rank's *prefix*. These totals are whole subtrees,
//! and come smallest first, so the prefix of rank `r` is the pairwise tree over ranks `0..=r`, or `0..r`.
//!
//! The steps are a software pipeline: phase `k` of segment `s` comes with phase 0 of segment `s + k × lag`.
//!
//! Cost: `⌈log₂ p⌉` exchanges per segment, each of up to `n` bytes of partial results on one link. Any `p`.

use super::{
    Widths,
    step::{Algorithm, Buffer, MAX_SCRATCH, Source, Span, Step},
};
use crate::reduce::Stage;

pub(crate) struct DoublingScan {
    pub rank: usize,
    pub size: usize,
    /// In elements.
    pub count: usize,
    pub segment: usize,
    pub lag: usize,
    pub widths: Widths,
    pub inclusive: bool,
}

/// A segment's scratch holds its total, its prefix and its partner's total.
const AREAS: usize = 3;
/// The phases before the first level, which turn the elements into a total and a prefix.
const OPENING_PHASES: usize = 2;

const WIDEN: Stage = Stage { first: true, last: false };
const JOIN: Stage = Stage { first: false, last: false };
const ROUND: Stage = Stage { first: false, last: true };

impl Algorithm for DoublingScan {
    fn steps(&self) -> usize {
        (self.segments() + (self.phases() - 1) * self.lag) * self.phases()
    }

    fn window(&self) -> usize {
        self.lag * self.phases() + 1
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let phase = index % self.phases();
        let number = (index / self.phases()).checked_sub(phase * self.lag);
        let Some(number) = number.filter(|&number| number < self.segments()) else { return };
        let Widths { element, partial } = self.widths;
        let elements = Buffer::Output.span(0..self.count * element).segment(number, self.segment * element);
        let [total, prefix, theirs] = [0, 1, 2].map(|area| {
            let start = (number % self.window() * AREAS + area) * self.area_size();
            Buffer::Scratch.span(start..start + elements.len / element * partial)
        });
        match phase {
            0 => fold(step, &[elements], total, WIDEN),
            1 if self.inclusive => fold(step, &[elements], prefix, WIDEN),
            1 => {}
            _ if phase + 1 < self.phases() => {
                self.plan_level(phase - OPENING_PHASES, [total, prefix, theirs], step);
            }
            _ if self.inclusive || self.rank > 0 => fold(step, &[prefix], elements, ROUND),
            _ => {}
        }
    }

    /// A segment is done before the one that is a window of segments later starts.
    fn scratch(&self) -> usize {
        self.segments().min(self.window()) * AREAS * self.area_size()
    }
}

impl DoublingScan {
    /// Has about `bytes` in flight in each phase, as far as the data and [`MAX_SCRATCH`] allow.
    pub fn with_in_flight(self, bytes: usize) -> Self {
        let wanted = (bytes / (self.segment * self.widths.partial)).min(self.segments().saturating_sub(1));
        let slots = MAX_SCRATCH / (AREAS * self.area_size()).max(1);
        Self { lag: wanted.min(slots.saturating_sub(1) / self.phases()), ..self }
    }

    /// Each level has two phases: one swaps totals and extends the prefix, and one joins the totals.
    fn plan_level(&self, phase: usize, [total, prefix, theirs]: [Span; 3], step: &mut Step) {
        let width = 1 << (phase / 2);
        let partner = self.rank ^ width;
        if partner >= self.size {
            return;
        }
        let is_left = self.rank < partner;
        // Only ranks beyond the two runs have a use for their joint total.
        let joins = (self.rank | (2 * width - 1)) + 1 < self.size;
        if phase % 2 == 1 {
            if joins {
                fold(step, &if is_left { [total, theirs] } else { [theirs, total] }, total, JOIN);
            }
            return;
        }
        if is_left || joins {
            step.send(partner, total);
        }
        if !is_left || joins {
            step.receive(partner, theirs);
        }
        if !is_left {
            let has_prefix = self.inclusive || !self.rank.is_multiple_of(width);
            fold(step, &[theirs, prefix][..1 + usize::from(has_prefix)], prefix, JOIN);
        }
    }

    fn segments(&self) -> usize {
        self.count.div_ceil(self.segment)
    }

    /// The last turns the prefix into elements.
    fn phases(&self) -> usize {
        OPENING_PHASES + 2 * self.size.next_power_of_two().ilog2() as usize + 1
    }

    fn area_size(&self) -> usize {
        self.segment.min(self.count) * self.widths.partial
    }
}

fn fold(step: &mut Step, sources: &[Span], into: Span, stage: Stage) {
    step.sources.extend(sources.iter().map(|&span| Source::Local(span)));
    step.fold_sources(sources[0].len, into, stage);
}
