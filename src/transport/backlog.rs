//! Reading a socket's messages while the rank is busy with something else.
//!
//! Socket buffers may be smaller than the eager limit, and what is left in a sender's kernel does not outlive
//! that sender for long. So whenever the engine is not reading an incoming link, the control thread does, and keeps
//! the bytes here.

use std::{
    collections::VecDeque,
    io::Read,
    net::TcpStream,
    os::fd::AsFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use rustix::{io::Errno, net::RecvFlags};
use tokio::io::Interest;

use crate::sys::{self, lock};

/// Room for the eager limit, and for the header of every message that may be ready to send. A link's connections
/// share it, since all of that may come over any one of them.
const LIMIT: usize = 8 << 20;
/// How long a link is left to an engine that has read from it.
const PAUSE: Duration = Duration::from_millis(10);
/// The same in the middle of a long message, whose sender could otherwise fill the backlog at the link's full rate.
const MID_MESSAGE_PAUSE: Duration = Duration::from_secs(1);

/// What the backlogs of a link's connections have in common.
#[derive(Default)]
pub(crate) struct LinkBacklog {
    /// The bytes in all of them.
    kept: AtomicUsize,
    /// When the engine last read, if it expects more of that message.
    mid_message: Mutex<Option<Instant>>,
}

/// What is kept of one connection.
pub(crate) struct Backlog {
    state: Mutex<State>,
    link: Arc<LinkBacklog>,
}

#[derive(Default)]
struct State {
    bytes: VecDeque<u8>,
    /// Whether the engine has read since the control thread last looked.
    in_use: bool,
}

impl Backlog {
    pub(super) fn new(link: Arc<LinkBacklog>) -> Self {
        Self { state: Mutex::default(), link }
    }

    pub(super) fn set_mid_message(&self, mid_message: bool) {
        *lock(&self.link.mid_message) = mid_message.then(Instant::now);
    }

    /// Reads what was kept, and after that from `socket`.
    pub(super) fn read(&self, socket: &TcpStream, into: &mut [u8]) -> Result<usize, Errno> {
        let mut state = lock(&self.state);
        state.in_use = true;
        if state.bytes.is_empty() {
            return rustix::net::recv(socket, into, RecvFlags::empty()).map(|(count, _)| count);
        }
        // A short read would send the engine to sleep on the socket, with bytes still here.
        let count = into.len().min(state.bytes.len());
        state.bytes.read_exact(&mut into[..count]).map_err(|_| Errno::IO)?;
        self.link.kept.fetch_sub(count, Ordering::Relaxed);
        // The room that this frees may go to another connection, so the memory must go too.
        if state.bytes.len() <= state.bytes.capacity() / 4 {
            state.bytes.shrink_to_fit();
        }
        Ok(count)
    }

    /// Runs until `socket` closes or its link is dropped, and calls `notify` whenever it has taken bytes.
    pub(super) async fn fill(self: Arc<Self>, socket: Arc<TcpStream>, notify: impl Fn()) {
        while Arc::strong_count(&self) > 1 {
            // A socket that stayed registered would wake this thread for every packet.
            match sys::watch(socket.as_fd(), Interest::READABLE) {
                Ok(watched) if watched.readable().await.is_ok() => {}
                _ => return,
            }
            match self.take_from(&socket) {
                Ok(0) => return,
                Ok(_) => notify(),
                Err(Errno::AGAIN | Errno::INTR) => tokio::time::sleep(PAUSE).await,
                Err(_) => return,
            }
        }
    }

    fn take_from(&self, socket: &TcpStream) -> Result<usize, Errno> {
        let mut state = lock(&self.state);
        let mid_message = lock(&self.link.mid_message).is_some_and(|read| read.elapsed() < MID_MESSAGE_PAUSE);
        if std::mem::take(&mut state.in_use) || mid_message || self.link.kept.load(Ordering::Relaxed) >= LIMIT
        {
            return Err(Errno::AGAIN);
        }
        let mut chunk = [0; 64 << 10];
        let (count, _) = rustix::net::recv(socket, &mut chunk, RecvFlags::empty())?;
        state.bytes.extend(&chunk[..count]);
        self.link.kept.fetch_add(count, Ordering::Relaxed);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, net::TcpListener};

    use super::*;

    fn link_with(kept: usize) -> Arc<LinkBacklog> {
        Arc::new(LinkBacklog { kept: kept.into(), ..LinkBacklog::default() })
    }

    #[test]
    fn a_long_message_is_left_to_the_engine_until_that_stops_reading() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        TcpStream::connect(listener.local_addr().unwrap()).unwrap().write_all(&[1]).unwrap();
        let (link, socket) = (link_with(0), listener.accept().unwrap().0);
        let backlog = Backlog::new(link.clone());
        *lock(&link.mid_message) = Some(Instant::now() + Duration::from_secs(600));
        assert_eq!(backlog.take_from(&socket), Err(Errno::AGAIN));
        *lock(&link.mid_message) = Some(Instant::now() - MID_MESSAGE_PAUSE);
        assert_eq!(backlog.take_from(&socket), Ok(1));
    }

    #[test]
    fn one_read_takes_bytes_from_both_ends_of_the_queue() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut bytes = VecDeque::from([2, 3]);
        bytes.push_front(1);
        assert!(!bytes.as_slices().1.is_empty());
        let (backlog, mut into) = (Backlog::new(link_with(bytes.len())), [0; 4]);
        lock(&backlog.state).bytes = bytes;
        assert_eq!((backlog.read(&socket, &mut into), into), (Ok(3), [1, 2, 3, 0]));
    }

    #[test]
    fn the_connections_of_a_link_share_one_limit() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let link = link_with(LIMIT - 1);
        let [(first, first_socket), (second, second_socket)] = [1, 2].map(|byte| {
            TcpStream::connect(listener.local_addr().unwrap()).unwrap().write_all(&[byte]).unwrap();
            (Backlog::new(link.clone()), listener.accept().unwrap().0)
        });
        assert_eq!(first.take_from(&first_socket), Ok(1));
        assert_eq!(second.take_from(&second_socket), Err(Errno::AGAIN));
        assert_eq!(first.read(&first_socket, &mut [0]), Ok(1));
        assert_eq!(second.take_from(&second_socket), Ok(1));
    }
}
