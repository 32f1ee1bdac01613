//! Recognises the launcher that started this process, and reads its variables.

use std::path::Path;

use super::{
    exchange::{Bootstrap, Channel},
    torch_store::TorchStore,
    variables::Variables,
};
use crate::{Config, Error, Result, config::MAX_RANKS, signature::digest, sys, text::list};

const WHOLE: &str = "a whole number";

/// Slurm numbers a batch script and the shell of `salloc` as steps from here on.
const FIRST_PSEUDO_STEP: u64 = 0xffff_fff0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Launcher {
    Ours,
    Torchrun,
    OpenMpi,
    /// MPICH's `mpiexec`, and `srun --mpi=pmi2`.
    Pmi,
    Srun,
    /// Whatever sets PyTorch's variables without being `torchrun`, as Kubeflow does.
    TorchLike,
    Kubernetes,
}

impl Launcher {
    /// Those that can run inside each other. Of two that seem equally close, the earlier is the inner.
    pub const NESTING: [Self; 5] = [Self::Ours, Self::Torchrun, Self::OpenMpi, Self::Pmi, Self::Srun];

    /// Its name, and its variables for the rank and the size.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Ours => ["rankwise run", "RANKWISE_RANK", "RANKWISE_SIZE"],
            Self::Torchrun => ["torchrun", "RANK", "WORLD_SIZE"],
            Self::OpenMpi => ["Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            Self::Pmi => ["a PMI launcher", "PMI_RANK", "PMI_SIZE"],
            Self::Srun => ["srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
            Self::TorchLike => ["a launcher for PyTorch", "RANK", "WORLD_SIZE"],
            Self::Kubernetes => ["a Kubernetes Indexed Job", "JOB_COMPLETION_INDEX", "RANKWISE_SIZE"],
        }
    }

