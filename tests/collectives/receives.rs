//! `start_recv`, `start_recv_any`, `recv_any` and `recv_vec`.

use std::{thread::sleep, time::Duration};

use rankwise::{
    ErrorKind::{Aborted, Deadlock, InvalidArgument, Mismatch, RankLeft},
    Op,
};

use crate::{
    common::eventually,
    job::{assert_error, assert_fails, on_ranks},
    messages::LARGE,
    model::{assert_same, data},
};

/// Long enough for a wait to be reported to the coordinator, and judged.
const REPORTED: Duration = Duration::from_millis(300);

#[test]
fn receives_match_in_the_order_posted_whether_their_messages_come_before_or_after() {
    on_ranks(&[1, 2], |mut world| {
        let peer = world.size() - 1 - world.rank();
        let lens = [3, LARGE, 0, 9000, 3, LARGE, 1];
        for sent_first in [0, 3, lens.len()] {
            let mut messages = lens.into_iter().enumerate().map(|(number, len)| data::<u64>(number, len));
            messages.by_ref().take(sent_first).for_each(|message| drop(world.start_send(message, peer, 5)));
            world.barrier().unwrap();
            let posted = Vec::from_iter(lens[..6].iter().map(|&len| world.start_recv(vec![0; len], peer, 5)));
            messages.for_each(|message| world.send(&message, peer, 5).unwrap());
            assert_same(&world.recv_vec::<u64>(peer, 5).unwrap(), &data(6, 1), "the ordinary receive");
            for (number, pending) in posted.into_iter().enumerate().rev() {
                assert_same(&pending.wait().unwrap(), &data::<u64>(number, lens[number]), number);
            }
        }
        world.close().unwrap();
    });
}

#[test]
fn a_posted_receive_takes_its_message_during_a_collective_and_during_close() {
    on_ranks(&[2], |mut world| {
        if world.rank() == 1 {
            for tag in [0, 1] {
                sleep(REPORTED);
                world.send(&data::<u64>(tag, LARGE), 0, tag as u32).unwrap();
                assert!(tag == 1 || world.allreduce_one(2, Op::Sum).unwrap() == 3);
            }
            return;
        }
        let posted = [0, 1].map(|tag| world.start_recv(vec![0u64; LARGE], 1, tag));
        assert_eq!(world.allreduce_one(1, Op::Sum).unwrap(), 3);
        world.close().unwrap();
        for (tag, pending) in posted.into_iter().enumerate() {
            assert!(pending.is_finished());
            assert_same(&pending.wait().unwrap(), &data(tag, LARGE), tag);
        }
    });
}

#[test]
fn every_kind_of_receive_refuses_a_wrong_type_or_peer() {
    on_ranks(&[2], |mut world| {
        for (len, call) in [4, LARGE].into_iter().flat_map(|len| [(len, 0), (len, 1), (len, 2), (len, 3)]) {
            assert_fails(&mut world, (Mismatch, &[0, 1], &["tag 9", "u64 ×", "expects i64"]), |world| {
                match call {
                    _ if world.rank() == 0 => world.send(&vec![0u64; len], 1, 9)?,
                    0 => drop(world.start_recv(vec![0i64; len], 0, 9).wait()?),
                    1 => drop(world.recv_any(&mut vec![0i64; len], 9)?),
                    2 => drop(world.start_recv_any(vec![0i64; len], 9).wait()?),
                    _ => drop(world.recv_vec::<i64>(0, 9)?),
                }
                world.barrier()
            });
        }
        assert_fails(&mut world, (InvalidArgument, &[1], &["the sender is 2"]), |world| match world.rank() {
            0 => world.barrier(),
            _ => world.start_recv([0u8], 2, 0).wait().map(drop),
        });
    });
}

#[test]
fn a_started_message_fails_in_a_job_that_is_known_to_be_aborted() {
    rankwise::testing::run(2, |mut world| {
        let (other, rank) = (world.duplicate().unwrap(), world.rank());
        if rank == 0 {
            world.recv(&mut [0u8], 1, 0).unwrap();
            other.abort("enough");
            assert_error(world.start_send([1u8], 0, 0).wait().unwrap_err(), Aborted, &[0], &["enough"]);
        } else {
            world.send(&[0u8], 0, 0).unwrap();
            assert_error(world.barrier().unwrap_err(), Aborted, &[0], &["enough"]);
        }
    });
}

#[test]
fn close_reports_a_posted_receive_that_nobody_will_send_to() {
    on_ranks(&[1, 2], |mut world| {
        if world.rank() == 0 {
            let from = world.size() - 1;
            let (pending, kind) = (world.start_recv([7u8], from, 0), [Deadlock, RankLeft][from]);
            assert_error(world.close().unwrap_err(), kind, &[from], &["recv"]);
            assert_error(pending.wait().unwrap_err(), kind, &[from], &["recv"]);
        }
    });
}

