//! What the meeting point knows of one rank's process.

use std::time::Duration;

use crate::job::fault::Ending;

/// A process's last messages and the launcher's news of its end race each other. Whichever comes
/// first waits this long for the other, which may never come: a forked child keeps the connection
/// open, and a wrapper script outlives the rank.
const RACE: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, Default)]
pub(super) struct Presence {
    /// The rank's own limit on waiting, once it has joined.
    pub timeout: Option<Duration>,
    pub connected: bool,
    /// It is waiting for the next membership.
    pub applying: bool,
    pub said_goodbye: bool,
    pub ending: Option<Ending>,
    /// It has been declared dead, and nothing that it says counts.
    pub lost: bool,
    pub silence: Duration,
    /// The time since the first sign of its end.
    fading: Duration,
}

#[derive(Debug, PartialEq)]
pub(super) enum Standing {
    /// Running, or at least not known to be otherwise.
    Alive,
    /// It said goodbye, or exited with status 0.
    Gone,
    /// It hung up with no goodbye and no status. That is a fault only if somebody still needs it.
    Vanished,
    Dead(Ending),
    Lost,
}

impl Presence {
    pub fn arrive(&mut self, timeout: Duration) {
        self.timeout = Some(timeout);
        (self.connected, self.applying) = (true, true);
    }

    pub fn is_listening(&self) -> bool {
        self.connected && !self.said_goodbye && !self.lost && self.ending.is_none()
    }

    pub fn age(&mut self, elapsed: Duration) {
        if self.ending.is_some() || self.has_hung_up() {
            self.fading += elapsed;
        }
    }

    fn has_hung_up(&self) -> bool {
        self.timeout.is_some() && !self.connected
    }

    pub fn standing(&self, supervised: bool) -> Standing {
        let settled = self.fading >= RACE;
        match &self.ending {
            _ if self.lost => Standing::Lost,
            _ if self.said_goodbye => Standing::Gone,
            Some(Ending::Status(_) | Ending::Signal(_)) if self.connected && !settled => Standing::Alive,
            Some(Ending::Status(0)) => Standing::Gone,
            Some(ending) => Standing::Dead(ending.clone()),
            None if self.has_hung_up() && (settled || !supervised) => Standing::Vanished,
            None => Standing::Alive,
        }
    }
}
