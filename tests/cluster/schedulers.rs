//! Ranks under other launchers: the real Slurm, MPICH, Open MPI and torchrun.

use std::{env, fs, path::PathBuf, process::Command, thread::sleep, time::Duration};

use rankwise::blocking::World;

use crate::{harness::*, networks::add_docker_bridges, rank::*};

/// A program that `benches/peers/install` has installed.
pub fn peer(path: &str) -> String {
    let home = || env::home_dir().unwrap().join(".cache/rankwise-peers");
    let path = env::var_os("PEERS").map_or_else(home, PathBuf::from).join(path);
    assert!(path.exists(), "{} is missing: run benches/peers/install", path.display());
    path.to_str().unwrap().into()
}

/// Under any launcher, `replicate` must start nothing.
fn replicate_and_greet() -> rankwise::Result<()> {
    rankwise::launch::replicate(7)?;
    greet()
}

/// The words of `line` on `host`, followed by the calling test as the program.
fn command(cluster: &Cluster, host: &str, line: &str) -> Command {
    let mut command = cluster.command(host, "env");
    command.args(line.split_whitespace()).args(this_test());
    command
}

#[track_caller]
fn launch(cluster: &Cluster, line: &str) -> Ended {
    cluster.start(&mut command(cluster, "a", line)).wait()
}

const MEET_AT_A: &str = "RANKWISE_ADDR=a:7000 RANKWISE_SECRET=secret";

fn mpiexec() -> String {
    peer("mpich/bin/mpiexec")
}

fn mpirun() -> String {
    peer("ompi/bin/mpirun") + " --allow-run-as-root --oversubscribe --bind-to none"
}

fn torchrun() -> String {
    peer("torch/bin/torchrun") + " --no-python"
}

/// Makes `a` and `b` a Slurm cluster, whose settings are at the path that it returns as a variable.
fn start_slurm(cluster: &Cluster) -> String {
    let dir = cluster.path("").display().to_string();
    let settings = format!(
        "ClusterName=test
        SlurmctldHost=a
        AuthInfo=socket=/run/munge.socket
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0
        MailProg=/bin/true
        StateSaveLocation={dir}state
        SlurmdSpoolDir={dir}spool-%n
        SlurmdPidFile={dir}%n.pid
        NodeName=a,b CPUs=4
        PartitionName=all Nodes=ALL Default=YES\n"
    );
    cluster.write("slurm.conf", settings);
    let conf = format!("SLURM_CONF={dir}slurm.conf");
    cluster.sh("a", "mungekey --create --keyfile=munge.key");
    let files = "--socket=/run/munge.socket --pid-file=/run/munge.pid --log-file=/run/munge.log --seed-file=/run/seed";
    cluster.sh("a", &format!("munged --force --key-file={dir}munge.key {files}"));
    for (host, daemon) in [("a", "slurmctld"), ("a", "slurmd"), ("b", "slurmd")] {
        cluster.sh(host, &format!("{conf} {daemon} -D >> slurm.log 2>&1 &"));
    }
    eventually("Slurm", || {
        let log = cluster.read("slurm.log");
        assert!(!log.contains("fatal") && !log.contains("not found"), "{log}");
        (cluster.sh("a", &format!("{conf} sinfo -ho '%t %D' || true")) == "idle 2\n").then_some(())
    });
    conf
}

