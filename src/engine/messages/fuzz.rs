//! The fuzz target for messages between ranks.

use std::{
    io::{Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::Arc,
};

use super::{
    Envelope, RecvBuffer, SendBuffer,
    incoming::{Context, Incoming},
    outgoing::{Message, Outgoing},
    request::{CallerRecv, StartedMessage},
};
use crate::{
    reduce::WireType,
    sys::Site,
    transport::{
        frame::Kind,
        links::{Link, Links},
        stripes::Stripes,
        tcp::TcpLink,
    },
};

/// Every byte of every payload.
const SENT: u8 = 0xab;
const LENGTHS: [usize; 8] = [0, 1, 2, 8, 9000, 100_000, 200_000, 400_000];

struct Buffer(Vec<u8>);

impl StartedMessage for Buffer {
    fn succeed(&mut self) {
        assert!(self.0 == vec![SENT; self.0.len()], "a receive has ended without all its bytes");
    }

    fn is_awaited(&self) -> bool {
        false
    }

    fn site(&self) -> Site {
        None
    }
}

impl RecvBuffer for Buffer {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl SendBuffer for Buffer {
    fn bytes(&mut self) -> &[u8] {
        &self.0
    }
}

/// Plays `events` to one rank: its own calls, and any frames from a peer. It stops at the first error, as a world does.
pub fn messages(events: &[[u8; 4]]) {
    // A Unix socket reads like a TCP one, and leaves no port waiting.
    let (near, mut far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).and(far.set_nonblocking(true)).unwrap();
    let mut links = Links::new(1);
    links.install(0, Link::Tcp(Stripes::new(vec![TcpLink::new(OwnedFd::from(near).into())], false)));
    let (mut incoming, mut outgoing) = (Incoming::default(), Outgoing::new(Arc::default()));
    let (mut unsent, mut answers) = (Vec::new(), vec![0; 1 << 16]);

    // The rank's ordinary receive is the first event, and it may be absent from any poll.
    let Some((&[_, _, shape, _], events)) = events.split_first() else { return };
    let envelope = |shape: u8| Envelope {
        tag: u32::from(shape >> 3 & 1),
        wire_type: WireType::from_code(shape >> 4).unwrap_or(WireType::of::<u8>(None)),
        len: LENGTHS[usize::from(shape & 7)],
        site: 0,
    };
    let (mut received, pattern) = (Vec::<u8>::new(), envelope(shape).pattern());
    let mut caller =
        CallerRecv { pattern, destination: &mut received, from: None, matched: None, done: false };

    for &[what, serial, shape, more] in events.iter().take(64) {
        let (envelope, is_polled) = (envelope(shape), what >> 2 & 1 == 1 && !caller.done);
        if what & 3 == 0 {
            let len = LENGTHS[usize::from(more & 7)];
            let mut header = envelope.header(Kind(u32::from(what >> 3 & 15)), serial.into(), len);
            header.label[usize::from(header.kind == Kind::EAGER)] |= u64::from(more >> 3) << 40;
            unsent.extend([&header.encode()[..], &vec![SENT; len]].concat());
        } else if what & 3 == 1 {
            let started = Some(Box::new(Buffer(vec![SENT; envelope.len])) as _);
            outgoing.post(Message { envelope, started }, &mut incoming.owed);
        }
        unsent.drain(..far.write(&unsent).unwrap_or(0));
        let mut context =
            Context { peer: 1, answers: Some(&mut outgoing), caller: is_polled.then_some(&mut caller) };
        let matched = match what & 3 {
            2 => incoming.post(envelope.pattern(), Box::new(Buffer(vec![0; envelope.len])), &mut context),
            _ => incoming.match_unexpected(pattern.tag, &mut context),
        };
        context.caller.take_if(|caller| caller.done);
        if matched.and_then(|()| incoming.read(&mut links, 0, &mut context)).is_err() {
            return;
        }
        outgoing.write(&mut links, 0, None).unwrap();
        while far.read(&mut answers).is_ok() {}
        links.stuck.clear();
    }
    assert!(!caller.done || received == vec![SENT; pattern.len.unwrap()]);
}
