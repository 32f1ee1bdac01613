use std::{
    io::Write,
    os::{fd::AsRawFd, unix::net::UnixStream},
    time::Duration,
};

use super::{
    ancestry::{Ancestry, Step},
    detect::{Role, complete},
    exchange::{Bootstrap, Channel},
    launcher::Launcher,
    nesting::Nesting,
    variables::Variables,
};
use crate::{Config, ErrorKind, Result};

const OURS: &str = "RANKWISE_JOB=j RANKWISE_RANK=6 RANKWISE_SIZE=7";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True RANK=1 WORLD_SIZE=2 \
                        MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 \
                        PMIX_NAMESPACE=n PMIX_SERVER_TMPDIR=/t";
const PMI: &str = "PMI_RANK=3 PMI_SIZE=4 PMI_FD=9";
const SRUN: &str = "SLURM_PROCID=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5";

fn env(entries: &str) -> Variables {
    Variables::from_block(entries.replace(' ', "\0").as_bytes())
}

/// A process with these variables, below processes with those of `above`, and then the daemon of `step`.
fn nesting(entries: &str, above: &[&str], step: Option<Step>) -> Nesting {
    let environments = above.iter().copied().map(env).collect();
    Nesting { env: env(entries), ancestry: Ancestry { environments, step, reaches_step: step.is_some() } }
}

#[track_caller]
fn launcher(entries: &str, above: &[&str], step: Option<Step>) -> Option<Launcher> {
    nesting(entries, above, step).launcher().unwrap()
}

fn completed(mut config: Config, entries: &str) -> Result<(Config, Option<Bootstrap>)> {
    let bootstrap = complete(&mut config, &nesting(entries, &[], None))?;
    Ok((config, bootstrap))
}

/// The rank, the size, the address, and whether the launcher is to carry the address.
#[track_caller]
fn found(config: Config, entries: &str) -> (Option<usize>, Option<usize>, Option<String>, bool) {
    let (config, bootstrap) = completed(config, entries).unwrap();
    (config.rank, config.size, config.addr, bootstrap.is_some())
}

#[test]
fn each_launcher_gives_the_rank_and_the_size() {
    let (bare, addr) = (Config::isolated, || Some("a:1".to_owned()));
    assert_eq!(found(bare(), TORCHRUN), (Some(1), Some(2), None, true));
    assert_eq!(found(bare(), OPEN_MPI), (Some(2), Some(3), None, true));
    assert_eq!(found(bare(), PMI), (Some(3), Some(4), None, true));
    assert_eq!(found(bare().addr("a:1"), SRUN), (Some(4), Some(5), addr(), false));
    assert_eq!(
        found(bare().addr("a:1").size(9), "JOB_COMPLETION_INDEX=8"),
        (Some(8), Some(9), addr(), false)
    );
    let kubeflow = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=fd00::1 MASTER_PORT=7 JOB_COMPLETION_INDEX=0";
    assert_eq!(found(bare(), kubeflow), (Some(1), Some(2), Some("[fd00::1]:7".into()), false));
    assert_eq!(found(bare(), "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"), (Some(0), Some(1), None, false));
}

#[test]
fn a_batch_script_or_an_interactive_shell_is_no_rank() {
    let shell = "SLURM_PROCID=0 SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=4";
    for entries in [
        "",
        "SLURM_PROCID=0 SLURM_NTASKS=4",
        shell,
        "SLURM_STEP_ID=-5 SLURM_PROCID=0",
        "RANK=captain PMI_RANK=",
    ] {
        assert_eq!(launcher(entries, &[], None), None, "{entries}");
    }
}

#[test]
fn the_innermost_of_any_two_launchers_wins() {
    let all = Launcher::NESTING.into_iter().zip([OURS, TORCHRUN, OPEN_MPI, PMI, SRUN]);
    for (inner, added) in all.clone() {
        for (_, outer) in all.clone().filter(|(outer, _)| *outer != inner) {
            let both = format!("JOB_COMPLETION_INDEX=0 {outer} {added}");
            // A wrapper script, the inner launcher, the outer one.
            assert_eq!(launcher(&both, &[&both, outer, ""], None), Some(inner), "{both}");
        }
    }
    assert_eq!(found(Config::isolated(), &format!("{SRUN} {PMI}")).0, Some(3));
    assert_eq!(found(Config::isolated(), &format!("{SRUN} {PMI} {TORCHRUN}")).0, Some(1));
}

const ONE_TASK: &str = "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1";
const ONE_OF_PMI: &str = "PMI_RANK=0 PMI_SIZE=1 PMI_FD=9";
const WRAPPER: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=7";

