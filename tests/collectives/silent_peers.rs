//! A rank that is late or has left is named, however busy the others are with each other.

use std::{
    thread::{self, sleep},
    time::Duration,
};

use rankwise::{
    Error,
    ErrorKind::{RankLeft, Timeout},
    Result,
    blocking::World,
};

use crate::{
    common::DEADLINE,
    job::{assert_error, on_ranks},
};

const SHORT: Duration = Duration::from_millis(700);
const PAUSES: [Duration; 2] = [Duration::ZERO, Duration::from_millis(20)];

/// Ranks 0 and 1 exchange messages until their world fails.
fn exchange_until_error(world: &mut World, pause: Duration) -> Error {
    let peer = 1 - world.rank();
    loop {
        if let Err(error) = world.send_recv(&[0u8], peer, &mut [0u8], peer, 1) {
            assert!(!error.to_string().contains("send_recv"), "rank 2 has no part in that call: {error}");
            return error;
        }
        sleep(pause);
    }
}

#[test]
fn a_started_call_with_a_rank_that_has_left_fails_while_other_messages_move() {
    on_ranks(&[3], |mut world| {
        for (call, pause) in
            ["recv", "barrier"].into_iter().flat_map(|call| PAUSES.map(|pause| (call, pause)))
        {
            let mut group = world.duplicate().unwrap();
            if world.rank() == 2 {
                drop(group);
            } else {
                let outcome: Box<dyn FnOnce() -> Result<()>> = if call == "recv" {
                    let pending = group.start_recv([0u8], 2, 0);
                    Box::new(|| pending.wait().map(drop))
                } else {
                    let pending = group.start_barrier();
                    Box::new(|| pending.wait())
                };
                assert_error(exchange_until_error(&mut group, pause), RankLeft, &[2], &[]);
                assert_error(outcome().unwrap_err(), RankLeft, &[2], &[]);
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_wait_for_a_late_rank_times_out_while_other_calls_go_on() {
    on_ranks(&[3], |mut world| {
        for pause in PAUSES {
            let mut group = world.duplicate().unwrap();
            if world.rank() == 0 {
                group.set_timeout(Duration::from_secs(2));
                let pending = group.start_recv([0u8], 2, 0);
                let waiter = thread::spawn(|| pending.wait());
                exchange_until_error(&mut group, pause);
                assert_error(waiter.join().unwrap().unwrap_err(), Timeout, &[2], &[]);
            } else if world.rank() == 1 {
                assert_error(
                    exchange_until_error(&mut group, pause),
                    Timeout,
                    &[2],
                    &["not arrived at recv"],
                );
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn an_ordinary_receive_from_a_rank_that_has_left_fails_while_started_ones_move() {
    on_ranks(&[3], |mut world| {
        // More than could arrive before the test's deadline.
        const MESSAGES: usize = 20_000;
        let mut group = world.duplicate().unwrap();
        match world.rank() {
            0 => {
                (0..MESSAGES).for_each(|_| drop(group.start_recv([0u8], 1, 0)));
                assert_error(group.recv(&mut [0u8], 2, 0).unwrap_err(), RankLeft, &[2], &["recv"]);
            }
            1 => {
                while group.send(&[0u8], 0, 0).is_ok() {
                    sleep(Duration::from_millis(20));
                }
            }
            _ => drop(group),
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_receive_that_nobody_waits_for_outlasts_the_timeout_and_its_senders_leaving() {
    on_ranks(&[3], |mut world| {
        let mut group = world.duplicate().unwrap();
        if world.rank() == 2 {
            sleep(3 * SHORT);
            group.send(&[7u8], 0, 0).unwrap();
            drop(group);
            return world.barrier().unwrap();
        }
        if world.rank() == 1 {
            while group.recv_vec::<u8>(0, 1).unwrap().is_empty() {
                group.send(&[0u8], 0, 1).unwrap();
            }
            return world.barrier().unwrap();
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _entered = runtime.enter();
        let mut message = group.start_recv([0u8], 2, 0);
        let mut rounds_after_it = 0;
        while rounds_after_it < 100 {
            // Only the started receive is to meet the short timeout.
            group.set_timeout(DEADLINE);
            group.send_recv::<u8, u8>(&[], 1, &mut [0], 1, 1).unwrap();
            group.set_timeout(SHORT);
            if runtime.block_on(tokio::time::timeout(PAUSES[1], message.finished())).is_ok() {
                rounds_after_it += 1;
                sleep(PAUSES[1]);
            }
        }
        assert_eq!(message.wait().unwrap(), [7]);
        group.send(&[1u8], 1, 1).unwrap();
        world.barrier().unwrap();
    });
}
