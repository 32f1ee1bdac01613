//! The launchers, and the variables by which each describes a job.

use std::path::Path;

use super::{
    exchange::{Bootstrap, Channel},
    torch_store::TorchStore,
    variables::Variables,
};
use crate::{Config, Error, Result, config::MAX_RANKS, signature::digest, text::list};

const WHOLE: &str = "a whole number";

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
    /// Any other that speaks PMIx, whose variables give no size.
    Pmix,
}

impl Launcher {
    /// Those that can run inside each other. Of two that seem equally close, the earlier is the inner.
    pub const NESTING: [Self; 5] = [Self::Ours, Self::Torchrun, Self::OpenMpi, Self::Pmi, Self::Srun];

    /// Those that count only where none of the above does, in this order.
    pub const OTHERS: [Self; 3] = [Self::TorchLike, Self::Kubernetes, Self::Pmix];

    pub fn name(self) -> &'static str {
        self.names()[0]
    }

    pub fn size_variable(self) -> &'static str {
        self.names()[2]
    }

    pub fn size(self, env: &Variables) -> Option<u64> {
        env.number(self.size_variable())
    }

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
            Self::Pmix => ["a PMIx launcher", "PMIX_RANK", "RANKWISE_SIZE"],
        }
    }

    /// The variables that show it to be there, and that tell it from another of its kind around it.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Ours => &["RANKWISE_JOB"],
            Self::Torchrun => {
                &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE"]
            }
            Self::OpenMpi => &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            Self::Pmi => &["PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT"],
            Self::Srun => &["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"],
            Self::TorchLike => &["WORLD_SIZE"],
            Self::Kubernetes => &["JOB_COMPLETION_INDEX"],
            Self::Pmix => &["PMIX_RANK"],
        }
    }

    pub fn is_in(self, env: &Variables) -> bool {
        let marked = self.markers().iter().any(|name| env.get(name).is_some());
        match self {
            // Users set the error file for other launchers too.
            Self::Torchrun => {
                env.get("TORCHELASTIC_RUN_ID").or(env.get("TORCHELASTIC_USE_AGENT_STORE")).is_some()
            }
            Self::Srun => marked && !env.is_slurm_pseudo_step(),
            Self::TorchLike => marked || env.number("RANK").is_some(),
            // Under Slurm it is there only if a batch script has inherited it.
            Self::Pmix => marked && env.get("SLURM_STEP_ID").is_none(),
            _ => marked,
        }
    }

    /// Whether its variables are those of the Slurm step that the environment describes.
    pub fn is_slurm(self, env: &Variables) -> bool {
        let tasks = Self::Srun.size(env);
        self == Self::Srun
            || self == Self::Pmi && !env.is_under_hydra() && tasks.is_some() && self.size(env) >= tasks
    }

    fn is_on_one_host(self, env: &Variables, size: usize) -> bool {
        let all_here = |name| env.number(name) == Some(size as u64);
        match self {
            Self::Torchrun => all_here("LOCAL_WORLD_SIZE"),
            Self::OpenMpi => all_here("OMPI_COMM_WORLD_LOCAL_SIZE"),
            Self::Pmi if env.is_under_hydra() => all_here("MPI_LOCALNRANKS"),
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
                if self != Self::Torchrun
                    || !text("TORCHELASTIC_USE_AGENT_STORE").eq_ignore_ascii_case("true")
                {
                    config.addr = Some(format!("[{host}]:{port}"));
                    return Ok(None);
                }
                let key = format!("rankwise/{}", text("TORCHELASTIC_RUN_ID"));
                let may_restart = env.number("TORCHELASTIC_MAX_RESTARTS") > Some(0);
                Channel::Store(TorchStore { host: host.into(), port, key, may_restart })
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

    pub fn complete(self, env: &Variables, config: &mut Config) -> Result<Option<Bootstrap>> {
        let [name, rank_name, size_name] = self.names();
        let size_name = if config.size.is_some() { "RANKWISE_SIZE" } else { size_name };
        let size = config
            .size
            .map(Ok)
            .or_else(|| env.get(size_name).map(|_| env.parse(size_name, WHOLE)))
            .transpose()?;
        let one_host = size.is_some_and(|size| self.is_on_one_host(env, size));
        let has_address = config.addr.is_some() || size == Some(1);
        // Batch scripts often set PyTorch's meeting address for a launcher that has none.
        let borrows = self.address_variables(one_host) == ["RANKWISE_ADDR"]
            && config.secret.is_some()
            && Self::TorchLike.address_variables(one_host).iter().all(|name| env.get(name).is_some());
        let addressing = if borrows { Self::TorchLike } else { self };

        let mut needed = vec![rank_name];
        needed.extend(size.is_none().then_some(size_name));
        needed.extend(if has_address { &[] } else { addressing.address_variables(one_host) });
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
        if self == Self::Torchrun {
            config.attempt = env.get("TORCHELASTIC_RESTART_COUNT").and_then(|count| count.parse().ok());
        }
        let channel = if has_address { None } else { addressing.channel(env, config)? };
        Ok(channel.map(|channel| Bootstrap::new(channel, one_host)))
    }
}