#[test]
fn variables_from_outside_a_slurm_step_do_not_count_in_it() {
    for stale in [ONE_TASK, SRUN, &format!("{ONE_TASK} {ONE_OF_PMI} PMIX_RANK=0"), OPEN_MPI] {
        assert_eq!(launcher(stale, &[stale], Some(Step::Script)), None, "{stale}");
        let both = format!("{stale} {PMI}");
        assert_eq!(launcher(&both, &[stale, stale], Some(Step::Script)), Some(Launcher::Pmi), "{stale}");
    }
    let inherited = format!("{ONE_TASK} {ONE_OF_PMI} SLURM_STEP_ID=-5");
    assert_eq!(launcher(&inherited, &[], None), None);
    for outer in [OURS, OPEN_MPI, ONE_OF_PMI] {
        assert_eq!(launcher(&format!("{outer} {SRUN}"), &[], Some(Step::Tasks)), Some(Launcher::Srun));
    }

    // A launcher may be among the processes that are hidden.
    let mut hidden = nesting(&format!("{SRUN} {OPEN_MPI}"), &[], Some(Step::Script));
    hidden.ancestry.reaches_step = false;
    assert_eq!(hidden.launcher().unwrap(), Some(Launcher::OpenMpi));
}

#[test]
fn a_wrapper_within_any_launcher_may_describe_a_job() {
    let one_of_ours = "RANKWISE_JOB=j RANKWISE_RANK=0 RANKWISE_SIZE=1";
    let one_of_torchrun = format!("{TORCHRUN} RANK=0 WORLD_SIZE=1");
    let one_of_open_mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1";
    for outer in [ONE_TASK, ONE_OF_PMI, one_of_ours, &one_of_torchrun, one_of_open_mpi, SRUN] {
        let mut config = Config::isolated();
        complete(&mut config, &nesting(&format!("{outer} {WRAPPER}"), &[outer, ""], None)).unwrap();
        assert_eq!((config.rank, config.size), (Some(1), Some(2)), "{outer}");
        assert_eq!(config.addr.unwrap(), "[localhost]:7");
    }
    // Each rank may have an `srun` of its own, but our launcher starts a job of its own wherever it is.
    for (inner, expected) in [(ONE_TASK, Launcher::TorchLike), (one_of_ours, Launcher::Ours)] {
        assert_eq!(launcher(&format!("{WRAPPER} {inner}"), &[WRAPPER], None), Some(expected));
        assert_eq!(launcher(&format!("{WRAPPER} {inner}"), &[], None), Some(expected));
    }
}

#[test]
fn a_wrapper_that_repeats_or_shrinks_the_job_changes_nothing() {
    for wrapper in ["RANK=3 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=7", "RANK=0 WORLD_SIZE=1", "WORLD_SIZE=32"]
    {
        assert_eq!(launcher(&format!("{PMI} {wrapper}"), &[PMI], None), Some(Launcher::Pmi), "{wrapper}");
    }
    let entries = format!("{SRUN} RANK=4 WORLD_SIZE=5 MASTER_ADDR=a MASTER_PORT=7");
    assert_eq!(
        found(Config::isolated().secret("s"), &entries),
        (Some(4), Some(5), Some("[a]:7".into()), false)
    );
}

#[test]
fn two_readings_that_nothing_decides_are_an_error_that_gives_both() {
    for (entries, said) in [
        (
            format!("{SRUN} RANK=0 WORLD_SIZE=9"),
            "srun (SLURM_STEP_NUM_TASKS=5) or a launcher for PyTorch (WORLD_SIZE=9)",
        ),
        (format!("{SRUN} {ONE_OF_PMI}"), "a PMI launcher (PMI_SIZE=1) or srun"),
        (format!("{ONE_TASK} WORLD_SIZE=2"), "lacks RANK"),
    ] {
        let error = completed(Config::isolated(), &entries).unwrap_err();
        assert!(error.to_string().contains(said), "{error}");
        assert_eq!(Role::of(&nesting(&entries, &[], None)), Role::Rank);
    }
}

#[test]
fn a_shell_under_srun_may_start_ranks_and_a_lone_task_is_told_that_it_does_not() {
    let role = |more: &str, step| Role::of(&nesting(&format!("{ONE_TASK} {more}"), &[], step));
    assert_eq!(role("SLURM_PTY_PORT=7", Some(Step::Tasks)), Role::NoRank);
    assert_eq!(role(&format!("SLURM_PTY_PORT=7 {ONE_OF_PMI}"), Some(Step::Tasks)), Role::NoRank);
    assert_eq!(role("ENVIRONMENT=BATCH", None), Role::NoRank);
    assert_eq!(role("ENVIRONMENT=BATCH", Some(Step::Tasks)), Role::OnlyRank("srun"));
    assert_eq!(role("SLURM_PTY_PORT=7 SLURM_STEP_NUM_TASKS=2", Some(Step::Tasks)), Role::Rank);
}

#[test]
fn settings_win_over_a_launcher() {
    let bare = Config::isolated;
    assert_eq!(found(bare().rank(0), PMI), (Some(0), None, None, false));
    assert_eq!(found(bare().size(1), PMI), (None, Some(1), None, false));
    assert_eq!(found(bare().size(8), PMI), (Some(3), Some(8), None, true));
    assert_eq!(found(bare().addr("a:1"), TORCHRUN), (Some(1), Some(2), Some("a:1".into()), false));
}

