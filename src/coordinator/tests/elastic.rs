//! Whom an elastic job goes on without, after a link has failed or a call has timed out.

use std::time::Duration;

use super::{sim::*, worlds::form};
use crate::{
    ErrorKind,
    coordinator::{
        Notice, Rules,
        protocol::{ToCoordinator, ToRank, Wait},
    },
    job::{WorldId, WorldKey, fault::Ending},
};

const TIMEOUT: Duration = Duration::from_secs(20);

fn elastic(size: usize, least: usize) -> Sim {
    Sim::running_with(Rules {
        min_ranks: Some(least),
        dead_after: Some(Duration::from_secs(10)),
        ..rules(size)
    })
}

/// The ranks that the launcher has been told to end.
fn ended(sim: &Sim) -> Vec<usize> {
    let mut ranks = Vec::from_iter(sim.notices.iter().filter_map(|notice| match notice {
        Notice::Silent(rank) => Some(*rank),
        _ => None,
    }));
    ranks.dedup();
    ranks
}

/// The members of the next world, if that has formed.
fn next_members(sim: &Sim) -> Option<Vec<usize>> {
    sim.sent.iter().rev().find_map(|(_, message)| match message {
        ToRank::Welcome { members, .. } => Some(members.clone()),
        _ => None,
    })
}

/// Each of `ranks` calls `shrink` because of the first verdict.
fn shrink(sim: &mut Sim, ranks: &[usize]) {
    let fault = sim.sent.iter().find_map(|(_, message)| match message {
        ToRank::Broken { fault, .. } | ToRank::Failed(fault) => Some(fault.clone()),
        _ => None,
    });
    for &rank in ranks {
        let generation = sim.coordinator.generation;
        sim.report(rank, ToCoordinator::Interrupted { generation, fault: fault.clone().unwrap() });
        sim.report(rank, ToCoordinator::Shrink(TIMEOUT));
    }
    sim.pass(0.0);
}

fn waits(sim: &mut Sim, world: WorldKey, rank: usize, on: usize) {
    let wait = Wait { timeout: TIMEOUT, ..wait(call(1, 1), &[on]) };
    sim.report(rank, ToCoordinator::CollectiveWait(world, Some(wait)));
}

#[test]
fn link_to_a_silent_host_is_not_blamed_however_early_it_fails() {
    for (lost, reporter) in [(0, 1), (0, 2), (2, 0)] {
        for fails_after in [0.0, 3.0, 8.0] {
            let mut sim = elastic(3, 2);
            sim.silent.push(lost);
            sim.pass(fails_after).wait(reporter, call(1, 1), lost, true);
            assert_eq!(sim.pass(15.0).verdicts(), [(0, ErrorKind::RankLost, vec![lost])]);
            assert_eq!(ended(&sim), [lost]);
        }
    }
}

/// Fails the link between ranks 0 and `peer` of four, and gives the results of their probes.
fn fail_link(sim: &mut Sim, peer: usize, unreachable: [&[usize]; 2]) -> Vec<usize> {
    sim.sent.clear();
    let world = WorldKey { id: WorldId { generation: sim.coordinator.generation, number: 0 }, first: 0 };
    let broken = Wait { broken: Some((peer, "reset".into())), ..wait(call(1, 1), &[peer]) };
    sim.report(0, ToCoordinator::CollectiveWait(world, Some(broken)));
    assert_eq!(sim.pass(2.0).verdicts(), [(0, ErrorKind::RankLost, vec![0, peer])]);
    shrink(sim, &[0, 1, 2, 3]);
    for (rank, peers) in [0, peer].into_iter().zip(unreachable) {
        assert_eq!(next_members(sim.pass(1.0)), None);
        sim.report(rank, ToCoordinator::Unreachable(peers.to_vec()));
    }
    next_members(sim.pass(0.1)).unwrap()
}

