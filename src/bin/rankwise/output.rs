//! Printing, and the exit status that follows from it.

use std::io::{self, Write};

/// Prints `text`, and returns the status. A reader that leaves early is no error.
pub fn print(text: &[u8]) -> i32 {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => complain(&error).into(),
        _ => 0,
    }
}

/// Prints `error`, and returns the status: 1 for a host that was lost or never came, else 2.
pub fn complain(error: &(dyn std::error::Error + 'static)) -> u8 {
    let _ = writeln!(io::stderr(), "rankwise: {error}");
    match error.downcast_ref().map(rankwise::Error::kind) {
        Some(rankwise::ErrorKind::RankLost | rankwise::ErrorKind::Timeout) => 1,
        _ => 2,
    }
}

pub fn warn(warning: &str) {
    let _ = writeln!(io::stderr(), "rankwise: warning: {warning}");
}

/// How the command line spells `value`.
pub fn name(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
