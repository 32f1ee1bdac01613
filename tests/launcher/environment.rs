//! Settings in variables, and the variables of other launchers, which shell scripts imitate here.

use std::{env, net::Ipv4Addr};

use rankwise::{Op, blocking::World};

use crate::harness::*;

/// In a process that [`shell`] has started: asks for three ranks, and says which it has become.
fn ranks_replicate() {
    if env::var_os("IS_PROGRAM").is_some() {
        rankwise::launch::replicate(3).unwrap();
        let mut world = World::init().unwrap();
        let line = format!("rank {}/{}\n", world.rank(), world.allreduce_one(1_u32, Op::Sum).unwrap());
        print!("{line}");
        world.close().unwrap();
        std::process::exit(0);
    }
}

/// Runs `script`, in which `$@` is the calling test, `$0` is `rankwise`, and `$PORT` is free.
fn shell(sandbox: &Sandbox, script: &str) -> Ended {
    let (_reserved, addr) = reserve_port(Ipv4Addr::LOCALHOST);
    let mut command = sandbox.command("bash");
    command.args(["-c", script, RANKWISE]).args(this_test());
    sandbox.start(command.env("IS_PROGRAM", "1").env("PORT", addr.port().to_string())).wait()
}

#[track_caller]
fn expect_world(ended: &Ended, size: usize) {
    let ranks = Vec::from_iter(ended.lines().into_iter().filter(|line| line.starts_with("rank ")));
    assert_eq!(ranks, Vec::from_iter((0..size).map(|rank| format!("rank {rank}/{size}"))), "{ended:#?}");
}

const ONE_TASK: &str = "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1";

#[test]
fn a_batch_script_or_a_shell_of_slurm_starts_its_own_ranks() {
    ranks_replicate();
    let sandbox = Sandbox::new();
    let below = |title| format!(r#"exec -a 'slurmstepd: [7.{title}]' sh -c '{ONE_TASK} "$@"; exit' sh "$@""#);
    for script in [
        r#"SLURM_STEP_ID=-5 SLURM_PROCID=0 "$@""#.into(),
        format!(r#"{ONE_TASK} SLURM_PTY_PORT=7 "$@""#),
        below("batch"),
    ] {
        expect_world(&shell(&sandbox, &script), 3);
    }
    let task = shell(&sandbox, &below("0"));
    expect_world(&task, 1);
    task.expect(0, &["srun has started this process as a job of one rank, so it does not start 3"]);
}

#[test]
fn a_wrapper_under_a_launcher_of_one_rank_starts_a_world_of_two() {
    ranks_replicate();
    let sandbox = Sandbox::new();
    let pair = |job: &str, rank: &str| format!(r#"export {job}; {rank}=1 "$@" & {rank}=0 "$@" && wait $!"#);
    sandbox.write("torch", pair("WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=$PORT", "RANK"));
    sandbox.write("ours", pair("RANKWISE_SIZE=2 RANKWISE_ADDR=localhost:$PORT", "RANKWISE_RANK"));
    for launcher in
        [ONE_TASK, "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", "PMI_RANK=0 PMI_SIZE=1", "$0 run -n 1"]
    {
        for wrapper in ["torch", "ours"] {
            expect_world(&shell(&sandbox, &format!(r#"{launcher} sh {wrapper} "$@""#)), 2);
        }
    }
}

#[test]
fn a_launcher_says_when_it_starts_fewer_ranks_than_world_size() {
    ranks_replicate();
    let ended = shell(&Sandbox::new(), r#"RANK=1 WORLD_SIZE=8 $0 run -n 2 "$@""#);
    expect_world(&ended, 2);
    ended.expect(0, &["WORLD_SIZE is 8", "--nnodes"]);
}

#[test]
fn a_launchers_directory_serves_many_inits_and_programs_on_the_same_ports() {
    if env::var_os("IS_PROGRAM").is_some() {
        for round in 0..10 {
            let mut world = World::init().unwrap();
            assert_eq!(world.allreduce_one(round, Op::Sum).unwrap(), 3 * round);
            world.close().unwrap();
        }
        return;
    }
    // Below the ports that the system hands out.
    let script = r#"
        export OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=job PMIX_SERVER_TMPDIR=.
        export RANKWISE_PORT_RANGE=23000-23200 RANKWISE_TIMEOUT=60
        rank() { for program in 1 2 3 4 5 6; do "$@" || exit; done; }
        OMPI_COMM_WORLD_RANK=1 rank "$@" & one=$!
        OMPI_COMM_WORLD_RANK=2 rank "$@" & two=$!
        OMPI_COMM_WORLD_RANK=0 rank "$@" && wait $one && wait $two"#;
    shell(&Sandbox::new(), script).expect(0, &[]);
}

#[test]
fn a_misspelt_variable_is_warned_of_once_with_the_likely_name() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.run("-n 3 -x RANKWISE_TRANSPROT=tcp true");
    let ended = sandbox.start(command.env("RANKWISE_TIMOUT", "2")).wait();
    ended.expect(
        0,
        &["RANKWISE_TIMOUT is not a setting", "mean RANKWISE_TIMEOUT?", "mean RANKWISE_TRANSPORT?"],
    );
    assert_eq!(ended.err.lines().count(), 2, "{ended:#?}");

    // An inner launcher knows all that an outer one sets.
    let nested = sandbox.start(sandbox.run("-n 1").args([RANKWISE, "run", "-n", "1", "true"])).wait();
    assert_eq!((nested.status, &nested.err[..]), (0, ""));
}

#[test]
fn times_may_have_units() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.run("-n 1 --timeout 2h --grace 1m30s true");
    command.env("RANKWISE_TIMEOUT", "1.5h").env("RANKWISE_DEAD_AFTER", "2min");
    sandbox.start(&mut command).wait().expect(0, &[]);
    sandbox.start(&mut sandbox.run("-n 1 --timeout 200ms sleep 300")).wait().expect(124, &["0.2 s"]);
}

#[test]
fn ranks_get_torchruns_variables_unless_the_user_gives_them() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "show",
        "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR $MASTER_PORT",
    );
    let plain = shell(&sandbox, "RANK=7 $0 run -n 2 sh show");
    let (addr, port) = plain.lines()[0].rsplit_once(' ').unwrap();
    assert!(port.parse::<u16>().is_ok() && addr.ends_with(" 127.0.0.1"), "{plain:#?}");
    assert_eq!(plain.lines(), [0, 1].map(|rank| format!("{rank}/2 {rank}/2 0 127.0.0.1 {port}")));

    let given = shell(&sandbox, "MASTER_PORT=7 $0 run -n 1 -x MASTER_ADDR=there sh show");
    assert_eq!(given.lines(), ["0/1 0/1 0 there 7"]);
}

#[test]
fn torchruns_variables_from_our_launcher_describe_no_job_to_a_child() {
    ranks_replicate();
    let sandbox = Sandbox::new();
    sandbox
        .write("apart", r#"[ $RANK = 1 ] && exit; unset $(env | grep -Eo '^(RANKWISE|PMI)_[A-Z_]*'); "$@""#);
    for port in ["", "MASTER_PORT=$PORT"] {
        expect_world(&shell(&sandbox, &format!(r#"{port} $0 run -n 2 sh apart "$@""#)), 3);
    }
}

#[test]
fn a_variable_for_the_ranks_does_not_undo_the_flag_to_encrypt() {
    let ended =
        shell(&Sandbox::new(), "$0 run -n 1 --encrypt -x RANKWISE_ENCRYPT=0 printenv RANKWISE_ENCRYPT");
    assert_eq!(ended.lines(), ["1"]);
}
