//! The operations that are timed: their buffers, one call of each, and its right result.

use std::time::Duration;

use rankwise::half::{bf16, f16};
use rankwise::{Element, Op};
use rustix::time::{ClockId, clock_gettime};

use super::api::{AnyWorld, Result, call};
use crate::output::name;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Operation {
    /// Sum in place
    Allreduce,
    /// From each rank in turn
    Broadcast,
    /// No data
    Barrier,
    /// Equal blocks
    Allgather,
    /// Known counts, in proportion to rank + 1
    Allgatherv,
    /// Sum, of which each rank gets an equal block
    ReduceScatter,
    /// An equal block from each rank to each
    Alltoall,
    /// The whole buffer to the next rank, round a ring
    Sendrecv,
    /// Fill the buffer, compute for 200 µs (300 on one rank), allreduce it and then one number
    Step,
}

impl Operation {
    /// Bytes that a rank must receive, at best and on average, for each byte of the buffer.
    /// `None` where the time says nothing of bandwidth.
    pub fn traffic(self, ranks: usize) -> Option<f64> {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Allreduce => Some(2.0 * others),
            Self::Allgather | Self::Allgatherv | Self::ReduceScatter | Self::Alltoall => Some(others),
            Self::Broadcast | Self::Sendrecv => Some(if ranks > 1 { 1.0 } else { 0.0 }),
            Self::Barrier | Self::Step => None,
        }
    }
}

/// An element type that can be timed.
pub trait Float: Element {
    /// The nearest value to `number`.
    fn of(number: usize) -> Self;
}

impl Float for f32 {
    fn of(number: usize) -> Self {
        number as f32
    }
}

impl Float for f16 {
    fn of(number: usize) -> Self {
        Self::from_f32(number as f32)
    }
}

impl Float for bf16 {
    fn of(number: usize) -> Self {
        Self::from_f32(number as f32)
    }
}

/// One operation at one size, on one rank.
pub struct Workload<T> {
    operation: Operation,
    rank: usize,
    ranks: usize,
    /// The next broadcast's root, or the next step's slow rank.
    turn: usize,
    /// The length of each rank's block.
    counts: Vec<usize>,
    /// The input, and the output too if the operation works in place.
    data: Vec<T>,
    out: Vec<T>,
}

impl<T: Float> Workload<T> {
    pub fn new(operation: Operation, bytes: usize, rank: usize, ranks: usize) -> Result<Self> {
        let len = (bytes / size_of::<T>()).max(1);
        let count = |rank: usize| match operation {
            Operation::Allgatherv => {
                (len as u128 * (rank as u128 + 1) / (ranks * (ranks + 1) / 2) as u128) as usize
            }
            _ => len / ranks,
        };
        let counts: Vec<usize> = (0..ranks).map(|rank| count(rank).max(1)).collect();
        let (data, out) = match operation {
            Operation::Allreduce | Operation::Broadcast | Operation::Step => (len, 0),
            Operation::Allgather | Operation::Allgatherv => (counts[rank], counts.iter().sum()),
            Operation::ReduceScatter => (counts[rank] * ranks, counts[rank]),
            Operation::Alltoall => (counts[rank] * ranks, counts[rank] * ranks),
            Operation::Sendrecv => (len, len),
            Operation::Barrier => (0, 0),
        };
        let buffer = |len| -> Result<Vec<T>> {
            let mut buffer = Vec::new();
            buffer
                .try_reserve_exact(len)
                .map_err(|_| format!("--bytes {bytes} needs more memory than there is"))?;
            buffer.resize(len, T::of(rank + 1));
            Ok(buffer)
        };
        Ok(Self { operation, rank, ranks, turn: 0, counts, data: buffer(data)?, out: buffer(out)? })
    }

