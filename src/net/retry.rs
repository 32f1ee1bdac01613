//! Trying again, with exponential back-off.

use std::{io, time::Duration};

use tokio::{
    net::UnixStream,
    time::{Instant, sleep, timeout},
};

use super::{
    handshake::{self, Purpose, Refusal},
    policy::Policy,
};
use crate::{config::Secret, text::seconds};

/// The pauses between attempts. They double from a millisecond.
pub(crate) struct Backoff {
    pause: Duration,
    longest: Duration,
    began: Instant,
    limit: Duration,
    retries: u32,
}

impl Backoff {
    /// Allows attempts for `limit` from now, at most `longest` apart.
    pub fn new(limit: Duration, longest: Duration) -> Self {
        Self { pause: Duration::from_millis(1), longest, began: Instant::now(), limit, retries: u32::MAX }
    }

    pub fn left(&self) -> Duration {
        self.limit.saturating_sub(self.began.elapsed())
    }

    /// Sleeps until the next attempt is due. Returns false, at once, if none is.
    pub async fn wait(&mut self) -> bool {
        if self.retries == 0 || self.left().is_zero() {
            return false;
        }
        sleep(self.pause.min(self.left())).await;
        (self.pause, self.retries) = ((2 * self.pause).min(self.longest), self.retries - 1);
        true
    }

    /// Repeats `attempt`, which is given the time that is left, while it fails in a way that `may_pass`.
    /// Returns the last outcome.
    pub async fn run<T, E, F: Future<Output = Result<T, E>>>(
        mut self,
        attempt: impl Fn(Duration) -> F,
        may_pass: impl Fn(&E) -> bool,
    ) -> Result<T, E> {
        loop {
            match attempt(self.left()).await {
                Err(error) if may_pass(&error) => {
                    if !self.wait().await {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
    }
}

/// Fails `attempt` if it takes longer than `limit`.
pub(crate) async fn within<T>(
    limit: Duration,
    attempt: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {}", seconds(limit)));
    timeout(limit, attempt).await.map_err(late)?
}

/// Dials a listener that is known to be there. A busy one may drop a slow handshake, or be full for a moment.
pub(crate) async fn retry<T, F: Future<Output = Result<T, Refusal>>>(
    attempt: impl Fn() -> F,
) -> Result<T, Refusal> {
    let backoff = Backoff { retries: 12, ..Backoff::new(Duration::MAX, Duration::from_secs(2)) };
    backoff.run(|_| attempt(), Refusal::is_transient).await
}

/// Dials a Unix socket on this host.
pub(crate) async fn dial_local(name: &str, secret: &Secret, purpose: Purpose) -> Result<UnixStream, Refusal> {
    let attempt = || async move {
        let socket = UnixStream::connect(name).await?;
        Ok(handshake::dial(socket, secret, purpose, Policy::UNIX).await?.stream)
    };
    retry(attempt).await
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The outcome of attempts that fail with their number until the fifth.
    fn outcome(limit: Duration, may_pass: fn(&u32) -> bool) -> Result<u32, u32> {
        let count = Cell::new(0);
        let attempt = |_| {
            count.set(count.get() + 1);
            std::future::ready(if count.get() < 5 { Err(count.get()) } else { Ok(count.get()) })
        };
        let backoff = Backoff::new(limit, Duration::from_millis(2));
        crate::sys::runtime().unwrap().block_on(backoff.run(attempt, may_pass))
    }

    #[test]
    fn attempts_end_with_success_a_lasting_error_or_the_limit() {
        assert_eq!(outcome(Duration::MAX, |_| true), Ok(5));
        assert_eq!(outcome(Duration::MAX, |&number| number < 3), Err(3));
        assert_eq!(outcome(Duration::ZERO, |_| true), Err(1));
    }
}
