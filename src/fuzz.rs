//! Entry points for the targets in `fuzz/`. Each panics if the input makes us do something wrong.

use std::{
    io::Write,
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
        protocol::{Join, ToRank},
    },
    job::{
        fault::Ending,
        peers::{PeerInfo, PeerTable, RankNames},
    },
    net::{
        codec,
        handshake::{self, Purpose},
        socket,
    },
    signature::Signature,
    sys::block_on,
    transport::{LinkError, Progress, frame::Header, tcp::TcpLink},
};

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

/// `bytes` come from somebody who lacks the secret, to either end.
pub fn handshake(bytes: &[u8]) {
    let (secret, peer) = (Secret::new("unknown".into()), || tokio::io::join(bytes, Vec::new()));
    assert!(block_on(handshake::answer(&mut peer(), &secret)).is_err());
    assert_harmless(
        &block_on(handshake::dial(&mut peer(), &secret, Purpose::Coordinator)).unwrap_err().to_string(),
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
