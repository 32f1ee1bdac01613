//! Output and input.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    process::Stdio,
    thread::sleep,
    time::Duration,
};

use crate::harness::*;

#[test]
fn lines_written_in_pieces_reach_a_slow_reader_whole() {
    let sandbox = Sandbox::new();
    let script = r#"i=0; while [ $i -lt 10000 ]; do printf "r$RANKWISE_RANK "; printf "$i"; echo " ."; i=$((i+1)); done; printf end"#;
    let mut job = sandbox
        .start(sandbox.run("-n 8 --tag-output --timeout 100 sh -c").arg(script).stdout(Stdio::piped()));
    let mut counts = HashMap::new();
    for (at, line) in BufReader::new(job.child.stdout.take().unwrap()).lines().enumerate() {
        if at % 10_000 == 0 {
            sleep(Duration::from_millis(100));
        }
        let line = line.unwrap();
        let rank = line[1..2].to_owned();
        let count = counts.entry(rank.clone()).or_insert(0);
        assert_eq!(
            line,
            if *count < 10_000 { format!("[{rank}] r{rank} {count} .") } else { format!("[{rank}] end") }
        );
        *count += 1;
    }
    assert_eq!(Vec::from_iter(counts.into_values()), [10_001; 8]);
    job.wait().expect(0, &[]);
}

#[test]
fn huge_lines_stay_apart_in_bounded_memory() {
    const LEN: usize = 10_000_000;
    let sandbox = Sandbox::new();
    (0..4).for_each(|rank| {
        sandbox.write(&format!("line{rank}"), [vec![0xf0 + rank; LEN], vec![b'\n']].concat())
    });
    let mut command = sandbox.run("-n 4 --timeout 100 sh -c");
    let mut job = sandbox
        .start(command.arg("cat line$RANKWISE_RANK; cat").stdin(Stdio::piped()).stdout(Stdio::piped()));
    sleep(Duration::from_millis(500));
    let lines = BufReader::new(job.child.stdout.take().unwrap()).split(b'\n').take(4).map(Result::unwrap);
    let mut lines = Vec::from_iter(lines);
    lines.sort();
    assert!(lines.iter().zip(0xf0..).all(|(line, byte)| *line == vec![byte; LEN]) && lines.len() == 4);
    let peak: usize = status_field(job.child.id(), "VmHWM").unwrap().trim_end_matches(" kB").parse().unwrap();
    assert!(peak < 25_000, "the launcher took {peak} KiB for 40 MB of output");
    job.child.stdin = None;
    job.wait().expect(0, &[]);
}

#[test]
fn one_rank_passes_any_bytes_from_input_to_output() {
    let sandbox = Sandbox::new();
    let bytes = Vec::from_iter((0..300_000u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8));
    sandbox.write("in", &bytes);
    sandbox
        .start(sandbox.run("-n 3 cat").stdin(File::open(sandbox.path("in")).unwrap()))
        .wait()
        .expect(0, &[]);
    assert!(fs::read(sandbox.path("out")).unwrap() == bytes);
}

#[test]
fn a_progress_bar_shows_as_it_goes() {
    let sandbox = Sandbox::new();
    let job = sandbox.script(
        "-n 1 --tag-output",
        r"printf '\rhalf'; until test -e seen; do sleep 0.01; done; printf '\rall\n'",
    );
    eventually("the bar", || (sandbox.read("out") == "\r[0] half").then_some(()));
    sandbox.write("seen", "");
    assert_eq!(job.wait().out, "\r[0] half\r[0] all\n");
}

#[test]
fn streams_that_share_a_file_do_not_mix() {
    let sandbox = Sandbox::new();
    let both = File::create(sandbox.path("both")).unwrap();
    let script = "printf a; sleep 0.3; echo error >&2; sleep 0.1; echo b";
    let mut command = sandbox.run("-n 1 sh -c");
    sandbox.start(command.arg(script).stdout(both.try_clone().unwrap()).stderr(both)).wait().expect(0, &[]);
    assert!(["ab\nerror\n", "error\nab\n"].contains(&&*sandbox.read("both")), "{}", sandbox.read("both"));
}

#[test]
fn a_reader_that_leaves_ends_the_job_quietly() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.start(sandbox.run("-n 4 yes").stdout(Stdio::piped()));
    job.child.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    let ended = job.wait();
    assert_eq!((ended.status, &*ended.err), (141, ""));
}

#[test]
fn a_reader_that_is_stuck_cannot_hold_up_a_signal() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.start(sandbox.run("-n 2 --grace 0.1 yes").stdout(Stdio::piped()));
    job.child.stdout.as_mut().unwrap().read_exact(&mut [0; 2]).unwrap();
    sleep(Duration::from_millis(200));
    job.signal(libc::SIGTERM);
    job.wait().expect(143, &["SIGTERM"]);
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let sandbox = Sandbox::new();
    let full = File::options().write(true).open("/dev/full").unwrap();
    sandbox.start(sandbox.run("-n 2 echo result").stdout(full)).wait().expect(1, &["output is being lost"]);
}

#[test]
fn each_rank_gets_a_log_and_a_full_disk_is_one_warning() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("logs")).unwrap();
    sandbox.write("logs/rank-0.log", "of an earlier job\n");
    for rank in [1, 2] {
        std::os::unix::fs::symlink("/dev/full", sandbox.path(&format!("logs/rank-{rank}.log"))).unwrap();
    }
    let ended = sandbox.script("-n 3 --output-dir logs", "echo out$RANKWISE_RANK; echo err >&2").wait();
    assert_eq!(ended.lines(), ["out0", "out1", "out2"]);
    assert_eq!(ended.err.matches("cannot write the log").count(), 1, "{ended:?}");
    assert!(["out0\nerr\n", "err\nout0\n"].contains(&&*sandbox.read("logs/rank-0.log")));
}
