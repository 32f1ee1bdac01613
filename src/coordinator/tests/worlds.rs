//! Deadlocks across worlds, from the ranks' snapshots.

use super::sim::*;
use crate::{
    ErrorKind,
    coordinator::protocol::{MessageCounts, Need, Peers, Snapshot, ToCoordinator, ToRank, WorldSnapshot},
    job::{WorldId, WorldKey, WorldName},
    signature::{Kind, Signature},
};

/// Forms a world, which is named after its `number`.
pub fn form(sim: &mut Sim, number: u64, members: &[usize]) -> WorldKey {
    let world = WorldKey { id: WorldId { generation: 1, number }, first: members[0] };
    sim.report(members[0], ToCoordinator::Formed(world, members.to_vec()));
    world
}

/// A world in which the rank has made no call.
pub fn idle(key: WorldKey) -> WorldSnapshot {
    let name = WorldName { given: Some(format!("w{}", key.id.number)), origin: None };
    WorldSnapshot { key, name, collectives: 0, counts: MessageCounts::default(), needs: Vec::new() }
}

fn needing(key: WorldKey, call: Signature, peers: Peers) -> WorldSnapshot {
    WorldSnapshot { needs: vec![Need { call, note: String::new(), site: None, peers }], ..idle(key) }
}

pub fn in_collective(key: WorldKey) -> WorldSnapshot {
    WorldSnapshot { collectives: 1, ..needing(key, call(1, 1), Peers::Collective) }
}

fn receiving(key: WorldKey, peers: Peers) -> WorldSnapshot {
    let mut world = needing(key, Signature::new(Kind::Recv), peers);
    world.counts.read = (0..4).map(|peer| (peer, 0)).collect();
    world
}

pub fn answer(sim: &mut Sim, rank: usize, is_blocked: bool, worlds: Vec<WorldSnapshot>) {
    sim.report(rank, ToCoordinator::Snapshot(Snapshot { is_blocked, worlds, activities: Vec::new() }));
}

/// Three ranks that are all in three worlds.
fn three_worlds() -> (Sim, [WorldKey; 3]) {
    let mut sim = Sim::running(3, true);
    let worlds = [1, 2, 3].map(|number| form(&mut sim, number, &[0, 1, 2]));
    (sim, worlds)
}

#[test]
fn cycle_of_blocked_processes_breaks_its_worlds_and_no_other() {
    let (mut sim, [a, b, c]) = three_worlds();
    answer(&mut sim, 0, true, vec![in_collective(a), idle(b), idle(c)]);
    answer(&mut sim, 1, true, vec![idle(a), receiving(b, Peers::All(vec![0])), idle(c)]);
    answer(&mut sim, 2, true, vec![WorldSnapshot { collectives: 1, ..idle(a) }, idle(b), in_collective(c)]);
    assert_eq!(sim.pass(0.1).verdicts(), vec![(0, ErrorKind::Deadlock, vec![0, 1]); 2]);
    assert!(sim.coordinator.groups[&c].is_whole());
}

#[test]
fn whatever_could_still_wake_a_process_is_no_deadlock() {
    type Change = fn(&mut Sim, [WorldKey; 3], &mut Vec<WorldSnapshot>);
    let changes: [(&str, Change); 4] = [
        ("a message in flight", |_, _, first| first[1].counts.sent = [(1, 1)].into()),
        ("a collective that it has begun", |_, _, first| first[0].needs[0].call.number = 0),
        ("a second thread that waits for a busy rank", |_, [.., c], first| {
            first.push(receiving(c, Peers::All(vec![2])));
        }),
        ("a member that has left", |sim, [a, ..], _| sim.report(2, ToCoordinator::Left(a, 0))),
    ];
    for (what, change) in changes {
        let (mut sim, worlds @ [a, b, _]) = three_worlds();
        let mut first = vec![in_collective(a), idle(b)];
        change(&mut sim, worlds, &mut first);
        answer(&mut sim, 0, true, first);
        answer(&mut sim, 1, true, vec![idle(a), receiving(b, Peers::All(vec![0]))]);
        assert_eq!(sim.pass(1.0).verdicts(), [], "{what}");
    }
}

#[test]
fn recv_any_is_in_the_cycle_only_once_every_sender_is_blocked_or_gone() {
    let (mut sim, [a, b, _]) = three_worlds();
    let first = || vec![receiving(a, Peers::All(vec![1])), idle(b)];
    answer(&mut sim, 0, true, first());
    answer(&mut sim, 1, true, vec![idle(a), receiving(b, Peers::Any(vec![0, 2]))]);
    assert_eq!(sim.pass(1.0).verdicts(), []);
    sim.report(2, ToCoordinator::Left(b, 0));
    assert_eq!(sim.pass(0.1).verdicts(), vec![(0, ErrorKind::Deadlock, vec![0, 1]); 2]);
}

#[test]
fn cycle_that_a_thread_could_end_gets_one_warning_and_ever_fewer_questions() {
    let (mut sim, [a, b, _]) = three_worlds();
    for (rank, world) in [(0, a), (1, b)] {
        sim.report(rank, ToCoordinator::CollectiveWait(world, Some(wait(call(1, 1), &[]))));
    }
    let mut questions = [0, 0];
    for _ in 0..300 {
        for rank in std::mem::take(&mut sim.pass(0.1).asked) {
            questions[rank] += 1;
            let [here, there] = if rank == 0 { [a, b] } else { [b, a] };
            answer(&mut sim, rank, rank == 0, vec![in_collective(here), idle(there)]);
        }
    }
    assert!(questions[0] == 1 && (8..16).contains(&questions[1]), "{questions:?}");
    let [(ranks, ToRank::Warning(warning))] = &sim.sent[..] else { panic!("{:?}", sim.sent) };
    assert_eq!(*ranks, [0, 1]);
    assert!(
        warning.starts_with("unless another thread") && warning.contains("#1 of world \"w2\""),
        "{warning}"
    );
}
