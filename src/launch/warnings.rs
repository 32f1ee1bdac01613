//! What the launcher says before it starts a job whose environment may not do what the user means.

use std::{env, io::Write};

use super::job::{Hosts, Job};
use crate::{Config, config::misspelt};

/// Warns of the environment of `job`, which has `size` ranks.
pub(super) fn check_environment(job: &Job, size: usize) {
    let given = job.programs.iter().flat_map(|program| &program.env).map(|(name, _)| name.clone());
    for warning in misspelt(env::vars_os().map(|(name, _)| name).chain(given)) {
        warn(&warning);
    }
    // Any other job has a secret of the launcher's making.
    if let Hosts::Nodes { .. } = job.hosts
        && let Some(warning) = Config::new().secret.and_then(|secret| secret.warning())
    {
        warn(warning);
    }
    if let Some(asked) = env::var("WORLD_SIZE").ok().and_then(|text| text.parse::<usize>().ok())
        && asked > size
    {
        warn(&format!(
            "WORLD_SIZE is {asked}, but this launcher starts a job of its own, of size {size}; \
             to make one job of several launchers, use --nnodes"
        ));
    }
}

pub(super) fn warn(warning: &str) {
    let _ = std::io::stderr().write_all(format!("rankwise: warning: {warning}\n").as_bytes());
}
