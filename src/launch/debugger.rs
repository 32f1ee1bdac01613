//! `--debug`: one rank under a debugger.

use std::env;

use super::job::{Job, split_command};
use crate::{Error, Result};

/// gdb exits with the program's status, so a rank that fails still fails the job.
const GDB: &str = "gdb -q -return-child-result --args";

/// A year, in seconds.
const TIMEOUT: &str = "31536000";

/// The words that come before the debugged rank's program. Empty if no rank is debugged.
pub(super) fn command(job: &Job) -> Result<Vec<String>> {
    match (job.debug, &job.debugger) {
        (None, None) => Ok(Vec::new()),
        (None, Some(_)) => Err(Error::config("--debugger needs --debug RANK")),
        (Some(rank), _) if job.input_rank() != Some(rank) => {
            Err(Error::config(format!("--debug gives the input to rank {rank}, so leave --stdin out")))
        }
        (Some(_), debugger) => split_command("--debugger", debugger.as_deref().unwrap_or(GDB)),
    }
}

/// The variable that keeps the other ranks waiting for the debugged one, unless the user has set it.
pub(super) fn timeout(job: &Job) -> Option<(String, String)> {
    let name = "RANKWISE_TIMEOUT";
    let is_passed = job.programs.iter().flat_map(|program| &program.env).any(|(other, _)| other == name);
    let is_set = is_passed || env::var_os(name).is_some_and(|value| !value.is_empty());
    (job.debug.is_some() && !is_set).then(|| (name.into(), TIMEOUT.into()))
}
