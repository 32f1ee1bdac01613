//! One process's environment.

use std::{collections::HashMap, str::FromStr};

use crate::{Error, Result, text::escape};

/// Slurm numbers a batch script and the shell of `salloc` as steps from here on. Since 26.05 it prints them as negative.
const FIRST_PSEUDO_STEP: i64 = 0xffff_fff0;

/// `size:port`: the `WORLD_SIZE` that our launcher has set for PyTorch's sake, and the `MASTER_PORT` if it chose that
/// too. It lacks our prefix so that it stays with those when a program clears our variables for a child.
pub(crate) const TORCH_MARKER: &str = "TORCH_VARIABLES_BY_RANKWISE";

/// `MASTER_ADDR` and `MASTER_PORT`, unless a launcher of ours chose them.
pub(crate) fn inherited_torch_store() -> (Option<String>, Option<String>) {
    let env = Variables::ours();
    ["MASTER_ADDR", "MASTER_PORT"].map(|name| env.get(name).map(String::from)).into()
}

pub(super) struct Variables(HashMap<String, String>);

impl Variables {
    pub fn ours() -> Self {
        let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
        Self::new(std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect())
    }

    /// From `NAME=value` entries with zero bytes between them.
    pub fn from_block(block: &[u8]) -> Self {
        let block = String::from_utf8_lossy(block);
        let entries = block.split('\0').filter_map(|entry| entry.split_once('='));
        Self::new(entries.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Leaves out PyTorch's variables as far as they are our launcher's, since they describe no further job.
    fn new(all: HashMap<String, String>) -> Self {
        let mut env = Self(all);
        let Some((size, port)) = env.get(TORCH_MARKER).and_then(|marker| marker.split_once(':')) else {
            return env;
        };
        let same_size = env.get("WORLD_SIZE") == Some(size);
        let ours: &[&str] = match env.get("MASTER_PORT") == Some(port) {
            true if same_size => &["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"],
            true => &["RANK", "MASTER_ADDR", "MASTER_PORT"],
            false if same_size && port.is_empty() && env.get("TORCHELASTIC_RUN_ID").is_none() => {
                &["RANK", "WORLD_SIZE"]
            }
            false => &[],
        };
        env.0.retain(|name, _| !ours.contains(&name.as_str()));
        env
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        Some(self.0.get(name)?.trim()).filter(|value| !value.is_empty())
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.get(name)?.parse().ok()
    }

    pub fn differs(&self, other: &Self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name) != other.get(name))
    }

    /// Whether the PMI server is that of MPICH's `mpiexec`.
    pub fn is_under_hydra(&self) -> bool {
        self.get("MPI_LOCALNRANKS").is_some()
    }

    pub fn is_slurm_pseudo_step(&self) -> bool {
        let step = self.get("SLURM_STEP_ID").and_then(|step| step.parse().ok());
        step.is_some_and(|step| !(0..FIRST_PSEUDO_STEP).contains(&step))
    }

    pub fn parse<T: FromStr>(&self, name: &str, expected: &str) -> Result<T> {
        let text = self.get(name).unwrap_or_default();
        text.parse()
            .map_err(|_| Error::config(format!("{name} is `{}`, but it must be {expected}", escape(text))))
    }
}
