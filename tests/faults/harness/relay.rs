//! The network between one rank and its coordinator, which a test can record or cut.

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
    /// What went to the coordinator, and what came back.
    recordings: [Arc<Mutex<Vec<u8>>>; 2],
}

impl Relay {
    /// Carries one connection to `coordinator`.
    pub fn to(coordinator: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let addr = listener.local_addr().unwrap().to_string();
        let relay = Self { addr, cut: Arc::default(), recordings: Default::default() };
        let (cut, [there, back]) = (relay.cut.clone(), relay.recordings.clone());
        thread::spawn(move || {
            let (near, mut far) = (listener.accept().unwrap().0, None);
            until("the coordinator is up", || {
                far = TcpStream::connect(coordinator).ok();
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

    pub fn recordings(&self) -> [Vec<u8>; 2] {
        self.recordings.each_ref().map(|recording| recording.lock().unwrap().clone())
    }
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, recording: &Mutex<Vec<u8>>, cut: &AtomicBool) {
    let mut bytes = [0; 4096];
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        if !cut.load(Ordering::Relaxed) {
            recording.lock().unwrap().extend(&bytes[..len]);
            let _ = to.write_all(&bytes[..len]);
        }
    }
    if !cut.load(Ordering::Relaxed) {
        let _ = to.shutdown(Shutdown::Write);
    }
}
