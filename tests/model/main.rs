//! Random programs of all the public calls, run by real processes and checked against a model.
//!
//! `MODEL_SEED` is the first seed and `MODEL_COUNT` the number of seeds. Each runs on both transports.

mod api;
mod collectives;
mod generate;
mod messages;
mod program;
mod rank;
#[expect(unused, reason = "shared with the tests of single collectives")]
#[path = "../collectives/model.rs"]
mod values;

use std::{
    collections::BTreeSet,
    env, fs,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use program::{Division, Exit, Kind, Receive, Step, Waiting};

const DEFAULT_COUNT: u64 = 40;

/// The limit for one call. A job gets twice as long, so that the library can say what it waits for.
const TIMEOUT: Duration = Duration::from_secs(60);

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Runs the test named `test` as each rank of each seed's job; or, in such a rank, its part.
fn run_seeds(test: &str, transport: &str) {
    let first = setting("MODEL_SEED").unwrap_or(0);
    if let Some(rank) = setting("RANKWISE_RANK") {
        return rank::run(&generate::program(first), rank as usize);
    }
    for seed in first..first + setting("MODEL_COUNT").unwrap_or(DEFAULT_COUNT) {
        let size = generate::program(seed).is_async.len();
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut job = Command::new(env!("CARGO_BIN_EXE_rankwise"));
        job.args(["run", "-n", &size.to_string()]).arg(env::current_exe().unwrap());
        job.args(["--exact", test, "--nocapture"]).env("MODEL_SEED", seed.to_string());
        job.env("RANKWISE_TRANSPORT", transport).env("RANKWISE_TIMEOUT", TIMEOUT.as_secs().to_string());
        let output = || log.as_file().try_clone().unwrap();
        let mut job = job.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn().unwrap();
        let deadline = Instant::now() + 2 * TIMEOUT;
        while job.try_wait().unwrap().is_none() && Instant::now() < deadline {
            sleep(Duration::from_millis(5));
        }
        job.kill().unwrap();
        let (status, printed) = (job.wait().unwrap(), fs::read_to_string(log.path()).unwrap());
        assert!(
            status.success() && printed.matches("1 passed").count() == size,
            "{printed}\nseed {seed} ended with {status}; to repeat it:\n\
             MODEL_SEED={seed} MODEL_COUNT=1 cargo test --test model {test}"
        );
    }
}

#[test]
fn programs_match_the_model_in_shared_memory() {
    run_seeds("programs_match_the_model_in_shared_memory", "auto");
}

#[test]
fn programs_match_the_model_over_tcp() {
    run_seeds("programs_match_the_model_over_tcp", "tcp");
}

#[test]
fn the_default_seeds_make_every_call_through_both_apis() {
    let mut seen = BTreeSet::new();
    for program in (0..DEFAULT_COUNT).map(generate::program).filter(|program| program.is_async.len() > 1) {
        let mut note = |rank: usize, what: String| seen.insert((what, program.is_async[rank]));
        for step in &program.steps {
            match step {
                Step::Collective { world, call, started } => {
                    for &rank in &program.worlds[*world] {
                        note(rank, format!("{:?} {}", call.kind, started.contains(&rank)));
                    }
                    continue;
                }
                Step::Divide { world, how, .. } => note(program.worlds[*world][0], format!("{how:?}")),
                Step::Recv { message, how } => note(message.to, format!("{how:?}")),
                Step::Wait { rank, how, .. } => note(*rank, format!("{how:?}")),
                Step::Exit { rank, how } => note(*rank, format!("{how:?}")),
                _ => continue,
            };
        }
    }
    // `allreduce_one` and `allgather` have no started form of their own.
    let collectives = 2 * Kind::ALL.len() - 2;
    let others = Division::ALL.len() + Receive::ALL.len() + Waiting::ALL.len() + Exit::ALL.len();
    assert_eq!(seen.len(), 2 * (collectives + others), "{seen:?}");
}
