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
    is_excused: Box<dyn Fn() -> bool + Send + Sync>,
    /// The intervals since the last message. Counting them, rather than reading a clock, leaves out
    /// the time in which this process was stopped too.
    silent: AtomicU32,
}

impl Heartbeat {
    /// Checks every `interval` that the peer has sent something within `limit`, and sends nothing.
    pub fn expect(interval: Duration, limit: impl Fn() -> Option<Duration> + Send + Sync + 'static) -> Self {
        let (limit, is_excused) = (Box::new(limit), Box::new(|| false));
        Self { interval, sends: false, limit, is_excused, silent: AtomicU32::new(0) }
    }

    /// Starts counting again if `is_excused` when the limit has passed.
    pub fn unless(self, is_excused: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_excused: Box::new(is_excused), ..self }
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
                Some(limit) if silence <= limit => {}
                Some(_) if !(self.is_excused)() => return,
                _ => self.reset(),
            }
        }
    }
}
