//! The network between two of a test's own processes, which the test can record, cut or damage.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    os::fd::{AsRawFd, BorrowedFd},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use super::until;

/// What happens to the next piece of a stream. A piece is what one read brings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Harm {
    /// A bit of its first byte flips.
    ChangeFirst,
    ChangeLast,
    Replay,
    /// It follows the piece after it.
    Reorder,
    /// The stream ends just before its last byte, and so within a record.
    Shorten,
}

impl Harm {
    pub const ALL: [Self; 5] =
        [Self::ChangeFirst, Self::ChangeLast, Self::Replay, Self::Reorder, Self::Shorten];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    There,
    Back,
}

/// One way of one connection.
#[derive(Default)]
struct Lane {
    recording: Vec<u8>,
    harm: Option<Harm>,
}

#[derive(Default)]
struct Shared {
    cut: AtomicBool,
    connections: Mutex<Vec<[Lane; 2]>>,
}

pub struct Relay {
    pub addr: String,
    shared: Arc<Shared>,
}

impl Relay {
    /// Carries connections to `server`.
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { addr: listener.local_addr().unwrap().to_string(), shared: Arc::default() };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            for near in listener.incoming() {
                let far = crate::common::eventually("the server is up", || TcpStream::connect(server).ok());
                shared.connect(near.unwrap(), far, 4096);
            }
        });
        relay
    }

    /// Comes between this process and the peer of its `socket`, which must be idle. Pieces have at most `piece` bytes.
    pub fn insert(socket: BorrowedFd<'_>, piece: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let addr = listener.local_addr().unwrap();
        let (ours, far) =
            (TcpStream::connect(addr).unwrap(), TcpStream::from(socket.try_clone_to_owned().unwrap()));
        ours.set_nonblocking(true).unwrap();
        far.set_nonblocking(false).unwrap();
        // SAFETY: both descriptors are open, and the socket's owner is left with an open one.
        assert!(unsafe { libc::dup2(ours.as_raw_fd(), socket.as_raw_fd()) } >= 0);
        let relay = Self { addr: addr.to_string(), shared: Arc::default() };
        relay.shared.connect(listener.accept().unwrap().0, far, piece);
        relay
    }

    /// From now on nothing gets through, not even the end of the stream.
    pub fn cut(&self) {
        self.shared.cut.store(true, Ordering::Relaxed);
    }

    /// Harms the latest connection, once.
    pub fn harm(&self, way: Way, harm: Harm) {
        self.shared.connections.lock().unwrap().last_mut().unwrap()[way as usize].harm = Some(harm);
    }

    /// What went there, and what came back, connection after connection.
    pub fn recordings(&self) -> [Vec<u8>; 2] {
        let connections = self.shared.connections.lock().unwrap();
        [0, 1].map(|way| connections.iter().flat_map(|lanes| &lanes[way].recording).copied().collect())
    }

    /// Waits until `len` bytes have gone that `way`, and returns whether `bytes` are among them.
    pub fn shows(&self, way: Way, len: usize, bytes: &[u8]) -> bool {
        until("the bytes have passed", || self.recordings()[way as usize].len() >= len);
        self.recordings()[way as usize].windows(bytes.len()).any(|window| window == bytes)
    }
}

impl Shared {
    fn connect(self: &Arc<Self>, near: TcpStream, far: TcpStream, piece: usize) {
        let mut connections = self.connections.lock().unwrap();
        let (shared, number) = (self.clone(), connections.len());
        connections.push(Default::default());
        thread::spawn(move || {
            thread::scope(|scope| {
                scope.spawn(|| shared.carry(&near, &far, number, Way::There, piece));
                shared.carry(&far, &near, number, Way::Back, piece);
            });
        });
    }

    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream, connection: usize, way: Way, piece: usize) {
        let (mut room, mut held) = (vec![0; piece], Vec::new());
        while let Ok(len @ 1..) = from.read(&mut room) {
            if self.cut.load(Ordering::Relaxed) {
                continue;
            }
            let mut bytes = room[..len].to_vec();
            let harm = {
                let lane = &mut self.connections.lock().unwrap()[connection][way as usize];
                lane.recording.extend(&bytes);
                lane.harm.take()
            };
            match harm {
                None => bytes.append(&mut held),
                Some(Harm::ChangeFirst) => bytes[0] ^= 0x40,
                Some(Harm::ChangeLast) => bytes[len - 1] ^= 1,
                Some(Harm::Replay) => bytes.extend_from_within(..),
                Some(Harm::Reorder) => held.append(&mut bytes),
                Some(Harm::Shorten) => bytes.truncate(len - 1),
            }
            let _ = to.write_all(&bytes);
            if harm == Some(Harm::Shorten) {
                let _ = to.shutdown(Shutdown::Write);
            }
        }
        if !self.cut.load(Ordering::Relaxed) {
            let _ = to.shutdown(Shutdown::Write);
        }
    }
}