#[test]
fn what_is_missing_or_wrong_is_named() {
    for (entries, said) in [
        (SRUN, "lacks RANKWISE_ADDR and RANKWISE_SECRET; use `srun --mpi=pmi2`"),
        ("JOB_COMPLETION_INDEX=0", "lacks RANKWISE_SIZE, RANKWISE_ADDR and RANKWISE_SECRET"),
        (&OPEN_MPI.replace("LOCAL_SIZE=3", "LOCAL_SIZE=1"), "lacks RANKWISE_ADDR"),
        ("OMPI_COMM_WORLD_RANK=0", "lacks OMPI_COMM_WORLD_SIZE"),
        ("PMIX_RANK=1", "a PMIx launcher seems to have started it, but it lacks RANKWISE_SIZE"),
        ("PMI_RANK=0 PMI_SIZE=2", "lacks PMI_FD"),
        ("PMI_PORT=a:1", "lacks PMI_RANK, PMI_SIZE and PMI_FD"),
        ("RANK=0", "lacks WORLD_SIZE, MASTER_ADDR and MASTER_PORT"),
        ("WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1", "lacks RANK "),
        (&TORCHRUN.replace("29500", "http"), "MASTER_PORT is `http`"),
        ("PMI_RANK=\x1b PMI_SIZE=2 PMI_FD=9", "PMI_RANK is `\\u{1b}`"),
        ("PMI_RANK=2 PMI_SIZE=2 PMI_FD=9", "PMI_RANK is 2 and PMI_SIZE is 2"),
        ("PMI_RANK=0 PMI_SIZE=70000 PMI_FD=9", "1 to 65536 ranks"),
    ] {
        let error = completed(Config::isolated(), entries).unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(said), "{entries}: {error}");
    }
}

fn after(time: Duration) -> tokio::time::Instant {
    tokio::time::Instant::now() + time
}

const LONG: Duration = Duration::from_secs(60);

#[tokio::test]
async fn the_latest_contact_counts_and_holds_no_secret_of_the_users() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("contact");
    let bootstrap = || Bootstrap::new(Channel::File(path.clone()), true);
    let (bare, secret) = (Config::isolated(), Config::isolated().secret("sesame"));
    let late = bootstrap().look_up(&bare, after(Duration::ZERO)).await.unwrap_err();
    assert_eq!((late.kind(), late.ranks()), (ErrorKind::Timeout, &[0][..]));

    let mut other_rank = bootstrap();
    for (config, secret_len) in [(&bare, 32), (&secret, 6)] {
        let bound = bootstrap().publish(config, after(LONG)).await.unwrap().local_addr().unwrap();
        let (addresses, secret) = other_rank.look_up(config, after(LONG)).await.unwrap();
        assert!(bound.ip().is_loopback());
        assert_eq!(
            (addresses, secret.expose().len()),
            (vec![(bound.ip().to_string(), bound.port())], secret_len)
        );
    }
    other_rank.mark_used(&secret);
    let stale = other_rank.look_up(&secret, after(Duration::from_millis(20))).await.unwrap_err();
    assert_eq!(stale.kind(), ErrorKind::Timeout);
    bootstrap().publish(&secret, after(LONG)).await.unwrap();
    assert!(!std::fs::read_to_string(&path).unwrap().contains("sesame"));
    assert!(
        other_rank.look_up(&bare, after(LONG)).await.unwrap_err().to_string().contains("RANKWISE_SECRET")
    );
}

#[tokio::test]
async fn a_pmi_server_that_misbehaves_gives_an_error() {
    let good = "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=k\ncmd=barrier_out\n";
    for (replies, said) in [
        (String::new(), "it hung up; it serves each rank once"),
        ("x".repeat(4096), "no `cmd`"),
        (format!("{good}cmd=get_result rc=1\n"), "get_result with rc=1"),
        (format!("{good}cmd=get_result rc=0 value=a=b\ncmd=appnum appnum=-1\n"), "other than the address"),
    ] {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(replies.as_bytes()).unwrap();
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        let mut bootstrap = Bootstrap::new(Channel::Pmi(ours.as_raw_fd()), true);
        let error = bootstrap.look_up(&Config::isolated(), after(LONG)).await.unwrap_err();
        assert!(error.to_string().contains(said), "{error}");
    }

    let file = tempfile::tempfile().unwrap();
    let mut bootstrap = Bootstrap::new(Channel::Pmi(file.as_raw_fd()), true);
    assert!(
        bootstrap.look_up(&Config::isolated(), after(LONG)).await.unwrap_err().to_string().contains("PMI_FD")
    );
    assert_eq!(file.metadata().unwrap().len(), 0);
}
