//! A call whose element type is known only at run time, made or started on a world.

use std::pin::Pin;

use pyo3::PyResult;
use rankwise::{Element, Op, Pending, Result, World};

use crate::{
    buffer::{Access, Arrays, Buffer, Buffers, Slice},
    element::{Scalar, with_type},
    request::{self, Task},
};

/// Each has an input and an output. A call that works in place has only the output.
pub enum Collective {
    Barrier,
    Broadcast { root: usize },
    Allreduce(Op),
    Reduce { op: Op, root: usize },
    ReduceInPlace { op: Op, root: usize },
    Allgather,
    AllgatherInPlace,
    Allgatherv(Vec<usize>),
    ReduceScatter(Op),
    ReduceScatterInPlace(Op),
    ReduceScatterv(Vec<usize>, Op),
    Gather { root: usize },
    Scatter { root: usize },
    Alltoall,
    Alltoallv { sent: Vec<usize>, received: Vec<usize> },
}

type Running<'a> = Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;

pub struct Call {
    collective: Collective,
    scalar: Scalar,
    input: Buffer,
    output: Buffer,
}

impl Call {
    /// This copies what has to be copied, so it should run without the GIL.
    pub fn new(
        collective: Collective,
        rank: usize,
        scalar: Scalar,
        input: Arrays,
        output: Arrays,
    ) -> PyResult<Self> {
        use Collective::*;
        let access = match collective {
            Broadcast { root } if root == rank => Access::Read,
            Allreduce(_) | AllgatherInPlace => Access::Both,
            ReduceInPlace { .. } | ReduceScatterInPlace(_) => Access::Both,
            _ => Access::Write,
        };
        let (input, output) = Buffer::pair(input, output, access)?;
        Ok(Self { collective, scalar, input, output })
    }

    pub fn run(self, world: &mut World) -> Running<'_> {
        with_type!(self.scalar, T => Box::pin(self.run_as::<T>(world)))
    }

    pub fn start(self, world: &mut World) -> Task {
        with_type!(self.scalar, T => self.start_as::<T>(world))
    }

    async fn run_as<T: Element>(self, world: &mut World) -> Result<()> {
        use Collective::*;
        let mut buffers = (self.input.typed::<T>(), self.output.typed::<T>());
        let (input, output) = (buffers.0.as_ref(), buffers.1.as_mut());
        match self.collective {
            Barrier => world.barrier().await,
            Broadcast { root } => world.broadcast(output, root).await,
            Allreduce(op) => world.allreduce(output, op).await,
            Reduce { op, root } => world.reduce(input, output, op, root).await,
            ReduceInPlace { op, root } => world.reduce_in_place(output, op, root).await,
            Allgather => world.allgather_into(input, output).await,
            AllgatherInPlace => world.allgather_in_place(output).await,
            Allgatherv(counts) => world.allgatherv_into(input, &counts, output).await,
            ReduceScatter(op) => world.reduce_scatter(input, output, op).await,
            ReduceScatterInPlace(op) => world.reduce_scatter_in_place(output, op).await,
            ReduceScatterv(counts, op) => world.reduce_scatterv(input, &counts, output, op).await,
            Gather { root } => world.gather_into(input, output, root).await,
            Scatter { root } => world.scatter(input, output, root).await,
            Alltoall => world.alltoall(input, output).await,
            Alltoallv { sent, received } => world.alltoallv_into(input, &sent, output, &received).await,
        }?;
        buffers.write_back();
        Ok(())
    }

    fn start_as<T: Element>(self, world: &mut World) -> Task {
        use Collective::*;
        let (input, output) = (self.input.typed::<T>(), self.output.typed::<T>());
        match self.collective {
            Barrier => task(world.start_barrier()),
            Broadcast { root } => task(world.start_broadcast(output, root)),
            Allreduce(op) => task(world.start_allreduce(output, op)),
            Reduce { op, root } => task(world.start_reduce(input, output, op, root)),
            ReduceInPlace { op, root } => task(world.start_reduce_in_place(output, op, root)),
            Allgather => task(world.start_allgather(input, output)),
            AllgatherInPlace => task(world.start_allgather_in_place(output)),
            Allgatherv(counts) => task(world.start_allgatherv_into(input, &counts, output)),
            ReduceScatter(op) => task(world.start_reduce_scatter(input, output, op)),
            ReduceScatterInPlace(op) => task(world.start_reduce_scatter_in_place(output, op)),
            ReduceScatterv(counts, op) => task(world.start_reduce_scatterv(input, &counts, output, op)),
            Gather { root } => task(world.start_gather_into(input, output, root)),
            Scatter { root } => task(world.start_scatter(input, output, root)),
            Alltoall => task(world.start_alltoall(input, output)),
            Alltoallv { sent, received } => task(world.start_alltoallv_into(input, &sent, output, &received)),
        }
    }
}

pub fn start_allreduce_many(world: &mut World, scalar: Scalar, buffers: Vec<Buffer>, op: Op) -> Task {
    with_type!(scalar, T => task(world.start_allreduce_many(buffers.into_iter().map(Buffer::typed::<T>).collect(), op)))
}

pub fn start_send(world: &mut World, scalar: Scalar, input: Buffer, to: usize, tag: u32) -> Task {
    with_type!(scalar, T => task(world.start_send(input.typed::<T>(), to, tag)))
}

/// With no `from`, any rank may be the sender.
pub fn start_recv(world: &mut World, scalar: Scalar, output: Buffer, from: Option<usize>, tag: u32) -> Task {
    with_type!(scalar, T => match from {
        Some(from) => request::task(world.start_recv(output.typed::<T>(), from, tag), move |output| {
            output.write_back();
            Some(from)
        }),
        None => request::task(world.start_recv_any(output.typed::<T>(), tag), |(output, from): (Slice<T>, _)| {
            output.write_back();
            Some(from)
        }),
    })
}

fn task(pending: Pending<impl Buffers + Send + 'static>) -> Task {
    request::task(pending, |buffers| {
        buffers.write_back();
        None
    })
}
