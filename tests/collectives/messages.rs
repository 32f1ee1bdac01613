//! Point-to-point messages.

use std::{thread::sleep, time::Duration};

use rankwise::{ErrorKind, Op, World};

use crate::{
    job::{assert_error, on_ranks},
    model::{assert_same, data},
};

/// Elements of `u64` in a message that is beyond the eager limit.
pub const LARGE: usize = 150_001;

#[test]
fn a_ring_of_send_recv_works_at_any_length() {
    on_ranks(&[1, 2, 5], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        for len in [0, 1, 5, 9000, LARGE, 3, LARGE] {
            let mut got = vec![0u64; len];
            world.send_recv(&data::<u64>(rank, len), next, &mut got, previous, 7).unwrap();
            assert_same(&got, &data(previous, len), "ring");
        }
        world.close().unwrap();
    });
}

#[test]
fn order_holds_per_tag_and_tags_are_received_in_any_order() {
    on_ranks(&[2], |mut world| {
        let len = |number: usize| if number % 100 == 7 { LARGE } else { number % 9 };
        if world.rank() == 0 {
            for number in 0..300 {
                let (message, tag) = (data::<u64>(number, len(number)), number as u32 % 3);
                if number % 2 == 0 {
                    world.send(&message, 1, tag).unwrap()
                } else {
                    drop(world.start_send(message, 1, tag))
                }
            }
        }
        // No send has waited for its receiver, and no collective waits for a send.
        world.barrier().unwrap();
        for number in [2, 0, 1]
            .into_iter()
            .flat_map(|tag| (tag..300).step_by(3))
            .filter(|_| world.rank() == 1)
            .collect::<Vec<_>>()
        {
            let mut got = vec![0; len(number)];
            world.recv(&mut got, 0, number as u32 % 3).unwrap();
            assert_same(&got, &data::<u64>(number, len(number)), number);
        }
        world.close().unwrap();
    });
}

#[test]
fn both_ranks_can_send_their_whole_eager_limit_first_again_and_again() {
    on_ranks(&[2], |mut world| {
        let (peer, len) = (1 - world.rank(), (256 << 10) / 8 - 8);
        let (ours, theirs, mut got) =
            (data::<u64>(world.rank(), len), data::<u64>(peer, len), vec![0u64; len]);
        for round in 0..200 {
            let len = if round % 3 == 0 { len } else { round * 37 };
            world.send(&ours[..len], peer, 0).unwrap();
            world.recv(&mut got[..len], peer, 0).unwrap();
            assert!(got[..len] == theirs[..len]);
        }
    });
}

#[test]
fn a_message_outlives_its_sender() {
    on_ranks(&[2], |mut world| {
        let message = data::<u64>(0, 5000);
        if world.rank() == 0 {
            return world.send(&message, 1, 0).unwrap();
        }
        // This ends when rank 0 has gone.
        assert_eq!(world.get(0, "never").unwrap_err().kind(), ErrorKind::RankLeft);
        let mut got = vec![0; 5000];
        world.recv(&mut got, 0, 0).unwrap();
        assert_same(&got, &message, "last words");
        assert_error(world.recv(&mut got, 0, 0).unwrap_err(), ErrorKind::RankLeft, &[0], &["recv"]);
    });
}

#[test]
fn started_sends_progress_while_the_sender_does_other_things() {
    on_ranks(&[3], |mut world| {
        let (rank, mut got) = (world.rank(), vec![0u64; LARGE]);
        let pending = world.start_send(data::<u64>(rank, LARGE), (rank + 1) % 3, 1);
        // Rank 0 waits in a collective that rank 1 joins only once it has the message.
        if rank == 0 {
            assert_eq!(world.allreduce_one(1, Op::Sum).unwrap(), 3);
            world.recv(&mut got, 2, 1).unwrap();
        } else {
            sleep(Duration::from_millis(300));
            world.recv(&mut got, rank - 1, 1).unwrap();
            assert_eq!(world.allreduce_one(1, Op::Sum).unwrap(), 3);
        }
        assert_same(&got, &data((rank + 2) % 3, LARGE), "received");
        assert_same(&pending.wait().unwrap(), &data(rank, LARGE), "returned");
    });
}

