//! The command that starts each of a host's ranks: its environment, its directory and its CPUs.

use std::{
    collections::VecDeque,
    env, fs, io,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
};

use crate::{
    Error, Result,
    launch::{
        job::Bind,
        protocol::{LaunchSpec, Start},
        tree::Context,
    },
    sys::{
        self,
        process::{self, Cpus},
    },
    text::escape,
};

/// Variables that size thread pools.
const THREAD_COUNTS: [&str; 2] = ["OMP_NUM_THREADS", "RAYON_NUM_THREADS"];

/// What the ranks of one `Start` have in common.
pub(super) struct StartQueue {
    pub start: Start,
    /// The ranks still to start, by their position in `start.ranks`.
    pub waiting: VecDeque<usize>,
    /// The units of binding, each a list of CPUs.
    domains: Vec<Vec<usize>>,
    threads: usize,
}

impl StartQueue {
    pub fn new(start: Start, bind: Bind) -> Result<Self> {
        let count = start.ranks.len();
        let domains = match bind {
            Bind::None => Vec::new(),
            bind => process::domains(bind.name()).map_err(|cause| Error::io("bind ranks", cause))?,
        };
        let threads = (thread::available_parallelism().map_or(1, usize::from) / count.max(1)).max(1);
        Ok(Self { start, waiting: (0..count).collect(), domains, threads })
    }

    /// The command for the rank at `position`, unless `spec` lacks its program.
    pub fn command(
        &self,
        position: usize,
        spec: &LaunchSpec,
        host: usize,
        context: &Context,
    ) -> Option<Command> {
        let (rank, number) = self.start.ranks[position];
        let program = spec.programs.get(number)?;
        let mut command = Command::new(&program.path);
        command.args(&program.args);
        let dirs = Vec::from_iter(spec.dir.iter().filter(|_| host > 0).chain(&program.dir));
        if !dirs.is_empty() {
            command.current_dir(PathBuf::from_iter(dirs));
        }
        for name in THREAD_COUNTS.into_iter().filter(|name| env::var_os(name).is_none()) {
            command.env(name, self.threads.to_string());
        }
        command
            .envs(spec.settings.iter().chain(&program.env).cloned())
            .envs(self.start.env.iter().cloned())
            .env("RANKWISE_ADDR", &self.start.coordinator)
            .env("RANKWISE_RANK", rank.to_string())
            .env("RANKWISE_PROGRAM", number.to_string())
            .env("RANKWISE_SECRET", context.secret.expose());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).stdin(match rank {
            0 if self.start.relay_input => Stdio::piped(),
            0 => Stdio::inherit(),
            _ => Stdio::null(),
        });
        let cpus = share(&self.domains, position, self.start.ranks.len());
        process::detach(&mut command, context.limit, cpus.map(|cpus| Cpus::new(&cpus.concat())));
        Some(command)
    }
}

/// Why `command` did not start, and the status that a shell would give.
pub(super) fn explain(command: &Command, cause: &io::Error) -> (String, i32) {
    if let Some(dir) = command.get_current_dir()
        && let Err(cause) = fs::metadata(dir.join("."))
    {
        let dir = escape(&dir.to_string_lossy());
        return (format!("cannot enter the directory {dir}: {cause}; choose one with --wdir"), 1);
    }
    let path = command.get_program().to_string_lossy();
    let missing = cause.kind() == io::ErrorKind::NotFound;
    let here = missing && !path.contains('/') && fs::exists(&*path).unwrap_or(false);
    let hint = if here { "; for the file in this directory, start its name with ./" } else { "" };
    let problem = format!("cannot start `{}`: {}{hint}", escape(&path), sys::explain(cause));
    (problem, if missing { 127 } else { 126 })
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
