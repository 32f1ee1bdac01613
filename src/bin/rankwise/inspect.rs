//! `rankwise status` and `rankwise profile`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use rankwise::{Result, inspect};

#[derive(Args)]
pub struct Status {
    /// A job's or a service's address, or the process id of its launcher [default: all of yours on this host]
    target: Option<String>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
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

impl Status {
    pub fn run(self) -> Result<String> {
        let all = inspect::status(self.target.as_deref())?;
        Ok(match all.len() {
            _ if self.json => serde_json::to_string_pretty(&all).expect("a status is plain data") + "\n",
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
