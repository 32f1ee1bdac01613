//! Checks that a plan which spares sockets their copy never changes what a peer may have yet to read.

use super::machine::overlap;
use crate::schedule::{
    plan::Plan,
    round::{Round, Span},
};

/// What a rank knows, directly or not: how many rounds each rank has finished.
type Clock = Vec<usize>;

pub struct Steadiness {
    clocks: Vec<Clock>,
    /// By sender: the span, its receiver, and the round.
    lent: Vec<Vec<(Span, usize, usize)>>,
}

impl Steadiness {
    pub fn new(size: usize) -> Self {
        Self { clocks: vec![vec![0; size]; size], lent: vec![Vec::new(); size] }
    }

    pub fn step(&mut self, index: usize, plans: &[Plan<'_>], rounds: &[Round]) {
        let before = self.clocks.clone();
        for (rank, round) in rounds.iter().enumerate() {
            let (clock, lent) = (&mut self.clocks[rank], &mut self.lent[rank]);
            let steady = round
                .sends
                .iter()
                .filter(|send| send.from.len > 0 && plans[rank].keeps_steady(send.from.buffer));
            lent.extend(steady.map(|send| (send.from, send.peer, index)));
            let check = |written: Span, known: &[&Clock]| {
                for &(_, peer, sent) in lent.iter().filter(|(span, ..)| overlap(*span, written)) {
                    let read = known.iter().any(|clock| clock[peer] > sent);
                    assert!(
                        read,
                        "in round {index}, rank {rank} overwrites what it sent to {peer} in round {sent}"
                    );
                }
            };
            round.copy.inspect(|&(_, into)| check(into, &[&before[rank]]));
            for receive in &round.receives {
                receive.into.inspect(|&into| check(into, &[&before[rank], &before[receive.peer]]));
                clock
                    .iter_mut()
                    .zip(&before[receive.peer])
                    .for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
            }
            round.fold.inspect(|fold| check(fold.into, &[clock]));
            lent.retain(|&(_, peer, sent)| clock[peer] <= sent);
            clock[rank] = index + 1;
        }
    }

    pub fn finish(self) {
        assert!(
            self.lent.iter().all(Vec::is_empty),
            "a caller gets back what may be unread: {:?}",
            self.lent
        );
    }
}
