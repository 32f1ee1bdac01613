//! The coordinator's part in the live view: it polls the ranks, and answers observers once they have replied.

use std::{collections::BTreeSet, time::Duration};

use tokio::sync::oneshot;

use super::protocol::ToRank;
use crate::telemetry::{
    aggregator::Aggregator,
    now,
    observer::{Answer, Question},
};

/// How long, in nanoseconds, an answer waits for a rank that does not reply.
const SILENCE: u64 = 2_000_000_000;

#[derive(Default)]
pub(crate) struct Observers {
    pub aggregator: Aggregator,
    address: String,
    size: usize,
    /// Each with the time at which it was asked.
    questions: Vec<(Question, u64, oneshot::Sender<Answer>)>,
}

impl Observers {
    pub fn new(address: String, size: usize) -> Self {
        Self { address, size, ..Self::default() }
    }

    /// The job has gone on with these ranks, apart from the newcomers that are `waiting`.
    pub fn keep_only(&mut self, members: &[usize], waiting: &[(usize, Duration)]) {
        let kept = BTreeSet::from_iter(members.iter().chain(waiting.iter().map(|(rank, _)| rank)));
        for rank in self.aggregator.numbers(self.size).into_iter().filter(|rank| !kept.contains(rank)) {
            self.aggregator.mark_ended(rank);
        }
    }

    pub fn poll(&self) -> ToRank {
        ToRank::Poll { record: self.aggregator.recording, asked: now() }
    }

    /// Queues a question. The caller must then send every rank a [`poll`](Self::poll).
    pub fn ask(&mut self, question: Question, reply: oneshot::Sender<Answer>) {
        match self.aggregator.start_query(question) {
            Ok(()) => self.questions.push((question, now(), reply)),
            Err(refusal) => {
                let _ = reply.send(refusal);
            }
        }
    }

    /// Gives the answers that are due. `waiting` gives the newcomers that wait, each with how long it has.
    pub fn answer(&mut self, waiting: impl Fn() -> Vec<(usize, Duration)>) {
        for (question, asked, reply) in std::mem::take(&mut self.questions) {
            if !self.aggregator.all_answered(asked) && now() - asked < SILENCE {
                self.questions.push((question, asked, reply));
                continue;
            }
            self.aggregator.waiting = waiting();
            let _ = reply.send(self.aggregator.answer(question, &self.address, self.size, asked));
        }
    }
}
