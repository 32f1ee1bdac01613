//! A descriptor that a server holds back, so that when they have run out it can still accept a connection and say so.

use std::{io, os::unix::net::UnixDatagram};

pub(crate) struct SpareDescriptor(Option<UnixDatagram>);

impl SpareDescriptor {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Some(UnixDatagram::unbound()?)))
    }

    /// Frees it for the next `accept`. Returns whether it was held, which is once for each shortage.
    pub fn release(&mut self) -> bool {
        self.0.take().is_some()
    }

    /// Holds it again. If that fails, the connection that was last accepted has taken its place, and must be refused.
    pub fn restore(&mut self) -> io::Result<()> {
        if self.0.is_none() {
            *self = Self::new()?;
        }
        Ok(())
    }
}
