//! Seeded jobs in which ranks die at random moments, and the survivors must agree on everything.
//!
//! `CHAOS_SEED` and `CHAOS_RUNS` choose the schedules. The jobs of [`churn`] also grow.

use std::{
    env, fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Child,
    thread,
    time::Duration,
};

use rankwise::{ErrorKind, Op, blocking::World};

use crate::{
    churn,
    elastic::{die, members},
    harness::{
        Ended, Sandbox, eventually, exit_status, in_rank, is_stopped, reserve_port, signal, status_field,
        this_test,
    },
};

const STEPS: u64 = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Survives,
    /// Each of these starts a timer, which kills the rank wherever it is by then.
    AtStart(Duration),
    AtStep(u64, Duration),
    InRecovery(Duration),
    Panics(u64),
}

#[derive(Debug)]
struct Schedule {
    fates: Vec<Fate>,
    len: usize,
    tcp: bool,
}

impl Schedule {
    fn new(mut seed: u64) -> Self {
        let mut below = |limit: u64| {
            seed = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
            ((seed ^ seed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) % limit
        };
        let size = 3 + below(8);
        let mut fates = vec![Fate::Survives; size as usize];
        for victim in 0..1 + below((size - 1).min(4)) {
            let delay = Duration::from_micros(below(1 << (4 + victim * 3)) + below(600));
            fates[below(size) as usize] = match below(8) {
                0 => Fate::AtStart(delay),
                1 => Fate::Panics(below(STEPS - 1)),
                2..=5 if victim > 0 => Fate::InRecovery(delay),
                _ => Fate::AtStep(below(STEPS - 1), delay),
            };
        }
        Self { fates, len: [1, 50, 3000][below(3) as usize], tcp: below(2) == 0 }
    }

    fn survivors(&self) -> Vec<usize> {
        (0..self.fates.len()).filter(|&rank| self.fates[rank] == Fate::Survives).collect()
    }
}

fn die_after(delay: Duration) {
    thread::spawn(move || {
        thread::sleep(delay);
        die()
    });
}

fn gradient(job_rank: usize, step: u64, len: usize) -> impl Iterator<Item = u64> {
    (0..len as u64).map(move |at| (job_rank as u64 + 1) * 1_000_003 + step * 1009 + at)
}

fn apply(weights: &mut [u64], sums: impl IntoIterator<Item = u64>) {
    weights
        .iter_mut()
        .zip(sums)
        .for_each(|(weight, sum)| *weight = weight.wrapping_mul(31).wrapping_add(sum));
}

fn run_schedule(schedule: &Schedule) {
    let job_rank: usize = env::var("RANKWISE_RANK").unwrap().parse().unwrap();
    let fate = schedule.fates[job_rank];
    if let Fate::AtStart(delay) = fate {
        die_after(delay);
    }
    let mut world = World::init().unwrap();
    // The weights, and who took part in each step.
    let (mut step, mut state) = (0, (vec![0u64; schedule.len], Vec::<Vec<usize>>::new()));
    while step < STEPS {
        match fate {
            Fate::AtStep(at, delay) if at == step => die_after(delay),
            Fate::Panics(at) if at <= step => panic!("as scheduled"),
            Fate::Survives => {}
            _ if step == STEPS - 1 => die(),
            _ => {}
        }
        let mut sums = Vec::from_iter(gradient(job_rank, step, schedule.len));
        if let Err(error) = world.allreduce(&mut sums, Op::Sum) {
            assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
            if let Fate::InRecovery(delay) = fate {
                die_after(delay);
            }
            let (before, gone) = (members(&world), world.recover(&mut step, &mut state).unwrap());
            let kept = (0..before.len()).filter(|rank| !gone.contains(rank)).map(|rank| before[rank]);
            assert_eq!(members(&world), Vec::from_iter(kept));
            continue;
        }
        apply(&mut state.0, sums);
        state.1.push(members(&world));
        step += 1;
    }

    let (weights, history) = state;
    let mut replayed = vec![0; schedule.len];
    for (step, members) in history.iter().enumerate() {
        let mut parts = Vec::from_iter(members.iter().map(|&rank| gradient(rank, step as u64, schedule.len)));
        apply(&mut replayed, std::iter::from_fn(|| parts.iter_mut().map(Iterator::next).sum()));
    }
    assert!(weights == replayed && history.len() as u64 == STEPS);
    println!("survived with {:?} after {history:?}", members(&world));
    world.close().unwrap();
}

#[test]
fn survivors_always_agree_on_membership_and_weights() {
    let number = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = number("CHAOS_SEED", 0);
    if in_rank() {
        return run_schedule(&Schedule::new(first));
    }
    for seed in first..first + number("CHAOS_RUNS", 20) {
        let (sandbox, schedule) = (Sandbox::new(), Schedule::new(seed));
        let (size, survivors) = (schedule.fates.len(), schedule.survivors());
        let mut job = sandbox.run(&format!(
            "-n {size} --min-ranks {} -x CHAOS_SEED={seed} -x RUST_BACKTRACE=0",
            survivors.len()
        ));
        let ended = sandbox
            .start(job.args(this_test()).env("RANKWISE_TRANSPORT", if schedule.tcp { "tcp" } else { "shm" }))
            .wait();
        let reports =
            Vec::from_iter(ended.out.lines().filter_map(|line| line.strip_prefix("survived with ")));
        let agreed = reports
            .iter()
            .all(|report| *report == reports[0] && report.starts_with(&format!("{survivors:?}")));
        assert!(
            ended.status == 0 && reports.len() == survivors.len() && agreed,
            "seed {seed}: {schedule:?}\n{}",
            ended.err
        );
    }
}

/// Nodes on this host. One falls silent by being stopped, with its ranks.
struct Loopback {
    dir: PathBuf,
    addr: SocketAddr,
    nodes: Vec<(Sandbox, Child)>,
}

impl churn::Hosts for Loopback {
    fn dir(&self) -> &Path {
        &self.dir
    }

