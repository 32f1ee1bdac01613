//! Matching the ranks' calls: a state machine with no I/O and no clock.
//!
//! A site makes one call at a time and no reply leaves until all have arrived, so there is one open
//! *round*, with one call from each rank. A *run* is a series of rounds numbered from 0. The protocol
//! marks neither its start nor its end: number 0 may begin a new one at any time.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;

use super::call::{Call, agreed, name};
use crate::{Error, ErrorKind, Result, text::seconds};

/// `W` carries a reply back to a rank.
pub(super) struct Matcher<W> {
    size: usize,
    waiting: BTreeMap<usize, Waiting<W>>,
    /// The number that continues the latest run, or why that run failed.
    next: Result<u64>,
    last_serial: u64,
    /// The calls of the latest round that has ended.
    answered: Vec<CallId>,
    closed: bool,
}

struct Waiting<W> {
    id: CallId,
    call: Call,
    buffer: Bytes,
    waiter: W,
}

/// Identifies one call of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CallId {
    rank: usize,
    serial: u64,
}

/// A round that has ended: who waits, and either the call with its buffers or why it failed.
pub(super) struct Ended<W> {
    pub waiters: Vec<W>,
    pub outcome: Result<(Call, Vec<Bytes>)>,
}

impl<W> Matcher<W> {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            waiting: BTreeMap::new(),
            next: Ok(0),
            last_serial: 0,
            answered: Vec::new(),
            closed: false,
        }
    }

    /// Adds a call to the round, which ends the round if it is the last. An error refuses this call alone.
    pub fn arrive(
        &mut self,
        rank: i32,
        call: Call,
        buffer: Bytes,
        waiter: W,
    ) -> Result<(CallId, Option<Ended<W>>)> {
        let rank = self.admit(rank, call)?;
        self.last_serial += 1;
        let id = CallId { rank, serial: self.last_serial };
        self.waiting.insert(rank, Waiting { id, call, buffer, waiter });
        let ended = (self.waiting.len() == self.size).then(|| {
            let calls = Vec::from_iter(self.waiting.values().map(|entry| entry.call));
            self.end(agreed(&calls))
        });
        Ok((id, ended))
    }

    fn admit(&self, rank: i32, call: Call) -> Result<usize> {
        if self.closed {
            return Err(Error::new(ErrorKind::Aborted, format!("the server was stopped before {call}")));
        }
        let Some(rank) = usize::try_from(rank).ok().filter(|&rank| rank < self.size) else {
            let last = self.size - 1;
            return Err(Error::config(format!(
                "a site claims rank {rank}, but the server has ranks 0 to {last}"
            )));
        };
        if call.sequence != 0 {
            let next = self.next.clone()?;
            if call.sequence != next {
                let message = format!("rank {rank} called {call}, but the server is at call #{next}");
                return Err(Error::blaming(ErrorKind::Mismatch, vec![rank], message));
            }
        }
        if let Some(entry) = self.waiting.get(&rank) {
            let message = format!("two sites claim rank {rank}: the first is waiting in {}", entry.call);
            return Err(Error::blaming(ErrorKind::Config, vec![rank], message));
        }
        Ok(rank)
    }

    /// A call has waited as long as it may.
    pub fn expire(&mut self, id: CallId, waited: Duration) -> Option<Ended<W>> {
        let call = self.waiting_call(id)?;
        let missing = Vec::from_iter((0..self.size).filter(|rank| !self.waiting.contains_key(rank)));
        let message = format!("{} did not arrive at {call} within {}", name(&missing), seconds(waited));
        Some(self.end(Err(Error::blaming(ErrorKind::Timeout, missing, message))))
    }

    /// A caller has hung up while it waited.
    pub fn leave(&mut self, id: CallId) -> Option<Ended<W>> {
        let call = self.waiting_call(id)?;
        self.waiting.remove(&id.rank);
        Some(self.lose(id.rank, format!("during {call}"), call.sequence == 0))
    }

    /// A caller has hung up before all of call number `sequence` had come. That counts only if the call was due.
    pub fn cut_upload(&mut self, rank: i32, sequence: u64) -> Option<Ended<W>> {
        let rank = usize::try_from(rank).ok().filter(|&rank| rank < self.size)?;
        let is_due = if sequence == 0 { !self.closed } else { self.is_under_way_at(sequence) };
        (is_due && !self.waiting.contains_key(&rank))
            .then(|| self.lose(rank, format!("while sending call #{sequence}"), sequence == 0))
    }

    /// A caller has hung up before all of its reply had gone.
    pub fn cut_download(&mut self, id: CallId, call: Call) -> Option<Ended<W>> {
        (self.answered.contains(&id) && self.is_under_way_at(call.sequence + 1))
            .then(|| self.lose(id.rank, format!("while receiving the result of {call}"), false))
    }

    /// Whether the run goes on with call number `sequence`, and no site has begun a new one.
    fn is_under_way_at(&self, sequence: u64) -> bool {
        !self.closed
            && self.next.as_ref().is_ok_and(|&next| next == sequence)
            && self.waiting.values().all(|entry| entry.call.sequence == sequence)
    }

    /// A site that hangs up fails the run, except before its first result. The error then goes to no waiter.
    fn lose(&mut self, rank: usize, when: String, may_return: bool) -> Ended<W> {
        let hint = if may_return { "; that is a run's first call, so it may come back" } else { "" };
        let error =
            Error::blaming(ErrorKind::RankLost, vec![rank], format!("rank {rank} hung up {when}{hint}"));
        if may_return { Ended { waiters: Vec::new(), outcome: Err(error) } } else { self.end(Err(error)) }
    }

    /// Fails the open round, if there is one, and refuses all later calls.
    pub fn close(&mut self) -> Option<Ended<W>> {
        self.closed = true;
        let message = format!("the server was stopped during {}", self.waiting.values().next()?.call);
        Some(self.end(Err(Error::new(ErrorKind::Aborted, message))))
    }

    /// Notes that the latest round failed after its calls had matched.
    pub fn fail(&mut self, error: Error) {
        self.next = Err(error);
    }

    /// How the latest run went.
    pub fn outcome(&self) -> Result<()> {
        self.next.clone().map(drop)
    }

    fn waiting_call(&self, id: CallId) -> Option<Call> {
        self.waiting.get(&id.rank).filter(|entry| entry.id == id).map(|entry| entry.call)
    }

    fn end(&mut self, call: Result<Call>) -> Ended<W> {
        self.next = call.clone().map(|call| call.sequence + 1);
        self.answered = self.waiting.values().map(|entry| entry.id).collect();
        let waiting = std::mem::take(&mut self.waiting).into_values();
        let (waiters, buffers) = waiting.map(|entry| (entry.waiter, entry.buffer)).unzip();
        Ended { waiters, outcome: call.map(|call| (call, buffers)) }
    }
}

