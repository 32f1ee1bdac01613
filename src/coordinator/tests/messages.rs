//! Waits for messages.

use super::sim::*;
use crate::{
    ErrorKind::{Deadlock, RankLeft, RankLost, Timeout},
    coordinator::protocol::{AwaitedBy, MessageWait, ToCoordinator, ToRank, Wait},
    job::fault::Ending,
};

fn awaited_by(awaited_by: AwaitedBy, (wait, message): (Wait, MessageWait)) -> (Wait, MessageWait) {
    (Wait { awaited_by, ..wait }, message)
}

fn hung_up(peer: usize, (wait, message): (Wait, MessageWait)) -> (Wait, MessageWait) {
    (Wait { broken: Some((peer, "reset".into())), ..wait }, message)
}

#[test]
fn deadlock_names_the_cycle_and_not_the_ranks_behind_it() {
    let mut sim = Sim::running(5, true);
    for (rank, on) in [(4, &[3][..]), (3, &[1]), (1, &[0, 2]), (2, &[1])] {
        assert_eq!(sim.pass(1.0).verdicts(), []);
        sim.first_message_wait(rank, recv(on));
    }
    assert_eq!(sim.pass(0.0).verdicts(), [(0, Deadlock, vec![1, 2])]);
    assert!(sim.message().contains("rank 1 (host-1, pid 101) waits for rank 2 (host-2, pid 102) in recv"));
}

#[test]
fn message_in_flight_is_no_deadlock_until_new_counts_show_it_read() {
    let mut sim = Sim::running(2, true);
    sim.counts(0, &[(1, 3)], &[(1, 0)]);
    sim.message_wait(0, recv(&[1]));
    sim.counts(1, &[], &[(0, 2)]);
    sim.message_wait(1, recv(&[0]));
    assert_eq!(sim.pass(10.0).verdicts(), []);
    sim.counts(1, &[], &[(0, 3)]);
    assert_eq!(sim.pass(0.0).verdicts(), [(0, Deadlock, vec![0, 1])]);
}

#[test]
fn only_blocked_callers_that_need_a_call_are_deadlocked() {
    let mut transferring = recv(&[0]);
    transferring.1.needs_call.clear();
    for wait in
        [transferring, awaited_by(AwaitedBy::Pending, recv(&[0])), awaited_by(AwaitedBy::Nobody, recv(&[0]))]
    {
        let mut sim = Sim::running(2, true);
        sim.first_message_wait(0, recv(&[1]));
        sim.first_message_wait(1, wait);
        assert_eq!(sim.pass(10.0).verdicts(), []);
    }
}

#[test]
fn started_receive_of_a_rank_in_a_barrier_may_still_end_a_send() {
    // Rank 0 has sent a ready to send. These are rank 1's counts, and whether they prove a deadlock.
    let cases: [(&[_], &[_], _); 4] =
        [(&[], &[(0, 0)], false), (&[(0, 1)], &[(0, 1)], false), (&[], &[(0, 1)], true), (&[], &[], true)];
    for (sent, read, deadlock) in cases {
        let mut sim = Sim::running(2, true);
        sim.counts(1, sent, read);
        sim.message_wait(1, awaited_by(AwaitedBy::Nobody, recv(&[0])));
        sim.wait(1, call(1, 1), 0, false);
        sim.counts(0, &[(1, 1)], &[(1, 0)]);
        sim.message_wait(0, recv(&[1]));
        assert_eq!(sim.pass(10.0).verdicts(), Vec::from_iter(deadlock.then(|| (0, Deadlock, vec![0, 1]))));
    }
}

#[test]
fn collective_does_not_wait_for_the_caller_of_a_rank_that_has_started_it() {
    let mut sim = Sim::running(3, true);
    let (wait, message) = recv(&[1]);
    sim.first_message_wait(0, (wait, MessageWait { collectives: 1, ..message }));
    sim.wait(1, call(1, 1), 2, false);
    assert_eq!(sim.pass(10.0).verdicts(), []);
}

#[test]
fn recv_any_is_deadlocked_only_when_every_peer_is_blocked_or_gone() {
    type Step = fn(&mut Sim);
    let last_steps: [(Step, &[usize]); 4] = [
        (|sim| sim.first_message_wait(2, recv_any(&[0, 1])), &[0, 1, 2]),
        (|sim| sim.wait(2, call(1, 1), 0, false), &[0, 1, 2]),
        (|sim| sim.leave(2, 0), &[0, 1]),
        (|sim| sim.end(2, Ending::Status(0)), &[0, 1]),
    ];
    for (last_step, culprits) in last_steps {
        let mut sim = Sim::running(3, true);
        sim.first_message_wait(0, recv_any(&[1, 2]));
        sim.first_message_wait(1, recv(&[0]));
        assert_eq!(sim.pass(10.0).verdicts(), []);
        last_step(&mut sim);
        assert_eq!(sim.pass(0.7).verdicts(), [(0, Deadlock, culprits.to_vec())]);
    }
}

