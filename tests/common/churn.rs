//! Seeded jobs under `--nnodes` in which ranks die and freeze, and nodes are killed, fall silent and join.
//!
//! A rank's fate follows from the seed and its number, and it brings that about itself. The test does the same to
//! nodes, through [`Hosts`]. The job ends once every healthy node is at full size again. Each healthy rank that was
//! ever started must be there, and all must agree on the members and the weights of every step.
//!
//! `CHAOS_SEED` and `CHAOS_RUNS` choose the schedules, and `CHAOS_DEAD_AFTER` the seconds of silence that mean death.

use std::{
    collections::BTreeMap,
    env, fs,
    ops::Range,
    path::Path,
    process,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use fastrand::Rng;
use rankwise::{ErrorKind, Op, Result, blocking::World};
use rustix::process::{Signal, getpid, kill_process};

use crate::common::{DEADLINE, Ended};

/// Ranks from this number on are healthy, so that a job settles.
const LAST_VICTIM: usize = 14;

/// Where a job's nodes run. They are numbered as they are started, and share a directory.
pub trait Hosts {
    fn dir(&self) -> &Path;
    /// Starts a launcher with these `options` and `variables`. It adds `--addr`, and ranks that call [`train`].
    fn start(&mut self, options: &str, variables: [(&str, String); 3]);
    fn kill(&mut self, node: usize);
    /// Nothing more is heard of it, and its connections stay open.
    fn silence(&mut self, node: usize);
    /// What node 0 has written to its standard error so far.
    fn log(&self) -> String;
    fn wait(&mut self, node: usize) -> Ended;
}

fn number(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

pub fn seeds(runs: u64) -> Range<u64> {
    let first = number("CHAOS_SEED", 0);
    first..first + number("CHAOS_RUNS", runs)
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Kill(usize),
    Silence(usize),
    /// With its `--node-rank`, which another node may have or have had.
    Join(usize),
}

#[derive(Debug)]
struct Schedule {
    seed: u64,
    nodes: usize,
    per_node: usize,
    /// A rank of node 0 that lives, and with it the state.
    anchor: usize,
    len: usize,
    tcp: bool,
    /// Each after a pause.
    events: Vec<(Duration, Event)>,
}

/// What starts a victim's timer. The end then meets it wherever it is.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Trigger {
    Init,
    /// After this many steps of its own, which is also the last resort.
    Steps(u64),
    /// Another process is about to wait for admission.
    Newcomer,
    Admission,
    Recovery,
}

#[derive(Clone, Copy, Debug)]
enum End {
    Signal(Signal),
    Exit,
}

impl Schedule {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (nodes, per_node) = (random.usize(2..=3), random.usize(1..=2));
        let (mut healthy, mut started) = (Vec::from_iter(1..nodes), nodes);
        let mut event = |random: &mut Rng| match random.u8(..4) {
            kind @ 0..2 if !healthy.is_empty() => {
                let node = healthy.swap_remove(random.usize(..healthy.len()));
                if kind == 0 { Event::Kill(node) } else { Event::Silence(node) }
            }
            _ => {
                healthy.push(started);
                started += 1;
                Event::Join(random.usize(1..5))
            }
        };
        let events = (0..random.usize(1..=3))
            .map(|_| (Duration::from_millis(random.u64(..60)), event(&mut random)))
            .collect();
        let (anchor, len, tcp) = (random.usize(..per_node), [1, 50, 3000][random.usize(..3)], random.bool());
        Self { seed, nodes, per_node, anchor, len, tcp, events }
    }

    fn fate(&self, rank: usize) -> Option<(Trigger, Duration, End)> {
        let mut random = Rng::with_seed(self.seed << 8 ^ rank as u64 ^ 1 << 63);
        if rank == self.anchor || rank >= LAST_VICTIM || random.u8(..3) > 0 {
            return None;
        }
        let steps = Trigger::Steps(random.u64(..20));
        let triggers = [Trigger::Init, steps, Trigger::Newcomer, Trigger::Admission, Trigger::Recovery];
        let trigger = triggers[random.usize(..triggers.len())];
        let longest = if matches!(trigger, Trigger::Init | Trigger::Newcomer) { 20_000 } else { 2000 };
        let end = match random.u8(..6) {
            // A process that freezes before the coordinator knows of it is found only by the timeout.
            0 if trigger != Trigger::Init => End::Signal(Signal::STOP),
            1 => End::Exit,
            _ => End::Signal(Signal::KILL),
        };
        Some((trigger, Duration::from_micros(random.u64(..longest)), end))
    }

    /// By node, whether nothing happens to it.
    fn healthy_nodes(&self) -> Vec<bool> {
        let mut healthy = vec![true; self.nodes];
        for (_, event) in &self.events {
            match *event {
                Event::Kill(node) | Event::Silence(node) => healthy[node] = false,
                Event::Join(_) => healthy.push(true),
            }
        }
        healthy
    }

    /// Whether neither `rank`, which has started, nor its node is a victim.
    fn is_healthy(&self, dir: &Path, rank: usize) -> bool {
        let node = fs::read_link(dir.join(format!("rank{rank}"))).unwrap();
        self.fate(rank).is_none() && self.healthy_nodes()[node.to_str().unwrap().parse::<usize>().unwrap()]
    }

    fn full_size(&self) -> usize {
        self.per_node * self.healthy_nodes().into_iter().filter(|&is_healthy| is_healthy).count()
    }
}