#[cfg(test)]
mod tests {
    use super::super::wire::{Method, Request};
    use super::*;

    type Arrived = Result<(CallId, Option<Ended<i32>>)>;

    fn arrive(matcher: &mut Matcher<i32>, rank: i32, sequence: u64) -> Arrived {
        let request = Request { sequence, rank, buffer: vec![rank as u8].into(), ..Request::default() };
        matcher.arrive(rank, Call::new(Method::Allgather, &request), request.buffer, rank)
    }

    /// Three ranks that have finished call 0.
    fn under_way() -> Matcher<i32> {
        let mut matcher = Matcher::new(3);
        let ended = [2, 0, 1].map(|rank| arrive(&mut matcher, rank, 0).unwrap().1);
        let [None, None, Some(Ended { waiters, outcome: Ok((call, buffers)) })] = ended else { panic!() };
        assert_eq!((waiters, &call.result(buffers).unwrap()[..]), (vec![0, 1, 2], &[0, 1, 2][..]));
        matcher
    }

    fn failure(ended: Option<Ended<i32>>) -> (Vec<i32>, ErrorKind, Vec<usize>) {
        let Ended { waiters, outcome } = ended.unwrap();
        let error = outcome.unwrap_err();
        (waiters, error.kind(), error.ranks().to_vec())
    }

    #[test]
    fn an_old_call_id_does_not_touch_a_later_round() {
        let mut matcher = under_way();
        let [old, ..] = [0, 1, 2].map(|rank| arrive(&mut matcher, rank, 1).unwrap().0);
        arrive(&mut matcher, 0, 2).unwrap();
        assert!(matcher.leave(old).is_none() && matcher.expire(old, Duration::ZERO).is_none());
        assert_eq!(matcher.waiting.len(), 1);
    }