#[test]
fn a_wrong_type_or_length_is_a_mismatch_for_all() {
    on_ranks(&[3], |mut world| {
        for (len, expected) in [(4, "i64 × 4"), (LARGE, "u64 × 3")] {
            let mut group = world.duplicate().unwrap();
            let outcome = match group.rank() {
                0 => group.send(&data::<u64>(0, len), 1, 9),
                1 if len == 4 => group.recv(&mut [0i64; 4], 0, 9),
                1 => group.recv(&mut [0u64; 3], 0, 9),
                _ => Ok(()),
            };
            let error = outcome.and_then(|()| group.barrier()).unwrap_err();
            assert_error(error, ErrorKind::Mismatch, &[0, 1], &["tag 9", &format!("u64 × {len}"), expected]);
        }
    });
}

#[test]
fn ranks_that_wait_for_each_other_get_a_deadlock() {
    on_ranks(&[3], |mut world| {
        let rank = world.rank();
        let mut case = |call: &dyn Fn(&mut rankwise::blocking::World) -> rankwise::Result<()>| {
            let mut group = world.duplicate().unwrap();
            let error = call(&mut group).unwrap_err();
            world.barrier().unwrap();
            error
        };
        let error = case(&|group| group.recv(&mut [0u8], usize::from(rank == 0), 5));
        assert_error(error, ErrorKind::Deadlock, &[0, 1], &["recv(u8 × 1) with tag 5"]);

        // Untouched pages cost nothing.
        let error = case(&|group| group.send(&vec![0u8; 1 << 30], (rank + 1) % 3, 0));
        assert_error(error, ErrorKind::Deadlock, &[0, 1, 2], &["send(u8 × 1073741824)"]);

        let error = case(&|group| if rank == 2 { group.recv(&mut [0u8], 0, 0) } else { group.barrier() });
        assert_error(error, ErrorKind::Deadlock, &[0, 2], &["barrier() #1", "recv(u8 × 1)"]);

        let error = case(&|group| if rank == 1 { group.recv(&mut [0u8], 1, 0) } else { group.barrier() });
        assert_error(error, ErrorKind::Deadlock, &[1], &["recv"]);
    });
}

#[test]
fn a_slow_sender_is_no_deadlock() {
    on_ranks(&[3], |mut world| {
        let mut token = [0];
        match world.rank() {
            0 => sleep(Duration::from_millis(800)),
            rank => world.recv(&mut token, rank - 1, 0).unwrap(),
        }
        world.send(&[token[0] + 1], (world.rank() + 1) % 3, 0).unwrap();
        if world.rank() == 0 {
            world.recv(&mut token, 2, 0).unwrap();
            assert_eq!(token, [3]);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_rank_that_left_without_sending_is_named() {
    on_ranks(&[2], |mut world| {
        if world.rank() == 1 {
            assert_error(world.recv(&mut [0u8], 0, 0).unwrap_err(), ErrorKind::RankLeft, &[0], &[]);
        }
    });
}

#[test]
fn close_reports_a_started_send_that_nobody_received() {
    on_ranks(&[2], |mut world| {
        if world.rank() == 0 {
            let pending = world.start_send(vec![0u64; LARGE], 1, 0);
            assert_error(world.close().unwrap_err(), ErrorKind::RankLeft, &[1], &["send"]);
            assert_error(pending.wait().unwrap_err(), ErrorKind::RankLeft, &[1], &[]);
        }
    });
}

#[test]
fn a_dropped_recv_and_a_bad_peer_break_the_world() {
    on_ranks(&[2], |mut world| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let mut group = World::from(world.duplicate().unwrap());
        if group.rank() == 0 {
            let dropped = runtime.spawn(async move {
                let moment = Duration::from_millis(20);
                tokio::time::timeout(moment, group.recv(&mut [0u8], 1, 0)).await.unwrap_err();
                group
            });
            group = runtime.block_on(dropped).unwrap();
        }
        // If rank 1 went on while rank 0 still waited in `recv`, that would be a deadlock.
        world.barrier().unwrap();
        assert_error(runtime.block_on(group.barrier()).unwrap_err(), ErrorKind::Cancelled, &[0], &["recv"]);

        let error = if world.rank() == 0 { world.send(&[0u8], 2, 0) } else { world.recv(&mut [0u8], 0, 0) };
        assert_error(error.unwrap_err(), ErrorKind::InvalidArgument, &[0], &["the receiver is 2"]);
    });
}
