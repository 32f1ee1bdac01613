//! A call whose element type is known only at run time, made or started on a world.

use std::pin::Pin;

use pyo3::PyResult;
use rankwise::{Element, Op, Pending, Result, World};

use crate::{
    buffer::{Access, Arrays, Buffer, Buffers, Slice},
    element::{Dtype, with_type},
    request::{self, Task},
};

/// Each has an input and an output. A call that works in place has only the output.
#[derive(Clone, Copy)]
pub enum Collective {
    Barrier,
    Broadcast { root: usize },
    Allreduce(Op),
    AllreduceMany(Op),
    Reduce { op: Op, root: usize },
    ReduceInPlace { op: Op, root: usize },
    Allgather,
    AllgatherInPlace,
    AllgatherList,
    AllgatherListInPlace,
    ReduceScatter(Op),
    ReduceScatterInPlace(Op),
    ReduceScatterList(Op),
    ReduceScatterListInPlace(Op),
    Gather { root: usize },
    GatherList { root: usize },
    Scatter { root: usize },
    ScatterList { root: usize },
    Alltoall,
    AlltoallList,
}

impl Collective {
    /// What `rank` does with array number `index` of the output.
    fn access(self, rank: usize, index: usize) -> Access {
        use Collective::*;
        match self {
            Broadcast { root } if root == rank => Access::Read,
            Allreduce(_) | AllreduceMany(_) | ReduceInPlace { .. } => Access::Both,
            AllgatherInPlace | ReduceScatterInPlace(_) => Access::Both,
            AllgatherListInPlace | ReduceScatterListInPlace(_) if index == rank => Access::Both,
            ReduceScatterListInPlace(_) => Access::Read,
            _ => Access::Write,
        }
    }
}

type Running<'a> = Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;

pub struct Call {
    collective: Collective,
    dtype: Dtype,
    input: Vec<Buffer>,
    output: Vec<Buffer>,
}

impl Call {
    /// This copies what has to be copied, so it should run without the GIL.
    pub fn new(collective: Collective, rank: usize, input: Arrays, output: Arrays) -> PyResult<Self> {
        let dtype = input.dtype_with(&output)?;
        let (input, output) = Buffer::of_call(input, output, |index| collective.access(rank, index))?;
        Ok(Self { collective, dtype, input, output })
    }

