//! What the rest of the crate asks about the launcher that started this process.

use super::{exchange::Bootstrap, launcher::Launcher, nesting::Nesting};
use crate::{Config, Result, net::socket::spelled_loopback};

/// Fills in what `config` leaves open from the innermost launcher. If this returns a [`Bootstrap`], it then has a rank
/// and a size but no address.
pub(super) fn complete(config: &mut Config, nesting: &Nesting) -> Result<Option<Bootstrap>> {
    if nesting.is_redescribed(config) {
        (config.job, config.parent, config.cache) = (None, None, None);
    }
    let by_hand = config.job.is_none() && (config.rank.is_some() || config.size == Some(1));
    let launcher = if by_hand { None } else { nesting.launcher()? };
    let Some(launcher) = launcher.filter(|&launcher| launcher != Launcher::Ours) else { return Ok(None) };
    if config.job.take().is_some() {
        // These describe the job of ours in which the other launcher is a rank.
        (config.rank, config.size, config.addr, config.host) = (None, None, None, None);
        (config.parent, config.program, config.cache) = (None, None, None);
        // A wrapper has no way to pass a new secret on, and needs one beyond loopback.
        let far = nesting.env.get("MASTER_ADDR").and_then(spelled_loopback).is_none();
        config.secret.take_if(|_| launcher != Launcher::TorchLike || !far);
    }
    launcher.complete(&nesting.env, config)
}

/// What a process is, to a program that could start ranks of its own.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Role {
    NoRank,
    Rank,
    /// The only rank that this other launcher has started. Its user may have meant it to start the rest.
    OnlyRank(&'static str),
}

impl Role {
    pub fn ours() -> Self {
        Self::of(&Nesting::ours())
    }

    pub(super) fn of(nesting: &Nesting) -> Self {
        let env = &nesting.env;
        if env.get("RANKWISE_RANK").is_some() && env.get("RANKWISE_JOB").is_none() {
            return Self::Rank;
        }
        let size = |launcher: Launcher| match env.get("RANKWISE_JOB") {
            None => env.number("RANKWISE_SIZE").or(launcher.size(env)),
            Some(_) => launcher.size(env),
        };
        match nesting.launcher() {
            Ok(None) => Self::NoRank,
            Ok(Some(launcher)) if launcher == Launcher::Ours || size(launcher) != Some(1) => Self::Rank,
            Ok(Some(launcher)) if nesting.is_in_slurm_shell(launcher) => Self::NoRank,
            Ok(Some(launcher)) => Self::OnlyRank(launcher.name()),
            // `init` reports it.
            Err(_) => Self::Rank,
        }
    }
}
