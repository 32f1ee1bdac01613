//! The coordinator's part in the live view: it polls the ranks, and answers observers once they have replied.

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

    /// The job has gone on with these ranks, which are in order.
    pub fn keep_only(&mut self, members: &[usize]) {
        for rank in (0..self.size).filter(|rank| members.binary_search(rank).is_err()) {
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

    /// Gives the answers that are due.
    pub fn answer(&mut self) {
        for (question, asked, reply) in std::mem::take(&mut self.questions) {
            if !self.aggregator.all_answered(asked) && now() - asked < SILENCE {
                self.questions.push((question, asked, reply));
                continue;
            }
            let _ = reply.send(self.aggregator.answer(question, &self.address, self.size, asked));
        }
    }
}
