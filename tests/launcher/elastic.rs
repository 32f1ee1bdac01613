//! Jobs that outlive a rank: `--min-ranks` and `--max-restarts`.

use std::{env, fs, process, thread::sleep, time::Duration};

use libc::{SIGCONT, SIGKILL, SIGSTOP};
use rankwise::{ErrorKind, Op, blocking::World};

use crate::harness::{Ended, Sandbox, assert_gone, eventually, in_rank, signal, status_field, this_test};

pub fn run_this_test(options: &str) -> Ended {
    let sandbox = Sandbox::new();
    sandbox.start(sandbox.run(options).args(this_test())).wait()
}

pub fn die() -> ! {
    signal(process::id(), SIGKILL);
    unreachable!()
}

pub fn members(world: &World) -> Vec<usize> {
    (0..world.size()).map(|rank| world.job_rank(rank)).collect()
}

/// Calls until one fails, which must be for a lost rank.
fn until_loss(world: &mut World) -> Vec<usize> {
    let error = std::iter::repeat_with(|| world.barrier()).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
    error.ranks().to_vec()
}

#[test]
fn survivors_shrink_when_rank_0_dies_and_split_again() {
    if in_rank() {
        let mut world = World::init().unwrap();
        assert_eq!(world.shrink().unwrap_err().kind(), ErrorKind::InvalidArgument);
        let mut half = world.split(world.rank() / 2, 0).unwrap();
        if world.barrier().is_ok() && world.rank() == 0 {
            die();
        }
        // The half without the dead rank breaks too.
        until_loss(&mut half);
        assert_eq!(half.shrink().unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(until_loss(&mut world), [0]);
        assert_eq!((world.shrink().unwrap(), members(&world)), (vec![0], vec![1, 2, 3]));
        assert_eq!(half.barrier().unwrap_err().kind(), ErrorKind::RankLost);
        let mut part = world.split(world.rank() % 2, 0).unwrap();
        assert_eq!(
            part.allreduce_one(world.job_rank(world.rank()), Op::Sum).unwrap(),
            [4, 2][world.rank() % 2]
        );
        return world.close().unwrap();
    }
    run_this_test("-n 4 --min-ranks 3")
        .expect(0, &["goes on with 3 of its 4 ranks", "finished without rank 0", "SIGKILL"]);
}

#[test]
fn a_handled_error_of_a_subgroup_neither_stops_the_job_nor_is_given_as_its_cause() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let mut copy = world.duplicate().unwrap();
        let error = copy.allreduce(&mut vec![0; world.rank()], Op::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        if world.barrier().is_ok() && world.rank() == 1 {
            die();
        }
        until_loss(&mut world);
        if world.shrink().is_ok() {
            assert_eq!(world.allreduce_one(1, Op::Sum).unwrap(), 2);
        }
        return;
    }
    for (options, status) in [("-n 3 --min-ranks 2", 0), ("-n 3", 128 + SIGKILL)] {
        let ended = run_this_test(options);
        ended.expect(status, &["rank 1", "SIGKILL"]);
        assert!(!ended.err.contains("disagree"), "{}", ended.err);
    }
}

#[test]
fn a_timeout_that_was_set_after_init_outlasts_a_shrink_and_limits_one() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let (rank, hour) = (world.rank(), Duration::from_secs(3600));
        world.set_timeout(hour);
        if world.barrier().is_ok() && rank == 3 {
            die();
        }
        until_loss(&mut world);
        world.shrink().unwrap();
        assert_eq!(world.timeout(), hour);
        if world.barrier().is_ok() && rank == 2 {
            die();
        }
        until_loss(&mut world);
        if rank == 1 {
            // The launcher ends it.
            sleep(hour);
        }
        world.set_timeout(Duration::from_millis(300));
        eprintln!("{:?}", world.shrink().unwrap_err());
        process::exit(7);
    }
    let ended = run_this_test("-n 4 --min-ranks 2 --grace 5");
    assert!(
        ended.err.contains("Timeout: rank 1") && ended.err.contains("not arrived at shrink"),
        "{}",
        ended.err
    );
}

#[test]
fn too_few_survivors_fail_the_job() {
    if in_rank() {
        let mut world = World::init().unwrap();
        if world.rank() > 0 {
            die();
        }
        let error = loop {
            until_loss(&mut world);
            if let Err(error) = world.shrink() {
                break error;
            }
        };
        return eprintln!("{error:?}");
    }
    run_this_test("-n 3 --min-ranks 2 --grace 30").expect(128 + SIGKILL, &["--min-ranks"]);
    Sandbox::new().script("-n 3 --min-ranks 4", "true").wait().expect(2, &["--min-ranks is 4"]);
}

#[test]
fn an_abort_or_a_failing_survivor_fails_the_job() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let rank = world.rank();
        if env::var_os("ABORT").is_some() {
            world.abort("bad data");
            assert_eq!(world.shrink().unwrap_err().kind(), ErrorKind::Aborted);
        }
        drop(world);
        process::exit(if rank == 1 { 7 } else { 0 });
    }
    run_this_test("-n 3 --min-ranks 1").expect(7, &["rank 1"]);
    run_this_test("-n 3 --min-ranks 1 -x ABORT=1").expect(7, &["bad data"]);
}

#[test]
fn shrink_needs_min_ranks() {
    if in_rank() {
        let error = World::init().unwrap().shrink().unwrap_err();
        return assert!(error.kind() == ErrorKind::Config && error.to_string().contains("--min-ranks"));
    }
    run_this_test("-n 2").expect(0, &[]);
}

