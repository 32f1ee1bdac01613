//! What the tests that watch processes share.

use std::{
    fmt,
    io::Write,
    net::{IpAddr, SocketAddr},
    os::unix::process::ExitStatusExt,
    process::Child,
    thread::sleep,
    time::{Duration, Instant},
};

use socket2::{Domain, Socket, Type};
use tracing::{Event, Level, Metadata, field::Field, span};

/// The longest that a test waits for anything. A wait that needs more is a hang.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// Polls until `check` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited too long for: {what}");
        sleep(Duration::from_millis(5));
    }
}

/// An address that no other test can get while the socket lives. It is bound for reuse and does not listen,
/// so a server can still take it, and connections are refused until one does.
pub fn reserve_port(ip: impl Into<IpAddr>) -> (Socket, SocketAddr) {
    let any_port = SocketAddr::new(ip.into(), 0);
    let socket = Socket::new(Domain::for_address(any_port), Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&any_port.into()).unwrap();
    let addr = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, addr)
}

/// Waits for `child`, and returns its status, or the negative of the signal that killed it.
#[track_caller]
pub fn exit_status(child: &mut Child) -> i32 {
    let status = eventually("a process to end", || child.try_wait().unwrap());
    status.code().unwrap_or_else(|| -status.signal().unwrap())
}

/// How a process ended.
#[derive(Debug)]
pub struct Ended {
    /// Negative for a signal.
    pub status: i32,
    /// Its standard output.
    pub out: String,
    /// Its standard error.
    pub err: String,
}

impl Ended {
    /// The sorted output lines of a process that must have succeeded.
    #[track_caller]
    pub fn lines(&self) -> Vec<&str> {
        assert_eq!(self.status, 0, "{}", self.err);
        let mut lines = Vec::from_iter(self.out.lines());
        lines.sort();
        lines
    }

    /// Checks the status, and that the standard error has each of `said`.
    #[track_caller]
    pub fn expect(&self, status: i32, said: &[&str]) {
        assert!(self.status == status && said.iter().all(|words| self.err.contains(words)), "{self:#?}");
    }
}

/// Passes `tracing` warnings to a function.
pub struct Warnings<F>(pub F);

impl<F: Fn(&str) + 'static> tracing::Subscriber for Warnings<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN
    }

    fn max_level_hint(&self) -> Option<tracing::level_filters::LevelFilter> {
        Some(Level::WARN.into())
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = Vec::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| write!(text, "{value:?}").unwrap());
        self.0(&String::from_utf8_lossy(&text));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
