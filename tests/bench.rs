//! `rankwise bench` runs every operation and prints what `benches/peers/compare` reads.

#![cfg(feature = "cli")]

mod command;

use std::process::Command;

use command::succeed;

const RANKWISE: &str = env!("CARGO_BIN_EXE_rankwise");

fn bench(arguments: &str) -> String {
    succeed(Command::new(RANKWISE).arg("bench").args(arguments.split(' ')))
}

/// The rows of CSV output without their times, which must be positive.
fn cells(output: &str) -> Vec<&str> {
    let rows = output.strip_prefix("op,ranks,bytes,us\n").expect(output).lines();
    let (cells, times): (_, Vec<_>) = rows.map(|row| row.rsplit_once(',').unwrap()).unzip();
    assert!(times.iter().all(|time| time.parse::<f64>().unwrap() > 0.0), "{output}");
    cells
}

#[test]
fn the_default_operations_each_print_a_row() {
    let expected =
        ["allreduce,3,1001", "broadcast,3,1001", "barrier,3,0", "allgather,3,1001", "allgatherv,3,1001"];
    assert_eq!(cells(&bench("-n 3 --bytes 1001 --csv")), expected);
}

#[test]
fn reduce_scatter_and_alltoall_pass_their_own_check() {
    let output = bench("-n 3 --ops reduce_scatter,alltoall --bytes 8,400000 --csv");
    assert_eq!(
        cells(&output),
        ["reduce_scatter,3,8", "reduce_scatter,3,400000", "alltoall,3,8", "alltoall,3,400000"]
    );
}

#[test]
fn sendrecv_passes_its_own_check_alone_and_round_a_ring() {
    assert_eq!(cells(&bench("-n 1 --ops sendrecv --bytes 8 --csv")), ["sendrecv,1,8"]);
    assert_eq!(
        cells(&bench("-n 3 --ops sendrecv --bytes 8,400000 --csv")),
        ["sendrecv,3,8", "sendrecv,3,400000"]
    );
}

#[test]
fn the_async_api_takes_steps_in_half_precision_over_tcp() {
    let output = bench("-n 2 --api async --transport tcp --element bf16 --ops step --bytes 1,4096 --csv");
    assert_eq!(cells(&output), ["step,2,1", "step,2,4096"]);
}

#[test]
fn under_a_launcher_the_launcher_sets_the_ranks() {
    let mut launcher = Command::new(RANKWISE);
    let output = succeed(launcher.args(["run", "-n", "3", RANKWISE, "bench", "--ops", "barrier", "--csv"]));
    assert_eq!(cells(&output), ["barrier,3,0"]);
}

#[test]
fn the_tables_bandwidths_follow_from_its_times() {
    let output = bench("-n 2 --ops allgather --bytes 1000000 --element f16");
    let row = output.lines().last().and_then(|row| row.strip_prefix("allgather")).expect(&output);
    let numbers: Vec<f64> = row.split_whitespace().map(|number| number.parse().unwrap()).collect();
    let [bytes, micros, rate, bus_rate] = numbers[..] else { panic!("{output}") };
    assert!((rate - bytes / micros / 1e3).abs() < 0.01 + rate / 100.0, "{output}");
    assert!((bus_rate - rate / 2.0).abs() < 0.01, "{output}");
}
