//! The command that starts each of a host's ranks: its environment, its directory and its CPUs.

use std::{
    collections::VecDeque,
    env,
    ffi::OsStr,
    path::{Component, Path, PathBuf},
    process::Command,
    thread,
};

use crate::{
    Error, Result,
    launch::{
        job::Bind,
        protocol::{Input, LaunchSpec, RankStart, Start},
        tree::Context,
    },
    sys::process::{self, Cpus, Keys},
};

/// Variables that size thread pools.
const THREAD_COUNTS: [&str; 2] = ["OMP_NUM_THREADS", "RAYON_NUM_THREADS"];

/// What the ranks of one `Start` have in common.
pub(super) struct StartQueue {
    pub start: Start,
    /// The ranks still to start.
    pub waiting: VecDeque<RankStart>,
    /// The units of binding, each a list of CPUs.
    domains: Vec<Vec<usize>>,
    threads: usize,
}

impl StartQueue {
    pub fn new(start: Start, bind: Bind) -> Result<Self> {
        let count = start.slots;
        let domains = match bind {
            Bind::None => Vec::new(),
            bind => process::domains(bind.name()).map_err(|cause| Error::io("bind ranks", cause))?,
        };
        let threads = (thread::available_parallelism().map_or(1, usize::from) / count.max(1)).max(1);
        Ok(Self { waiting: start.ranks.iter().copied().collect(), start, domains, threads })
    }

    /// The command for one rank, unless `spec` lacks its program.
    pub fn command(
        &self,
        RankStart { rank, program: number, slot }: RankStart,
        spec: &LaunchSpec,
        host: usize,
        context: &Context,
    ) -> Option<Command> {
        let program = spec.programs.get(number)?;
        let streams = &self.start.streams;
        let debugger = streams.debugger.iter().filter(|_| streams.reader == Some(rank)).map(OsStr::new);
        let mut words = debugger.chain([&*program.path]).chain(program.args.iter().map(|word| &**word));
        let mut command = Command::new(words.next()?);
        command.args(words);
        let launchers_dir = spec.dirs.iter().find(|dir| Path::new(dir).is_dir()).or(spec.dirs.first());
        let dirs = Vec::from_iter(launchers_dir.filter(|_| host > 0).into_iter().chain(&program.dir));
        if !dirs.is_empty() {
            command.current_dir(PathBuf::from_iter(dirs));
            let shown = PathBuf::from_iter(launchers_dir.into_iter().chain(&program.dir));
            match shown.is_absolute() && !shown.components().any(|part| part == Component::ParentDir) {
                true => command.env("PWD", PathBuf::from_iter(shown.components())),
                false => command.env_remove("PWD"),
            };
        }
        // As under torchrun: what Python holds back is lost when its rank is stopped.
        if env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
        for name in THREAD_COUNTS.into_iter().filter(|name| env::var_os(name).is_none()) {
            command.env(name, self.threads.to_string());
        }
        command
            .envs(self.start.torch_env.iter().cloned())
            .env("RANK", rank.to_string())
            .env("LOCAL_RANK", slot.to_string())
            .env("LOCAL_WORLD_SIZE", self.start.slots.to_string())
            .envs(spec.settings.iter().chain(&program.env).cloned())
            .envs(self.start.env.iter().cloned())
            .env("RANKWISE_ADDR", &self.start.coordinator)
            .env("RANKWISE_RANK", rank.to_string())
            .env("RANKWISE_LOCAL_RANK", slot.to_string())
            .env("RANKWISE_LOCAL_SIZE", self.start.slots.to_string())
            .env("RANKWISE_PROGRAM", number.to_string())
            .env("RANKWISE_SECRET", context.secret.expose());
        let keys = if streams.input_of(rank) == Some(Input::Terminal) { Keys::OfInput } else { Keys::None };
        let cpus = share(&self.domains, slot, self.start.slots.max(1));
        process::detach(&mut command, keys, context.limit, cpus.map(|cpus| Cpus::new(&cpus.concat())));
        Some(command)
    }
}

/// The consecutive domains of the rank at `position` of `count`. Neighbours share one if there are too few.
fn share<T>(domains: &[T], position: usize, count: usize) -> Option<&[T]> {
    let first = position * domains.len() / count;
    domains.get(first..((position + 1) * domains.len() / count).max(first + 1))
}

#[cfg(test)]
mod tests {
    use super::share;

    #[test]
    fn domains_are_shared_out_in_order() {
        let shares = |domains: &[u8], count| {
            Vec::from_iter((0..count).map(|at| share(domains, at, count).unwrap().to_vec()))
        };
        assert_eq!(shares(&[0, 1, 2, 3, 4], 2), [vec![0, 1], vec![2, 3, 4]]);
        assert_eq!(shares(&[0, 1], 4), [[0], [0], [1], [1]]);
    }
}
