//! The examples, run as their documentation says.

#![cfg(feature = "cli")]

mod command;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use command::succeed;

const LAUNCHER: &str = env!("CARGO_BIN_EXE_rankwise");

/// An example's program. `cargo test` has built it already, but `cargo test --test examples` has not.
fn example(name: &str) -> PathBuf {
    static BUILD: Once = Once::new();
    let profile_dir = Path::new(LAUNCHER).parent().unwrap();
    BUILD.call_once(|| {
        let profile =
            if profile_dir.ends_with("debug") { "dev".as_ref() } else { profile_dir.file_name().unwrap() };
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args(["build", "--quiet", "--examples"]);
        succeed(cargo.arg("--profile").arg(profile).arg("--target-dir").arg(profile_dir.parent().unwrap()));
    });
    profile_dir.join("examples").join(name)
}

fn launch(ranks: &str, name: &str) -> Command {
    let mut launcher = Command::new(LAUNCHER);
    launcher.args(["run", "-n", ranks]).arg(example(name));
    launcher
}

fn train(ranks: &str) -> Command {
    let mut train = Command::new(example("train"));
    train.args(["-n", ranks]);
    train
}

/// The last word of each line that starts with `start`.
fn values<'a>(output: &'a str, start: &str) -> Vec<&'a str> {
    output.lines().filter(|line| line.starts_with(start)).filter_map(|line| line.rsplit(' ').next()).collect()
}

fn assert_same_curve(one: &str, many: &str, epochs: usize) {
    let losses = |output| values(output, "epoch").into_iter().map(|loss| loss.parse::<f64>().unwrap());
    assert_eq!([losses(one).count(), losses(many).count()], [epochs; 2]);
    assert!(losses(one).zip(losses(many)).all(|(a, b)| (a - b).abs() <= 1e-3 * a + 1e-5), "{one}{many}");
}

#[test]
fn every_rank_says_hello() {
    let output = succeed(&mut launch("3", "hello"));
    let mut lines: Vec<_> = output.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, [0, 1, 2].map(|rank| format!("hello from rank {rank} of 3: the ranks sum to 3")));
}

#[test]
fn hello_alone_is_a_world_of_one() {
    assert_eq!(succeed(&mut Command::new(example("hello"))), "hello from rank 0 of 1: the ranks sum to 0\n");
}

#[test]
fn allgatherv_collects_the_primes_below_a_hundred() {
    let output = succeed(&mut launch("4", "allgatherv"));
    assert!(output.starts_with("counts: [9, 6, 6, 4]\nprimes: [2, 3, 5, 7, "), "{output}");
    assert!(output.ends_with(", 83, 89, 97]\n"), "{output}");
}

#[test]
fn four_ranks_learn_the_digits_along_the_curve_of_one() {
    let [one, four] = ["1", "4"].map(|ranks| succeed(&mut train(ranks)));
    assert!(one.contains(" 1 rank") && four.contains(" 4 rank"), "{one}{four}");
    let accuracy = four.lines().last().and_then(|line| line.strip_prefix("test accuracy: ")).expect(&four);
    assert!(accuracy.parse::<f64>().unwrap() >= 0.95, "{four}");
    assert_same_curve(&one, &four, 20);
}

#[test]
fn the_weights_are_the_same_whatever_the_run_the_launcher_or_the_transport() {
    let checksum = |command: &mut Command, epochs| {
        values(&succeed(command.args(["--epochs", epochs])), "weights checksum").concat()
    };
    let first = checksum(&mut train("3"), "2");
    assert_eq!(checksum(&mut train("3"), "2"), first);
    assert_eq!(checksum(launch("3", "train").env("RANKWISE_TRANSPORT", "tcp"), "2"), first);
    assert_ne!(checksum(&mut train("3"), "1"), first);
}

#[test]
fn elastic_training_outlives_half_its_ranks_and_ends_at_full_size() {
    let output = succeed(Command::new(example("elastic")).args(["-n", "6", "--kills", "3"]));
    assert!(output.contains("5 ranks go on") && output.contains("ranks at the end: 6\n"), "{output}");
    assert!(values(&output, "test accuracy: ")[0].parse::<f64>().unwrap() >= 0.95, "{output}");
}

#[test]
fn a_sharded_model_follows_one_rank_and_has_the_bits_of_a_plain_one() {
    let [one, three] = ["1", "3"].map(|ranks| succeed(launch(ranks, "sharded").arg("3")));
    assert!(three.starts_with("weights by layer and rank: [1040, 1040, 1040] [163, 163, 164]\n"), "{three}");
    assert_same_curve(&one, &three, 3);
    let plain = succeed(train("3").args(["--epochs", "3"]));
    assert_eq!(values(&three, "weights checksum")[0], values(&plain, "weights checksum")[0]);
}

#[test]
fn a_pipeline_of_two_stages_has_the_bits_of_one_rank() {
    let [one, two] = ["1", "2"].map(|ranks| succeed(&mut launch(ranks, "pipeline")));
    assert_eq!(one, two);
    assert_eq!(values(&two, "weights checksum").len(), 1, "{two}");
    assert!(values(&two, "test accuracy")[0].parse::<f64>().unwrap() >= 0.9, "{two}");
}

#[test]
fn a_parameter_server_trains_with_three_workers() {
    let mut job = launch("1", "parameter_server");
    let output = succeed(job.args(["server", ":", "-n", "3"]).arg(example("parameter_server")).arg("worker"));
    // Updates arrive in no fixed order, so the result varies a little.
    assert!(values(&output, "test accuracy: ")[0].parse::<f64>().unwrap() >= 0.93, "{output}");
}