#[test]
fn recv_any_is_not_deadlocked_while_a_blocked_peer_waits_for_one_that_runs() {
    let mut sim = Sim::running(4, true);
    sim.first_message_wait(0, recv_any(&[1, 2]));
    sim.first_message_wait(1, recv(&[0]));
    sim.first_message_wait(2, recv(&[3]));
    assert_eq!(sim.pass(10.0).verdicts(), []);
}

#[test]
fn recv_any_fails_once_all_have_left_and_it_has_read_what_they_sent() {
    let mut sim = Sim::running(4, true);
    sim.first_message_wait(0, hung_up(1, recv_any(&[1, 2, 3])));
    sim.end(1, Ending::Status(0));
    sim.leave(2, 0);
    assert_eq!(sim.pass(10.0).verdicts(), []);
    sim.counts(3, &[(0, 1)], &[]);
    sim.leave(3, 0);
    assert_eq!(sim.pass(10.0).verdicts(), []);
    sim.counts(0, &[], &[(1, 0), (2, 0), (3, 1)]);
    assert_eq!(sim.pass(0.0).verdicts(), [(0, RankLeft, vec![1, 2, 3])]);
}

#[test]
fn recv_any_times_out_on_the_peers_that_are_still_there() {
    let mut sim = Sim::running(4, true);
    sim.first_message_wait(0, recv_any(&[1, 2, 3]));
    sim.leave(2, 0);
    assert_eq!(sim.pass(1801.0).verdicts(), [(0, Timeout, vec![1, 3])]);
}

#[test]
fn last_message_of_a_rank_gets_time_to_reach_a_receiver_that_has_waited_long() {
    for closes in [true, false] {
        let mut sim = Sim::running(2, true);
        sim.first_message_wait(0, recv(&[1]));
        sim.pass(10.0);
        if closes {
            sim.counts(1, &[(0, 1)], &[]);
            sim.leave(1, 0);
        } else {
            sim.end(1, Ending::Status(0));
        }
        assert_eq!(sim.pass(0.5).verdicts(), []);
        assert_eq!(sim.pass(1.0).verdicts(), [(0, RankLeft, vec![1])]);
    }
}

#[test]
fn rank_that_left_with_a_receive_posted_is_named_at_once() {
    let mut sim = Sim::running(2, true);
    sim.counts(1, &[], &[(0, 0)]);
    sim.report(1, ToCoordinator::Left(WORLD, 0));
    sim.counts(0, &[(1, 1)], &[(1, 0)]);
    sim.message_wait(0, recv(&[1]));
    assert_eq!(sim.pass(0.0).verdicts(), [(0, RankLeft, vec![1])]);
}

#[test]
fn message_that_nobody_awaits_never_times_out_but_notices_faults() {
    type Step = fn(&mut Sim);
    let faults: [(Step, _); 3] = [
        (|sim| sim.leave(1, 0), (0, RankLeft, vec![1])),
        (|sim| sim.coordinator.disconnected(1), (0, RankLost, vec![1])),
        (
            |sim| sim.message_wait(0, hung_up(1, awaited_by(AwaitedBy::Nobody, recv(&[1])))),
            (0, RankLost, vec![0, 1]),
        ),
    ];
    for (fault, verdict) in faults {
        let mut sim = Sim::running(2, true);
        sim.first_message_wait(0, awaited_by(AwaitedBy::Nobody, recv(&[1])));
        assert!(sim.pass(2000.0).sent.is_empty() && sim.notices.is_empty());
        fault(&mut sim);
        assert_eq!(sim.pass(2.0).verdicts(), [verdict]);
    }
}

#[test]
fn awaited_message_gets_one_warning_and_a_timeout_that_names_somebody() {
    for (by, on, culprits) in [(AwaitedBy::Pending, &[2][..], vec![2]), (AwaitedBy::Caller, &[], vec![1, 2])]
    {
        let mut sim = Sim::running(3, true);
        sim.first_message_wait(0, awaited_by(by, recv(on)));
        assert!(sim.pass(59.0).sent.is_empty());
        assert!(matches!(&sim.pass(1740.0).sent[..], [(ranks, ToRank::Warning(_))] if *ranks == [0]));
        assert_eq!(sim.pass(2.0).verdicts(), [(0, Timeout, culprits)]);
    }
}

#[test]
fn withdrawing_one_kind_of_wait_leaves_the_other_standing() {
    for (withdrawal, verdict) in [
        (ToCoordinator::MessageWait(WORLD, None), (1, Timeout, vec![1, 2])),
        (ToCoordinator::CollectiveWait(WORLD, None), (0, Timeout, vec![2])),
    ] {
        let mut sim = Sim::running(3, true);
        sim.wait(0, call(1, 1), 1, false);
        sim.first_message_wait(0, awaited_by(AwaitedBy::Pending, recv(&[2])));
        sim.report(0, withdrawal);
        assert_eq!(sim.pass(1801.0).verdicts(), [verdict]);
    }
}
