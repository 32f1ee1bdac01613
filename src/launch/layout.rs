//! Which rank runs which program on which host.

use std::iter::repeat_n;

use super::{
    debugger,
    hosts::{self, Slots},
    job::{Hosts, Job, Program},
    own_host::OwnHost,
    protocol::Login,
};
use crate::{Error, Result, config::MAX_RANKS, net::socket, sys, text::escape};

#[derive(Clone)]
pub(super) struct Layout {
    /// One per agent. The first is the launcher's own host, which may have no ranks.
    pub hosts: Vec<Host>,
    /// One per rank.
    pub placements: Vec<Placement>,
    /// Each host as it was typed, with its number of ranks, in rank order. Several may be our own.
    pub typed: Vec<(String, usize)>,
    /// What may not mean what the user thinks.
    pub warnings: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Host {
    pub name: String,
    /// What ssh is given, if it is ssh that starts this host's agent.
    pub login: Option<Login>,
    /// How many ranks it has room for.
    pub slots: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub host: usize,
    pub program: usize,
}

impl Layout {
    pub fn of(job: &Job) -> Result<Self> {
        let own_hosts = job.programs.iter().any(|program| program.hosts.is_some());
        let mut layout = if own_hosts { Self::merged(job) } else { Self::filled(job) }?;
        let size = in_range(layout.placements.len(), "ranks")?;
        if let Some(least) = job.min_ranks.filter(|least| !(1..=size).contains(least)) {
            return Err(Error::config(format!(
                "--min-ranks is {least}, but it must be from 1 to the job's {size} ranks"
            )));
        }
        if let Some(most) = job.max_ranks.filter(|most| !(size..=MAX_RANKS).contains(most)) {
            return Err(Error::config(format!(
                "--max-ranks is {most}, but it must be from the job's {size} ranks to {MAX_RANKS}"
            )));
        }
        if job.max_ranks.is_some_and(|most| most > size) && !matches!(job.hosts, Hosts::Nodes { .. }) {
            layout.warnings.push(
                "--max-ranks has no effect: only a job under --nnodes and --addr takes new nodes".into(),
            );
        } else if job.respawn > 0 && job.min_ranks == Some(job.max_ranks.unwrap_or(size)) {
            layout
                .warnings
                .push("--respawn has no effect: with this --min-ranks, the first death fails the job".into());
        }
        for (flag, rank) in [("--debug", job.debug), ("--stdin", job.stdin.flatten())] {
            if let Some(rank) = rank.filter(|&rank| rank >= size) {
                return Err(Error::config(format!(
                    "{flag} names rank {rank}, but the job's ranks are 0 to {}",
                    size - 1
                )));
            }
        }
        debugger::command(job)?;
        Ok(layout)
    }

    /// Lays out each program that has its own hosts, and the rest together. A host has one agent for all.
    fn merged(job: &Job) -> Result<Self> {
        if matches!(job.hosts, Hosts::Nodes { .. }) {
            return Err(Error::config("a program cannot have hosts of its own in a job of nodes"));
        }
        let part = |programs: Vec<Program>, hosts: &Hosts| {
            Self::filled(&Job { programs, hosts: hosts.clone(), ..job.clone() })
        };
        let rest = Vec::from_iter(job.programs.iter().filter(|program| program.hosts.is_none()).cloned());
        let (mut whole, mut shared) = (
            Self {
                hosts: vec![Host { name: sys::host_name(), login: None, slots: 0 }],
                placements: Vec::new(),
                typed: Vec::new(),
                warnings: Vec::new(),
            },
            0,
        );
        for (number, program) in job.programs.iter().enumerate() {
            let (part, within) = match &program.hosts {
                Some(hosts) => (part(vec![program.clone()], hosts)?, 0),
                None => (part(rest.clone(), &job.hosts)?, shared),
            };
            shared += usize::from(program.hosts.is_none());
            whole.add_program(&part, within, number);
            if within == 0 {
                whole.warnings.extend(part.warnings);
            }
        }
        Ok(whole)
    }

    /// Adds the ranks of program `within` of `part`, as program `number`.
    fn add_program(&mut self, part: &Self, within: usize, number: usize) {
        let runs = part.placements.chunk_by(|a, b| (a.host, a.program) == (b.host, b.program));
        for run in runs.filter(|run| run[0].program == within) {
            let entry = &part.hosts[run[0].host];
            let login = |entry: &Host| {
                entry.login.as_ref().map(|login| (login.name.to_ascii_lowercase(), login.port))
            };
            let host =
                self.hosts.iter().position(|known| login(known) == login(entry)).unwrap_or(self.hosts.len());
            match self.hosts.get_mut(host) {
                Some(known) => known.name = entry.name.clone(),
                None => self.hosts.push(Host { slots: 0, ..entry.clone() }),
            }
            self.hosts[host].slots += run.len();
            self.placements.extend(repeat_n(Placement { host, program: number }, run.len()));
            self.typed.push((entry.name.clone(), run.len()));
        }
    }

