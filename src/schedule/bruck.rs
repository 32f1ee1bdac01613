//! Bruck's alltoall, in radix `k`, for small blocks among many ranks.
//!
//! A block has a distance to travel, from its source up to its destination, modulo `p`. In round `j` it moves by
//! digit `j` of that distance, in one frame with all the blocks that have the same digit. Frames are packed in the
//! output, a block in each step, and each round's are received in an area of scratch of their own.
//!
//! Cost: `⌈log_k p⌉` rounds of `p − 1` local copies and one step with frames, then `p` copies. In each round a rank
//! sends about `n(k − 1)/k` bytes, to `k − 1` others. Any `p` from 2.

use super::step::{Algorithm, Buffer, Span, Step};

pub(crate) struct Bruck {
    pub rank: usize,
    pub size: usize,
    /// In bytes.
    pub block: usize,
    pub radix: usize,
}

impl Bruck {
    fn rounds(&self) -> usize {
        (self.size - 1).ilog(self.radix) as usize + 1
    }

    fn weight(&self, round: usize) -> usize {
        self.radix.pow(round as u32)
    }

    fn digit(&self, round: usize, distance: usize) -> usize {
        distance / self.weight(round) % self.radix
    }

    /// How many distances have a lower digit than this in that round, which is where its frame starts.
    fn below(&self, round: usize, digit: usize) -> usize {
        let (run, period) = (digit * self.weight(round), self.weight(round + 1));
        self.size / period * run + run.min(self.size % period)
    }

    /// The place of the block with that distance among a round's frames.
    fn packed(&self, round: usize, distance: usize) -> usize {
        let weight = self.weight(round);
        self.below(round, self.digit(round, distance))
            + distance / self.weight(round + 1) * weight
            + distance % weight
    }

    /// Where the block with that distance lies after that many rounds.
    fn after(&self, rounds: usize, distance: usize) -> Span {
        match (0..rounds).rfind(|&round| self.digit(round, distance) > 0) {
            Some(round) => self.blocks(Buffer::Scratch, round * self.size + self.packed(round, distance), 1),
            None => self.blocks(Buffer::Input, (self.rank + distance) % self.size, 1),
        }
    }

    fn blocks(&self, buffer: Buffer, first: usize, count: usize) -> Span {
        Span { buffer, start: first * self.block, len: count * self.block }
    }
}

impl Algorithm for Bruck {
    fn steps(&self) -> usize {
        (self.rounds() + 1) * self.size
    }

    fn window(&self) -> usize {
        1
    }

    fn plan(&self, index: usize, step: &mut Step) {
        let Self { rank, size, .. } = *self;
        // Distance 0 comes last. Its block never moves, so in a round its step has the frames.
        let (round, distance) = (index / size, (index + 1) % size);
        let copy_to = |place| Some((self.after(round, distance), self.blocks(Buffer::Output, place, 1)));
        if round == self.rounds() {
            step.copy = copy_to((rank + size - distance) % size);
        } else if self.digit(round, distance) > 0 {
            step.copy = copy_to(self.packed(round, distance));
        } else if distance == 0 {
            for digit in (1..self.radix).take_while(|digit| digit * self.weight(round) < size) {
                let (first, jump) = (self.below(round, digit), digit * self.weight(round));
                let count = self.below(round, digit + 1) - first;
                step.send((rank + jump) % size, self.blocks(Buffer::Output, first, count));
                step.receive(
                    (rank + size - jump) % size,
                    self.blocks(Buffer::Scratch, round * size + first, count),
                );
            }
        }
    }

    fn scratch(&self) -> usize {
        self.rounds() * self.size * self.block
    }
}
