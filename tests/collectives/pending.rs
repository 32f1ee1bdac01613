//! The ways to learn how a started call has ended.

use std::{
    sync::{Arc, Mutex, mpsc},
    thread::sleep,
    time::Duration,
};

use rankwise::{
    ErrorKind::{Aborted, Mismatch},
    Op, testing,
};

use crate::{
    common::{DEADLINE, eventually},
    job::{assert_error, on_ranks},
};

#[test]
fn a_call_goes_on_after_a_look_and_after_a_wait_that_timed_out() {
    on_ranks(&[2], |mut world| {
        let mut signal = world.duplicate().unwrap();
        if world.rank() == 1 {
            signal.barrier().unwrap();
            assert_eq!(world.allreduce_one(2, Op::Sum).unwrap(), 3);
            return world.send(&[9], 0, 0).unwrap();
        }
        let (sum, message) = (world.start_allreduce([1], Op::Sum), world.start_recv([0], 1, 0));
        for pending in [&sum, &message] {
            assert!(!pending.is_finished());
            assert!(
                !pending.wait_timeout(Duration::ZERO) && !pending.wait_timeout(Duration::from_millis(20))
            );
        }
        signal.barrier().unwrap();
        assert!(sum.wait_timeout(Duration::MAX) && sum.is_finished());
        eventually("the message", || message.is_finished().then_some(()));
        assert!(message.wait_timeout(Duration::ZERO));
        assert_eq!((sum.wait().unwrap(), message.wait().unwrap()), ([3], [9]));
    });
}

#[test]
fn buffers_come_back_after_an_error() {
    on_ranks(&[2], |mut world| {
        let (rank, peer) = (world.rank(), 1 - world.rank());
        let buffers = [100_000, 100_000, 4 + rank, 7, 7].map(|len| vec![rank; len]);
        let addresses = buffers.each_ref().map(|buffer| buffer.as_ptr());
        let [sent, received, reduced, queued, late] = buffers;
        let mut calls = vec![
            world.start_send(sent, peer, 0),
            world.start_recv(received, peer, 1),
            world.start_allreduce(reduced, Op::Sum),
            world.start_broadcast(queued, 0),
        ];
        world.barrier().unwrap_err();
        calls.push(world.start_recv(late, peer, 0));
        for (pending, address) in calls.into_iter().zip(addresses) {
            let (buffer, result) = pending.wait_with_buffer();
            assert_eq!(buffer.as_ptr(), address);
            assert_error(result.unwrap_err(), Mismatch, &[0, 1], &["#1"]);
        }
    });
}

#[test]
fn callbacks_run_in_order_and_one_that_blocks_or_panics_holds_up_no_call() {
    on_ranks(&[2], |mut world| {
        let ((release, released), (done, sums)) = (mpsc::channel(), mpsc::channel());
        world.start_barrier().on_finish(move |(), _| released.recv_timeout(DEADLINE).unwrap());
        world.start_barrier().on_finish(|(), _| panic!("a callback's own panic"));
        for number in 0..20 {
            let (pending, done) = (world.start_allreduce([number + world.rank()], Op::Sum), done.clone());
            assert!(number % 2 == 0 || pending.wait_timeout(DEADLINE));
            pending.on_finish(move |[sum], result| {
                sleep(Duration::from_millis(2));
                done.send(result.map(|()| sum).unwrap()).unwrap();
            });
        }
        world.barrier().unwrap();
        assert!(sums.try_recv().is_err());
        release.send(()).unwrap();
        world.close().unwrap();
        assert_eq!(Vec::from_iter(sums.try_iter()), Vec::from_iter((0..20).map(|number| 2 * number + 1)));
    });
}

#[test]
fn a_callback_may_start_calls_wait_for_them_and_close_the_world() {
    on_ranks(&[2], |world| {
        let (world, (done, results)) = (Arc::new(Mutex::new(Some(world))), mpsc::channel());
        let first = world.lock().unwrap().as_mut().unwrap().start_allreduce([1], Op::Sum);
        first.on_finish(move |sum, _| {
            let mut world = world.lock().unwrap().take().unwrap();
            let again = world.start_allreduce(sum, Op::Sum).wait();
            done.send(world.close().and(again)).unwrap();
        });
        assert_eq!(results.recv_timeout(DEADLINE).unwrap().unwrap(), [4]);
    });
}

#[test]
fn close_waits_for_callbacks_that_callbacks_add_and_from_another_worlds_callback() {
    testing::run(1, |mut world| {
        let (mut other, (done, order)) = (world.duplicate().unwrap(), mpsc::channel());
        let slowly = move |name: &'static str| {
            sleep(Duration::from_millis(30));
            done.send(name).unwrap();
        };
        let (first, second, slowly_too) = (world.start_barrier(), world.start_barrier(), slowly.clone());
        first.on_finish(move |(), _| {
            other.start_barrier().on_finish(move |(), _| (0..2).for_each(|_| slowly_too("other")));
            other.close().unwrap();
            second.on_finish(move |(), _| slowly("added"));
        });
        world.close().unwrap();
        assert_eq!(Vec::from_iter(order.try_iter()), ["other", "other", "added"]);
    });
}

#[test]
fn close_of_a_broken_world_waits_for_the_callbacks_of_the_calls_that_it_fails() {
    testing::run(1, |mut world| {
        let (done, results) = mpsc::channel();
        world.start_recv([0u8], 0, 0).on_finish(move |_, result| {
            sleep(Duration::from_millis(50));
            done.send(result).unwrap();
        });
        world.abort("enough");
        assert_error(world.close().unwrap_err(), Aborted, &[0], &["enough"]);
        assert_error(results.try_recv().unwrap().unwrap_err(), Aborted, &[0], &["enough"]);
    });
}