    /// Ranks fill a host before moving to the next.
    fn filled(job: &Job) -> Result<Self> {
        let asked = asked(job)?;
        let mut warnings = Vec::new();
        let slots = slots(job, asked, &mut warnings)?;
        let room = slots.iter().map(|slots| slots.count).sum();
        let size = in_range(asked.unwrap_or(room), "ranks")?;
        if size > room {
            let source = match &job.hosts {
                _ if job.ranks_per_host.is_some() => "--npernode".into(),
                Hosts::File(path) => escape(&path.to_string_lossy()),
                Hosts::List(_) => "the host list".into(),
                _ => "--ppn".into(),
            };
            return Err(Error::config(format!("{size} ranks do not fit: {source} gives {room} slots")));
        }

        let by_ssh = matches!(job.hosts, Hosts::List(_) | Hosts::File(_));
        let own_host = by_ssh.then(OwnHost::find);
        let mut hosts = vec![Host { name: sys::host_name(), login: None, slots: 0 }];
        // Hosts that get no rank at launch are kept for replacements.
        let mut spare = job.respawn;
        let (mut placed, mut typed) = (Vec::with_capacity(size), Vec::new());
        for (at, slots) in slots.into_iter().enumerate() {
            if by_ssh && placed.len() == size {
                let Some(left) = spare.checked_sub(1) else { break };
                spare = left;
            }
            let is_own = own_host.as_ref().map_or(at == 0, |own_host| own_host.is(&slots));
            let Slots { user, name, port, count: slots, .. } = slots;
            let count = slots.min(size - placed.len());
            typed.push((name.clone(), count));
            let host = if is_own {
                hosts[0].name = name;
                hosts[0].slots += slots;
                0
            } else {
                let login = user.map_or(name.clone(), |user| format!("{user}@{name}"));
                hosts.push(Host { name, login: by_ssh.then_some(Login { name: login, port }), slots });
                hosts.len() - 1
            };
            placed.extend(repeat_n(host, count));
        }
        let programs =
            job.programs.iter().enumerate().flat_map(|(at, one)| repeat_n(at, one.ranks.unwrap_or(size)));
        let placements =
            placed.into_iter().zip(programs).map(|(host, program)| Placement { host, program }).collect();
        Ok(Self { hosts, placements, typed, warnings })
    }

    /// The numbers on which launchers that are started by hand must agree, in words.
    pub fn shape(&self) -> String {
        let runs = |key: fn(&Placement) -> usize| {
            Vec::from_iter(self.placements.chunk_by(|a, b| key(a) == key(b)).map(<[Placement]>::len))
        };
        let (programs, hosts) = (runs(|placement| placement.program), runs(|placement| placement.host));
        format!("{} nodes, {programs:?} ranks per program and {hosts:?} per node", self.hosts.len())
    }
}

/// The number of ranks, unless it is left to the slots.
fn asked(job: &Job) -> Result<Option<usize>> {
    match &job.programs[..] {
        [] => Err(Error::config("a job needs a program")),
        [only] if only.ranks.is_none() => Ok(None),
        programs => {
            let missing = || Error::config("each of several programs needs its own number of ranks (-n)");
            let counts = programs.iter().map(|program| in_range(program.ranks.ok_or_else(missing)?, "ranks"));
            counts.sum::<Result<_>>().map(Some)
        }
    }
}

fn slots(job: &Job, asked: Option<usize>, warnings: &mut Vec<String>) -> Result<Vec<Slots>> {
    if job.per_host.is_some() && job.ranks_per_host.is_some() {
        return Err(Error::config("give --ppn or --npernode, not both"));
    }
    let per_host =
        job.per_host.or(job.ranks_per_host).map(|count| in_range(count, "ranks per host")).transpose()?;
    match &job.hosts {
        Hosts::List(list) => {
            with_count(job, hosts::from_list(list, per_host.unwrap_or(1), warnings)?, warnings)
        }
        Hosts::File(path) => {
            with_count(job, hosts::from_file(path, per_host.unwrap_or(1), warnings)?, warnings)
        }
        Hosts::Local => {
            let count =
                per_host.or(asked).ok_or_else(|| Error::config("say how many ranks to start, with -n"))?;
            Ok(vec![Slots { name: sys::host_name(), count, ..Slots::default() }])
        }
        Hosts::Nodes { count, this, addr } => {
            let nodes = in_range(*count, "nodes")?;
            if socket::split_address(addr)?.1 == 0 {
                return Err(Error::config("--addr needs a fixed port, not 0"));
            }
            if *this >= nodes && (job.max_ranks.is_none() || *this >= MAX_RANKS) {
                return Err(Error::config(format!(
                    "there is no node {this}: {nodes} nodes are numbered from 0, and a further one needs --max-ranks"
                )));
            }
            let even = |node| asked.map_or(1, |size| size / nodes + usize::from(node < size % nodes));
            let node = |node| Slots {
                name: format!("node-{node}"),
                count: per_host.unwrap_or(even(node)),
                ..Slots::default()
            };
            Ok((0..nodes).map(node).collect())
        }
    }
}

/// `--npernode` overrides each host's count. So does Hydra's `-ppn`, but ours does not.
fn with_count(job: &Job, mut hosts: Vec<Slots>, warnings: &mut Vec<String>) -> Result<Vec<Slots>> {
    if let Some(count) = job.ranks_per_host {
        for host in &mut hosts {
            if let Some(most) = host.most.filter(|&most| count > most) {
                return Err(Error::config(format!(
                    "--npernode is {count}, but max_slots is {most} for {}",
                    host.name
                )));
            }
            host.count = count;
        }
    } else if let Some(count) = job.per_host
        && let Some(host) = hosts.iter().find(|host| host.count != count)
    {
        warnings.push(format!(
            "--ppn {count} is only for hosts that state no count, so {} has {} slots; for {count} on every host, as under mpiexec, write --npernode {count}",
            host.name, host.count
        ));
    }
    Ok(hosts)
}

fn in_range(count: usize, what: &str) -> Result<usize> {
    if (1..=MAX_RANKS).contains(&count) {
        return Ok(count);
    }
    Err(Error::config(format!("a job has from 1 to {MAX_RANKS} {what}, not {count}")))
}
