//! What happens in one job. The driver and every rank work it out from the seed.

use std::time::Duration;

use rankwise::{Op, Result};

use crate::harness::{Setup, World};

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len())]
    }

    /// Below `2^bits`, with every magnitude as likely.
    pub fn scaled(&mut self, bits: usize) -> usize {
        let bound = 1 << self.below(bits + 1);
        self.below(bound)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    kind: usize,
    pub len: usize,
    root: usize,
}

impl Call {
    /// A collective of fewer than `2^bits` elements.
    pub fn random(random: &mut Random, size: usize, bits: usize) -> Self {
        Self { kind: random.below(6), len: random.scaled(bits), root: random.below(size) }
    }

    /// Makes the call, and checks every element of the result. `salt` tells one call's data from the next's.
    pub fn make(self, world: &mut World, salt: usize) -> Result<()> {
        let ((rank, size), Self { len, root, .. }) = (world.place(), self);
        let base = |at: usize| ((at + salt) % 1009 + 1) as u32;
        let data = |rank: usize, len| Vec::from_iter((0..len).map(|at| base(at) * (rank as u32 + 1)));
        let counts = |len: usize| Vec::from_iter((0..size).map(|rank| len * ((rank + root) % 3) / size));
        let joined =
            |counts: &[usize]| Vec::from_iter((0..size).map(|rank| data(rank, counts[rank]))).concat();
        let exact = match self.kind {
            0 => world.barrier().map(|()| true)?,
            1 => {
                let mut values = data(rank, len);
                world.broadcast(&mut values, root)?;
                values == data(root, len)
            }
            2 => {
                let mut values = data(rank, len);
                world.allreduce(&mut values, Op::Sum)?;
                values == data(size * (size + 1) / 2 - 1, len)
            }
            3 => world.allgather(&data(rank, len / size))? == joined(&vec![len / size; size]),
            4 => world.allgatherv(&data(rank, counts(len)[rank]))?.into_vec() == joined(&counts(len)),
            _ => {
                let counts = counts(len);
                let mut all = vec![0; counts.iter().sum()];
                world.allgatherv_into(&data(rank, counts[rank]), &counts, &mut all)?;
                all == joined(&counts)
            }
        };
        assert!(exact, "{self:?} gave a wrong result");
        Ok(())
    }
}

/// What happens to the victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mishap {
    Nothing,
    /// Stopped, and soon continued.
    Pause,
    Kill,
    /// Stopped for good.
    Freeze,
    Panic,
    Abort,
    Leave,
    Mismatch,
    Invalid,
    Cancel,
}

#[derive(Debug)]
pub struct Schedule {
    pub setup: Setup,
    pub size: usize,
    /// Each call, with a rank that is late for it and by how much.
    pub calls: Vec<(Call, usize, Duration)>,
    pub mishap: Mishap,
    pub victim: usize,
    /// The call at whose start the mishap comes. A signal comes `delay` later, wherever the victim is by then.
    pub at: usize,
    pub delay: Duration,
    pub pause: Duration,
    /// Whether ranks end with `process::exit` on an error, rather than by dropping the world.
    pub abrupt: bool,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        use Mishap::*;
        let random = &mut Random(seed);
        let micros = |time: usize| Duration::from_micros(time as u64);
        let size = random.pick(&[2, 2, 3, 3, 4, 4, 5, 6, 7, 9]);
        let calls = Vec::from_iter(
            (0..2 + random.below(8))
                .map(|_| (Call::random(random, size, 19), random.below(size), micros(random.scaled(14)))),
        );
        Self {
            setup: random.pick(&Vec::from_iter(Setup::all())),
            size,
            mishap: random.pick(&[
                Nothing, Pause, Pause, Kill, Kill, Kill, Kill, Freeze, Panic, Abort, Leave, Mismatch,
                Mismatch, Invalid, Cancel,
            ]),
            victim: random.below(size),
            at: random.below(calls.len()),
            delay: micros(random.scaled(14)),
            pause: micros(random.below(300_000)),
            abrupt: random.below(2) == 0,
            calls,
        }
    }
}