#[test]
fn started_receives_from_any_rank_take_one_message_each_while_other_calls_go_on() {
    on_ranks(&[1, 2, 4], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        for (len, sent_first) in [(3, false), (LARGE, false), (3, true)] {
            let send = |world: &mut rankwise::blocking::World| {
                (0..size).for_each(|to| world.send(&data::<u64>(rank, len), to, 5).unwrap());
            };
            if sent_first {
                send(&mut world);
            }
            let posted = Vec::from_iter((0..size).map(|_| world.start_recv_any(vec![0u64; len], 5)));
            let mut other_tag = [0];
            world.send_recv(&[rank], (rank + 1) % size, &mut other_tag, (rank + size - 1) % size, 6).unwrap();
            assert_eq!(other_tag, [(rank + size - 1) % size]);
            world.barrier().unwrap();
            if !sent_first {
                send(&mut world);
            }
            let mut senders = Vec::new();
            for (message, sender) in posted.into_iter().map(|pending| pending.wait().unwrap()) {
                assert_same(&message, &data(sender, len), sender);
                senders.push(sender);
            }
            senders.sort();
            assert_eq!(senders, Vec::from_iter(0..size));
            world.barrier().unwrap();
        }
        world.close().unwrap();
    });
}

#[test]
fn a_started_receive_from_any_rank_fails_only_once_all_have_left() {
    on_ranks(&[3], |mut world| match world.rank() {
        0 => {
            assert_eq!(world.start_recv_any([0u8], 0).wait().unwrap(), ([7], 2));
            assert_error(
                world.start_recv_any([0u8], 0).wait().unwrap_err(),
                RankLeft,
                &[1, 2],
                &["recv_any"],
            );
        }
        1 => {}
        _ => {
            sleep(REPORTED);
            world.send(&[7u8], 0, 0).unwrap();
        }
    });
}

#[test]
fn recv_any_takes_messages_of_any_size_from_every_rank_and_leaves_other_tags() {
    on_ranks(&[1, 4], |mut world| {
        let (rank, size) = (world.rank(), world.size());
        for len in [0, 5, LARGE] {
            world.send(&[rank], 0, 1).unwrap();
            (0..3).for_each(|number| drop(world.start_send(data::<u64>(10 * rank + number, len), 0, 2)));
            let (mut counts, mut got) = (vec![0; size], vec![0u64; len]);
            for _ in (0..3 * size).filter(|_| rank == 0) {
                let from = world.recv_any(&mut got, 2).unwrap();
                assert_same(&got, &data(10 * from + counts[from], len), from);
                counts[from] += 1;
            }
            for from in (0..size).filter(|_| rank == 0) {
                assert_eq!((counts[from], world.recv_vec::<usize>(from, 1).unwrap()), (3, vec![from]));
            }
            world.barrier().unwrap();
        }
        world.close().unwrap();
    });
}

#[test]
fn recv_any_passes_no_rank_over_while_another_always_has_a_message() {
    on_ranks(&[3], |mut world| {
        // Rank 0 never has to wait in `group`, since its own message is always there.
        let mut group = world.duplicate().unwrap();
        for (sender, link) in [(1, "a new link"), (2, "another new link"), (1, "a link that was idle")] {
            if world.rank() == sender {
                group.send(&[0u8], 0, 0).unwrap();
            }
            world.barrier().unwrap();
            if world.rank() == 0 {
                group.send(&[0u8], 0, 0).unwrap();
                eventually(link, || {
                    let from = group.recv_any(&mut [0u8], 0).unwrap();
                    if from == 0 {
                        group.send(&[0u8], 0, 0).unwrap();
                    }
                    (from == sender).then_some(())
                });
            }
            world.barrier().unwrap();
        }
    });
}

#[test]
fn recv_any_outlasts_ranks_that_leave_until_all_have() {
    on_ranks(&[4], |mut world| match world.rank() {
        0 => {
            let mut senders = [0; 2].map(|_| world.recv_any(&mut [0u8], 0).unwrap());
            senders.sort_unstable();
            assert_eq!(senders, [2, 3]);
            assert_error(world.recv_any(&mut [0u8], 0).unwrap_err(), RankLeft, &[1, 2, 3], &["recv_any"]);
        }
        1 => {}
        rank => {
            sleep(REPORTED * (rank as u32 - 2));
            world.send(&[0u8], 0, 0).unwrap();
        }
    });
}

#[test]
fn recv_any_is_in_a_deadlock_only_when_no_rank_can_send() {
    on_ranks(&[1, 3], |mut world| {
        let everyone = Vec::from_iter(0..world.size());
        assert_fails(&mut world, (Deadlock, &everyone, &["recv_any(u8 × 1)"]), |world| {
            world.recv_any(&mut [0u8], 0)
        });
        match world.rank() {
            _ if world.size() == 1 => {}
            0 => {
                assert_eq!(world.recv_any(&mut [0u8], 0).unwrap(), 2);
                world.send(&[0u8], 1, 0).unwrap();
            }
            1 => world.recv(&mut [0u8], 0, 0).unwrap(),
            _ => {
                sleep(REPORTED);
                world.send(&[0u8], 0, 0).unwrap();
            }
        }
        world.close().unwrap();
    });
}

#[test]
fn recv_vec_takes_any_length() {
    on_ranks(&[1, 2], |mut world| {
        let (rank, peer) = (world.rank(), world.size() - 1 - world.rank());
        let lens = [0, 1, 5, 32_760, 40_953, LARGE, 0];
        for len in lens {
            drop(world.start_send(data::<u64>(rank, len + rank), peer, 3));
        }
        for len in lens {
            assert_same(&world.recv_vec::<u64>(peer, 3).unwrap(), &data(peer, len + peer), len);
        }
        world.close().unwrap();
    });
}
