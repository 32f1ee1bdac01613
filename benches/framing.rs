//! Frames on their own: `cargo bench --bench framing [FILTER]`.
//!
//! One thread drives both ends of a loopback connection, so this is the cost of a frame without any waiting.

use std::{
    hint::black_box,
    net::{TcpListener, TcpStream},
};

mod timing;

#[path = "../src/transport"]
#[expect(unused, reason = "these modules are private to the library, and only a part of them is timed")]
mod transport {
    mod backlog;
    pub mod frame;
    mod progress;
    pub mod tcp;
    pub(crate) use progress::{LinkError, Progress};
}

#[path = "../src/net"]
#[expect(unused, reason = "these modules are private to the library, and only a part of them is timed")]
mod net {
    pub mod noise;
    pub mod record;
}

#[expect(unused, reason = "frames are timed as copies")]
#[path = "../src/sys/splice/portable.rs"]
mod splice;

mod signature {
    pub type Label = [u64; 3];
}

#[path = "../src/sys/watch.rs"]
mod watch;

mod sys {
    pub use super::splice::{MORE, Splicer};
    pub(crate) use super::watch::watch;
    pub const SEND: rustix::net::SendFlags = rustix::net::SendFlags::empty();

    pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use net::noise::KeyExchange;
use transport::{Progress, frame::Header, tcp::TcpLink};

fn header() {
    let header = Header::data([1, 2, 3], 4096);
    if let Some(case) = timing::Case::new("header/encode and decode".into()) {
        case.time(header.encode().len(), || Header::decode(&black_box(black_box(header).encode())));
    }
}

fn linked(encrypt: bool) -> std::io::Result<[TcpLink; 2]> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let ends = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for end in &ends {
        end.set_nodelay(true)?;
        end.set_nonblocking(true)?;
    }
    let [near, far] = ends.map(TcpLink::new);
    if !encrypt {
        return Ok([near, far]);
    }
    let (mut dialler, mut answerer) = (KeyExchange::new(true, "", &[])?, KeyExchange::new(false, "", &[])?);
    answerer.read(&dialler.write()?)?;
    dialler.read(&answerer.write()?)?;
    Ok([near.with_keys(Some(dialler.finish()?)), far.with_keys(Some(answerer.finish()?))])
}

fn frames(name: &str, encrypt: bool) {
    let [mut near, mut far] = linked(encrypt).expect("loopback works");
    // Several small frames share one read.
    for (burst, len) in [(1, 8), (16, 8), (1, 1 << 10), (1, 32 << 10), (1, 256 << 10)] {
        let (header, payload, mut arrived) = (Header::data([1, 2, 3], len), vec![1; len], vec![0; len]);
        let Some(case) = timing::Case::new(format!("{name}/{burst} frames/{len}")) else { continue };
        case.time(burst * len, || {
            let (mut sent, mut received) = (0, 0);
            while received < burst {
                while sent < burst
                    && near.send(&header, &payload).expect("the link is open") == Progress::Done
                {
                    sent += 1;
                }
                received += usize::from(
                    far.receive(&header, &mut arrived).expect("the link is open") == Progress::Done,
                );
            }
        });
    }
}

fn main() {
    header();
    frames("tcp", false);
    frames("encrypted", true);
}
