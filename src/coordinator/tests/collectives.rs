//! Joining, deaths, and waits in collectives.

use super::sim::*;
use crate::{
    ErrorKind,
    coordinator::{
        Notice,
        protocol::{Join, ToCoordinator, ToRank},
    },
    job::fault::{Ending, Fault},
};

#[test]
fn only_the_first_death_is_reported() {
    let mut sim = Sim::running(4, true);
    sim.wait(0, call(7, 1), 1, false);
    for (rank, ending) in [(3, Ending::Signal(libc::SIGSEGV)), (1, Ending::Status(1))] {
        sim.coordinator.disconnected(rank);
        sim.coordinator.ended(rank, ending);
    }
    assert_eq!(sim.pass(100.0).verdicts(), [(0, ErrorKind::RankLost, vec![3])]);
    assert_eq!(sim.sent[0].0, [0, 1, 2]);
    assert_eq!(sim.message(), "rank 3 (host-3, pid 103) was killed by SIGSEGV during allreduce #7");
}

#[test]
fn abort_is_reported_although_the_exit_status_arrives_first() {
    let mut sim = Sim::running(2, true);
    sim.coordinator.ended(1, Ending::Status(3));
    sim.pass(0.1)
        .coordinator
        .receive(1, ToCoordinator::Failed(Fault::Aborted { rank: 1, reason: "no".into() }));
    assert_eq!(sim.pass(1.0).verdicts(), [(0, ErrorKind::Aborted, vec![1])]);
}

#[test]
fn vanished_rank_is_a_fault_only_once_it_is_needed_and_then_within_a_second() {
    for (supervised, link_broke, delay) in [(false, true, 0.0), (false, false, 0.5), (true, false, 0.5)] {
        let mut sim = Sim::running(3, supervised);
        sim.coordinator.disconnected(2);
        assert_eq!(sim.pass(100.0).verdicts(), []);
        sim.wait(0, call(1, 1), if link_broke { 2 } else { 1 }, link_broke);
        assert_eq!(sim.pass(delay).verdicts(), [(0, ErrorKind::RankLost, vec![2])]);
    }
}

#[test]
fn silent_rank_is_lost_after_the_limit_and_within_two_seconds_more() {
    for phase in 0..10 {
        let mut sim = Sim::running(3, true);
        sim.pass(f64::from(phase) / 10.0).silent.push(1);
        assert_eq!(sim.pass(30.0).verdicts(), []);
        assert_eq!(sim.pass(2.0).verdicts(), [(0, ErrorKind::RankLost, vec![1])]);
        assert!(matches!(sim.notices[..], [Notice::Verdict { .. }, Notice::Silent(1)]));
    }
}

#[test]
fn suspended_job_neither_dies_nor_times_out() {
    let mut sim = Sim::running(3, true);
    sim.wait(0, call(1, 1), 1, false);
    sim.silent = vec![0, 1, 2];
    // Ranks resume one by one.
    for seconds in [4000.0, 5.0, 5.0] {
        sim.pass(seconds).silent.pop();
    }
    assert!(sim.pass(40.0).sent.is_empty(), "{:?}", sim.sent);
}

#[test]
fn late_ranks_get_one_warning_at_a_minute_and_an_error_at_the_timeout() {
    for during in ["init", "allreduce #3"] {
        let present = [0, 1, 3, 4, 6, 7];
        let mut sim = if during == "init" { Sim::starting(8, true, present) } else { Sim::running(8, true) };
        // Each waits on a neighbour that is only waiting too.
        for rank in present {
            sim.wait(rank, call(3, 1), rank ^ 7, false);
        }
        assert!(sim.pass(59.0).sent.is_empty());
        assert!(matches!(&sim.pass(2.0).sent[..], [(ranks, ToRank::Warning(_))] if *ranks == present));
        assert!(sim.message().ends_with(&format!("have not arrived at {during} after 60 s of waiting")));
        assert_eq!(sim.pass(1738.0).sent.len(), 1);
        let from = if during == "init" { 0 } else { 3 };
        assert_eq!(sim.pass(2.0).verdicts(), [(from, ErrorKind::Timeout, vec![2, 5])]);
    }
}

#[test]
fn progress_restarts_the_clock() {
    let mut sim = Sim::running(2, true);
    for _ in 0..40 {
        sim.wait(0, call(1, 1), 1, false);
        sim.pass(50.0).coordinator.receive(0, ToCoordinator::CollectiveWait(WORLD, None));
    }
    assert!(sim.sent.is_empty());
}

