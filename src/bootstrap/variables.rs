//! One process's environment.

use std::{collections::HashMap, str::FromStr};

use crate::{Error, Result, text::escape};

/// Slurm numbers a batch script and the shell of `salloc` as steps from here on. Since 26.05 it prints them as negative.
const FIRST_PSEUDO_STEP: i64 = 0xffff_fff0;

pub(super) struct Variables(HashMap<String, String>);

impl Variables {
    pub fn ours() -> Self {
        let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
        Self(std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect())
    }

    /// From `NAME=value` entries with zero bytes between them.
    pub fn from_block(block: &[u8]) -> Self {
        let block = String::from_utf8_lossy(block);
        let entries = block.split('\0').filter_map(|entry| entry.split_once('='));
        Self(entries.map(|(name, value)| (name.into(), value.into())).collect())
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
