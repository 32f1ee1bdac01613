//! The fuzz target for the store.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use super::{
    failure::Failure,
    machine::{Action, Machine, Peer},
    protocol::{Reply, Request},
};
use crate::net::codec;

/// The cache, as a peer of the origin.
const CACHE: Peer = 9;

/// Plays `events` to the origin of three ranks and to a cache of it. Each has a byte that says what happens to whom,
/// and the body of a message. Every request must be answered once, and no value may change.
pub fn store(events: &[(u8, &[u8])]) {
    let (mut origin, mut cache) = (Machine::origin(3), Machine::default());
    let (mut unanswered, mut values) = (HashSet::new(), HashMap::new());
    let closing = [(7, &[][..]), (15, &[])];
    for (id, &(what, body)) in (0..).zip(events.iter().chain(&closing)) {
        let peer = Peer::from(what / 8 % 4);
        let machine = if peer % 2 == 0 { &mut origin } else { &mut cache };
        match what % 8 {
            0..=4 => {
                let Ok(operation) = codec::decode(body) else { continue };
                unanswered.insert((peer, id));
                machine.request(peer, Request(id, operation));
            }
            5 => {
                let Ok(reply) = codec::decode(body) else { continue };
                machine.on_reply(reply);
            }
            6 => origin.tick(Duration::from_secs(1), |rank| {
                body.contains(&(rank as u8)).then_some(Failure::Left(rank))
            }),
            _ => machine.close(Failure::HostLeft),
        }
        loop {
            let actions = [(false, origin.take_actions()), (true, cache.take_actions())];
            if actions.iter().all(|(_, actions)| actions.is_empty()) {
                break;
            }
            for (is_cache, actions) in actions {
                for action in actions {
                    match action {
                        Action::Forward(request) if is_cache => origin.request(CACHE, request),
                        Action::Forward(_) => {}
                        Action::Reply(CACHE, reply) => cache.on_reply(reply),
                        Action::Reply(peer, Reply::Done(id, _)) => assert!(unanswered.remove(&(peer, id))),
                        Action::Reply(_, Reply::Value(name, value)) => {
                            assert_eq!(*values.entry((is_cache, name)).or_insert(value.clone()), value);
                        }
                    }
                }
            }
        }
    }
    assert!(unanswered.is_empty(), "{unanswered:?}");
}