    #[test]
    fn a_rank_that_hangs_up_is_named_to_those_waiting_and_to_latecomers() {
        let mut matcher = under_way();
        let [_, gone] = [0, 1].map(|rank| arrive(&mut matcher, rank, 1).unwrap().0);
        assert_eq!(failure(matcher.leave(gone)), (vec![0], ErrorKind::RankLost, vec![1]));
        assert_eq!(arrive(&mut matcher, 2, 1).err().unwrap().ranks(), [1]);
        assert!(matcher.waiting.is_empty() && matcher.outcome().is_err());
    }

    #[test]
    fn a_transfer_that_is_cut_fails_only_the_run_that_it_belongs_to() {
        let first = Call::new(Method::Allgather, &Request::default());
        let mut matcher = under_way();
        let old = matcher.answered[1];
        arrive(&mut matcher, 0, 1).unwrap();
        for (rank, sequence) in [(-1, 1), (3, 1), (0, 1), (1, 2)] {
            assert!(matcher.cut_upload(rank, sequence).is_none());
        }
        assert_eq!(failure(matcher.cut_upload(2, 1)), (vec![0], ErrorKind::RankLost, vec![2]));

        for rank in 0..3 {
            arrive(&mut matcher, rank, 0).unwrap();
            assert!(matcher.cut_download(old, first).is_none());
        }
        let new = matcher.answered[1];
        assert_eq!(failure(matcher.cut_download(new, first)), (vec![], ErrorKind::RankLost, vec![1]));
        assert_eq!(arrive(&mut matcher, 2, 1).err().unwrap().ranks(), [1]);

        let mut matcher = under_way();
        arrive(&mut matcher, 0, 0).unwrap();
        assert!(
            matcher.cut_download(matcher.answered[1], first).is_none() && matcher.cut_upload(1, 1).is_none()
        );
    }

    #[test]
    fn a_site_may_come_back_before_the_first_result() {
        let mut matcher = Matcher::new(2);
        let (gone, _) = arrive(&mut matcher, 1, 0).unwrap();
        assert_eq!(failure(matcher.leave(gone)), (vec![], ErrorKind::RankLost, vec![1]));
        assert_eq!(failure(matcher.cut_upload(1, 0)), (vec![], ErrorKind::RankLost, vec![1]));
        assert!(matcher.outcome().is_ok());
        arrive(&mut matcher, 1, 0).unwrap();
        assert!(arrive(&mut matcher, 0, 0).unwrap().1.unwrap().outcome.is_ok());
    }

    #[test]
    fn a_site_that_starts_again_in_mid_run_is_a_mismatch() {
        let mut matcher = under_way();
        let [.., last] = [(0, 1), (1, 0), (2, 1)].map(|(rank, at)| arrive(&mut matcher, rank, at).unwrap().1);
        assert_eq!(failure(last), (vec![0, 1, 2], ErrorKind::Mismatch, vec![1]));
    }

    #[test]
    fn a_call_that_cannot_belong_is_refused_alone() {
        let mut matcher = under_way();
        for (rank, sequence) in [(-1, 1), (3, 1), (0, 2), (0, u64::MAX)] {
            assert!(arrive(&mut matcher, rank, sequence).is_err());
        }
        assert!(matcher.waiting.is_empty() && matcher.outcome().is_ok());
    }

    #[test]
    fn types_operators_and_roots_outside_the_protocol_are_errors() {
        for (method, type_or_root, op, bytes, cause) in [
            (Method::Allreduce, 3, 2, 16, "type is not supported"),
            (Method::Allreduce, 1, 6, 4, "operator is unknown"),
            (Method::Allreduce, 1, 3, 4, "integer type"),
            (Method::Allreduce, 2, 2, 7, "inside an element"),
            (Method::Broadcast, -1, 0, 0, "ranks are 0 to 1"),
            (Method::Broadcast, 2, 0, 0, "ranks are 0 to 1"),
        ] {
            let request = Request { type_or_root, op, buffer: vec![0; bytes].into(), ..Request::default() };
            let error = Call::new(method, &request).result(vec![request.buffer; 2]).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