    fn start(&mut self, options: &str, variables: [(&str, String); 3]) {
        let sandbox = Sandbox::new();
        let mut command = sandbox.run(&format!("{options} --addr {}", self.addr));
        let child = command.current_dir(&self.dir).envs(variables).args(this_test()).spawn().unwrap();
        self.nodes.push((sandbox, child));
    }

    fn kill(&mut self, node: usize) {
        self.nodes[node].1.kill().unwrap();
    }

    fn silence(&mut self, node: usize) {
        let launcher = self.nodes[node].1.id();
        signal(launcher, libc::SIGSTOP);
        eventually("a stop", || is_stopped(launcher).then_some(()));
        for task in fs::read_dir(format!("/proc/{launcher}/task")).unwrap() {
            let children = fs::read_to_string(task.unwrap().path().join("children")).unwrap_or_default();
            for child in children.split_whitespace().map(|pid| pid.parse().unwrap()) {
                // The guards must clean up when the launcher is killed.
                if status_field(child, "Name").is_some_and(|name| name.starts_with("launcher")) {
                    signal(child, libc::SIGSTOP);
                }
            }
        }
    }

    fn log(&self) -> String {
        self.nodes[0].0.read("err")
    }

    fn wait(&mut self, node: usize) -> Ended {
        let (sandbox, child) = &mut self.nodes[node];
        Ended { status: exit_status(child), out: sandbox.read("out"), err: sandbox.read("err") }
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        for (_, child) in &mut self.nodes {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

#[test]
fn no_healthy_rank_is_ended_while_ranks_and_nodes_come_and_go() {
    if in_rank() {
        return churn::train();
    }
    for seed in churn::seeds(6) {
        let (shared, (_reserved, addr)) = (Sandbox::new(), reserve_port([127, 0, 0, 1]));
        churn::run(seed, &mut Loopback { dir: shared.path(""), addr, nodes: Vec::new() });
    }
}