    pub async fn call(&mut self, world: &mut AnyWorld) -> rankwise::Result<()> {
        let Self { data, out, counts, .. } = self;
        let turn = self.turn;
        self.turn = if turn + 1 == self.ranks { 0 } else { turn + 1 };
        match self.operation {
            Operation::Allreduce => call!(world, allreduce(data, Op::Sum)),
            Operation::Broadcast => call!(world, broadcast(data, turn)),
            Operation::Barrier => call!(world, barrier()),
            Operation::Allgather => call!(world, allgather_into(data, out)),
            Operation::Allgatherv => call!(world, allgatherv_into(data, counts, out)),
            Operation::ReduceScatter => call!(world, reduce_scatter(data, out, Op::Sum)),
            Operation::Alltoall => call!(world, alltoall(data, out)),
            Operation::Sendrecv => {
                let next = if self.rank + 1 == self.ranks { 0 } else { self.rank + 1 };
                let previous = self.rank.checked_sub(1).unwrap_or(self.ranks - 1);
                call!(world, send_recv(data, next, out, previous, 0))
            }
            Operation::Step => {
                data.fill(T::of(self.rank + 1));
                compute(Duration::from_micros(if turn == self.rank { 300 } else { 200 }));
                call!(world, allreduce(data, Op::Sum))?;
                call!(world, allreduce_one(self.rank as f32, Op::Sum)).map(drop)
            }
        }
    }

    /// Makes one more call, on fresh data, and compares every element of its result.
    pub async fn check(mut self, world: &mut AnyWorld) -> Result<()> {
        let (timed, rank, ranks, root) = (self.operation, self.rank, self.ranks, self.turn);
        if timed == Operation::Step {
            // A step would overwrite the data with a constant, which cannot show a misplaced block.
            self.operation = Operation::Allreduce;
        }
        self.data.iter_mut().enumerate().for_each(|(at, value)| *value = T::of(sample(rank, at)));
        self.out.fill(T::default());
        self.call(world).await?;

        let sum = |at| (0..ranks).map(|rank| sample(rank, at)).sum();
        let ours = || rank * self.counts[rank]..(rank + 1) * self.counts[rank];
        let wrong = match self.operation {
            Operation::Allreduce | Operation::Step => first_difference(&self.data, (0..).map(sum)),
            Operation::ReduceScatter => first_difference(&self.out, ours().map(sum)),
            Operation::Alltoall => {
                let block = |from: usize| ours().map(move |at| sample(from, at));
                first_difference(&self.out, (0..ranks).flat_map(block))
            }
            Operation::Broadcast => first_difference(&self.data, (0..).map(|at| sample(root, at))),
            Operation::Allgather | Operation::Allgatherv => {
                let block = |rank: usize| (0..self.counts[rank]).map(move |at| sample(rank, at));
                first_difference(&self.out, (0..ranks).flat_map(block))
            }
            Operation::Sendrecv => {
                first_difference(&self.out, (0..).map(|at| sample((rank + ranks - 1) % ranks, at)))
            }
            Operation::Barrier => None,
        };
        wrong.map_or(Ok(()), |wrong| {
            Err(format!("{} gave rank {rank} a wrong result: {wrong}", name(timed)).into())
        })
    }
}

/// A number from 1 to 128, with no short period. Every type holds it exactly, and `f32` its sums.
fn sample(rank: usize, position: usize) -> usize {
    let mixed = ((rank as u64) << 40 ^ position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    1 + ((mixed ^ mixed >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 57) as usize
}

fn first_difference<T: Float>(found: &[T], expected: impl Iterator<Item = usize>) -> Option<String> {
    let mut pairs = found.iter().zip(expected.map(T::of)).enumerate();
    let (at, (value, expected)) = pairs.find(|(_, (value, expected))| *value != expected)?;
    Some(format!("element {at} of {} is {value:?}, not {expected:?}", found.len()))
}

/// Uses up `time` on this thread's CPU clock, which stops while another rank has the core.
fn compute(time: Duration) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).expect("CPU time is not negative");
    let until = now() + time;
    while now() < until {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misplaced_block_is_noticed() {
        let expected = || (0..1024).map(|at| sample(1, at));
        let mut found: Vec<bf16> = expected().map(bf16::of).collect();
        assert_eq!(first_difference(&found, expected()), None);
        assert!(first_difference(&found, (0..).map(|at| sample(0, at))).is_some());
        found[512..].rotate_left(256);
        assert!(first_difference(&found, expected()).unwrap().starts_with("element 512 of 1024"));
    }
}
