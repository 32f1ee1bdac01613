//! Sends and receives messages, and checks what arrives. `members` are those of the message's world.

use crate::{
    api::{Started, World, call, plain, started},
    program::{Message, Receive},
    values::{Model, assert_same, data},
};

fn contents<T: Model>(message: Message) -> Vec<T> {
    data(message.id * 8, message.len)
}

fn check<T: Model>(got: &[T], message: Message) {
    assert_same(got, &contents(message), message);
}

pub fn rank_in(members: &[usize], job_rank: usize) -> usize {
    members.iter().position(|&member| member == job_rank).unwrap()
}

pub fn send<T: Model>(
    world: &mut World,
    members: &[usize],
    message: Message,
    start: bool,
) -> Option<Started> {
    let (buffer, to) = (contents::<T>(message), rank_in(members, message.to));
    if start {
        let pending = plain!(world.start_send(buffer, to, message.tag));
        return Some(started(pending, move |buffer| check(&buffer, message)));
    }
    call!(world.send(&buffer, to, message.tag)).unwrap();
    None
}

pub fn recv<T: Model>(
    world: &mut World,
    members: &[usize],
    message: Message,
    how: Receive,
) -> Option<Started> {
    let (mut buffer, from) = (vec![T::default(); message.len], rank_in(members, message.from));
    match how {
        Receive::Slice => call!(world.recv(&mut buffer, from, message.tag)).unwrap(),
        Receive::Vec => buffer = call!(world.recv_vec(from, message.tag)).unwrap(),
        Receive::Started => {
            let pending = plain!(world.start_recv(buffer, from, message.tag));
            return Some(started(pending, move |buffer| check(&buffer, message)));
        }
    }
    check(&buffer, message);
    None
}

pub fn send_recv<T: Model>(world: &mut World, members: &[usize], sent: Message, received: Message) {
    let (to, from) = (rank_in(members, sent.to), rank_in(members, received.from));
    let mut buffer = vec![T::default(); received.len];
    call!(world.send_recv(&contents::<T>(sent), to, &mut buffer, from, sent.tag)).unwrap();
    check(&buffer, received);
}

/// The senders may come in any order, but each one's messages come in its own.
pub fn recv_any<T: Model>(world: &mut World, members: &[usize], mut due: Vec<Message>) {
    while let Some(&Message { tag, len, .. }) = due.first() {
        let mut buffer = vec![T::default(); len];
        let from = members[call!(world.recv_any(&mut buffer, tag)).unwrap()];
        let oldest = due.iter().position(|message| message.from == from).expect("the rank sent a message");
        check(&buffer, due.remove(oldest));
    }
}