#[test]
#[ignore = "full tier: needs root, sshd, Slurm and MPICH"]
fn slurm_starts_ranks_with_and_without_pmi_and_around_other_launchers() {
    ranks_run(replicate_and_greet);
    let cluster = Cluster::new(2);
    add_docker_bridges(&cluster);
    let conf = start_slurm(&cluster);
    let run = |line: &str| launch(&cluster, &format!("{conf} {line}"));
    let both = "-N 2 --ntasks-per-node 2";
    expect_greetings(&[run("srun --mpi=pmi2 -w a -n 3")], "aaa");
    expect_greetings(&[run(&format!("srun --mpi=pmi2 {both}"))], "aabb");
    run(&format!("srun {both}")).expect(3, &["lacks RANKWISE_ADDR and RANKWISE_SECRET"]);

    expect_greetings(&[run(&format!("srun --mpi=pmi2 -w b -n 1 {RANKWISE} run -n 3"))], "bbb");
    expect_greetings(&[run(&format!("salloc {both} {}", mpiexec()))], "aabb");

    fs::write(cluster.path("job"), include_str!("../../examples/schedulers/job.sbatch")).unwrap();
    let ended = run("sbatch --wait --output=log job");
    expect_greetings(&[Ended { out: cluster.read("log"), ..ended }], "aabb");

    // The recipe in docs/schedulers.md.
    let addr = "RANKWISE_ADDR=$(scontrol show hostnames | head -n 1):29500";
    cluster.write("plain", format!("export {addr} RANKWISE_SECRET=secret; srun \"$@\""));
    expect_greetings(&[run(&format!("salloc {both} sh plain"))], "aabb");

    // A batch script is no rank, so there `replicate` does start ranks.
    cluster.write("job", "#!/bin/sh\nexec \"$@\"\n");
    let ended = run("sbatch --wait --output=log -w a -n 2 job");
    expect_greetings(&[Ended { out: cluster.read("log"), ..ended }], "aaaaaaa");
}

#[test]
#[ignore = "full tier: needs root, sshd and MPICH"]
fn mpiexec_needs_no_settings() {
    ranks_run(replicate_and_greet);
    let (cluster, mpiexec) = (Cluster::new(2), mpiexec());
    expect_greetings(&[launch(&cluster, &format!("{mpiexec} -n 1"))], "a");
    expect_greetings(&[launch(&cluster, &format!("{mpiexec} -n 3"))], "aaa");
    expect_greetings(&[launch(&cluster, &format!("{mpiexec} -n 1 {RANKWISE} run -n 2"))], "aa");
    expect_greetings(&[launch(&cluster, &format!("{RANKWISE} run -n 1 {mpiexec} -n 3"))], "aaa");
    add_docker_bridges(&cluster);
    expect_greetings(&[launch(&cluster, &format!("{mpiexec} -localhost a -hosts b:2,a:2 -n 4"))], "bbaa");
    cluster.assert_clean();
}

