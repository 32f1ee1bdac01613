//! Every future can move to another thread. The compiler does the checking.

use std::cell::Cell;

use rankwise::{Buckets, Config, Op, Pending, Result, World, half::bf16};

async fn every_call() -> Result<()> {
    let mut world = World::init().await?;
    World::init_with(Config::new()).await?.close().await?;
    let (input, output, counts) = (&[1.0f32], &mut [0.0f32], &[1]);
    world.barrier().await?;
    world.broadcast(output, 0).await?;
    world.allreduce(output, Op::Sum).await?;
    world.allreduce_one(1, Op::Sum).await?;
    world.allreduce_many(&mut [&mut output[..]], Op::Sum).await?;
    world.allreduce_named(&mut [("a", &mut output[..])], Op::Sum).await?;
    world.check_same(&[input]).await?;
    world.scope(|scope| scope.start_allgather(input, &mut *output).wait().map(drop))?;
    world.allgather(input).await?;
    world.allgather_into(input, output).await?;
    world.allgatherv(input).await?;
    world.allgatherv_into(input, counts, output).await?;
    world.allgatherv_in_place(output, counts).await?;
    world.reduce(input, output, Op::Sum, 0).await?;
    world.reduce_scatter(input, output, Op::Sum).await?;
    world.reduce_scatterv(input, counts, output, Op::Sum).await?;
    world.gather(input, 0).await?;
    world.gatherv(input, 0).await?;
    world.allreduce_into(input, output, Op::Sum).await?;
    world.allgather_in_place(output).await?;
    world.reduce_scatter_in_place(output, Op::Sum).await?;
    world.reduce_scatterv_in_place(output, counts, Op::Sum).await?;
    world.reduce_scatter_to_f32(&[bf16::ONE], output, Op::Sum).await?;
    world.reduce_scatterv_to_f32(&[bf16::ONE], counts, output, Op::Sum).await?;
    world.scan(output, Op::Sum).await?;
    world.exscan(output, Op::Sum).await?;
    world.gather_into(input, output, 0).await?;
    world.gatherv_into(input, counts, output, 0).await?;
    world.scatterv_into(input, counts, output, 0).await?;
    world.scatter(input, output, 0).await?;
    world.scatterv(input, counts, 0).await?;
    world.alltoall(input, output).await?;
    world.alltoallv(input, counts).await?;
    world.alltoallv_into(input, counts, output, counts).await?;
    world.allgather_list(input, &mut [&mut output[..]]).await?;
    world.allgather_list_in_place(&mut [&mut output[..]]).await?;
    world.reduce_scatter_list(&[input], output, Op::Sum).await?;
    world.reduce_scatter_list_in_place(&mut [&mut output[..]], Op::Sum).await?;
    world.gather_list(input, &mut [&mut output[..]], 0).await?;
    world.scatter_list(&[input], output, 0).await?;
    world.alltoall_list(&[input], &mut [&mut output[..]]).await?;

    // A value need not be `Sync`.
    world.broadcast_value(&mut Cell::new(1), 0).await?;
    world.allgather_value(Cell::new(1)).await?;
    world.allreduce_with(Cell::new(1), |left, _| left).await?;

    world.send(input, 0, 0).await?;
    world.recv(output, 0, 0).await?;
    world.send_recv(input, 0, output, 0, 0).await?;
    world.start_send([1], 0, 0).await?;
    world.start_recv([0], 0, 0).await?;
    world.send(input, 0, 0).await?;
    world.recv_any(output, 0).await?;
    world.send(input, 0, 0).await?;
    world.recv_vec::<f32>(0, 0).await?;
    world.start_broadcast_value(Cell::new(1), 0).await?;
    world.start_allgather_value(Cell::new(1)).with_buffer().await.1?;
    let pending: Pending<[i32; 1]> = world.start_allreduce([1], Op::Sum);
    pending.await?;

    let mut buckets: Buckets<f32> = world.register_buckets(&[("a", 1)], Op::Sum, 0).await?;
    world.mark_ready(&mut buckets, "a")?;
    world.finish_buckets(&mut buckets).await?;

    world.start_register_buckets::<f32>(&[("a", 1)], Op::Sum, 0).await?;
    world.start_split(0, 0).await?.unwrap().start_allreduce_one(1, Op::Sum).await?;

    world.sync_state(&mut 0, &mut [&mut output[..]]).await?;

    let _ = world.begin_step(&mut 0, &mut [&mut output[..]]).await?;

    // A job of one process cannot shrink.
    assert!(world.shrink().await.is_err() && world.recover(&mut 0, &mut Cell::new(1)).await.is_err());

    world.split_optional(None, 0).await?;
    world.split(0, 0).await?.duplicate().await?.split_by_host().await?;
    world.close().await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn every_call_runs_in_a_spawned_task() {
    tokio::spawn(every_call()).await.unwrap().unwrap();
}