    pub fn run(self, world: &mut World) -> Running<'_> {
        world.set_datatype(self.dtype.datatype);
        with_type!(self.dtype.scalar, T => Box::pin(self.run_as::<T>(world)))
    }

    pub fn start(self, world: &mut World) -> Task {
        world.set_datatype(self.dtype.datatype);
        with_type!(self.dtype.scalar, T => self.start_as::<T>(world))
    }

    async fn run_as<T: Element>(self, world: &mut World) -> Result<()> {
        use Collective::*;
        let (inputs, mut outputs) = (Slice::<T>::list(self.input), Slice::<T>::list(self.output));
        let input = inputs.first().map_or(&[][..], Slice::as_ref);
        match self.collective {
            Barrier => world.barrier().await,
            Broadcast { root } => world.broadcast(only(&mut outputs), root).await,
            Allreduce(op) => world.allreduce(only(&mut outputs), op).await,
            AllreduceMany(op) => world.allreduce_many(&mut outputs, op).await,
            Reduce { op, root } => world.reduce(input, only(&mut outputs), op, root).await,
            ReduceInPlace { op, root } => world.reduce_in_place(only(&mut outputs), op, root).await,
            Allgather => world.allgather_into(input, only(&mut outputs)).await,
            AllgatherInPlace => world.allgather_in_place(only(&mut outputs)).await,
            AllgatherList => world.allgather_list(input, &mut outputs).await,
            AllgatherListInPlace => world.allgather_list_in_place(&mut outputs).await,
            ReduceScatter(op) => world.reduce_scatter(input, only(&mut outputs), op).await,
            ReduceScatterInPlace(op) => world.reduce_scatter_in_place(only(&mut outputs), op).await,
            ReduceScatterList(op) => world.reduce_scatter_list(&inputs, only(&mut outputs), op).await,
            ReduceScatterListInPlace(op) => world.reduce_scatter_list_in_place(&mut outputs, op).await,
            Gather { root } => world.gather_into(input, only(&mut outputs), root).await,
            GatherList { root } => world.gather_list(input, &mut outputs, root).await,
            Scatter { root } => world.scatter(input, only(&mut outputs), root).await,
            ScatterList { root } => world.scatter_list(&inputs, only(&mut outputs), root).await,
            Alltoall => world.alltoall(input, only(&mut outputs)).await,
            AlltoallList => world.alltoall_list(&inputs, &mut outputs).await,
        }?;
        outputs.write_back();
        Ok(())
    }

    fn start_as<T: Element>(self, world: &mut World) -> Task {
        use Collective::*;
        let (Self { collective, input, output, .. }, one, list) = (self, Slice::<T>::one, Slice::<T>::list);
        match collective {
            Barrier => task(world.start_barrier()),
            Broadcast { root } => task(world.start_broadcast(one(output), root)),
            Allreduce(op) => task(world.start_allreduce(one(output), op)),
            AllreduceMany(op) => task(world.start_allreduce_many(list(output), op)),
            Reduce { op, root } => task(world.start_reduce(one(input), one(output), op, root)),
            ReduceInPlace { op, root } => task(world.start_reduce_in_place(one(output), op, root)),
            Allgather => task(world.start_allgather(one(input), one(output))),
            AllgatherInPlace => task(world.start_allgather_in_place(one(output))),
            AllgatherList => task(world.start_allgather_list(one(input), list(output))),
            AllgatherListInPlace => task(world.start_allgather_list_in_place(list(output))),
            ReduceScatter(op) => task(world.start_reduce_scatter(one(input), one(output), op)),
            ReduceScatterInPlace(op) => task(world.start_reduce_scatter_in_place(one(output), op)),
            ReduceScatterList(op) => task(world.start_reduce_scatter_list(list(input), one(output), op)),
            ReduceScatterListInPlace(op) => task(world.start_reduce_scatter_list_in_place(list(output), op)),
            Gather { root } => task(world.start_gather_into(one(input), one(output), root)),
            GatherList { root } => task(world.start_gather_list(one(input), list(output), root)),
            Scatter { root } => task(world.start_scatter(one(input), one(output), root)),
            ScatterList { root } => task(world.start_scatter_list(list(input), one(output), root)),
            Alltoall => task(world.start_alltoall(one(input), one(output))),
            AlltoallList => task(world.start_alltoall_list(list(input), list(output))),
        }
    }
}

/// The output of a call that takes no list. It is empty on a rank that has none.
fn only<T: Element>(outputs: &mut [Slice<T>]) -> &mut [T] {
    outputs.first_mut().map_or(&mut [], Slice::as_mut)
}

/// Like [`Call::new`], this and [`start_recv`] may copy.
pub fn start_send(world: &mut World, data: Arrays, to: usize, tag: u32) -> PyResult<Task> {
    let dtype = data.dtype()?;
    let (input, _) = Buffer::of_call(data, Arrays::default(), |_| Access::Write)?;
    world.set_datatype(dtype.datatype);
    Ok(with_type!(dtype.scalar, T => task(world.start_send(Slice::<T>::one(input), to, tag))))
}

/// With no `from`, any rank may be the sender.
pub fn start_recv(world: &mut World, data: Arrays, from: Option<usize>, tag: u32) -> PyResult<Task> {
    let dtype = data.dtype()?;
    let (_, output) = Buffer::of_call(Arrays::default(), data, |_| Access::Write)?;
    world.set_datatype(dtype.datatype);
    Ok(with_type!(dtype.scalar, T => match (Slice::<T>::one(output), from) {
        (output, Some(from)) => request::task(world.start_recv(output, from, tag), move |output| {
            output.write_back();
            Some(from)
        }),
        (output, None) => request::task(world.start_recv_any(output, tag), |(output, from): (Slice<T>, _)| {
            output.write_back();
            Some(from)
        }),
    }))
}

fn task(pending: Pending<impl Buffers + Send + 'static>) -> Task {
    request::task(pending, |buffers| {
        buffers.write_back();
        None
    })
}