#[test]
#[ignore = "full tier: needs root, sshd and MPICH"]
fn a_second_program_under_mpiexec_needs_an_address_and_says_so() {
    ranks_run(|| World::init()?.close());
    let (cluster, mpiexec) = (Cluster::new(1), mpiexec());
    cluster.write("twice", r#""$@" && "$@""#);
    let twice = format!("{mpiexec} -n 2 sh twice");
    launch(&cluster, &twice).expect(3, &["for a second program set RANKWISE_ADDR"]);
    launch(&cluster, &format!("{MEET_AT_A} {twice}")).expect(0, &[]);
}

#[test]
#[ignore = "full tier: needs root, sshd and MPICH"]
fn mpiexec_ends_the_job_when_a_rank_fails_and_only_then() {
    ranks_run(|| {
        let ending = env::var("ENDING").unwrap();
        let mut world = World::init()?;
        world.barrier()?;
        if world.rank() == 0 {
            sleep(Duration::from_secs(if ending == "exit-0" { 1 } else { 600 }));
            println!("finished");
            return Ok(());
        }
        match &ending[..] {
            "exit-0" => std::process::exit(0),
            "exit-9" => std::process::exit(9),
            _ => world.broadcast(&mut [0_u8], 99),
        }
    });
    let cluster = Cluster::new(2);
    for hosts in ["a", "a,b"] {
        for (ending, status, said) in [("exit-0", 0, ""), ("exit-9", 9, ""), ("error", 3, "InvalidArgument")]
        {
            let ended =
                launch(&cluster, &format!("ENDING={ending} {} -localhost a -hosts {hosts} -n 2", mpiexec()));
            ended.expect(status, &[said]);
            assert_eq!(ended.out.contains("finished"), status == 0, "{ended:#?}");
            cluster.assert_clean();
        }
    }
}

#[test]
#[ignore = "full tier: needs root, sshd, Slurm, MPICH, Open MPI and PyTorch"]
fn init_can_be_repeated_on_a_few_ports_under_each_launcher() {
    ranks_run(|| {
        for _ in 0..60 {
            let mut world = World::init()?;
            sum(&mut world, 3)?;
            world.close()?;
        }
        greet()
    });
    let cluster = Cluster::new(2);
    let srun = format!("{} srun --mpi=pmi2 -w a -n 3", start_slurm(&cluster));
    let torchrun = torchrun() + " --standalone --nproc-per-node 3";
    for launcher in [srun, mpiexec() + " -n 3", mpirun() + " -n 3", torchrun] {
        expect_greetings(&[launch(&cluster, &format!("RANKWISE_PORT_RANGE=5000-5010 {launcher}"))], "aaa");
    }
}

#[test]
#[ignore = "full tier: needs root, sshd and Slurm"]
fn what_a_slurm_step_passes_on_never_makes_a_world_of_one() {
    ranks_run(|| {
        rankwise::launch::replicate(3)?;
        greet()
    });
    let cluster = Cluster::new(2);
    let conf = start_slurm(&cluster);
    let run = |line: &str| launch(&cluster, &format!("{conf} {line}"));
    cluster.write("job", "#!/bin/sh\nexec \"$@\"\n");
    for options in ["--mpi=none", "--mpi=pmi2"] {
        let ended = run(&format!("srun {options} -w b -n 1 sbatch --wait --output=log -w a job"));
        expect_greetings(&[Ended { out: cluster.read("log"), ..ended }], "aaa");
    }

    // `script` gives srun a terminal.
    let on_terminal = |line: &str| {
        let line = format!("{conf} srun --pty -w b {line} {}", this_test().join(" "));
        cluster.start(cluster.command("a", "script").args(["-qec", &line, "/dev/null"])).wait()
    };
    let ended = on_terminal("sbatch --wait --output=log -w a job");
    expect_greetings(&[Ended { out: cluster.read("log"), ..ended }], "aaa");
    cluster.write("shell", r#""$@" > log"#);
    let ended = on_terminal("sh shell");
    expect_greetings(&[Ended { out: cluster.read("log"), ..ended }], "bbb");

    let lone = run("srun -w a -n 1");
    lone.expect(0, &["as a job of one rank, so it does not start 3"]);
    expect_greetings(&[lone], "a");

    let job = "WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500";
    cluster.write("pair", format!(r#"export {job}; RANK=1 "$@" & RANK=0 "$@" && wait $!"#));
    expect_greetings(&[run("srun -w a -n 1 sh pair")], "aa");
    expect_greetings(&[run(&format!("salloc -N 2 {RANKWISE} run -n 1 srun --mpi=pmi2 -N 2"))], "ab");
}

#[test]
#[ignore = "full tier: needs root, sshd, MPICH, Open MPI and PyTorch"]
fn a_wrapper_may_start_two_ranks_under_one_of_any_launcher() {
    ranks_run(replicate_and_greet);
    let cluster = Cluster::new(1);
    let job = "WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=7000";
    cluster.write("pair", format!(r#"export {job}; RANK=1 "$@" & RANK=0 "$@" && wait $!"#));
    for launcher in [mpiexec() + " -n 1", mpirun() + " -n 1", torchrun() + " --standalone"] {
        expect_greetings(&[launch(&cluster, &format!("{launcher} sh pair"))], "aa");
    }
}

#[test]
#[ignore = "full tier: needs root, sshd and Open MPI"]
fn mpirun_needs_settings_only_across_hosts() {
    ranks_run(replicate_and_greet);
    let (cluster, mpirun) = (Cluster::new(2), mpirun());
    expect_greetings(&[launch(&cluster, &format!("{mpirun} -n 3"))], "aaa");
    assert_eq!(cluster.sh("a", "find . -name 'rankwise-*'"), "");

    // The second program of each rank first finds the coordinator's address that the first left.
    cluster
        .write("twice", r#""$@" > /dev/null && { test $OMPI_COMM_WORLD_RANK != 0 || sleep 0.5; } && "$@""#);
    expect_greetings(&[launch(&cluster, &format!("{mpirun} -n 2 sh twice"))], "aa");

    let across = format!("{mpirun} --host a:2,b:2 -n 4");
    launch(&cluster, &across).expect(3, &["lacks RANKWISE_ADDR and RANKWISE_SECRET"]);
    let settings = format!("{MEET_AT_A} {across} -x RANKWISE_ADDR -x RANKWISE_SECRET");
    expect_greetings(&[launch(&cluster, &settings)], "aabb");
}

#[test]
#[ignore = "full tier: needs root, sshd and PyTorch"]
fn torchrun_needs_no_settings_even_inside_our_launcher() {
    ranks_run(replicate_and_greet);
    let cluster = Cluster::new(1);
    let line = format!("{RANKWISE} run -n 1 {} --standalone --nproc-per-node 3", torchrun());
    expect_greetings(&[launch(&cluster, &line)], "aaa");
}

#[test]
#[ignore = "full tier: needs root, sshd and PyTorch"]
fn torchrun_restarts_a_job_of_two_hosts_that_fail_in_turn_and_ranks_agree_on_the_attempt() {
    ranks_run(|| {
        let mut world = World::init()?;
        let attempt = rankwise::launch::attempt();
        let starts = format!("starts{}", world.rank());
        fs::write(&starts, fs::read_to_string(&starts).unwrap_or_default() + &attempt.to_string()).unwrap();
        world.barrier()?;
        if attempt == 2 {
            world.close()?;
            greet()?;
            assert_eq!(rankwise::launch::attempt(), 2);
            return Ok(());
        }
        if world.rank() == [3, 1][attempt as usize] {
            std::process::exit(9);
        }
        loop {
            std::thread::park();
        }
    });
    let cluster = Cluster::new(2);
    add_docker_bridges(&cluster);
    let options =
        "--nnodes 2 --nproc-per-node 2 --max-restarts 2 --rdzv-backend c10d --rdzv-endpoint a:29500";
    let start = |host| cluster.start(&mut command(&cluster, host, &format!("{} {options}", torchrun())));
    expect_greetings(&["a", "b"].map(start).map(Running::wait), "aabb");
    assert_eq!([0, 1, 2, 3].map(|rank| cluster.read(&format!("starts{rank}"))), ["012"; 4]);
}

#[test]
#[ignore = "second tier: needs root and sshd"]
fn the_variables_of_an_indexed_job_are_enough() {
    ranks_run(replicate_and_greet);
    let cluster = Cluster::new(2);
    launch(&cluster, "JOB_COMPLETION_INDEX=0").expect(3, &["lacks RANKWISE_SIZE, RANKWISE_ADDR"]);
    let settings = "RANKWISE_SIZE=2 RANKWISE_ADDR=train-0.train:29500 RANKWISE_SECRET=secret";
    let pods = [("a", 0), ("b", 1)].map(|(host, index)| {
        cluster.start(&mut command(&cluster, host, &format!("JOB_COMPLETION_INDEX={index} {settings}")))
    });
    sleep(Duration::from_millis(500));
    for host in ["a", "b"] {
        cluster.resolve(host, "10.7.0.1 train-0.train");
    }
    expect_greetings(&pods.map(Running::wait), "ab");
}

#[test]
#[ignore = "full tier: needs root, sshd, MPICH and Open MPI"]
fn under_mpiexec_and_mpirun_ranks_know_their_program_and_have_a_store() {
    ranks_run(|| {
        let mut world = World::init()?;
        world.put("me", format!("{} {} {}", world.job_id(), world.program(), world.host()).as_bytes())?;
        let all = world.fence_and_collect(std::time::Duration::from_secs(100))?;
        let expected = [0, 1, 1].map(|program| format!("{} {program} a", world.job_id()).into_bytes());
        assert_eq!(Vec::from_iter(all.into_iter().map(|pairs| pairs["me"].clone())), expected);
        println!("checked");
        world.close()
    });
    let cluster = Cluster::new(1);
    for launcher in [mpiexec(), mpirun()] {
        let mut both = command(&cluster, "a", &format!("{launcher} -n 1"));
        let ended = cluster.start(both.args([":", "-n", "2"]).args(this_test())).wait();
        assert_eq!((ended.status, ended.out.matches("checked").count()), (0, 3), "{ended:#?}");
    }
}