#[test]
fn mismatch_is_judged_as_soon_as_all_have_called() {
    for (lengths, culprits) in
        [([1, 2, 1, 1], vec![1]), ([1, 1, 2, 3], vec![2, 3]), ([1, 1, 2, 2], vec![0, 1, 2, 3])]
    {
        let mut sim = Sim::running(4, false);
        for (rank, len) in lengths.into_iter().enumerate() {
            assert_eq!(sim.pass(1.0).verdicts(), []);
            sim.wait(rank, call(5, len), rank ^ 1, false);
        }
        assert_eq!(sim.pass(0.0).verdicts(), [(5, ErrorKind::Mismatch, culprits)]);
    }
}

#[test]
fn rank_that_left_breaks_only_the_calls_that_it_missed() {
    let mut sim = Sim::running(3, false);
    sim.leave(2, 4);
    sim.wait(0, call(4, 1), 1, false);
    assert_eq!(sim.pass(10.0).verdicts(), []);
    sim.wait(0, call(5, 1), 1, false);
    assert_eq!(sim.pass(0.0).verdicts(), [(5, ErrorKind::RankLeft, vec![2])]);
}

#[test]
fn wait_that_an_exit_has_left_behind_hides_no_later_call() {
    let mut sim = Sim::running(2, true);
    sim.wait(0, call(1, 1), 1, false);
    sim.coordinator.disconnected(0);
    sim.coordinator.ended(0, Ending::Status(0));
    sim.wait(1, call(4, 1), 0, true);
    assert_eq!(sim.pass(0.0).verdicts(), [(4, ErrorKind::RankLeft, vec![0])]);
}

#[test]
fn link_is_blamed_only_if_both_ends_stay_alive() {
    for (dies, culprits) in [(false, vec![0, 2]), (true, vec![0])] {
        let mut sim = Sim::running(3, false);
        sim.wait(2, call(1, 1), 0, true);
        assert_eq!(sim.pass(1.0).verdicts(), []);
        if dies {
            sim.coordinator.disconnected(0);
        }
        assert_eq!(sim.pass(1.0).verdicts(), [(u64::from(!dies), ErrorKind::RankLost, culprits)]);
    }
}

#[test]
fn earlier_call_is_still_judged_after_a_later_one_has_broken() {
    let mut sim = Sim::running(3, false);
    let fault = Fault::Invalid { rank: 0, call: "broadcast #5".into(), why: "no".into() };
    sim.coordinator.receive(0, ToCoordinator::Broke { world: WORLD, from: 5, fault });
    sim.coordinator.disconnected(1);
    sim.wait(2, call(4, 1), 1, true);
    let verdicts = [(5, ErrorKind::InvalidArgument, vec![0]), (0, ErrorKind::RankLost, vec![1])];
    assert_eq!(sim.pass(0.0).verdicts(), verdicts);
}

#[test]
fn wrong_claim_stops_a_starting_job_but_not_a_running_one() {
    for (rank, size) in [(1, 3), (2, 4), (usize::MAX, 3)] {
        let claim = || Join { rank, ..join(0, size) };
        let mut sim = Sim::starting(3, false, [0, 1]);
        assert_eq!(sim.coordinator.join(claim()).unwrap_err().kind, ErrorKind::Config);
        assert_eq!(sim.pass(0.0).verdicts(), [(0, ErrorKind::Config, vec![])]);
        assert!(sim.coordinator.join(join(2, 3)).is_err());

        let mut sim = Sim::running(3, false);
        assert!(!sim.coordinator.is_for_next_job(rank) && sim.coordinator.join(claim()).is_err());
        assert!(sim.pass(1.0).sent.is_empty());
    }
}

#[test]
fn job_is_over_when_all_have_left() {
    let mut sim = Sim::running(2, false);
    sim.leave(1, 0);
    assert!(sim.coordinator.is_for_next_job(1) && !sim.coordinator.is_over());
    sim.leave(0, 0);
    assert!(
        sim.coordinator.is_over() && sim.coordinator.groups.is_empty() && sim.pass(100.0).sent.is_empty()
    );
}

#[test]
fn timeout_names_somebody_even_if_the_reports_do_not() {
    let mut sim = Sim::running(2, true);
    for rank in 0..2 {
        sim.report(rank, ToCoordinator::CollectiveWait(WORLD, Some(wait(call(1, 1), &[]))));
    }
    assert_eq!(sim.pass(1801.0).verdicts(), [(1, ErrorKind::Timeout, vec![1])]);
}
