//! Which launcher started this process, when its environment has the variables of several.
//!
//! Each launcher adds to the environment that it found, so going up from this process, the innermost is the first
//! whose variables change.

use super::{
    ancestry::{Ancestry, Step},
    launcher::Launcher,
    variables::Variables,
};
use crate::{Config, Error, Result};

/// Where some variables were set, relative to a launcher.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// By a wrapper that the launcher started.
    Inside,
    /// By the launcher, or by a wrapper that has left no process.
    Together,
    Outside,
    Unknown,
}

pub(super) struct Nesting {
    pub env: Variables,
    pub ancestry: Ancestry,
}

impl Nesting {
    pub fn ours() -> Self {
        let env = Variables::ours();
        let launched = Launcher::NESTING.iter().any(|launcher| launcher.is_in(&env));
        Self { ancestry: if launched { Ancestry::ours() } else { Ancestry::default() }, env }
    }

    /// The launcher whose rank this process is.
    pub fn launcher(&self) -> Result<Option<Launcher>> {
        match self.innermost()? {
            Some(launcher) if self.is_wrapped(launcher)? => Ok(Some(Launcher::TorchLike)),
            Some(launcher) => Ok(Some(launcher)),
            None => Ok(Launcher::OTHERS.into_iter().find(|launcher| launcher.is_in(&self.env))),
        }
    }

    fn innermost(&self) -> Result<Option<Launcher>> {
        let Self { env, ancestry } = self;
        let mut present = Vec::from_iter(Launcher::NESTING.into_iter().filter(|one| one.is_in(env)));
        // `sbatch` and `salloc` pass on the variables of the step in which they were called.
        let in_script = ancestry.step == Some(Step::Script) || env.is_slurm_pseudo_step();
        if in_script {
            present.retain(|&launcher| launcher != Launcher::Srun);
        }
        for above in &ancestry.environments {
            let set_below =
                Vec::from_iter(present.iter().copied().filter(|one| env.differs(above, one.markers())));
            if !set_below.is_empty() {
                return self.first_of(&set_below);
            }
        }
        // No launcher stands between Slurm and this process, so any other's variables came from outside the step.
        match ancestry.step.filter(|_| ancestry.reaches_step) {
            Some(Step::Script) => present.retain(|&launcher| launcher == Launcher::Ours),
            Some(Step::Tasks) if present.contains(&Launcher::Srun) => {
                present.retain(|launcher| launcher.is_slurm(env))
            }
            _ if in_script => present.retain(|launcher| !launcher.is_slurm(env)),
            _ => {}
        }
        self.first_of(&present)
    }

    /// The likely innermost of launchers that nothing tells apart. A wrong guess of a larger job fails, but one of
    /// a job of one rank would go unnoticed.
    fn first_of(&self, launchers: &[Launcher]) -> Result<Option<Launcher>> {
        let Some((&first, others)) = launchers.split_first() else { return Ok(None) };
        if first != Launcher::Ours
            && first.size(&self.env) == Some(1)
            && let Some(&larger) = others.iter().find(|other| other.size(&self.env) > Some(1))
        {
            return Err(self.ambiguous(first, larger));
        }
        Ok(Some(first))
    }

    /// Whether `RANK` and `WORLD_SIZE` describe this process, rather than the variables of `launcher`. The answer goes
    /// by sizes and not by ranks, so that all ranks find the same.
    fn is_wrapped(&self, launcher: Launcher) -> Result<bool> {
        let env = &self.env;
        if launcher == Launcher::Torchrun {
            return Ok(self.origin(&["MASTER_PORT"], launcher) == Origin::Inside);
        }
        let (Some(asked), Some(size)) = (Launcher::TorchLike.size(env), launcher.size(env)) else {
            return Ok(false);
        };
        if asked == size {
            return Ok(false);
        }
        let has_rank = env.number("RANK").is_some();
        let wrapped = match self.origin(&["RANK", "WORLD_SIZE"], launcher) {
            // Such a size is often set only to satisfy a library.
            _ if asked <= 1 => false,
            Origin::Inside if has_rank => true,
            _ if asked < size => false,
            Origin::Together if launcher == Launcher::Ours => has_rank,
            _ if launcher == Launcher::Ours || Launcher::Torchrun.is_in(env) => false,
            // A launcher of one task often only finds a place for a rank of a larger job.
            _ if size == 1 => true,
            Origin::Together | Origin::Unknown if has_rank => {
                return Err(self.ambiguous(launcher, Launcher::TorchLike));
            }
            _ => false,
        };
        if !wrapped {
            let name = launcher.name();
            tracing::warn!(target: "rankwise", "WORLD_SIZE is {asked}, but {name} started this job, of size {size}");
        }
        Ok(wrapped)
    }

    /// Whether a rank of our launcher has described another job to this process by hand.
    pub fn is_redescribed(&self, config: &Config) -> bool {
        let inside = |name| self.origin(&[name], Launcher::Ours) == Origin::Inside;
        config.job.is_some() && inside("RANKWISE_SIZE") && inside("RANKWISE_ADDR")
    }

    /// Whether the one task of the Slurm step that the variables describe is a shell, in which this is any command.
    pub fn is_in_slurm_shell(&self, launcher: Launcher) -> bool {
        let env = &self.env;
        let may_be_script = self.ancestry.step.is_none() && env.get("ENVIRONMENT") == Some("BATCH");
        let is_one_task = launcher.is_slurm(env) && launcher.size(env) == Some(1);
        is_one_task && (env.get("SLURM_PTY_PORT").is_some() || may_be_script)
    }

    fn origin(&self, names: &[&str], launcher: Launcher) -> Origin {
        for above in &self.ancestry.environments {
            match (self.env.differs(above, names), self.env.differs(above, launcher.markers())) {
                (true, false) => return Origin::Inside,
                (true, true) => return Origin::Together,
                (false, true) => return Origin::Outside,
                (false, false) => {}
            }
        }
        Origin::Unknown
    }

    fn ambiguous(&self, one: Launcher, other: Launcher) -> Error {
        let [one, other] = [one, other].map(|launcher| {
            let size = launcher.size(&self.env).unwrap_or_default();
            format!("{} ({}={size})", launcher.name(), launcher.size_variable())
        });
        Error::config(format!(
            "the environment can be read in two ways: {one} or {other} may have started this process; \
             unset the variables of one, or set RANKWISE_RANK, RANKWISE_SIZE and RANKWISE_ADDR"
        ))
    }
}
