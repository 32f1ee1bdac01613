//! The signals that a launcher or an agent acts on.

use std::{future::poll_fn, task::Poll};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{Error, Result, sys::process};

/// These end the job.
pub(super) const STOPPING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// These are only passed on.
const FORWARDED: [i32; 2] = [SIGUSR1, SIGUSR2];

#[derive(Default)]
pub(super) struct Signals(Vec<(i32, Signal)>);

impl Signals {
    /// Catches the stopping and the forwarded signals, and `more`. Under `nohup`, SIGHUP stays ignored.
    pub fn catch(more: &[i32]) -> Result<Self> {
        let numbers = STOPPING.iter().chain(&FORWARDED).chain(more).copied();
        let caught = numbers.filter(|&number| number != SIGHUP || !process::is_ignored(number));
        let streams = caught.map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        streams.collect::<std::io::Result<_>>().map(Self).map_err(|cause| Error::io("catch signals", cause))
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> i32 {
        poll_fn(|context| {
            let mut streams = self.0.iter_mut();
            let arrived =
                streams.find_map(|(number, stream)| stream.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
