//! A TCP link of one or more connections.
//!
//! The kernel limits what one socket has in flight, to 4 MiB by default, which does not fill a long link. So such a
//! link has spare connections, and its sender brings them in when it finds one limited by its buffer. Long frames then
//! take turns on them. Each frame says which connection has the next, so their order is kept.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use bytes::BytesMut;

use super::{
    LinkError, Progress, Want,
    frame::{Header, Kind},
    tcp::TcpLink,
};
use crate::sys::{self, Splicer};

/// After a shorter frame the next takes the same connection.
const WORTH_A_TURN: usize = 16 << 10;

/// It must last while the sender combines a segment, or waits for a core.
const UNSENT: Duration = Duration::from_millis(1);
/// The same while it also encrypts and decrypts, as do any ranks that share its core.
const UNSENT_ENCRYPTED: Duration = Duration::from_millis(4);

pub(crate) struct Stripes {
    connections: Vec<TcpLink>,
    /// How many of them our frames use.
    in_use: usize,
    /// The connection of the next frame each way, and of the payload being held.
    sending: usize,
    receiving: usize,
    holding: usize,
    /// Whether the frame being sent has found its socket full.
    was_full: bool,
    /// The bytes left to send until the limit on unsent data is next set, if the link has one.
    until_limit: Option<usize>,
}

impl Stripes {
    /// With `use_all`, frames take turns from the start.
    pub fn new(connections: Vec<TcpLink>, use_all: bool) -> Self {
        let in_use = if use_all { connections.len() } else { 1 };
        Self { connections, in_use, sending: 0, receiving: 0, holding: 0, was_full: false, until_limit: None }
    }

    /// Keeps only [`UNSENT`] of data waiting in each socket. The order of a rank's sends to its peers is then
    /// the order on the wire, and no connection starves while another has run ahead.
    pub fn limiting_unsent(self) -> Self {
        Self { until_limit: Some(0), ..self }
    }

    /// With a `splicer`, the kernel takes no copy of `payload`.
    pub fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        splicer: Option<&mut Splicer>,
    ) -> Result<Progress, LinkError> {
        let next = if payload.len() >= WORTH_A_TURN && self.in_use > 1 {
            (self.sending + 1) % self.in_use
        } else {
            self.sending
        };
        let connection = &mut self.connections[self.sending];
        connection.next_sent = next as u8;
        let sent = match splicer {
            Some(splicer) => connection.send_zero_copy(header, payload, splicer),
            None => connection.send(header, payload),
        };
        // A goodbye explains a failure better than the reset that followed it.
        let progress = sent.map_err(|error| match self.peek() {
            Ok(Some(last)) if last.kind == Kind::GOODBYE => LinkError::Unexpected(last),
            _ => error,
        })?;
        if progress != Progress::Done {
            self.was_full = true;
            return Ok(progress);
        }
        if std::mem::take(&mut self.was_full)
            && self.in_use < self.connections.len()
            && sys::is_limited_by_send_buffer(self.connections[self.sending].as_fd())
        {
            self.in_use = (2 * self.in_use).min(self.connections.len());
        }
        if let Some(left) = &mut self.until_limit {
            *left = left.saturating_sub(payload.len());
            if *left == 0 && payload.len() >= WORTH_A_TURN {
                let connection = &self.connections[self.sending];
                let time = if connection.is_encrypted() { UNSENT_ENCRYPTED } else { UNSENT };
                *left = 4 * sys::limit_unsent(connection.as_fd(), time);
            }
        }
        self.sending = next;
        Ok(Progress::Done)
    }

    #[inline]
    pub fn peek(&mut self) -> Result<Option<Header>, LinkError> {
        self.connections[self.receiving].peek()
    }

    #[inline]
    pub fn receive(&mut self, expected: &Header, payload: &mut [u8]) -> Result<Progress, LinkError> {
        let progress = self.connections[self.receiving].receive(expected, payload)?;
        self.follow(progress)
    }

    #[inline]
    pub fn hold(&mut self, expected: &Header, pool: &mut Vec<BytesMut>) -> Result<Progress, LinkError> {
        self.holding = self.receiving;
        let progress = self.connections[self.receiving].hold(expected, pool)?;
        self.follow(progress)
    }

    /// After a whole frame, turns to the connection that it has named.
    #[inline]
    fn follow(&mut self, progress: Progress) -> Result<Progress, LinkError> {
        if progress == Progress::Done {
            let next = usize::from(self.connections[self.receiving].next_received);
            if next >= self.connections.len() {
                return Err(LinkError::Closed(std::io::Error::other("the peer sent a malformed frame")));
            }
            self.receiving = next;
        }
        Ok(progress)
    }

    #[inline]
    pub fn held(&self, len: usize) -> &[u8] {
        self.connections[self.holding].held(len)
    }

    #[inline]
    pub fn release(&mut self, pool: &mut Vec<BytesMut>) {
        self.connections[self.holding].release(pool);
    }

    pub fn set_mid_message(&self, mid_message: bool) {
        self.connections[0].set_mid_message(mid_message);
    }

    /// The socket to sleep on for `want`.
    pub fn socket(&self, want: Want) -> BorrowedFd<'_> {
        self.connections[if want == Want::Frame { self.receiving } else { self.sending }].as_fd()
    }

    /// The longest that any connection's packets have gone unanswered.
    pub fn unanswered_for(&self) -> Duration {
        self.connections
            .iter()
            .map(|connection| sys::unanswered_for(connection.as_fd()))
            .max()
            .unwrap_or_default()
    }

    pub fn hang_up(&mut self, last: Option<&Header>) {
        for (at, connection) in self.connections.iter_mut().enumerate() {
            connection.hang_up(last.filter(|_| at == self.sending));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_send_that_fails_finds_the_goodbye_on_another_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..2)
            .map(|_| {
                let ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                ours.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
                (TcpLink::new(ours), TcpLink::new(listener.accept().unwrap().0))
            })
            .unzip();
        let (mut ours, mut theirs) = (Stripes::new(ours, true), Stripes::new(theirs, true));
        let goodbye = Header::goodbye(7);
        theirs.hang_up(Some(&goodbye));
        ours.sending = 1;
        ours.connections[1].hang_up(None);
        let outcome = ours.send(&Header::goodbye(0), &[], None);
        assert!(matches!(outcome, Err(LinkError::Unexpected(last)) if last == goodbye));
    }
}
