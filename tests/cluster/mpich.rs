//! A C program that is linked with MPICH, under our launcher.

use std::process::Command;

use crate::{harness::*, schedulers::peer};

/// A cluster with the program at `./mpi`.
fn with_program(hosts: usize) -> Cluster {
    let cluster = Cluster::new(hosts);
    cluster.write("mpi.c", include_str!("mpich.c"));
    let mut build = Command::new(peer("mpich/bin/mpicc"));
    build.arg(format!("-Wl,-rpath,{}", peer("mpich/lib")));
    build.args(["-o", "mpi", "mpi.c"]).env("MPICH_CC", "gcc").current_dir(cluster.path(""));
    assert!(build.status().unwrap().success());
    cluster
}

/// `places` has each rank's program, number of neighbours and host.
#[track_caller]
fn expect_ranks(cluster: &Cluster, options: &str, places: &[(usize, usize, &str)]) {
    let ended = cluster.start(&mut cluster.run("a", options)).wait();
    let expected = places.iter().enumerate().map(|(rank, (program, neighbours, host))| {
        format!("rank {rank}/{} of program {program} is one of {neighbours} on {host}, 0 wrong", places.len())
    });
    assert_eq!(ended.lines(), Vec::from_iter(expected));
    cluster.assert_clean();
}

#[test]
#[ignore = "full tier: needs root, sshd, gcc and MPICH"]
fn an_mpich_program_runs_on_one_host() {
    let cluster = with_program(1);
    expect_ranks(&cluster, "-n 1 ./mpi : -n 2 ./mpi", &[(0, 3, "a"), (1, 3, "a"), (1, 3, "a")]);
}

#[test]
#[ignore = "full tier: needs root, sshd, gcc and MPICH"]
fn an_mpich_program_runs_on_two_hosts() {
    let cluster = with_program(2);
    expect_ranks(&cluster, "--hosts b:2,a ./mpi", &[(0, 2, "b"), (0, 2, "b"), (0, 1, "a")]);
}

#[test]
#[ignore = "full tier: needs root, sshd, gcc and MPICH"]
fn mpi_abort_ends_the_job_with_its_code() {
    let cluster = with_program(2);
    let ended = cluster.start(&mut cluster.run("a", "--hosts a,b ./mpi 42")).wait();
    ended.expect(42, &["rank 1 (b, pid", "aborted the job with code 42"]);
    // MPICH leaves its own file in /dev/shm when it is killed, so only processes are looked for.
    eventually("all processes to end", || {
        ["a", "b"].iter().all(|host| cluster.processes(host).is_empty()).then_some(())
    });
}
