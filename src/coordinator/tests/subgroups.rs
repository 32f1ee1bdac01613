//! Worlds that fail while they form, and errors that break only a subgroup.

use super::sim::*;
use crate::{
    ErrorKind,
    coordinator::{
        Notice, Rules,
        events::MAX_NOT_FORMED,
        protocol::{ToCoordinator, ToRank},
    },
    job::{
        WorldId, WorldKey,
        fault::{Ending, Fault},
    },
};

const SPLIT: WorldId = WorldId { generation: 1, number: 77 };

fn form(sim: &mut Sim, members: &[usize]) -> WorldKey {
    let world = WorldKey { id: SPLIT, first: members[0] };
    sim.report(members[0], ToCoordinator::Formed(world, members.to_vec()));
    world
}

fn cancelled(rank: usize) -> Fault {
    Fault::Cancelled { rank, call: call(1, 1) }
}

#[test]
fn rank_that_fails_in_a_split_breaks_its_own_new_world_whether_formed_already_or_later() {
    for formed_first in [true, false] {
        let mut sim = Sim::running(4, true);
        if !formed_first {
            sim.report(3, ToCoordinator::NotFormed(SPLIT, cancelled(3)));
        }
        let (_, odd) = (form(&mut sim, &[0, 2]), form(&mut sim, &[1, 3]));
        if formed_first {
            sim.report(3, ToCoordinator::NotFormed(SPLIT, cancelled(3)));
        }
        assert_eq!(sim.pass(0.0).verdicts(), [(0, ErrorKind::Cancelled, vec![3])]);
        assert!(matches!(&sim.sent[..], [(ranks, ToRank::Broken { world: SPLIT, .. })] if *ranks == [1, 3]));

        sim.report(1, ToCoordinator::Left(odd, 0));
        assert!(!sim.coordinator.groups.contains_key(&odd));
        assert!(sim.coordinator.not_formed.values().all(|failures| failures.is_empty()));
    }
}

#[test]
fn only_the_latest_worlds_that_never_formed_are_remembered() {
    let mut sim = Sim::running(2, true);
    for number in (SPLIT.number..1000).rev() {
        sim.report(1, ToCoordinator::NotFormed(WorldId { number, ..SPLIT }, cancelled(1)));
    }
    assert_eq!(sim.coordinator.not_formed[&1].len(), MAX_NOT_FORMED);
    form(&mut sim, &[0, 1]);
    assert_eq!(sim.pass(0.0).verdicts(), [(0, ErrorKind::Cancelled, vec![1])]);
}

#[test]
fn error_in_a_subgroup_is_not_the_cause_of_a_later_death() {
    type Step = fn(&mut Sim, WorldKey);
    let errors: [Step; 3] = [
        |sim, world| {
            for rank in 0..3 {
                sim.report(rank, ToCoordinator::CollectiveWait(world, Some(wait(call(1, rank), &[]))));
            }
        },
        |sim, world| sim.report(1, ToCoordinator::Broke { world, from: 1, fault: cancelled(1) }),
        |sim, _| sim.report(1, ToCoordinator::NotFormed(SPLIT, cancelled(1))),
    ];
    for (error, min_ranks) in errors.into_iter().flat_map(|error| [(error, None), (error, Some(2))]) {
        let mut sim = Sim::running_with(Rules { min_ranks, ..rules(3) });
        let world = form(&mut sim, &[0, 1, 2]);
        error(&mut sim, world);
        assert_eq!(sim.pass(0.0).verdicts().len(), 1);
        sim.end(2, Ending::Signal(libc::SIGSEGV));
        assert_eq!(sim.pass(0.0).message(), "rank 2 (host-2, pid 102) was killed by SIGSEGV");
        assert_eq!(
            sim.notices.iter().any(|notice| matches!(notice, Notice::Verdict { .. })),
            min_ranks.is_none()
        );
    }
}
