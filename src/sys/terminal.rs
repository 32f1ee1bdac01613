//! Pseudo-terminals for ranks, and the mode of the launcher's own terminal.

use std::{io, os::fd::OwnedFd};

use rustix::{
    fs::{Mode, OFlags, open},
    pty::{grantpt, ptsname, unlockpt},
    termios::{
        InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, Winsize, tcgetattr,
        tcgetwinsize, tcsetattr, tcsetwinsize,
    },
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct WindowSize {
    rows: u16,
    columns: u16,
}

impl WindowSize {
    /// That of our standard output, if it is a terminal.
    pub fn of_output() -> Option<Self> {
        let size = tcgetwinsize(io::stdout()).ok()?;
        Some(Self { rows: size.ws_row, columns: size.ws_col })
    }
}

/// A pseudo-terminal that passes output on unchanged.
pub(crate) struct Pty {
    /// Ours. It does not block.
    pub master: OwnedFd,
    /// The child's.
    pub slave: OwnedFd,
}

impl Pty {
    pub fn open(size: WindowSize) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let master = open("/dev/ptmx", flags | OFlags::NONBLOCK, Mode::empty())?;
        grantpt(&master)?;
        unlockpt(&master)?;
        let slave = open(ptsname(&master, Vec::new())?, flags, Mode::empty())?;
        let mut modes = tcgetattr(&slave)?;
        modes.output_modes -= OutputModes::OPOST;
        tcsetattr(&slave, OptionalActions::Now, &modes)?;
        tcsetwinsize(
            &slave,
            Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
        )?;
        Ok(Self { master, slave })
    }
}

/// While this lives, our terminal gives us each key as it is typed, Ctrl-C too, and echoes none.
pub(crate) struct RawInput(Termios);

impl RawInput {
    /// Fails unless our standard input is a terminal.
    pub fn begin() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG | LocalModes::IEXTEN;
        raw.input_modes -= InputModes::ICRNL | InputModes::IXON;
        raw.special_codes[SpecialCodeIndex::VMIN] = 1;
        raw.special_codes[SpecialCodeIndex::VTIME] = 0;
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawInput {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
