//! The world itself: its getters, its two faces, its spans and its addresses.

use std::{
    net::{IpAddr, Ipv6Addr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rankwise::{Config, Op, Transport, World, blocking};
use tracing::{Event, Metadata, Subscriber, span};

use crate::{
    common::reserve_port,
    job::on_ranks,
    model::{assert_same, data, reduced},
};

#[test]
fn a_process_without_a_launcher_is_a_world_of_one() {
    let mut world = blocking::World::init().unwrap();
    assert_eq!((world.rank(), world.size(), world.local_rank(), world.local_size()), (0, 1, 0, 1));
    assert_eq!(world.allreduce_one(2.5, Op::Mean).unwrap(), 2.5);
    assert_eq!(world.allgather(&[1, 2]).unwrap(), [1, 2]);
    world.close().unwrap();
}

#[test]
fn async_and_blocking_ranks_work_together_and_convert() {
    fn shareable<T: Send + Sync>(value: T) -> T {
        value
    }
    on_ranks(&[4], |world| {
        let rank = world.rank();
        assert_eq!((world.local_rank(), world.local_size(), world.job_rank(3)), (rank, 4, 3));
        let mut world = shareable(world);
        for len in [3, 300_000] {
            let mut buffer = data::<i32>(rank, len);
            // The others wait for long enough to fall asleep.
            if rank == len % 4 {
                std::thread::sleep(Duration::from_millis(30));
            }
            if rank % 2 == 0 {
                world.allreduce(&mut buffer, Op::Sum).unwrap();
            } else {
                let mut other_face = shareable(World::from(world));
                let task = async move {
                    other_face.allreduce(&mut buffer, Op::Sum).await.map(|()| (other_face.into(), buffer))
                };
                // This runtime has no I/O driver and no timer.
                let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
                (world, buffer) = runtime.block_on(runtime.spawn(task)).unwrap().unwrap();
            }
            assert_same(&buffer, &reduced(4, len, Op::Sum).unwrap(), "sum");
        }
        world.close().unwrap();
    });
}

#[test]
fn nobody_leaves_a_barrier_before_the_last_arrives() {
    on_ranks(&[2, 9], |mut world| {
        let late = world.rank() == world.size() - 1;
        let began = Instant::now();
        world.barrier().unwrap();
        if late {
            std::thread::sleep(Duration::from_millis(200));
        }
        world.barrier().unwrap();
        assert!(began.elapsed() >= Duration::from_millis(200));
    });
}

#[tokio::test]
async fn ranks_on_one_thread_meet_at_rank_0_over_ipv4_and_ipv6() {
    for ip in [IpAddr::from([127, 0, 0, 1]), Ipv6Addr::LOCALHOST.into()] {
        let (_reserved, addr) = reserve_port(ip);
        let rank = async |rank: usize| {
            let config = Config::new().rank(rank).size(2).addr(addr.to_string()).transport(Transport::Tcp);
            let mut world = World::init_with(config).await?;
            let all = world.allgather(&[rank + 10]).await?;
            world.close().await.map(|()| all)
        };
        let both =
            tokio::time::timeout(Duration::from_secs(60), async { tokio::try_join!(rank(1), rank(0)) });
        assert_eq!(both.await.unwrap().unwrap(), (vec![10, 11], vec![10, 11]));
    }
}

/// Notes the name of each span.
struct Spans(Arc<Mutex<Vec<&'static str>>>);

impl Subscriber for Spans {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
        self.0.lock().unwrap().push(span.metadata().name());
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn each_call_has_one_span() {
    on_ranks(&[2], |mut world| {
        let names = Arc::default();
        tracing::subscriber::with_default(Spans(Arc::clone(&names)), || {
            world.barrier().unwrap();
            world.allreduce_one(1, Op::Sum).unwrap();
            world.allgatherv(&[1]).unwrap();
        });
        assert_eq!(*names.lock().unwrap(), ["barrier", "allreduce", "allgatherv"]);
    });
}
