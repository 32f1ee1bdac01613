//! `rankwise status` and `rankwise profile`.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    thread::sleep,
    time::Duration,
};

use clap::{Args, Subcommand};
use rankwise::{ErrorKind, Result, inspect};

#[derive(Args)]
pub struct Status {
    /// A job's or a service's address, or the process id of its launcher or of a rank [default: all of yours on this host]
    target: Option<String>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    /// Show it again and again, until the target ends; with --json, one line each time
    #[arg(short, long)]
    watch: bool,
    /// The time between two showings
    #[arg(long, value_name = "TIME", default_value = "1", value_parser = interval, requires = "watch")]
    interval: Duration,
}

#[derive(Subcommand)]
pub enum Profile {
    /// Switch recording on
    Start {
        /// An address or a process id, as `rankwise status` shows them [default: the only one]
        target: Option<String>,
    },
    /// Switch recording off, write the trace, and print a summary
    Stop {
        /// An address or a process id, as `rankwise status` shows them [default: the only one]
        target: Option<String>,
        /// Where to write the Chrome trace
        #[arg(short, long, value_name = "FILE", default_value = "rankwise-trace.json")]
        output: PathBuf,
    },
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let time = rankwise::parse_duration(text);
    time.filter(|time| *time >= Duration::from_millis(10))
        .ok_or("it must be a number of seconds, or a time such as 500ms, of at least 10 ms")
}

impl Status {
    /// Returns what is left to print.
    pub fn run(self) -> Result<String> {
        let mut text = self.text()?;
        if !self.watch {
            return Ok(text);
        }
        let (before, after) = match io::stdout().is_terminal() {
            _ if self.json => ("", ""),
            // Clears the screen.
            true => ("\x1b[H\x1b[2J", ""),
            false => ("", "\n"),
        };
        // If the write fails, the caller's fails too, and it knows which failures to report.
        while write!(io::stdout(), "{before}{text}{after}").is_ok() {
            sleep(self.interval);
            text = match self.text() {
                Ok(text) => text,
                Err(error) if error.kind() == ErrorKind::Timeout && !self.json => format!("{error}\n"),
                Err(error) if error.kind() == ErrorKind::Timeout => String::new(),
                Err(_) if self.json => return Ok(String::new()),
                Err(_) => return Ok("it has ended\n".into()),
            };
        }
        Ok(text)
    }

    fn text(&self) -> Result<String> {
        let all = inspect::status(self.target.as_deref())?;
        let json = if self.watch { serde_json::to_string } else { serde_json::to_string_pretty };
        Ok(match all.len() {
            _ if self.json => json(&all).expect("a status is plain data") + "\n",
            0 => "none of your jobs is running on this host\n".into(),
            _ => Vec::from_iter(all.iter().map(ToString::to_string)).join("\n"),
        })
    }
}

impl Profile {
    pub fn run(self) -> Result<String> {
        match self {
            Self::Start { target } => inspect::start(target.as_deref()),
            Self::Stop { target, output } => inspect::stop(target.as_deref(), &output),
        }
    }
}
