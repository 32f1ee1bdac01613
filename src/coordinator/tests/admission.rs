//! Newcomers, and what may happen between the first member's `admit` and the last's.

use std::time::Duration;

use super::sim::{Sim, WORLD, join, rules};
use crate::{
    ErrorKind,
    coordinator::{
        Notice, Rules,
        protocol::{ToCoordinator, ToRank},
    },
    job::fault::Ending,
};

const TIMEOUT: Duration = Duration::from_secs(100);

/// Three members, and these newcomers in `init`.
fn with_waiting(newcomers: &[usize]) -> Sim {
    let mut sim = Sim::running_with(Rules { min_ranks: Some(1), ..rules(3) });
    for &rank in newcomers {
        sim.coordinator.invite(rank);
        sim.coordinator.join(join(rank, 3)).unwrap();
    }
    sim
}

impl Sim {
    fn all_report(&mut self, ranks: &[usize], report: fn() -> ToCoordinator) {
        for &rank in ranks {
            self.report(rank, report());
        }
    }

    /// The members of each new generation so far.
    fn welcomes(&mut self) -> Vec<Vec<usize>> {
        let welcome = |(to, message): &(Vec<usize>, ToRank)| match message {
            ToRank::Welcome { members, peer_table, .. } => {
                assert!(to == members && peer_table.0.values().count() == members.len());
                Some(members.clone())
            }
            _ => None,
        };
        self.pass(0.0).sent.iter().filter_map(welcome).collect()
    }

    /// The ranks whose `admit` has ended with nobody let in.
    fn released(&mut self) -> Vec<usize> {
        let sent =
            self.pass(0.0).sent.iter().filter(|(_, message)| matches!(message, ToRank::NobodyAdmitted));
        sent.flat_map(|(ranks, _)| ranks.clone()).collect()
    }
}

#[test]
fn a_death_at_any_point_of_an_admission_leaves_all_the_others_in_one_world() {
    for victim in [0, 1, 2, 3, 4] {
        for asked_before in 0..=3 {
            let mut sim = with_waiting(&[4, 3]);
            let alive = |ranks: std::ops::Range<usize>| Vec::from_iter(ranks.filter(|&rank| rank != victim));
            sim.all_report(&[0, 1, 2][..asked_before], || ToCoordinator::Admit(TIMEOUT));
            sim.end(victim, Ending::Signal(9));
            sim.all_report(&alive(asked_before..3), || ToCoordinator::Admit(TIMEOUT));
            if asked_before == 3 {
                sim.all_report(&alive(0..5), || ToCoordinator::Shrink(TIMEOUT));
            } else if victim < 3 {
                let released = sim.released();
                assert!(alive(0..3).iter().all(|rank| released.contains(rank)));
                sim.all_report(&alive(0..3), || ToCoordinator::Shrink(TIMEOUT));
                sim.all_report(&alive(0..3), || ToCoordinator::Admit(TIMEOUT));
            }
            assert_eq!(sim.welcomes().last(), Some(&alive(0..5)), "{victim} after {asked_before}");
            let is_noticed = victim < 3 || asked_before == 3;
            assert_eq!(
                sim.verdicts(),
                Vec::from_iter(is_noticed.then(|| (0, ErrorKind::RankLost, vec![victim])))
            );
        }
    }
}

#[test]
fn members_keep_their_world_if_the_only_newcomer_has_died_or_fallen_silent() {
    for is_silent in [false, true] {
        let mut sim = with_waiting(&[3]);
        match is_silent {
            true => sim.silent.push(3),
            false => sim.end(3, Ending::Status(1)),
        }
        sim.pass(3.0).all_report(&[0, 1, 2], || ToCoordinator::Admit(TIMEOUT));
        assert_eq!(sim.released(), [0, 1, 2]);
        assert!(sim.pass(60.0).welcomes().is_empty() && sim.verdicts().is_empty());
        assert!(sim.coordinator.waiting_newcomers().is_empty());
    }
}

#[test]
fn an_admission_ends_when_a_member_leaves_or_never_asks() {
    for kind in [ErrorKind::RankLeft, ErrorKind::Timeout] {
        let mut sim = with_waiting(&[]);
        sim.all_report(&[0, 2], || ToCoordinator::Admit(TIMEOUT));
        if kind == ErrorKind::RankLeft {
            sim.report(1, ToCoordinator::Left(WORLD, 5));
        }
        assert_eq!(sim.pass(99.0).released().is_empty(), kind == ErrorKind::Timeout);
        assert_eq!((sim.pass(2.0).released(), sim.verdicts()), (vec![0, 2], vec![(0, kind, vec![1])]));
    }
}

#[test]
fn a_newcomer_that_never_calls_init_is_ended_at_the_timeout() {
    let mut sim = with_waiting(&[]);
    sim.coordinator.invite(3);
    assert!(sim.pass(1799.0).notices.is_empty());
    assert!(matches!(sim.pass(2.0).notices[..], [Notice::Warning(_), Notice::Silent(3)]));
    assert!(
        sim.message().starts_with("rank 3 of the job has not arrived at init") && sim.verdicts().is_empty()
    );
}

#[test]
fn a_newcomer_is_told_when_the_job_ends_without_it() {
    let mut sim = with_waiting(&[3]);
    for rank in 0..3 {
        sim.leave(rank, 0);
        sim.coordinator.ended(rank, Ending::Status(0));
    }
    assert_eq!(sim.pass(0.1).verdicts(), [(0, ErrorKind::RankLeft, vec![])]);
    assert_eq!(sim.sent.iter().rfind(|(_, message)| matches!(message, ToRank::Refused(_))).unwrap().0, [3]);
}

#[test]
fn nothing_is_kept_of_newcomers_that_have_come_and_gone() {
    let mut sim = with_waiting(&[]);
    for rank in 3..5000 {
        sim.coordinator.invite(rank);
        sim.coordinator.join(join(rank, 3)).unwrap();
        sim.all_report(&[0, 1, 2], || ToCoordinator::Admit(TIMEOUT));
        sim.end(rank, Ending::Signal(9));
        assert!(!sim.coordinator.forget(rank), "it is still a member");
        sim.all_report(&[0, 1, 2], || ToCoordinator::Shrink(TIMEOUT));
        assert!(sim.coordinator.forget(rank));
        assert_eq!(sim.welcomes(), [vec![0, 1, 2, rank], vec![0, 1, 2]]);
        sim.sent.clear();
    }
    let coordinator = &mut sim.coordinator;
    let kept = [coordinator.ranks.values().count(), coordinator.peer_table.0.values().count()];
    assert_eq!((kept, coordinator.groups.len()), ([3, 3], 1));
    assert!(coordinator.join(join(7, 3)).unwrap_err().message.contains("has given up"));
}
