//! Runs `parallel` as processes, and checks its result against `single`'s.

mod common;
#[path = "../src/model.rs"]
pub mod model;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use burn::prelude::*;
use rankwise::launch::{Job, Program};
use tempfile::{TempDir, tempdir};

use common::{assert_close, metric};

const SINGLE: &str = env!("CARGO_BIN_EXE_single");
const PARALLEL: &str = env!("CARGO_BIN_EXE_parallel");

/// A directory for each of three ranks, as if they shared no file system.
struct Hosts([TempDir; 3]);

impl Hosts {
    fn new() -> Self {
        Self([(); 3].map(|()| tempdir().unwrap()))
    }

    fn path(&self, rank: usize, name: impl AsRef<Path>) -> PathBuf {
        self.0[rank].path().join(name)
    }

    fn output(&self, rank: usize) -> String {
        fs::read_to_string(self.path(rank, "output")).unwrap()
    }

    fn status(&self, program: &str, ranks: usize, arguments: &[&str]) -> i32 {
        let mut job = Job::new().timeout(Duration::from_secs(300)).stdin(None);
        for host in &self.0[..ranks] {
            let shell = Program::new("sh").args(["-c", r#"exec "$@" >output 2>&1"#, "sh", program, "run"]);
            job = job.program(shell.args(arguments).dir(host.path()).ranks(1));
        }
        // A job takes over the process's signals, so they run one at a time.
        static LAUNCHER: Mutex<()> = Mutex::new(());
        let _turn = LAUNCHER.lock();
        job.run().unwrap()
    }

    #[track_caller]
    fn train(&self, program: &str, ranks: usize, arguments: &[&str]) {
        let status = self.status(program, ranks, arguments);
        assert_eq!(status, 0, "{}", String::from_iter((0..ranks).map(|rank| self.output(rank))));
        for rank in 1..ranks {
            assert_eq!(self.output(rank), "", "only rank 0 prints");
            for name in ["experiment.log", "train", "checkpoint/model-2.bpk", "model.bpk"] {
                assert!(!self.path(rank, "run").join(name).exists(), "only rank 0 writes {name}");
            }
        }
    }

    fn outcome(&self) -> Outcome {
        let run = self.path(0, "run");
        let model = model::Cnn::new(&Device::flex()).load_file(run.join("model.bpk"));
        Outcome {
            weights: common::weights(&model),
            loss: metric(&run, "Loss"),
            accuracy: metric(&run, "Accuracy"),
        }
    }
}

struct Outcome {
    weights: Vec<f64>,
    loss: Vec<f64>,
    /// In per cent.
    accuracy: Vec<f64>,
}

/// Four epochs of burn's own training loop.
static EXPECTED: LazyLock<Outcome> = LazyLock::new(|| {
    let hosts = Hosts::new();
    hosts.train(SINGLE, 1, &["4"]);
    hosts.outcome()
});

#[track_caller]
fn assert_matches_one_process(outcome: Outcome) {
    assert_close("weights", &outcome.weights, &EXPECTED.weights, 1e-4);
    assert_close("loss", &outcome.loss, &EXPECTED.loss, 1e-4);
    // Rounding may tip one of the 359 validation images.
    assert_close("accuracy", &outcome.accuracy, &EXPECTED.accuracy, 0.3);
    let accuracy = outcome.accuracy.last().unwrap();
    println!("validation accuracy: {accuracy:.1}%");
    assert!(*accuracy > 90.0);
}

/// Three ranks divide a batch of 64 unevenly, and two the last validation batch, of 39.
#[test]
fn one_to_three_ranks_train_as_one_process_does() {
    for ranks in 1..=3 {
        let hosts = Hosts::new();
        hosts.train(PARALLEL, ranks, &["4"]);
        assert_matches_one_process(hosts.outcome());
    }
}

#[test]
fn training_resumes_on_another_number_of_ranks() {
    let hosts = Hosts::new();
    hosts.train(SINGLE, 1, &["1"]);
    hosts.train(PARALLEL, 2, &["2", "1"]);
    hosts.train(PARALLEL, 3, &["3", "2"]);
    hosts.train(PARALLEL, 1, &["4", "3"]);
    assert_matches_one_process(hosts.outcome());
}

#[test]
fn missing_checkpoint_is_named() {
    let hosts = Hosts::new();
    assert_ne!(hosts.status(PARALLEL, 2, &["4", "3"]), 0);
    let output = hosts.output(0) + &hosts.output(1);
    assert!(output.contains("cannot read the checkpoint of epoch 3"), "{output}");
}

#[test]
fn readme_shows_every_changed_line() {
    let (single, parallel) = (include_str!("../src/single.rs"), include_str!("../src/parallel.rs"));
    let only_in = |one: &'static str, other: &str| {
        Vec::from_iter(one.lines().filter(|&line| !other.lines().any(|other| other == line)).map(str::trim))
    };
    let diff =
        include_str!("../README.md").split("```").find_map(|block| block.strip_prefix("diff")).unwrap();
    let shown =
        |sign: char| Vec::from_iter(diff.lines().filter_map(|line| line.strip_prefix(sign)).map(str::trim));
    assert_eq!(shown('-'), only_in(single, parallel));
    assert_eq!(shown('+'), only_in(parallel, single));
}
