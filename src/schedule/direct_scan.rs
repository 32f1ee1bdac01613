//! Direct prefix scan, in place.
//!
//! Each rank sends its elements to every later rank, and combines those of the earlier ones in tree order.
//! Cost: one step per segment; rank `r` sends `n` bytes to each of `p − 1 − r` others. Any `p`.

use super::step::{Algorithm, Buffer, Step, segments};
use crate::reduce::Stage;

pub(crate) struct DirectScan {
    pub rank: usize,
    pub size: usize,
    pub len: usize,
    pub inclusive: bool,
    pub segment: usize,
    pub window: usize,
}

impl Algorithm for DirectScan {
    fn steps(&self) -> usize {
        segments(self.len, self.segment)
    }

    fn window(&self) -> usize {
        self.window
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let own = Buffer::Output.span(0..self.len).segment(index, self.segment);
        for peer in self.rank + 1..self.size {
            step.send_any(peer, own);
        }
        let ranks = 0..self.rank + usize::from(self.inclusive);
        if own.len > 0 && !ranks.is_empty() {
            step.fold(ranks, self.rank, own, own, Stage { first: true, last: true });
        }
    }
}
