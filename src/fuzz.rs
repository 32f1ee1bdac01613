//! Entry points for the targets in `fuzz/`. Each panics if the input makes us do something wrong.

use std::{
    io::{ErrorKind, Read, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::Duration,
};

use crate::{
    Config,
    bootstrap::identity::Identity,
    config::Secret,
    coordinator::{
        Action, Coordinator, Notice, Rules,
        protocol::{Join, ToCoordinator, ToRank},
    },
    job::{
        fault::Ending,
        peers::{PeerInfo, PeerTable, RankNames},
    },
    net::{
        codec,
        handshake::{self, Purpose},
        noise::Keys,
        policy::Policy,
        record::{Damage, RecordReader, RecordWriter},
        socket,
    },
    signature::Signature,
    sys::block_on,
    transport::{LinkError, Progress, frame::Header, tcp::TcpLink},
};

pub use crate::{
    engine::fuzz_messages as messages, launch::fuzz_pmi as pmi, service::fuzz::service, store::fuzz::store,
};

/// Cuts `bytes` into events, each a byte and a body whose length precedes it.
pub fn events(mut bytes: &[u8]) -> Vec<(u8, &[u8])> {
    Vec::from_iter(std::iter::from_fn(|| {
        let (&what, &len) = (bytes.split_off_first()?, bytes.split_off_first()?);
        Some((what, bytes.split_off(..bytes.len().min(len.into()))?))
    }))
}

/// Fails unless `message` is one line without control characters.
pub fn assert_harmless(message: &str) {
    assert!(!message.contains(char::is_control), "{message:?}");
}

/// Reads frames of lengths `lens` from a stream that has `damage`, lacks its last `missing` bytes and
/// arrives in `pieces`. The link must deliver exactly what is there, up to the first wrong header.
pub fn frames(lens: &[u16], damage: &[(u32, u8)], missing: u16, pieces: &[u16]) {
    let headers = lens.iter().take(8).map(|&len| Header::data([len.into(), 1, 2], usize::from(len) % 20_000));
    let frame =
        |header: Header| header.encode().into_iter().chain((0..header.len).map(|at| (at % 251) as u8));
    let mut stream = Vec::from_iter(headers.clone().flat_map(frame));
    stream.truncate(stream.len().saturating_sub(missing.into()));
    for &(at, bits) in damage {
        if let Some(byte) = stream.get_mut(at as usize) {
            *byte ^= bits;
        }
    }

    // A Unix socket reads like a TCP one, and leaves no port waiting.
    let (near, mut far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    let (mut link, mut pool) = (TcpLink::new(OwnedFd::from(near).into()), Vec::new());
    let (mut unsent, mut unread, mut pieces) = (&stream[..], &stream[..], pieces.iter());
    for expected in headers {
        let mut payload = vec![0; expected.len as usize];
        let holding = expected.label[0] >= 1 << 15;
        let outcome = loop {
            match if holding {
                link.hold(&expected, &mut pool)
            } else {
                link.receive(&expected, &mut payload)
            } {
                Ok(Progress::Moved) => {}
                Ok(Progress::Stuck) if unsent.is_empty() => far.shutdown(Shutdown::Write).unwrap(),
                Ok(Progress::Stuck) => {
                    let len = pieces.next().map_or(30_000, |&len| usize::from(len)).min(unsent.len());
                    far.write_all(unsent.split_off(..len).unwrap()).unwrap();
                }
                outcome => break outcome,
            }
        };
        let header = unread.split_off(..Header::SIZE).map(|bytes| Header::decode(bytes.try_into().unwrap()));
        match (outcome, unread.split_off(..payload.len())) {
            (Ok(_), Some(sent)) if header == Some(expected) => {
                assert_eq!(if holding { link.held(sent.len()) } else { &payload }, sent);
                link.release(&mut pool);
            }
            (Err(LinkError::Unexpected(seen)), _) if header == Some(seen) && seen != expected => {
                if let Some(call) = Signature::from_label(seen.label, 1) {
                    assert_harmless(&call.to_string());
                }
                return;
            }
            (Err(LinkError::Closed(_)), sent)
                if header.is_none() || header == Some(expected) && sent.is_none() =>
            {
                return;
            }
            (outcome, _) => panic!("{outcome:?} for {header:?} where {expected:?} was due"),
        }
    }
}

/// Writes parts of lengths `lens` as records, applies `damage`, and makes `reads`: each says how many bytes arrive
/// and how many it has room for. The reader must give what was written, up to the first damaged record and no further.
pub fn records(lens: &[u16], damage: &[(u8, u16, u16)], reads: &[(u16, u16)]) {
    let [near, far] = Keys::pair();
    let (mut writer, mut sent, mut wire) = (RecordWriter::new(near), Vec::<u8>::new(), Vec::new());
    // Where each record ends, on the wire and in what was sent.
    let mut ends = vec![(0, 0)];
    for (number, &len) in lens.iter().take(8).enumerate() {
        let part = vec![number as u8; len.into()];
        sent.extend(&part[..writer.push([&part[..]])]);
        writer.flush(|bytes| wire.write(bytes)).unwrap();
        ends.push((wire.len(), sent.len()));
    }
    let mut damaged = wire.clone();
    for &(what, at, other) in damage.iter().take(4) {
        let record = |number: u16| ends[usize::from(number) % ends.len()].0;
        let place = |at: u16| if what & 4 == 0 { usize::from(at) } else { record(at) }.min(damaged.len());
        let range = place(at).min(place(other))..place(at).max(place(other));
        match what & 3 {
            0 => damaged[range].iter_mut().take(1).for_each(|byte| *byte ^= 1 << (what >> 5)),
            1 => _ = damaged.drain(range),
            2 => _ = damaged.splice(range.end..range.end, damaged[range].to_vec()),
            _ => damaged[range.start..].rotate_left(range.len()),
        }
    }
    let intact = damaged.iter().zip(&wire).take_while(|(ours, theirs)| ours == theirs).count();
    let &(last_end, expected) = ends.iter().rfind(|(end, _)| *end <= intact).unwrap();

    let (mut reader, mut rest, mut received) = (RecordReader::new(far), &damaged[..], Vec::<u8>::new());
    let mut reads = reads.iter().copied().chain(std::iter::repeat((u16::MAX, u16::MAX)));
    let end = loop {
        let (mut piece, room) = reads.next().unwrap();
        let mut into = vec![0; usize::from(room) + 1];
        let source = |room: &mut [u8]| match std::mem::take(&mut piece) {
            0 => Err(ErrorKind::WouldBlock.into()),
            piece => (&mut rest).take(piece.into()).read(room),
        };
        match reader.read(&mut into, source) {
            Ok(count @ 1..) => received.extend(&into[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => reader.shrink(),
            end => break end,
        }
    };
    assert!(received == sent[..expected]);
    assert_eq!(end.is_ok(), damaged.len() == last_end);
    assert!(end.err().is_none_or(|error| Damage::of(&error).is_some()));
}

/// `bytes` come from somebody who lacks the secret, to either end.
pub fn handshake(bytes: &[u8]) {
    let (secret, peer) = (Secret::new("unknown".into()), || tokio::io::join(bytes, Vec::new()));
    assert!(block_on(handshake::answer(&mut peer(), &secret, Policy::tcp(true))).is_err());
    assert_harmless(
        &block_on(handshake::dial(peer(), &secret, Purpose::Service, Policy::tcp(bytes.len() % 16 == 1)))
            .err()
            .unwrap()
            .to_string(),
    );
    if let Some(purpose) = bytes.first_chunk().and_then(Purpose::decode) {
        assert_eq!(Purpose::decode(&purpose.encode()), Some(purpose));
    }
}

/// Plays `events` to the coordinator of three ranks, of which `present` have joined. Each has a byte that says what
/// happens to whom, and the body of a message.
pub fn control(supervised: bool, present: u8, events: &[(u8, &[u8])]) {
    let mut coordinator =
        Coordinator::new(Rules { supervised, ..Rules::supervised(3, Some(Duration::from_secs(30))) });
    let mut admitted = Vec::from_iter(0..usize::from(present).min(3));
    let info = INFO.with(PeerInfo::clone);
    for &rank in &admitted {
        coordinator
            .join(Join { rank, size: 3, timeout: Duration::from_secs(100), info: info.clone(), job: None })
            .unwrap();
    }
    let mut failures = 0;
    for &(what, body) in events {
        let (rank, number) = (usize::from(what / 8 % 3), body.first().copied().unwrap_or(0));
        // Each request to shrink gets a refusal of its own.
        let is_shrink = what % 8 > 3 && matches!(codec::decode(body), Ok(ToCoordinator::Shrink(_)));
        match what % 8 {
            0 => coordinator.tick(Duration::from_millis(100) * number.into()),
            1 => coordinator.ended(rank, Ending::Status(number.into())),
            2 => read_to_rank(body),
            3 => {
                let Ok(join) = block_on(codec::read::<Join>(&mut { body })) else { continue };
                let rank = join.rank;
                match coordinator.join(join) {
                    Ok(()) => admitted.push(rank),
                    Err(refusal) => assert_harmless(&refusal.message),
                }
            }
            _ if !admitted.contains(&rank) => {}
            _ => match codec::decode(body) {
                Ok(report) => coordinator.receive(rank, report),
                Err(_) => {
                    admitted.retain(|&other| other != rank);
                    coordinator.disconnected(rank);
                }
            },
        }
        for action in coordinator.take_actions() {
            match action {
                Action::Notify(Notice::Warning(message) | Notice::Verdict { message, .. }) => {
                    assert_harmless(&message)
                }
                Action::Send(to, ToRank::Refused(_)) if is_shrink && to == [rank] => {}
                Action::Send(_, ToRank::Failed(_) | ToRank::Refused(_)) => failures += 1,
                _ => {}
            }
        }
    }
    assert!(failures <= 1, "a job has one first cause");
}

thread_local!(static INFO: PeerInfo = PeerInfo::ours(&Config::isolated()));

/// Describes a message from the coordinator, as a rank would.
fn read_to_rank(body: &[u8]) {
    match codec::decode(body) {
        Ok(ToRank::Failed(fault) | ToRank::Broken { fault, .. }) => {
            assert_harmless(
                &fault.details(RankNames { peer_table: &PeerTable::default(), members: &[0, 2] }, "").message,
            );
        }
        Ok(ToRank::Welcome { members, peer_table, .. }) => {
            let _ = peer_table.load(0);
            assert_harmless(&RankNames { peer_table: &peer_table, members: &members }.list(&members));
        }
        _ => {}
    }
}

/// Reads the `RANKWISE_*` variables as `init` does, and connects to nothing.
pub fn settings() {
    match Config::from_env().and_then(|config| Identity::find(&config)) {
        Ok(None) => {}
        Ok(Some(identity)) => {
            assert!((identity.launched || identity.rank < identity.size) && !identity.addresses.is_empty());
            for (host, port) in &identity.addresses {
                assert!(*port != 0 && !host.is_empty());
                assert!(socket::spelled_loopback(host).is_none_or(|ip| ip.is_loopback()));
            }
        }
        Err(error) => assert_harmless(&error.to_string()),
    }
}