#[test]
fn end_of_a_failed_link_that_reaches_fewer_ranks_goes_and_none_if_the_link_is_back() {
    let cases: [([&[usize]; 2], &[usize]); 5] = [
        ([&[], &[]], &[]),
        ([&[], &[0]], &[]),
        ([&[1, 2, 3], &[0]], &[0]),
        ([&[2], &[0, 1, 3]], &[2]),
        ([&[2], &[0]], &[2]),
    ];
    for (unreachable, gone) in cases {
        let mut sim = elastic(4, 2);
        let members = fail_link(&mut sim, 2, unreachable);
        assert_eq!(members, Vec::from_iter((0..4).filter(|rank| !gone.contains(rank))), "{unreachable:?}");
        assert_eq!(ended(&sim), gone);
    }
}

#[test]
fn rank_whose_links_keep_failing_goes_unless_the_failures_are_far_apart() {
    for (pause, last) in [(0.0, &[1, 2, 3][..]), (700.0, &[0, 1, 2, 3])] {
        let mut sim = elastic(4, 2);
        for peer in [1, 2] {
            assert_eq!(fail_link(sim.pass(pause), peer, [&[], &[]]), [0, 1, 2, 3]);
        }
        assert_eq!(fail_link(sim.pass(pause), 3, [&[], &[]]), last);
    }
}

#[test]
fn end_that_falls_silent_during_the_probes_is_the_only_one_to_go() {
    let mut sim = elastic(3, 2);
    sim.wait(0, call(1, 1), 2, true);
    sim.pass(2.0).silent.push(0);
    shrink(&mut sim, &[1, 2]);
    sim.report(2, ToCoordinator::Unreachable(vec![0]));
    assert_eq!((next_members(sim.pass(15.0)), ended(&sim)), (Some(vec![1, 2]), vec![0]));
}

#[test]
fn rank_that_has_timed_out_is_evicted_soon_unless_it_comes_after_all_or_is_needed() {
    for (least, comes, members) in
        [(2, false, Some(vec![0, 2])), (2, true, Some(vec![0, 1, 2])), (3, false, None)]
    {
        let mut sim = elastic(3, least);
        waits(&mut sim, WORLD, 0, 1);
        waits(&mut sim, WORLD, 2, 1);
        assert_eq!(sim.pass(25.0).verdicts(), [(1, ErrorKind::Timeout, vec![1])]);
        assert_eq!(ended(&sim), []);
        shrink(&mut sim, &[0, 2]);
        if comes {
            shrink(sim.pass(1.0), &[1]);
        }
        assert_eq!(next_members(sim.pass(3.0)), members);
        assert_eq!(ended(sim.pass(30.0)), if least == 2 && !comes { vec![1] } else { vec![] });
        assert_eq!(
            sim.coordinator.refusal.map(|refusal| refusal.kind),
            (least == 3).then_some(ErrorKind::Timeout)
        );
    }
}

#[test]
fn blamed_rank_that_only_waited_for_another_gets_the_whole_timeout_to_shrink() {
    let mut sim = elastic(3, 1);
    let [near, far] = [(1, [0, 1]), (2, [1, 2])].map(|(number, members)| form(&mut sim, number, &members));
    waits(&mut sim, near, 0, 1);
    waits(sim.pass(5.0), far, 1, 2);
    assert_eq!(sim.pass(16.0).verdicts(), [(1, ErrorKind::Timeout, vec![1])]);
    shrink(&mut sim, &[0]);
    shrink(sim.pass(15.0), &[1]);
    assert_eq!((next_members(sim.pass(6.0)), ended(&sim)), (Some(vec![0, 1]), vec![2]));
}

#[test]
fn old_timeout_does_not_shorten_the_wait_after_a_death() {
    let mut sim = elastic(3, 1);
    let pair = form(&mut sim, 1, &[0, 1]);
    waits(&mut sim, pair, 0, 1);
    sim.pass(25.0).sent.clear();
    sim.end(2, Ending::Signal(libc::SIGKILL));
    shrink(sim.pass(0.0), &[0]);
    shrink(sim.pass(15.0), &[1]);
    assert_eq!(next_members(&sim), Some(vec![0, 1]));
}