fn has_started(dir: &Path, rank: usize) -> bool {
    dir.join(format!("rank{rank}")).is_symlink()
}

fn gradient(job_rank: usize, step: u64, at: usize) -> u64 {
    (job_rank as u64 + 1).pow(3) * 1_000_003 + step * 1009 + at as u64
}

/// Gives the step and the weights of the rank that came furthest to the others. `sync_state` works in place, so with
/// two members a death during the copy could leave no whole state.
fn catch_up(world: &mut World, step: &mut u64, weights: &mut Vec<u64>) -> Result<()> {
    let steps = world.allgather(&[*step])?;
    let furthest = (0..steps.len()).max_by_key(|&rank| steps[rank]).unwrap();
    world.broadcast_value(weights, furthest)?;
    *step = steps[furthest];
    Ok(())
}

/// What every rank runs.
pub fn train() {
    let (schedule, here) = (Schedule::new(number("CHAOS_SEED", 0)), Path::new("."));
    let rank = number("RANKWISE_RANK", 0) as usize;
    std::os::unix::fs::symlink(env::var("CHAOS_NODE").unwrap(), format!("rank{rank}")).unwrap();
    let mut fate = schedule.fate(rank);
    let mut reach = |point: Trigger| {
        if let Some((_, delay, end)) = fate.take_if(|fate| fate.0 == point || point == Trigger::Steps(40)) {
            thread::spawn(move || {
                sleep(delay);
                match end {
                    End::Signal(signal) => kill_process(getpid(), signal).unwrap(),
                    End::Exit => process::exit(3),
                }
            });
        }
    };
    reach(Trigger::Init);
    let mut world = World::init().unwrap();
    assert_eq!(world.is_newcomer(), rank >= schedule.nodes * schedule.per_node);

    // Step 0 is that of a newcomer, which has no weights.
    let (mut step, mut weights) = (u64::from(!world.is_newcomer()), vec![0u64; schedule.len]);
    let (mut is_level, mut history, mut next_newcomer) = (!world.is_newcomer(), Vec::new(), rank);
    let mut advance = |world: &mut World, is_level: bool, reach: &mut dyn FnMut(Trigger)| -> Result<_> {
        if !is_level {
            catch_up(world, &mut step, &mut weights)?;
        }
        reach(Trigger::Steps(history.len() as u64));
        let members = Vec::from_iter((0..world.size()).map(|rank| world.job_rank(rank)));
        let is_settled = rank == schedule.anchor
            && here.join("quiet").exists()
            && members.len() == schedule.full_size()
            && members.iter().all(|&member| schedule.is_healthy(here, member));
        let mut sums = Vec::from_iter((0..schedule.len).map(|at| gradient(rank, step, at)));
        sums.push(is_settled.into());
        world.allreduce(&mut sums, Op::Sum)?;
        for (at, weight) in weights.iter_mut().enumerate() {
            assert_eq!(sums[at], members.iter().map(|&member| gradient(member, step, at)).sum::<u64>());
            *weight = weight.wrapping_mul(31).wrapping_add(sums[at]);
        }
        let digest = weights.iter().fold(0u64, |digest, &weight| digest.rotate_left(7) ^ weight);
        history.push(format!("{step}={members:?}{digest:x}"));
        step += 1;
        if sums[schedule.len] > 0 {
            return Ok(None);
        }
        sleep(Duration::from_millis(2));
        next_newcomer = next_newcomer.max(members.iter().max().unwrap() + 1);
        if has_started(here, next_newcomer) {
            reach(Trigger::Newcomer);
        }
        let admitted = world.admit()?;
        assert!(admitted.iter().copied().eq(members.len()..world.size()));
        Ok(Some(admitted.is_empty()))
    };
    loop {
        if !is_level {
            reach(Trigger::Admission);
        }
        is_level = match advance(&mut world, is_level, &mut reach) {
            Ok(None) => break,
            Ok(Some(is_unchanged)) => is_unchanged,
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
                reach(Trigger::Recovery);
                world.shrink().unwrap();
                false
            }
        };
    }
    fs::write("settled", "").unwrap();
    println!("finished {rank}: {}", history.join(";"));
    world.close().unwrap();
}

