//! Finding out that the other end of a connection has stopped, although the connection is open.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use tokio::time::sleep;

/// The limit on silence that holds at the moment, if any does.
type Limit = Box<dyn Fn() -> Option<Duration> + Send + Sync>;

pub(crate) struct Heartbeat {
    interval: Duration,
    sends: bool,
    limit: Limit,
    /// The intervals since the last message. Counting them, rather than reading a clock, leaves out
    /// the time in which this process was stopped too.
    silent: AtomicU32,
}

impl Heartbeat {
    /// Checks every `interval` that the peer has sent something within `limit`, and sends nothing.
    pub fn expect(interval: Duration, limit: impl Fn() -> Option<Duration> + Send + Sync + 'static) -> Self {
        Self { interval, sends: false, limit: Box::new(limit), silent: AtomicU32::new(0) }
    }

    /// Also sends a heartbeat after each interval with nothing else to send.
    pub fn and_send(self) -> Self {
        Self { sends: true, ..self }
    }

    pub(super) fn reset(&self) {
        self.silent.store(0, Relaxed);
    }

    /// Ends when an idle connection should send a heartbeat.
    pub(super) async fn due(&self) {
        if self.sends { sleep(self.interval).await } else { std::future::pending().await }
    }

    /// Ends when the peer has been silent for longer than the limit.
    pub(super) async fn expired(&self) {
        loop {
            sleep(self.interval).await;
            let silence = self.interval.saturating_mul(self.silent.fetch_add(1, Relaxed) + 1);
            match (self.limit)() {
                Some(limit) if silence > limit => return,
                Some(_) => {}
                None => self.reset(),
            }
        }
    }
}
