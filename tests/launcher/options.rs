//! The command line, and what ranks find around them.

use crate::harness::*;

#[test]
fn several_programs_share_one_job() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("sub")).unwrap();
    sandbox.write(
        "show",
        "echo $RANKWISE_RANK/$RANKWISE_SIZE $RANKWISE_PROGRAM $A $B $(ls -d sub 2>/dev/null) $*",
    );
    let mut command =
        sandbox.run("-np 1 -x A -x B=b=1 sh show -np 9 : x : -np 2 -wdir sub -x B=2 sh ../show --help");
    let lines = ["0/3 0 a b=1 sub -np 9 : x", "1/3 1 a 2 --help", "2/3 1 a 2 --help"];
    assert_eq!(sandbox.start(command.env("A", "a")).wait().lines(), lines);
}

#[test]
fn a_colon_that_mpirun_would_take_for_another_program_is_warned_of() {
    let sandbox = Sandbox::new();
    for (words, warnings) in [
        (": -host b -n 2 true", 1),
        (": x : --ppn 1 -np 2 true", 1),
        ("-t : -k 2 -n file", 0),
        (": x -n 2", 0),
    ] {
        let ended = sandbox.start(&mut sandbox.run(&format!("-n 1 printf %s. {words}"))).wait();
        assert_eq!(ended.out, words.replace(' ', ".") + ".");
        assert_eq!(ended.err.matches("starts no program").count(), warnings, "{ended:?}");
    }
}

#[test]
fn underscores_are_respelt_only_in_the_names_of_our_options() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.run("--nproc_per_node 2 --tag_output --output_dir=a_b echo --node_rank");
    assert_eq!(sandbox.start(&mut command).wait().lines(), ["[0] --node_rank", "[1] --node_rank"]);
    assert!(sandbox.path("a_b/rank-1.log").exists());
}

#[test]
fn the_examples_in_the_help_are_valid() {
    let sandbox = Sandbox::new();
    sandbox.write("hosts", "a\nb\n");
    let help = sandbox.start(&mut sandbox.run("--help")).wait().out;
    let examples = Vec::from_iter(help.lines().filter_map(|line| line.strip_prefix("  rankwise run ")));
    assert!(examples.len() > 3, "{help}");
    for example in examples {
        let options = example.split("  ").next().unwrap();
        assert!(sandbox.start(&mut sandbox.run(&format!("--dry-run {options}"))).wait().lines().len() > 1);
    }
}

#[test]
fn a_local_job_listens_on_loopback_with_a_secret_of_its_own() {
    let sandbox = Sandbox::new();
    let run = || sandbox.script("-n 1", "echo $RANKWISE_ADDR $RANKWISE_SECRET; cat /proc/net/tcp").wait().out;
    let (first, second) = (run(), run());
    let words = Vec::from_iter(first.split_whitespace());
    let port: u16 = words[0].strip_prefix("127.0.0.1:").unwrap().parse().unwrap();
    assert!(first.contains(&format!("0100007F:{port:04X} 00000000:0000 0A")), "{first}");
    assert!(words[1].len() >= 32 && !second.contains(words[1]));
}

#[test]
fn thread_pools_get_a_share_of_the_cores_unless_set() {
    let sandbox = Sandbox::new();
    let cores = std::thread::available_parallelism().unwrap().get();
    for ranks in [1, 2, 5] {
        let mut command = sandbox.run(&format!("-n {ranks} sh -c"));
        command
            .arg("echo $OMP_NUM_THREADS $RAYON_NUM_THREADS")
            .env_remove("OMP_NUM_THREADS")
            .env("RAYON_NUM_THREADS", "77");
        assert_eq!(
            sandbox.start(&mut command).wait().lines(),
            vec![format!("{} 77", 1.max(cores / ranks)); ranks]
        );
    }
}

