//! Checks that a plan which spares sockets their copy never changes what a peer may have yet to read.

use super::hazards::overlap;
use crate::schedule::{
    plan::Plan,
    step::{Span, Step},
};

/// What a rank knows, directly or not: how many of its first steps each rank has finished.
type Clock = Vec<usize>;

pub struct ZeroCopy {
    /// By rank, and by how many of its first steps are done.
    clocks: Vec<Vec<Clock>>,
    /// By sender: the span, its receiver, and the step.
    sent: Vec<Vec<(Span, usize, usize)>>,
}

impl ZeroCopy {
    pub fn new(size: usize) -> Self {
        Self { clocks: vec![vec![vec![0; size]]; size], sent: vec![Vec::new(); size] }
    }

    pub fn step(&mut self, index: usize, plans: &[Plan<'_>], steps: &[Step]) {
        // A step, and so each of its frames, knows no more than the steps that it depends on.
        let at_start =
            Vec::from_iter(steps.iter().zip(&self.clocks).map(|(step, clocks)| clocks[step.after].clone()));
        for (rank, step) in steps.iter().enumerate() {
            let zero_copy = step
                .sends
                .iter()
                .filter(|send| send.from.len > 0 && plans[rank].is_zero_copy(send.from.buffer));
            self.sent[rank].extend(zero_copy.map(|send| (send.from, send.peer, index)));
            let check = |written: Span, known: &[&Clock]| {
                for &(_, peer, sent) in self.sent[rank].iter().filter(|(span, ..)| overlap(*span, written)) {
                    let read = known.iter().any(|clock| clock[peer] > sent);
                    assert!(
                        read,
                        "in step {index}, rank {rank} overwrites what it sent to {peer} in step {sent}"
                    );
                }
            };
            let mut clock = at_start[rank].clone();
            if let Some((_, into)) = step.copy {
                check(into, &[&clock]);
            }
            for receive in &step.receives {
                if let Some(into) = receive.into {
                    check(into, &[&at_start[rank], &at_start[receive.peer]]);
                }
                merge(&mut clock, &at_start[receive.peer]);
            }
            if let Some(fold) = step.fold {
                check(fold.into, &[&clock]);
            }
            merge(&mut clock, &self.clocks[rank][index]);
            clock[rank] = index + 1;
            self.clocks[rank].push(clock);
        }
    }

    pub fn finish(self) {
        for (clocks, sent) in self.clocks.iter().zip(&self.sent) {
            let unread = sent.iter().find(|&&(_, peer, step)| clocks[clocks.len() - 1][peer] <= step);
            assert!(unread.is_none(), "a caller gets back what may be unread: {unread:?}");
        }
    }
}

fn merge(ours: &mut Clock, theirs: &Clock) {
    for (ours, &theirs) in ours.iter_mut().zip(theirs) {
        *ours = theirs.max(*ours);
    }
}
