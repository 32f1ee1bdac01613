//! `rankwise status` and `rankwise profile`, on running jobs and services.

use std::{thread::sleep, time::Duration};

use rankwise::{
    Op,
    blocking::World,
    service::{Client, Server},
};
use serde_json::{Value, json};

use crate::harness::{
    Ended, RANKWISE, Sandbox, await_file, eventually, in_rank, is_stopped, signal, this_test,
};

pub fn rankwise(words: &str, secret: &str) -> Ended {
    let sandbox = Sandbox::new();
    sandbox.start(sandbox.command(RANKWISE).args(words.split(' ')).env("RANKWISE_SECRET", secret)).wait()
}

/// Waits until the status of `target` passes `check`.
#[track_caller]
pub fn status_when(target: impl std::fmt::Display, check: impl Fn(&Value) -> bool) -> Value {
    let status = || serde_json::from_str::<Value>(&rankwise(&format!("status --json {target}"), "").out).ok();
    eventually("a status", || status().map(|all| all[0].clone()).filter(&check))
}

fn calls(trace: &str, name: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_str(trace).unwrap();
    trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == name).cloned().collect()
}

/// The time, the exposed wait and the hidden wait in a summary's row for `call`.
fn summary_times(summary: &str, call: &str) -> Vec<f64> {
    let row = summary.lines().find(|line| line.contains(call)).expect(summary);
    row.split(" s ").take(3).map(|cell| cell.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

/// Checks that the line which a rank's status gives has this `code`.
#[track_caller]
fn assert_at(rank: &Value, code: &str) {
    let line =
        rank["at"].as_str().and_then(|at| at.strip_prefix(concat!(file!(), ":"))?.parse::<usize>().ok());
    let source = line.and_then(|line| include_str!("live.rs").lines().nth(line - 1));
    assert!(source.is_some_and(|source| source.contains(code)), "{rank}");
}

#[test]
fn status_shows_each_call_and_who_holds_the_others_up() {
    if in_rank() {
        let mut world = World::init().unwrap();
        world.allreduce(&mut [0f32; 250], Op::Sum).unwrap();
        match world.rank() {
            1 => world.recv(&mut [0u8; 3], 2, 0).unwrap(),
            2 => {
                await_file("go");
                world.send(&[0u8; 3], 1, 0).unwrap();
            }
            _ => {}
        }
        return world.allreduce(&mut [0i64; 7], Op::Max).unwrap();
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 3").args(this_test()));
    let launcher = job.child.id();
    let in_call = |status: &Value, rank: usize| {
        status["ranks"][rank]["state"] == "calling" && status["ranks"][rank]["seconds"].as_f64() > Some(0.5)
    };
    let status = status_when(launcher, |status| {
        in_call(status, 0)
            && in_call(status, 1)
            && (0..3).all(|rank| {
                status["ranks"][rank]["bytes"] == 1000 && status["ranks"][rank]["state"] != "silent"
            })
    });
    let field = |name| Value::from_iter((0..3).map(|rank| status["ranks"][rank][name].clone()));
    assert_eq!(field("call"), json!(["allreduce(i64 × 7, Max) #2", "recv(u8 × 3)", null]));
    assert_at(&status["ranks"][0], "world.allreduce(&mut [0i64; 7]");
    assert_at(&status["ranks"][1], "world.recv(");
    assert_eq!((field("bytes"), &status["holding_up"]), (json!([1000, 1000, 1000]), &json!([2])));

    // With no argument it finds every job, and an address names one.
    let address = status["address"].as_str().unwrap();
    assert!(rankwise("status", "").out.contains(&format!("{address} (pid {launcher})")));
    eventually("the table", || {
        rankwise(&format!("status {address}"), "")
            .out
            .ends_with("rank 2 is holding the others up\n")
            .then_some(())
    });
    // Spelled otherwise it is reached over TCP, where the secret is needed.
    rankwise(&format!("status {}", address.replace("127.0.0.1", "localhost")), "wrong")
        .expect(2, &["secret"]);

    let stopped = status["ranks"][0]["pid"].as_u64().unwrap() as u32;
    signal(stopped, libc::SIGSTOP);
    eventually("the stop", || is_stopped(stopped).then_some(()));
    status_when(launcher, |status| {
        status["ranks"][0]["state"] == "silent" && status["holding_up"] == json!([0, 2])
    });
    signal(stopped, libc::SIGCONT);
    sandbox.write("go", "");
    job.wait().expect(0, &[]);
    rankwise(&format!("status {launcher}"), "").expect(2, &["hosts no job"]);
}

#[test]
fn status_shows_waits_in_the_store_and_in_shrink() {
    if in_rank() {
        let mut world = World::init().unwrap();
        match world.rank() {
            0 => {
                world.get(2, "key").unwrap();
            }
            2 => {
                await_file("put");
                world.put("key", b"").unwrap();
            }
            _ => {}
        }
        let fenced = world.fence(Duration::MAX);
        if world.rank() == 2 {
            crate::elastic::die();
        }
        fenced.and_then(|()| world.barrier()).unwrap_err();
        if world.rank() == 1 {
            await_file("shrink");
        }
        return assert_eq!(world.shrink().unwrap(), [2]);
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 3 --min-ranks 2").args(this_test()));
    for (calls, holding_up, gate) in
        [(json!(["get", "fence", null]), 2, "put"), (json!(["shrink", null, null]), 1, "shrink")]
    {
        let status = status_when(job.child.id(), |status| {
            Value::from_iter((0..3).map(|rank| status["ranks"][rank]["call"].clone())) == calls
                && status["holding_up"] == json!([holding_up])
        });
        for rank in status["ranks"].as_array().unwrap() {
            if let Some(call) = rank["call"].as_str() {
                assert_at(rank, &format!("world.{call}("));
            }
        }
        sandbox.write(gate, "");
    }
    job.wait().expect(0, &[]);
}

#[test]
fn started_messages_are_shown_while_awaited_and_are_counted_and_traced() {
    if in_rank() {
        let mut world = World::init().unwrap();
        world.set_name("stages");
        match world.rank() {
            0 => drop(world.start_recv(vec![0u8; 3], 1, 0).wait().unwrap()),
            1 => {
                let long = world.start_send(vec![0u8; 1_000_000], 2, 0);
                assert!(long.wait_timeout(Duration::from_secs(600)));
                world.start_send([0u8; 3], 0, 0).wait().unwrap();
            }
            _ => {
                await_file("go");
                let unawaited = world.start_recv(vec![0u8; 1_000_000], 1, 0);
                eventually("the message", || unawaited.is_finished().then_some(()));
            }
        }
        return await_file("end");
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 3 --profile trace.json").args(this_test()));
    let field =
        |status: &Value, name| Value::from_iter((0..3).map(|rank| status["ranks"][rank][name].clone()));
    let status = status_when(job.child.id(), |status| {
        field(status, "state") == json!(["calling", "calling", "computing"])
            && (0..2).all(|rank| status["ranks"][rank]["seconds"].as_f64() > Some(1.0))
    });
    assert_eq!(field(&status, "call"), json!(["recv(u8 × 3)", "send(u8 × 1000000)", null]));
    assert_eq!(json!([status["ranks"][0]["world"], status["holding_up"]]), json!(["stages", [2]]));
    assert_at(&status["ranks"][0], "world.start_recv(vec![0u8; 3]");
    assert_at(&status["ranks"][1], "world.start_send(vec!");
    sandbox.write("go", "");
    status_when(job.child.id(), |status| {
        field(status, "bytes") == json!([3, 1_000_003, 1_000_000])
            && field(status, "call") == json!([null, null, null])
    });
    sandbox.write("end", "");
    let ended = job.wait();
    ended.expect(0, &[]);

    let trace = sandbox.read("trace.json");
    let sizes = |name| {
        Value::from_iter(calls(&trace, name).iter().map(|call| json!([call["pid"], call["args"]["bytes"]])))
    };
    assert_eq!(
        (sizes("send"), sizes("recv")),
        (json!([[1, 1_000_000], [1, 3]]), json!([[0, 3], [2, 1_000_000]]))
    );
    let unawaited = &calls(&trace, "recv")[1];
    assert_eq!(unawaited["args"]["hidden_us"], unawaited["dur"]);
    for call in ["send in stages", "recv in stages"] {
        assert!(summary_times(&ended.err, call)[1] >= 1.0, "{}", ended.err);
    }
}

#[test]
fn a_whole_run_is_traced_and_its_straggler_named() {
    if in_rank() {
        let mut world = World::init().unwrap();
        for _ in 0..10 {
            sleep(Duration::from_millis(if world.rank() == 1 { 150 } else { 0 }));
            world.allreduce(&mut [0f32; 250], Op::Sum).unwrap();
        }
        return world.barrier().unwrap();
    }
    let sandbox = Sandbox::new();
    let ended = sandbox.start(sandbox.run("-n 3 --profile trace.json").args(this_test())).wait();
    ended.expect(0, &["allreduce", "30.0 kB", "barrier"]);
    assert!(
        ended.err.lines().find(|line| line.contains("waited")).unwrap().contains("for rank 1,"),
        "{}",
        ended.err
    );

    let trace = sandbox.read("trace.json");
    assert_eq!((calls(&trace, "process_name").len(), calls(&trace, "allreduce").len()), (3, 30));
    // On a common clock, no rank leaves a collective before the last has entered it.
    for number in 1..=10 {
        let call = Vec::from_iter(
            calls(&trace, "allreduce").into_iter().filter(|call| call["args"]["number"] == number),
        );
        let time = |call: &Value, name| call[name].as_f64().unwrap();
        assert!(
            call.iter().all(|one| call
                .iter()
                .all(|other| time(one, "ts") <= time(other, "ts") + time(other, "dur")))
        );
    }
    sandbox.script("-n 1 --profile missing/trace.json", "echo ran").wait().expect(2, &["missing/trace.json"]);
}

#[test]
fn recording_is_switched_on_and_off_in_a_running_job() {
    if in_rank() {
        let mut world = World::init().unwrap();
        world.barrier().unwrap();
        await_file("recording");
        world.allgather(&[1u8]).unwrap();
        await_file("stopped");
        return world.barrier().unwrap();
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 2").args(this_test()));
    let (launcher, path) = (job.child.id(), sandbox.path("trace.json"));
    let stop = || rankwise(&format!("profile stop {launcher} -o {}", path.display()), "");
    let resting_after = |bytes: u64| {
        move |status: &Value| {
            (0..2).all(|rank| {
                status["ranks"][rank]["state"] == "computing"
                    && status["ranks"][rank]["bytes"] == bytes
                    && status["ranks"][rank]["seconds"].as_f64() > Some(0.5)
            })
        }
    };
    status_when(launcher, resting_after(0));
    stop().expect(2, &["not recording"]);
    assert!(!path.exists());

    rankwise(&format!("profile start {launcher}"), "").expect(0, &[]);
    rankwise(&format!("profile start {launcher}"), "").expect(2, &["already"]);
    status_when(launcher, resting_after(0));
    sandbox.write("recording", "");
    assert_eq!(status_when(launcher, resting_after(2))["recording"], true);
    assert!(stop().out.contains("allgather"));
    assert_eq!(calls(&sandbox.read("trace.json"), "allgather").len(), 2);
    sandbox.write("stopped", "");
    job.wait().expect(0, &[]);
}

#[test]
fn a_service_is_observed_by_address_with_its_secret() {
    let (sandbox, runtime) = (Sandbox::new(), tokio::runtime::Runtime::new().unwrap());
    let name = "a \"name\"\n\u{1b}[2J";
    let server = Server::new().secret("s3").handle(name, async |()| Ok(()));
    let server = runtime.block_on(server.bind("127.0.0.1:0")).unwrap();
    let address = format!("localhost:{}", server.address().port());
    let client = runtime.block_on(Client::builder().secret("s3").connect(&address)).unwrap();

    rankwise(&format!("profile start {address}"), "s3").expect(0, &[]);
    (0..3).for_each(|_| runtime.block_on(client.call::<_, ()>(name, &())).unwrap());
    status_when(server.address(), |status| {
        status["recording"] == true && status["ranks"][0]["state"] == "computing"
    });
    let summary =
        rankwise(&format!("profile stop {address} -o {}", sandbox.path("trace").display()), "s3").out;
    assert!(summary.contains("a \"name\"\\n\\u{1b}[2J"), "{summary}");
    assert_eq!(calls(&sandbox.read("trace"), name).len(), 3);
}

#[test]
fn status_always_names_a_steady_straggler_and_can_be_watched_by_a_rank_s_pid() {
    if in_rank() {
        let mut world = World::init().unwrap();
        while world.allreduce_one(u8::from(std::path::Path::new("stop").exists()), Op::Max).unwrap() == 0 {
            sleep(Duration::from_millis(if world.rank() == 2 { 240 } else { 200 }));
        }
        return;
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 4").args(this_test()));
    let status = status_when(job.child.id(), |status| status["ranks"][0]["bytes"].as_u64() > Some(20));
    let pid = status["ranks"][3]["pid"].to_string();
    for _ in 0..10 {
        let now = status_when(&pid, |_| true);
        assert_eq!((&now["pid"], &now["stragglers"][0]["rank"]), (&status["pid"], &json!(2)), "{now}");
    }
    assert!(rankwise(&format!("status {pid}"), "").out.contains("rank 2 is a straggler"));

    let watcher = Sandbox::new();
    let script = format!("exec \"$0\" status {pid} --watch --interval 0.05 --json >lines");
    let watch = watcher.start(watcher.command("sh").args(["-c", &script, RANKWISE]));
    let lines = || std::fs::read_to_string(watcher.path("lines")).unwrap_or_default();
    eventually("three lines", || (lines().lines().count() > 3).then_some(()));
    sandbox.write("stop", "");
    job.wait().expect(0, &[]);
    watch.wait().expect(0, &[]);
    assert!(
        lines().lines().all(|line| serde_json::from_str::<Value>(line).unwrap()[0]["pid"] == status["pid"])
    );
    rankwise("status --watch --interval 0", "").expect(2, &["number of seconds"]);
}

#[test]
fn waiting_behind_the_program_s_own_work_is_hidden_and_worlds_go_by_their_names() {
    if in_rank() {
        let mut world = World::init().unwrap();
        let mut named = world.duplicate().unwrap();
        named.set_name("grad\"s");
        if world.rank() == 1 {
            await_file("go");
        }
        let pending = named.start_allreduce(vec![0f32; 250], Op::Sum);
        await_file("wait");
        return drop(pending.wait().unwrap());
    }
    let sandbox = Sandbox::new();
    let job = sandbox.start(sandbox.run("-n 2 --profile trace.json").args(this_test()));
    let seconds = |status: &Value, name: &str| status["ranks"][0][name].as_f64().unwrap_or(0.0);
    let hidden = status_when(job.child.id(), |status| seconds(status, "hidden_seconds") > 1.0);
    let first = &hidden["ranks"][0];
    assert_eq!(
        json!([first["state"], first["call"], first["background"], first["world"]]),
        json!(["computing", null, "allreduce(f32 × 250, Sum) #1", "grad\"s"])
    );
    sandbox.write("wait", "");
    let exposed = status_when(job.child.id(), |status| {
        seconds(status, "exposed_seconds") > seconds(&hidden, "exposed_seconds") + 0.5
    });
    assert_eq!(json!([exposed["ranks"][0]["state"], exposed["holding_up"]]), json!(["calling", [1]]));
    sandbox.write("go", "");
    let ended = job.wait();
    ended.expect(0, &[]);

    let times = summary_times(&ended.err, "allreduce in grad\"s");
    assert!(times[1] >= 0.5 && times[2] >= 1.0 && times[1] + times[2] <= times[0] + 0.002, "{}", ended.err);
    let trace = sandbox.read("trace.json");
    for call in calls(&trace, "allreduce") {
        let lane = calls(&trace, "thread_name").into_iter().find(|lane| lane["tid"] == call["tid"]).unwrap();
        assert_eq!(json!([call["args"]["world"], lane["args"]["name"]]), json!(["grad\"s", "grad\"s"]));
    }
    assert!(calls(&trace, "thread_name").iter().all(|lane| lane["tid"].as_u64() > Some(1)));
}
