//! The coordinator's work grows linearly with the ranks.

use std::time::Duration;

use super::{
    sim::*,
    worlds::{answer, form, idle, in_collective},
};
use crate::{
    ErrorKind,
    coordinator::{
        Rules,
        protocol::{ToCoordinator, ToRank},
        work::STEPS,
    },
    job::fault::Ending,
};

/// Plays a job of 256 ranks and one of 4,096, from the first join on, and compares their steps for each rank.
fn assert_linear(min_ranks: Option<usize>, play: impl Fn(&mut Sim, usize)) {
    let [small, large] = [256, 4096].map(|size| {
        STEPS.set(0);
        play(&mut Sim::running_with(Rules { min_ranks, ..rules(size) }), size);
        STEPS.get() / size
    });
    assert!(large <= small + small / 4, "{small} steps a rank with 256 ranks, but {large} with 4,096");
}

#[test]
fn chain_of_receives_behind_a_slow_rank() {
    assert_linear(None, |sim, size| {
        for rank in 1..size {
            sim.first_message_wait(rank, recv(&[rank - 1]));
        }
        assert_eq!(sim.pass(1.0).verdicts(), []);
        sim.first_message_wait(0, recv(&[size - 1]));
        assert_eq!(sim.pass(0.1).verdicts(), [(0, ErrorKind::Deadlock, Vec::from_iter(0..size))]);
    });
}

#[test]
fn chain_of_receives_that_unwinds_and_leaves() {
    assert_linear(None, |sim, size| {
        for rank in (1..size).rev() {
            sim.first_message_wait(rank, recv(&[rank - 1]));
        }
        for rank in 0..size {
            sim.report(rank, ToCoordinator::MessageWait(WORLD, None));
            sim.counts(rank, &[(rank + 1, 1)], &[]);
            sim.leave(rank, 0);
            sim.coordinator.ended(rank, Ending::Status(0));
        }
        assert!(sim.pass(0.1).sent.is_empty() && sim.coordinator.groups.is_empty());
    });
}

#[test]
fn collective_that_waits_for_a_slow_rank_which_then_disagrees() {
    assert_linear(None, |sim, size| {
        for rank in 1..size {
            sim.wait(rank, call(1, 1), rank / 2, false);
        }
        assert_eq!(sim.pass(1.0).verdicts(), []);
        sim.wait(0, call(1, 2), 1, false);
        assert_eq!(sim.pass(0.1).verdicts(), [(1, ErrorKind::Mismatch, vec![0])]);
    });
}

#[test]
fn half_in_a_collective_and_half_in_receives_from_them() {
    assert_linear(None, |sim, size| {
        for rank in (0..size).step_by(2) {
            sim.first_message_wait(rank, recv(&[rank + 1]));
        }
        for rank in (1..size).step_by(2) {
            sim.wait(rank, call(1, 1), rank - 1, false);
        }
        assert!(matches!(sim.pass(0.1).verdicts()[..], [(0, ErrorKind::Deadlock, _)]));
    });
}

#[test]
fn shrink_needs_no_tick() {
    assert_linear(Some(2), |sim, size| {
        sim.end(5, Ending::Signal(libc::SIGKILL));
        for rank in (0..size).filter(|&rank| rank != 5) {
            sim.report(rank, ToCoordinator::Shrink(Duration::MAX));
        }
        let welcome = sim.pass(0.0).sent.last();
        assert!(matches!(welcome, Some((ranks, ToRank::Welcome { .. })) if ranks.len() == size - 1));
    });
}

#[test]
fn ring_of_worlds_of_two() {
    assert_linear(None, |sim, size| {
        let pair = |rank| form(sim, 1 + rank as u64, &[rank, (rank + 1) % size]);
        let worlds = Vec::from_iter((0..size).map(pair));
        for (rank, &world) in worlds.iter().enumerate() {
            sim.report(rank, ToCoordinator::CollectiveWait(world, Some(wait(call(1, 1), &[]))));
        }
        for rank in std::mem::take(&mut sim.pass(0.3).asked) {
            answer(
                sim,
                rank,
                true,
                vec![in_collective(worlds[rank]), idle(worlds[(rank + size - 1) % size])],
            );
        }
        let verdicts = sim.pass(0.1).verdicts();
        assert_eq!(verdicts.len(), size);
        assert!(verdicts.iter().all(|(_, kind, ranks)| *kind == ErrorKind::Deadlock && ranks.len() < 16));
    });
}

#[test]
fn half_in_each_of_two_worlds() {
    assert_linear(None, |sim, size| {
        let worlds = [1, 2].map(|number| form(sim, number, &Vec::from_iter(0..size)));
        for rank in 0..size {
            answer(sim, rank, true, vec![in_collective(worlds[rank % 2]), idle(worlds[1 - rank % 2])]);
        }
        assert_eq!(sim.pass(0.1).verdicts(), vec![(0, ErrorKind::Deadlock, Vec::from_iter(0..size)); 2]);
    });
}
