//! The supervisor's half of PMI. No I/O.

use std::collections::HashMap;

use super::messages::{Batch, MAX_VALUE, PmiRequest};
use crate::text::escape;

/// This many pairs always fit in one message.
const BATCH: usize = 4096;

/// A rank that fails the job: what it did, as the rest of a sentence that starts with its name, and the status.
pub(in crate::launch) type Violation = (usize, String, i32);

pub(in crate::launch) struct Exchange {
    /// Whether each rank is between `init` and `finalize`.
    active: Vec<bool>,
    arrived: usize,
    /// What has been put since the last barrier.
    new_pairs: HashMap<String, String>,
    /// The first rank to exit with status 0. No later barrier can end.
    exited: Option<usize>,
}

impl Exchange {
    pub fn new(size: usize) -> Self {
        Self { active: vec![false; size], arrived: 0, new_pairs: HashMap::new(), exited: None }
    }

    /// Returns what every agent is to be sent.
    pub fn receive(&mut self, rank: usize, request: PmiRequest) -> Result<Vec<Batch>, Violation> {
        match request {
            PmiRequest::Init | PmiRequest::Finalize => self.active[rank] = request == PmiRequest::Init,
            PmiRequest::Put(key, value) => {
                self.new_pairs.insert(key, value);
            }
            PmiRequest::Barrier if self.arrived + 1 == self.active.len() => return Ok(self.release()),
            PmiRequest::Barrier => {
                self.arrived += 1;
                self.check_barrier()?;
            }
            // A status has eight bits, and a failure must not turn into a success.
            PmiRequest::Abort(code) => {
                return Err((
                    rank,
                    format!("aborted the job with code {code}"),
                    (code & 0xff).max((code != 0).into()),
                ));
            }
            PmiRequest::Unknown(what) => {
                return Err((
                    rank,
                    format!("sent the PMI request `{}`, which rankwise does not serve", escape(&what)),
                    1,
                ));
            }
        }
        Ok(Vec::new())
    }

    /// A rank has exited with status 0. Others may wait for it where we cannot see them.
    pub fn exited(&mut self, rank: usize) -> Result<(), Violation> {
        let Some(&is_active) = self.active.get(rank) else { return Ok(()) };
        if is_active {
            return Err((rank, "exited without calling MPI_Finalize".into(), 1));
        }
        self.exited.get_or_insert(rank);
        self.check_barrier()
    }

    fn check_barrier(&self) -> Result<(), Violation> {
        match self.exited.filter(|_| self.arrived > 0) {
            Some(rank) => Err((rank, "exited, but other ranks wait for it in a PMI barrier".into(), 1)),
            None => Ok(()),
        }
    }

    fn release(&mut self) -> Vec<Batch> {
        self.arrived = 0;
        let (mut pairs, mut batches) = (self.new_pairs.drain(), Vec::new());
        loop {
            let (pairs, last) = (pairs.by_ref().take(BATCH).collect(), pairs.len() == 0);
            batches.push(Batch { pairs, last });
            if last {
                return batches;
            }
        }
    }
}

/// `PMI_process_mapping` for ranks on these hosts, unless it is too long for a value. MPICH then
/// compares host names instead.
pub(in crate::launch) fn mapping(hosts: impl Iterator<Item = usize>) -> Option<String> {
    // Hosts are numbered as they first appear.
    let mut numbers = HashMap::new();
    let hosts = Vec::from_iter(hosts.map(|host| {
        let next = numbers.len();
        *numbers.entry(host).or_insert(next)
    }));
    let runs = Vec::from_iter(hosts.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())));
    let blocks = runs.chunk_by(|a, b| a.0 + 1 == b.0 && a.1 == b.1);
    let blocks =
        String::from_iter(blocks.map(|block| format!(",({},{},{})", block[0].0, block.len(), block[0].1)));
    Some(format!("(vector{blocks})")).filter(|text| text.len() < MAX_VALUE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mapping_joins_like_hosts_and_gives_up_when_too_long() {
        assert_eq!(mapping([3, 3, 0, 0, 1, 3].into_iter()).unwrap(), "(vector,(0,2,2),(2,1,1),(0,1,1))");
        assert_eq!(mapping((0..4096).map(|rank| rank / 8)).unwrap(), "(vector,(0,512,8))");
        assert_eq!(mapping((0..4096).map(|rank| rank % 2)), None);
    }

    #[test]
    fn a_barrier_ends_with_the_last_of_its_batches() {
        let mut exchange = Exchange::new(2);
        for key in 0..=BATCH {
            exchange.receive(0, PmiRequest::Put(key.to_string(), "v".into())).unwrap();
        }
        let mut arrive = |rank| {
            Vec::from_iter(
                exchange
                    .receive(rank, PmiRequest::Barrier)
                    .unwrap()
                    .iter()
                    .map(|batch| (batch.pairs.len(), batch.last)),
            )
        };
        assert_eq!(
            [0, 1, 1, 0].map(&mut arrive),
            [vec![], vec![(BATCH, false), (1, true)], vec![], vec![(0, true)]]
        );
    }
}
