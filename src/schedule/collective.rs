//! What a collective must do, in bytes, whichever algorithm does it.

use std::ops::Range;

use crate::reduce::ElementType;

/// What a call needs done. Lengths are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Collective<'a> {
    Barrier,
    /// In the output buffer, in place.
    Allreduce {
        len: usize,
        widths: Widths,
    },
    /// Every rank's block reaches every output. A broadcast is the case in which one block is everything.
    Allgather {
        blocks: Blocks<'a>,
        in_place: bool,
    },
    /// The output of the first of `ranks` reaches the outputs of the rest of them, of which there must be some.
    Multicast {
        ranks: &'a [usize],
        len: usize,
    },
    /// Each block of the input is combined into its rank's output.
    ReduceScatter {
        blocks: Blocks<'a>,
        widths: Widths,
    },
    /// Each rank's input becomes its block of the root's output.
    Gather {
        blocks: Blocks<'a>,
        root: usize,
    },
    /// Each block of the root's input becomes its rank's output.
    Scatter {
        blocks: Blocks<'a>,
        root: usize,
    },
    /// Each block of the input goes to its rank, and each block of the output comes from its rank.
    Alltoall {
        sends: Blocks<'a>,
        receives: Blocks<'a>,
    },
    /// From the input into the output.
    AllreduceInto {
        len: usize,
        widths: Widths,
    },
    /// Each block of the output is combined into that block of its rank's output. The other blocks stay as they are.
    ReduceScatterInPlace {
        blocks: Blocks<'a>,
        widths: Widths,
    },
    /// A reduce-scatter whose results are as wide as partial results. The `blocks` are those of the results.
    ReduceScatterWidening {
        blocks: Blocks<'a>,
        widths: Widths,
    },
    /// In the output, in place. An exclusive scan leaves rank 0's as it is.
    Scan {
        len: usize,
        widths: Widths,
        inclusive: bool,
    },
}

/// The bytes of an element, and of a partial result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Widths {
    pub element: usize,
    pub partial: usize,
}

impl Widths {
    /// For data that is only moved.
    pub const BYTES: Self = Self { element: 1, partial: 1 };

    #[inline]
    pub fn of(element: ElementType) -> Self {
        Self { element: element.size(), partial: element.wide_size() }
    }
}

/// How a buffer divides among the ranks, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Blocks<'a> {
    Equal(usize),
    /// One rank's block is the whole buffer.
    Only {
        rank: usize,
        len: usize,
    },
    /// Where each block starts, and then where the last one ends.
    Starts(&'a [usize]),
}

impl Blocks<'_> {
    #[inline(always)]
    fn start(&self, of: usize) -> usize {
        match *self {
            Self::Equal(len) => of * len,
            Self::Only { rank, len } => len * usize::from(of > rank),
            Self::Starts(starts) => starts[of],
        }
    }

    #[inline(always)]
    pub fn of(&self, rank: usize) -> Range<usize> {
        self.of_all(rank..rank + 1)
    }

    #[inline(always)]
    pub fn of_all(&self, ranks: Range<usize>) -> Range<usize> {
        self.start(ranks.start)..self.start(ranks.end)
    }

    #[inline]
    pub fn longest(&self) -> usize {
        match *self {
            Self::Equal(len) | Self::Only { len, .. } => len,
            Self::Starts(starts) => starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0),
        }
    }
}
