//! The signals that a launcher or an agent acts on.

use std::{
    future::poll_fn,
    io,
    task::Poll,
    time::{Duration, Instant},
};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{Error, Result, sys::process};

/// These end the job.
pub(super) const STOPPING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// These are only passed on.
const FORWARDED: [i32; 2] = [SIGUSR1, SIGUSR2];

/// Stopping signals that are this close together are one request. `timeout` signals its child and then its whole
/// group, and a wrapper may pass on a Ctrl-C that has reached us too.
const REPEAT: Duration = Duration::from_millis(250);

/// Catches a signal, whether it was ignored or blocked before. Call it on the launcher's thread.
pub(super) fn catch_one(number: i32) -> io::Result<Signal> {
    let stream = signal(SignalKind::from_raw(number))?;
    process::unblock(number);
    Ok(stream)
}

#[derive(Default)]
pub(super) struct Signals {
    streams: Vec<(i32, Signal)>,
    last_stop: Option<Instant>,
}

impl Signals {
    /// Catches the stopping and the forwarded signals, and `more`. Under `nohup`, SIGHUP stays ignored.
    pub fn catch(more: &[i32]) -> Result<Self> {
        let mut signals = Self::default();
        for &number in STOPPING.iter().chain(&FORWARDED).chain(more) {
            if number != SIGHUP || !process::is_ignored(number) {
                let stream = catch_one(number).map_err(|cause| Error::io("catch signals", cause))?;
                signals.streams.push((number, stream));
            }
        }
        Ok(signals)
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> i32 {
        loop {
            let number = self.next_arrival().await;
            if !STOPPING.contains(&number) {
                return number;
            }
            if self.last_stop.is_none_or(|last| last.elapsed() >= REPEAT) {
                self.last_stop = Some(Instant::now());
                return number;
            }
        }
    }

    /// Waits for a stopping signal, and drops the others. Cancel safe.
    pub async fn next_stop(&mut self) -> i32 {
        loop {
            let number = self.next().await;
            if STOPPING.contains(&number) {
                return number;
            }
        }
    }

    async fn next_arrival(&mut self) -> i32 {
        poll_fn(|context| {
            let mut streams = self.streams.iter_mut();
            let arrived =
                streams.find_map(|(number, stream)| stream.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
