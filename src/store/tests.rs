//! The machine alone, in virtual time.

use std::time::Duration;

use bytes::Bytes;

use super::{
    machine::{Action, Machine, Peer},
    protocol::MAX_VALUE,
    *,
};
use crate::job::{WorldId, WorldKey};

const SECOND: Duration = Duration::from_secs(1);

fn name(rank: usize, key: &str) -> Name {
    Name::new(rank, key).unwrap()
}

fn put(rank: usize, key: &str) -> Operation {
    Operation::put(rank, key, key.as_bytes()).unwrap()
}

fn fence(rank: usize, seconds: u32, collect: bool) -> Operation {
    let world = WorldKey { id: WorldId { generation: 1, number: 0 }, first: 0 };
    Operation::Fence(Arrival { world, members: None, rank, timeout: seconds * SECOND, collect })
}

fn value(peer: Peer, rank: usize, key: &'static str) -> Action {
    Action::Reply(peer, Reply::Value(name(rank, key), Bytes::from(key)))
}

fn done(peer: Peer, outcome: Result<(), Failure>) -> Action {
    Action::Reply(peer, Reply::Done(0, outcome))
}

fn ask(machine: &mut Machine, peer: Peer, operation: Operation) -> Vec<Action> {
    machine.request(peer, Request(0, operation));
    machine.take_actions()
}

#[test]
fn a_cache_asks_once_for_all_who_want_a_value() {
    let (mut cache, get) = (Machine::default(), || Operation::Get(name(7, "k")));
    assert_eq!(ask(&mut cache, 1, get()), [Action::Forward(Request(1, get()))]);
    assert_eq!(ask(&mut cache, 2, get()), []);
    cache.disconnect(1);
    assert_eq!(ask(&mut cache, 3, get()), []);
    cache.on_reply(Reply::Value(name(7, "k"), "k".into()));
    cache.on_reply(Reply::Done(1, Ok(())));
    assert_eq!(cache.take_actions(), [value(2, 7, "k"), done(2, Ok(())), value(3, 7, "k"), done(3, Ok(()))]);
    assert_eq!(ask(&mut cache, 4, get()), [value(4, 7, "k"), done(4, Ok(()))]);
}

#[test]
fn a_peer_collects_each_value_once_however_many_ranks_it_serves() {
    let mut origin = Machine::origin(2);
    for key in ["a", "b"] {
        ask(&mut origin, 1, put(0, key));
        assert_eq!(ask(&mut origin, 1, fence(0, 9, true)), []);
        assert_eq!(
            ask(&mut origin, 1, fence(1, 9, true)),
            [value(1, 0, key), done(1, Ok(())), done(1, Ok(()))]
        );
    }
    assert_eq!(
        ask(&mut origin, 2, Operation::Collect),
        [value(2, 0, "a"), value(2, 0, "b"), done(2, Ok(()))]
    );
}

#[test]
fn the_first_timeout_ends_a_fence_for_all_and_never_early() {
    let mut origin = Machine::origin(4);
    ask(&mut origin, 0, fence(0, 9, false));
    ask(&mut origin, 2, fence(2, 2, false));
    for _ in 0..2 {
        origin.tick(SECOND, |_| None);
    }
    assert_eq!(origin.take_actions(), []);
    origin.tick(SECOND, |_| None);
    assert_eq!(
        origin.take_actions(),
        [0, 2].map(|peer| done(peer, Err(Failure::Late(vec![1, 3], 2 * SECOND))))
    );
}

#[test]
fn only_waits_for_a_rank_that_has_ended_fail() {
    let mut origin = Machine::origin(3);
    ask(&mut origin, 0, Operation::Get(name(1, "k")));
    ask(&mut origin, 1, Operation::Get(name(2, "k")));
    ask(&mut origin, 2, fence(0, 9, false));
    origin.tick(SECOND, |rank| (rank == 2).then_some(Failure::Left(2)));
    assert_eq!(origin.take_actions(), [1, 2].map(|peer| done(peer, Err(Failure::Left(2)))));
    assert_eq!(ask(&mut origin, 3, put(1, "k")), [value(0, 1, "k"), done(0, Ok(())), done(3, Ok(()))]);
}

#[test]
fn a_closed_cache_fails_its_waits_and_keeps_its_values() {
    let (mut cache, gone) = (Machine::default(), || Failure::Left(0));
    cache.on_reply(Reply::Value(name(1, "k"), "k".into()));
    ask(&mut cache, 1, put(1, "other"));
    cache.close(gone());
    assert_eq!(cache.take_actions(), [done(1, Err(gone()))]);
    assert_eq!(ask(&mut cache, 2, Operation::Get(name(1, "other"))), [done(2, Err(gone()))]);
    assert_eq!(ask(&mut cache, 3, Operation::Get(name(1, "k"))), [value(3, 1, "k"), done(3, Ok(()))]);
}

#[test]
fn a_full_store_refuses_what_does_not_fit() {
    let (mut origin, large) = (Machine::origin(1), Bytes::from(vec![0; MAX_VALUE]));
    let mut fits =
        |key: &str, value| ask(&mut origin, 0, Operation::Put(name(0, key), value)) == [done(0, Ok(()))];
    assert_eq!((0..300).filter(|at| fits(&at.to_string(), large.clone())).count(), 255);
    assert!(fits("small", Bytes::new()));
}