#[test]
fn a_rank_that_was_declared_lost_cannot_come_back() {
    if in_rank() {
        // The launcher kills a silent rank, so the test plays rank 2 in a process that the launcher cannot reach.
        let stray = env::var_os("STRAY").is_some();
        if env::var("RANKWISE_RANK").unwrap() == "2" && !stray {
            let settings =
                ["RANKWISE_ADDR", "RANKWISE_SECRET", "RANKWISE_JOB"].map(|name| env::var(name).unwrap());
            fs::write("settings", settings.join(" ") + "\n").unwrap();
            return sleep(Duration::from_secs(600));
        }
        let mut world = World::init().unwrap();
        world.barrier().unwrap();
        if stray {
            signal(process::id(), SIGSTOP);
            until_loss(&mut world);
            let error = world.shrink().unwrap_err();
            assert!(
                error.kind() == ErrorKind::RankLost && error.to_string().contains("declared lost"),
                "{error}"
            );
            return fs::write("refused", "").unwrap();
        }
        assert_eq!((until_loss(&mut world), world.shrink().unwrap()), (vec![2], vec![2]));
        fs::write("shrunk", "1\n").unwrap();
        while world.allreduce_one(u8::from(fs::exists("refused").unwrap()), Op::Min).unwrap() == 0 {
            assert_eq!(world.allgather(&[world.rank()]).unwrap(), [0, 1]);
            sleep(Duration::from_millis(5));
        }
        return;
    }
    let (sandbox, in_own_process) = (Sandbox::new(), Sandbox::new());
    let job =
        sandbox.start(sandbox.run("-n 3 --min-ranks 2").args(this_test()).env("RANKWISE_DEAD_AFTER", "4"));
    let settings =
        eventually("the settings", || sandbox.read("settings").strip_suffix('\n').map(str::to_owned));
    let [binary, args @ ..] = this_test();
    let mut stray = in_own_process.command(binary);
    stray.args(args).current_dir(sandbox.path("")).envs([
        ("RANKWISE_RANK", "2"),
        ("RANKWISE_SIZE", "3"),
        ("STRAY", "1"),
    ]);
    let stray = in_own_process.start(
        stray.envs(["RANKWISE_ADDR", "RANKWISE_SECRET", "RANKWISE_JOB"].into_iter().zip(settings.split(' '))),
    );
    sandbox.pid("shrunk");
    stray.signal(SIGCONT);
    stray.wait().expect(0, &[]);
    job.wait().expect(0, &["rank 2", "no heartbeat"]);
}

#[test]
fn survivors_shrink_when_a_whole_host_goes() {
    if in_rank() {
        let mut world = World::init().unwrap();
        world.barrier().unwrap();
        fs::write(format!("pid{}", world.rank()), format!("{}\n", process::id())).unwrap();
        while world.size() > 2 {
            until_loss(&mut world);
            world.shrink().unwrap();
        }
        return assert_eq!(world.allgather(&[world.job_rank(world.rank())]).unwrap(), [2, 3]);
    }
    for (fate, words) in [(SIGKILL, "host a was lost"), (libc::SIGTERM, "SIGTERM")] {
        let sandbox = Sandbox::new();
        let job = sandbox
            .start(crate::hosts::over_ssh(&sandbox, "--hosts a:2,b:2 --min-ranks 2").args(this_test()));
        let pids = [0, 1, 2, 3].map(|rank| sandbox.pid(&format!("pid{rank}")));
        signal(status_field(pids[0], "PPid").unwrap().parse().unwrap(), fate);
        job.wait().expect(0, &[words, "finished without rank 0", "finished without rank 1"]);
        assert_gone(&pids);
    }
}

#[test]
fn survivors_shrink_past_an_exit_and_a_lingering_panic_and_answer_for_their_own_status() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let job_rank = world.rank();
        if job_rank == 0 {
            process::exit(0);
        }
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::RankLeft);
        assert_eq!(world.shrink().unwrap(), [0]);
        if job_rank == 1 {
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(move || panic!("in {world:?}")))
                .unwrap_err();
            return sleep(Duration::from_secs(600));
        }
        assert_eq!((until_loss(&mut world), world.shrink().unwrap()), (vec![0], vec![0]));
        world.close().unwrap();
        process::exit(if job_rank == 3 { 7 } else { 0 });
    }
    run_this_test("-n 4 --min-ranks 2").expect(7, &["rank 3", "status 7"]);
}

#[test]
fn a_failed_job_restarts_and_knows_its_attempt() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let attempt = rankwise::launch::attempt();
        println!("rank {} attempt {attempt}", world.rank());
        if world.barrier().is_ok() && attempt < 2 && world.rank() == 1 {
            die();
        }
        return world.barrier().unwrap();
    }
    let sandbox = Sandbox::new();
    let ended =
        sandbox.start(sandbox.run("-n 2 --max-restarts 5 --output-dir logs").args(this_test())).wait();
    ended.expect(0, &["restart 1 of 5", "restart 2 of 5"]);
    let log = sandbox.read("logs/rank-0.log");
    assert_eq!(
        Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("rank 0 attempt "))),
        ["0", "1", "2"]
    );

    let ended = sandbox
        .start(crate::hosts::over_ssh(&sandbox, "--hosts a,b --max-restarts 1").args(this_test()))
        .wait();
    ended.expect(128 + SIGKILL, &["restart 1 of 1"]);
    assert!(ended.out.contains("attempt 1") && !ended.out.contains("attempt 2"));
}

#[test]
fn a_job_that_is_told_to_stop_does_not_restart() {
    let sandbox = Sandbox::new();
    let job = sandbox.script("-n 1 --max-restarts 3", "echo started; echo $$ >pid; exec sleep 600");
    sandbox.pid("pid");
    job.signal(libc::SIGTERM);
    let ended = job.wait();
    assert_eq!((ended.status, &*ended.out), (128 + libc::SIGTERM, "started\n"));
}