/// Runs the job of one seed, and checks how it ends.
pub fn run(seed: u64, hosts: &mut impl Hosts) {
    let (schedule, began) = (Schedule::new(seed), Instant::now());
    let Schedule { nodes, per_node, .. } = schedule;
    let fates = Vec::from_iter((0..LAST_VICTIM).filter_map(|rank| Some((rank, schedule.fate(rank)?))));
    let context = |log: &str| format!("seed {seed}: {schedule:?}\n{fates:?}\n{log}");
    let await_that = |hosts: &dyn Hosts, check: &dyn Fn() -> bool| {
        while !check() {
            assert!(began.elapsed() < DEADLINE / 2, "it hangs; {}", context(&hosts.log()));
            sleep(Duration::from_millis(5));
        }
    };
    let mut started = 0;
    let mut start = |hosts: &mut dyn Hosts, node_rank: usize| {
        let options = format!(
            "--nnodes {nodes} --node-rank {node_rank} --ppn {per_node} --max-ranks 40 --respawn 40 -x CHAOS_NODE={started} \
             -x CHAOS_SEED={seed} -x RUST_BACKTRACE=0"
        );
        let transport = if schedule.tcp { "tcp" } else { "auto" };
        hosts.start(
            &options,
            [
                ("RANKWISE_SECRET", format!("seed {seed}")),
                ("RANKWISE_TRANSPORT", transport.into()),
                ("RANKWISE_DEAD_AFTER", number("CHAOS_DEAD_AFTER", 4).to_string()),
            ],
        );
        started += 1;
    };
    for node in 0..nodes {
        start(hosts, node);
    }
    let dir = hosts.dir().to_owned();
    await_that(hosts, &|| (0..nodes * per_node).all(|rank| has_started(&dir, rank)));
    for &(pause, event) in &schedule.events {
        sleep(pause);
        match event {
            Event::Kill(node) => hosts.kill(node),
            Event::Silence(node) => hosts.silence(node),
            Event::Join(node_rank) => start(hosts, node_rank),
        }
    }
    fs::write(dir.join("quiet"), "").unwrap();
    await_that(hosts, &|| dir.join("settled").exists());

    let root = hosts.wait(0);
    let context = context(&root.err);
    assert_eq!(root.status, 0, "{context}");
    for (node, is_healthy) in schedule.healthy_nodes().into_iter().enumerate().skip(1) {
        assert!(!is_healthy || hosts.wait(node).status == 0, "node {node}; {context}");
    }
    let count = |words| root.err.matches(words).count();
    let (grown, shrunk, waiting) =
        (count("has admitted"), count("goes on with"), count("before it was admitted"));
    println!(
        "seed {seed}: grew {grown} times, shrank {shrunk} times, and lost {waiting} newcomers that waited"
    );
    let reports = root.out.lines().filter_map(|line| line.strip_prefix("finished ")?.split_once(": "));
    let reports =
        BTreeMap::from_iter(reports.map(|(rank, history)| (rank.parse::<usize>().unwrap(), history)));
    let healthy = (0..100).filter(|&rank| has_started(&dir, rank) && schedule.is_healthy(&dir, rank));
    assert_eq!(Vec::from_iter(reports.keys().copied()), Vec::from_iter(healthy), "{context}");
    assert_eq!(reports.len(), schedule.full_size(), "{context}");
    let mut steps = BTreeMap::new();
    for history in reports.values() {
        assert_eq!(history.rsplit(';').next(), reports[&schedule.anchor].rsplit(';').next(), "{context}");
        for (step, state) in history.split(';').map(|entry| entry.split_once('=').unwrap()) {
            assert_eq!(*steps.entry(step).or_insert(state), state, "step {step}; {context}");
        }
    }
}