    /// The variables that show it to be there.
    fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Ours => &["RANKWISE_JOB"],
            Self::Torchrun => &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"],
            Self::OpenMpi => &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            Self::Pmi => &["PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT"],
            Self::Srun => &["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"],
            Self::TorchLike => &["WORLD_SIZE"],
            Self::Kubernetes => &["JOB_COMPLETION_INDEX"],
        }
    }

    fn is_in(self, env: &Variables) -> bool {
        let marked = self.markers().iter().any(|name| env.get(name).is_some());
        match self {
            Self::Srun => marked && env.number("SLURM_STEP_ID").is_none_or(|step| step < FIRST_PSEUDO_STEP),
            Self::TorchLike => marked || env.number("RANK").is_some(),
            _ => marked,
        }
    }

    /// Each launcher adds to the environment that it found, so going up from this process, the
    /// innermost is the first whose markers change.
    pub fn innermost(env: &Variables, mut ancestors: impl Iterator<Item = Variables>) -> Option<Self> {
        let present = Vec::from_iter(Self::NESTING.into_iter().filter(|launcher| launcher.is_in(env)));
        let set_below = |above: Variables| {
            let changed = |name: &&str| above.get(name) != env.get(name);
            present.iter().copied().find(|launcher| launcher.markers().iter().any(changed))
        };
        match present[..] {
            [] => [Self::TorchLike, Self::Kubernetes].into_iter().find(|launcher| launcher.is_in(env)),
            [only] => Some(only),
            [first, ..] => Some(ancestors.find_map(set_below).unwrap_or(first)),
        }
    }

    fn is_on_one_host(self, env: &Variables, size: usize) -> bool {
        let all_here = |name| env.number(name) == Some(size as u64);
        match self {
            Self::Torchrun => all_here("LOCAL_WORLD_SIZE"),
            Self::OpenMpi => all_here("OMPI_COMM_WORLD_LOCAL_SIZE"),
            Self::Pmi if env.get("MPI_LOCALNRANKS").is_some() => all_here("MPI_LOCALNRANKS"),
            Self::Pmi => all_here("SLURM_STEP_NUM_TASKS") && env.number("SLURM_STEP_NUM_NODES") == Some(1),
            _ => false,
        }
    }

    /// The variables from which [`channel`](Self::channel) learns how to reach rank 0.
    fn address_variables(self, one_host: bool) -> &'static [&'static str] {
        match self {
            Self::Torchrun | Self::TorchLike => &["MASTER_ADDR", "MASTER_PORT"],
            Self::OpenMpi if one_host => &["PMIX_SERVER_TMPDIR", "PMIX_NAMESPACE"],
            Self::Pmi => &["PMI_FD"],
            _ => &["RANKWISE_ADDR"],
        }
    }

    /// How rank 0 can tell the others where it listens. If all know already, that goes into `config`.
    fn channel(self, env: &Variables, config: &mut Config) -> Result<Option<Channel>> {
        let text = |name| env.get(name).unwrap_or_default();
        Ok(Some(match self {
            Self::Pmi => Channel::Pmi(env.parse("PMI_FD", "a file descriptor")?),
            Self::OpenMpi => {
                // The server's address tells this job from a killed one whose mpirun had the same process id.
                let job = [text("PMIX_NAMESPACE"), text("PMIX_SERVER_URI2")].concat();
                let name = format!("rankwise-{:x}", digest(job.bytes().map(u64::from)));
                Channel::File(Path::new(text("PMIX_SERVER_TMPDIR")).join(name))
            }
            _ => {
                let host = text("MASTER_ADDR").trim_matches(['[', ']']);
                let port: u16 = env.parse("MASTER_PORT", "a port")?;
                if !text("TORCHELASTIC_USE_AGENT_STORE").eq_ignore_ascii_case("true") {
                    config.addr = Some(format!("[{host}]:{port}"));
                    return Ok(None);
                }
                let key = format!("rankwise/{}", text("TORCHELASTIC_RUN_ID"));
                Channel::Store(TorchStore { host: host.into(), port, key })
            }
        }))
    }

    /// Open MPI lists how many ranks each program has.
    fn program(self, env: &Variables, rank: usize) -> Option<usize> {
        let counts = env.get("OMPI_APP_CTX_NUM_PROCS").filter(|_| self == Self::OpenMpi)?;
        let mut left = Some(rank);
        counts.split_whitespace().map_while(|count| count.parse().ok()).position(|count| {
            left = left.and_then(|left| left.checked_sub(count));
            left.is_none()
        })
    }

    fn complete(self, env: &Variables, config: &mut Config) -> Result<Option<Bootstrap>> {
        let [name, rank_name, size_name] = self.names();
        let size_name = if config.size.is_some() { "RANKWISE_SIZE" } else { size_name };
        let size = config
            .size
            .map(Ok)
            .or_else(|| env.get(size_name).map(|_| env.parse(size_name, WHOLE)))
            .transpose()?;
        let one_host = size.is_some_and(|size| self.is_on_one_host(env, size));
        let has_address = config.addr.is_some() || size == Some(1);

        let mut needed = vec![rank_name];
        needed.extend(size.is_none().then_some(size_name));
        needed.extend(if has_address { &[] } else { self.address_variables(one_host) });
        needed.retain(|&variable| variable == "RANKWISE_ADDR" || env.get(variable).is_none());
        let Some(size) = size.filter(|_| needed.is_empty()) else {
            let advice = match needed.contains(&"RANKWISE_ADDR") {
                true if self == Self::Srun => {
                    "; use `srun --mpi=pmi2`, or give every rank a host:port of rank 0"
                }
                true => "; give every rank a host:port of rank 0",
                false => "",
            };
            let secret = needed.contains(&"RANKWISE_ADDR") && config.secret.is_none();
            return Err(Error::config(format!(
                "the job is half described: {name} seems to have started it, but it lacks {}{advice} \
                 (to run this process by itself, set RANKWISE_SIZE=1)",
                list(needed.into_iter().chain(secret.then_some("RANKWISE_SECRET")))
            )));
        };

        let rank = env.parse(rank_name, WHOLE)?;
        if size > MAX_RANKS || rank >= size {
            return Err(Error::config(format!(
                "{rank_name} is {rank} and {size_name} is {size}, but a job has 1 to {MAX_RANKS} ranks, numbered from 0"
            )));
        }
        (config.rank, config.size) = (Some(rank), Some(size));
        config.program = config.program.or_else(|| self.program(env, rank));
        let channel = if has_address { None } else { self.channel(env, config)? };
        Ok(channel.map(|channel| Bootstrap::new(channel, one_host)))
    }
}

/// Fills in what `config` leaves open from the innermost launcher. If this returns a [`Bootstrap`], it then has a rank
/// and a size but no address.
pub(super) fn detect(config: &mut Config) -> Result<Option<Bootstrap>> {
    if !config.detect_launcher {
        return Ok(None);
    }
    let ancestors = sys::ancestors_environments();
    complete(config, &Variables::ours(), ancestors.map(|block| Variables::from_block(&block)))
}

pub(super) fn complete(
    config: &mut Config,
    env: &Variables,
    ancestors: impl Iterator<Item = Variables>,
) -> Result<Option<Bootstrap>> {
    let by_hand = config.job.is_none() && (config.rank.is_some() || config.size == Some(1));
    let launcher = if by_hand { None } else { Launcher::innermost(env, ancestors) };
    let Some(launcher) = launcher.filter(|&launcher| launcher != Launcher::Ours) else { return Ok(None) };
    if config.job.take().is_some() {
        // These describe the job of ours in which the other launcher is a rank.
        (config.rank, config.size, config.addr, config.host) = (None, None, None, None);
        (config.secret, config.parent, config.program, config.cache) = (None, None, None, None);
    }
    launcher.complete(env, config)
}

/// Whether some launcher has started this process as a rank.
pub(crate) fn is_rank() -> bool {
    let env = Variables::ours();
    env.get("RANKWISE_RANK").is_some() || Launcher::innermost(&env, std::iter::empty()).is_some()
}
