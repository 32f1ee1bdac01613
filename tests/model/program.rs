//! What a job does: one list of steps, of which each rank carries out its own, in order.
//!
//! Ranks are numbered as in the job, and worlds by their place in [`Program::worlds`].

use rankwise::Op;

/// A started send goes under its message's id, and a started receive under that plus this.
pub const RECEIVE: usize = 1 << 20;

#[derive(Debug)]
pub struct Program {
    /// By rank, whether it uses the async API.
    pub is_async: Vec<bool>,
    /// The members of each world in rank order. The first world is the one from `init`.
    pub worlds: Vec<Vec<usize>>,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub enum Step {
    /// The ranks in `started` use the started form, under the call's id.
    Collective {
        world: usize,
        call: Collective,
        started: Vec<usize>,
    },
    Buckets {
        world: usize,
        call: Collective,
    },
    /// Makes the worlds numbered `into`, which share out the members of `world`, or some of them.
    Divide {
        world: usize,
        how: Division,
        into: Vec<usize>,
    },
    Send {
        message: Message,
        started: bool,
    },
    Recv {
        message: Message,
        how: Receive,
    },
    /// Each rank sends one of the messages and receives one, with `send_recv`.
    Ring(Vec<Message>),
    /// Messages of one receiver, tag, type and length, which `recv_any` takes as they come.
    RecvAny(Vec<Message>),
    /// Waits for the call that `rank` started under `id`.
    Wait {
        rank: usize,
        id: usize,
        how: Waiting,
    },
    Put(Entry),
    Get {
        rank: usize,
        entry: Entry,
    },
    /// `known` has all that was put in earlier steps.
    Fence {
        collecting: Vec<usize>,
        known: Vec<Entry>,
    },
    Sleep {
        rank: usize,
        millis: u64,
    },
    /// Waits until the store says that `leaver` has gone.
    AwaitExit {
        rank: usize,
        leaver: usize,
    },
    /// A barrier of the first world, which must fail for the lack of `leaver`.
    Miss {
        leaver: usize,
    },
    Exit {
        rank: usize,
        how: Exit,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Collective {
    /// Unique in the program. It seeds the data and the counts.
    pub id: usize,
    pub kind: Kind,
    pub element: Type,
    pub op: Op,
    /// In the call's own world.
    pub root: usize,
    /// Elements in a block. Where blocks differ, the most.
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// Unique in the program. It seeds the data.
    pub id: usize,
    pub world: usize,
    pub from: usize,
    pub to: usize,
    pub tag: u32,
    pub element: Type,
    pub len: usize,
}

/// A key of the store, and its value.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub id: usize,
    pub owner: usize,
    pub len: usize,
}

/// Declares an enum, and the list of its variants to draw from.
macro_rules! choices {
    ($($name:ident { $($variant:ident),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum $name { $($variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }
    )*};
}

choices! {
    Kind {
        Barrier, Broadcast, Allreduce, AllreduceOne, AllreduceMany, Reduce, ReduceScatter, ReduceScatterv,
        Allgather, AllgatherInto, Allgatherv, AllgathervInto, AllgathervInPlace, Gather, Gatherv,
        Scatter, Scatterv, Alltoall, Alltoallv, AlltoallvInto, BroadcastValue, AllgatherValue, AllreduceWith,
        AllreduceInto, Scan, Exscan, AllgatherInPlace, GatherInto, GathervInto, ScattervInto,
        ReduceInPlace, ReduceScatterInPlace, ReduceScattervInPlace, ReduceScatterToF32, ReduceScattervToF32,
        AllgatherList, AllgatherListInPlace, ReduceScatterList, ReduceScatterListInPlace, GatherList, ScatterList,
        AlltoallList,
    }
    Type { U8, Bf16, F32, I64 }
    Division { Split, SplitOptional, Duplicate, ByHost }
    Receive { Slice, Vec, Started }
    Waiting { Wait, Await, IsFinished, Timeout, WithBuffer, Callback }
    Exit { Close, Drop, Return }
}

impl Type {
    pub fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::Bf16 => 2,
            Self::F32 => 4,
            Self::I64 => 8,
        }
    }

    pub fn ops(self) -> &'static [Op] {
        match self {
            Self::U8 | Self::I64 => &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor],
            Self::Bf16 | Self::F32 => &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Mean],
        }
    }
}

/// Calls a generic function for the element type that a [`Type`] names.
macro_rules! typed {
    ($element:expr, $function:ident $arguments:tt) => {
        match $element {
            $crate::program::Type::U8 => $function::<u8> $arguments,
            $crate::program::Type::Bf16 => $function::<rankwise::half::bf16> $arguments,
            $crate::program::Type::F32 => $function::<f32> $arguments,
            $crate::program::Type::I64 => $function::<i64> $arguments,
        }
    };
}
pub(crate) use typed;