#[test]
#[cfg(not(rankwise_portable))]
fn bound_ranks_get_different_cores() {
    let sandbox = Sandbox::new();
    let show = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    let all = status_field(std::process::id(), "Cpus_allowed_list").unwrap();
    for unit in ["core", "socket", "numa"] {
        assert_eq!(sandbox.script(&format!("-n 1 --bind-to {unit}"), show).wait().lines(), [&all]);
    }
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let siblings =
        |cpu| std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    let cores =
        std::collections::HashSet::<_>::from_iter((0..1024).filter(|&cpu| allowed.is_set(cpu)).map(siblings));
    let ended = sandbox.script("-n 2 --bind-to core", show).wait();
    assert_eq!(ended.lines()[0] != ended.lines()[1], cores.len() > 1, "{ended:?}");
}

#[test]
fn many_ranks_fit_under_a_low_soft_limit_and_keep_it() {
    let sandbox = Sandbox::new();
    let under = |limit: &str| {
        let script = format!("ulimit {limit}; exec \"$0\" run -n 256 --output-dir logs sh -c 'ulimit -n'");
        sandbox.start(sandbox.command("sh").args(["-c", &script, RANKWISE])).wait()
    };
    assert_eq!(under("-S -n 512").lines(), ["512"; 256]);
    under("-n 512").expect(2, &["the limit is 512", "needs"]);
}

#[test]
fn bad_options_are_refused_with_the_cause() {
    let sandbox = Sandbox::new();
    for (options, cause) in [
        ("true", "with -n"),
        ("-n 0 true", "not 0"),
        ("-n 99999999999 true", "from 1 to 65536"),
        ("-n 2", "PROGRAM"),
        ("-n 2 true : -x A=1 true", "its own number of ranks"),
        ("-n 2 true : -n 1", "PROGRAM"),
        ("-n 2 --tag-ouptut true", "--tag-output"),
        ("-n 2 --grace soon true", "number of seconds"),
        ("-n 2 --bind-to moon true", "core, socket or numa"),
        ("-n 2 -x NOT_SET_ANYWHERE true", "not set here"),
        ("-n 2 --port-range 9-5 true", "5000-5100"),
        ("-n 2 --interface nowhere0 true", "lo (127.0.0.1)"),
        ("-n 2 --output-dir /dev/null/logs true", "/dev/null/logs"),
        ("-n 2 --stdin 2 true", "ranks are 0 to 1"),
        ("-n 2 --stdin all true", "one rank's number, or none"),
        ("-n 2 --debug 2 true", "ranks are 0 to 1"),
        ("-n 2 --debug 1 --stdin 0 true", "leave --stdin out"),
        ("-n 2 --debugger lldb true", "needs --debug"),
        ("--ppn 2 --npernode 2 true", "not both"),
        ("--nproc_per_node gpu true", "auto, cpu and gpu are not supported"),
        ("--nnodes 1:4 true", "--min-ranks"),
        ("--nnodes 2 true", "--node-rank"),
        ("--nnodes 2 --node-rank 2 --addr 127.0.0.1:1 true", "no node 2"),
        ("--nnodes 2 --node-rank 0 --addr 127.0.0.1 true", "host:port"),
        ("--nnodes 2 --node-rank 1 --addr 127.0.0.1:1 true", "RANKWISE_SECRET"),
    ] {
        sandbox.start(&mut sandbox.run(options)).wait().expect(2, &[cause]);
    }
    sandbox
        .start(sandbox.run("-n 1 true").env("RANKWISE_TIMEOUT", "soon"))
        .wait()
        .expect(2, &["RANKWISE_TIMEOUT"]);
}

#[test]
#[cfg(not(feature = "federated"))]
fn a_build_without_the_federated_server_says_how_to_get_it() {
    let sandbox = Sandbox::new();
    let ended = sandbox.start(sandbox.command(RANKWISE).args(["federated", "--ranks", "2"])).wait();
    ended.expect(2, &["--features federated"]);
}

#[test]
fn completions_know_the_flags() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish"] {
        let ended = sandbox.start(sandbox.command(RANKWISE).args(["completions", shell])).wait();
        assert!(ended.status == 0 && ended.out.contains("tag-output"), "{ended:?}");
    }
}
