//! Started calls go on, or fail, while their caller has left a future alone or has dropped the world.

use std::{
    pin::{Pin, pin},
    task::{Context, Waker},
    time::{Duration, Instant},
};

use rankwise::{
    ErrorKind::{Cancelled, InvalidArgument, RankLeft},
    Op, World, blocking,
};
use tokio::runtime::{Builder, Runtime};

use crate::{
    common::{DEADLINE, eventually},
    job::{assert_error, on_ranks},
    messages::LARGE,
    model::{assert_same, data},
};

fn is_pending(future: Pin<&mut impl Future>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

fn finish<F: Future>(future: F) -> F::Output {
    runtime().block_on(async { tokio::time::timeout(DEADLINE, future).await.expect("a call hung") })
}

#[test]
fn started_calls_go_on_while_a_future_that_was_polled_once_is_left_alone() {
    on_ranks(&[2], |mut world| {
        for call in ["recv", "recv_any", "send", "barrier"] {
            let mut group = world.duplicate().unwrap();
            if world.rank() == 1 {
                world.barrier().unwrap();
                group.send(&data::<u64>(1, LARGE), 0, 1).unwrap();
                assert_same(&group.recv_vec::<u64>(0, 1).unwrap(), &data(0, LARGE), call);
                assert_eq!(group.allreduce_one(2, Op::Sum).unwrap(), 3);
                world.barrier().unwrap();
                match call {
                    "send" => assert_eq!(group.recv_vec::<u8>(0, 2).unwrap(), [5]),
                    "barrier" => group.barrier().unwrap(),
                    _ => group.send(&[5u8], 0, 2).unwrap(),
                }
                continue;
            }
            let mut group = World::from(group);
            let received = group.start_recv(vec![0u64; LARGE], 1, 1);
            let (sent, sum) =
                (group.start_send(data::<u64>(0, LARGE), 1, 1), group.start_allreduce([1], Op::Sum));
            let mut future = pin!(async {
                let mut got = [0u8];
                match call {
                    "recv" => group.recv(&mut got, 1, 2).await.map(|()| assert_eq!(got, [5])),
                    "recv_any" => {
                        group.recv_any(&mut got, 2).await.map(|from| assert_eq!((from, got), (1, [5])))
                    }
                    "send" => group.send(&[5u8], 1, 2).await,
                    _ => group.barrier().await,
                }
            });
            // A small send waits only for its link to open.
            let waits = is_pending(future.as_mut());
            assert!(waits || call == "send");
            world.barrier().unwrap();
            assert_same(&finish(received).unwrap(), &data(1, LARGE), call);
            finish(sent).unwrap();
            assert_eq!(finish(sum).unwrap(), [3]);
            world.barrier().unwrap();
            if waits {
                finish(future).unwrap();
            }
        }
    });
}

#[test]
fn a_started_receive_learns_of_a_failure_although_a_later_receive_was_forgotten() {
    on_ranks(&[2], |mut world| {
        for kind in [RankLeft, InvalidArgument] {
            let mut group = world.duplicate().unwrap();
            if world.rank() == 1 {
                world.barrier().unwrap();
                assert!(kind == RankLeft || group.send(&[0u8], 9, 0).is_err());
                drop(group);
            } else {
                let (mut group, mut unused) = (World::from(group), [0u8]);
                let pending = group.start_recv([0u8], 1, 0);
                let mut forgotten = Box::pin(group.recv(&mut unused, 1, 1));
                assert!(is_pending(forgotten.as_mut()));
                std::mem::forget(forgotten);
                world.barrier().unwrap();
                // That a peer has left is no failure until somebody waits for it.
                assert!(kind == RankLeft || pending.wait_timeout(DEADLINE));
                assert_error(finish(pending).unwrap_err(), kind, &[1], &[]);
            }
            // A rank that waits here is not stuck in `group`.
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_duplicate_that_is_dropped_after_the_others_have_finished_theirs_breaks_their_new_world() {
    on_ranks(&[2], |mut world| {
        // The dropped call must wait, and the other rank's must not: so rank 0 comes first, on a link that is open.
        let mut parent = world.duplicate().unwrap();
        parent.barrier().unwrap();
        if world.rank() == 0 {
            let mut parent = World::from(parent);
            let mut loser = Box::pin(parent.duplicate());
            assert!(is_pending(loser.as_mut()));
            world.barrier().unwrap();
            world.barrier().unwrap();
            drop(loser);
            world.barrier().unwrap();
        } else {
            world.barrier().unwrap();
            let mut orphan = parent.duplicate().unwrap();
            world.barrier().unwrap();
            assert_error(orphan.barrier().unwrap_err(), Cancelled, &[0], &["dropped duplicate"]);
            world.barrier().unwrap();
        }
    });
}

#[test]
fn started_calls_end_well_after_their_world_was_dropped() {
    on_ranks(&[2], |mut world| {
        for blocks in [false, true] {
            let (mut group, rank) = (world.duplicate().unwrap(), world.rank());
            if rank == 1 {
                world.barrier().unwrap();
            }
            let sum = group.start_allreduce([rank + 1], Op::Sum);
            let sent = group.start_send(data::<u64>(rank, LARGE), 1 - rank, 0);
            let received = group.start_recv(vec![0u64; LARGE], 1 - rank, 0);
            if blocks {
                drop(group)
            } else {
                drop(World::from(group))
            }
            if rank == 0 {
                world.barrier().unwrap();
            }
            assert_eq!(finish(sum).unwrap(), [3]);
            assert_same(&finish(received).unwrap(), &data(1 - rank, LARGE), blocks);
            finish(sent).unwrap();
        }
    });
}

#[test]
fn dropping_an_async_world_does_not_wait_for_its_started_call() {
    on_ranks(&[2], |mut world| {
        // A drop that waited would take a quarter of a second every time, so one quick drop shows that none does.
        eventually("a quick drop", || {
            let mut group = World::from(world.duplicate().unwrap());
            let mut quick = 1;
            if world.rank() == 0 {
                let (pending, began) = (group.start_barrier(), Instant::now());
                drop(group);
                quick = u8::from(began.elapsed() < Duration::from_millis(200));
                world.barrier().unwrap();
                finish(pending).unwrap();
            } else {
                world.barrier().unwrap();
                blocking::World::from(group).barrier().unwrap();
            }
            (world.allreduce_one(quick, Op::Min).unwrap() == 1).then_some(())
        });
    });
}
