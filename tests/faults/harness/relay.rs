//! The network between one rank and its meeting point, which a test can record or cut.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use super::until;

pub struct Relay {
    pub addr: String,
    cut: Arc<AtomicBool>,
    /// What went to the meeting point, and what came back.
    tapes: [Arc<Mutex<Vec<u8>>>; 2],
}

impl Relay {
    /// Carries one connection to `meeting`.
    pub fn to(meeting: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let addr = listener.local_addr().unwrap().to_string();
        let relay = Self { addr, cut: Arc::default(), tapes: Default::default() };
        let (cut, [there, back]) = (relay.cut.clone(), relay.tapes.clone());
        thread::spawn(move || {
            let (near, mut far) = (listener.accept().unwrap().0, None);
            until("the meeting point is up", || {
                far = TcpStream::connect(meeting).ok();
                far.is_some()
            });
            let far = far.unwrap();
            thread::scope(|scope| {
                scope.spawn(|| carry(&near, &far, &there, &cut));
                carry(&far, &near, &back, &cut);
            });
        });
        relay
    }

    /// From now on nothing gets through, not even the end of the stream.
    pub fn cut(&self) {
        self.cut.store(true, Ordering::Relaxed);
    }

    pub fn tapes(&self) -> [Vec<u8>; 2] {
        self.tapes.each_ref().map(|tape| tape.lock().unwrap().clone())
    }
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, tape: &Mutex<Vec<u8>>, cut: &AtomicBool) {
    let mut bytes = [0; 4096];
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        if !cut.load(Ordering::Relaxed) {
            tape.lock().unwrap().extend(&bytes[..len]);
            let _ = to.write_all(&bytes[..len]);
        }
    }
    if !cut.load(Ordering::Relaxed) {
        let _ = to.shutdown(Shutdown::Write);
    }
}
