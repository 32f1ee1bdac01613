//! Encrypted connections, watched and damaged by a relay between the test's own processes.

use std::{
    env, fs,
    net::SocketAddr,
    os::fd::{AsRawFd, BorrowedFd},
    process::{Command, Stdio},
    time::Duration,
};

use rankwise::{
    Config,
    ErrorKind::{self, RankLost},
    Result,
    blocking::World,
    launch::{self, Program},
    service::{Client, Server},
};
use rustix::net::getpeername;

use crate::{
    common::{exit_status, reserve_port},
    connections::sockets,
    harness::{DEADLINE, Harm, Me, Relay, Setup, Way, each, part},
};

const SECRET: &str = "3f9a1c7e5b2d8046aa17";
const TCP: Setup = Setup { tcp: true, ..Setup::BY_HAND };
const MARK: &[u8] = b"hf_confidential_";
/// What a frame's header and its record add to a short payload.
const OVERHEAD: usize = 64 + 34;

fn marked(len: usize) -> Vec<u8> {
    MARK.repeat(len / MARK.len())
}

fn cause(harm: Harm) -> &'static str {
    if harm == Harm::Shorten { "record was cut short" } else { "record was changed, repeated or reordered" }
}

fn join(me: &Me) -> Result<World> {
    Ok(me.init()?.into_async().into())
}

fn both_ways() -> impl Iterator<Item = (Way, Harm)> {
    [Way::There, Way::Back].into_iter().flat_map(|way| Harm::ALL.map(|harm| (way, harm)))
}

/// The sockets of this rank's links. It must not be rank 0, which has the coordinator's too.
fn links() -> Vec<BorrowedFd<'static>> {
    let coordinator: SocketAddr = env::var("RANKWISE_ADDR").unwrap().parse().unwrap();
    let peer = |socket| SocketAddr::try_from(getpeername(socket).ok()??).ok();
    Vec::from_iter(
        sockets().into_iter().filter(|&socket| peer(socket).is_some_and(|peer| peer != coordinator)),
    )
}

/// Puts a relay into the one link that is not among the `older`.
fn relay_in_link(older: &[BorrowedFd<'_>], piece: usize) -> Relay {
    let mut links = links();
    links.retain(|link| older.iter().all(|old| old.as_raw_fd() != link.as_raw_fd()));
    assert_eq!(links.len(), 1);
    Relay::insert(links[0], piece)
}

#[test]
fn data_is_on_the_wire_only_without_encryption() {
    let part = part(|me| {
        let (mut world, mut data) = (join(me)?, marked(200_000));
        let mut pass = |world: &mut World, len: usize| match (&*me.variant, me.rank) {
            ("broadcast", _) => world.broadcast(&mut data[..len], 1),
            (_, 1) => world.send(&data[..len], 0, 0),
            _ => world.recv(&mut data[..len], 1, 0),
        };
        world.barrier()?;
        let older = if me.variant == "send" { links() } else { Vec::new() };
        pass(&mut world, 16)?;
        let relay = (me.rank == 1).then(|| relay_in_link(&older, 4096));
        pass(&mut world, 200_000)?;
        assert!(data == marked(200_000));
        if let Some(relay) = relay {
            me.say("shown", relay.shows(Way::There, 200_000, MARK));
        }
        me.say("passed", "");
        me.wait_for("end");
        Ok(())
    });
    each([("broadcast", 0), ("broadcast", 1), ("send", 0), ("send", 1)], |(call, encrypt)| {
        let mut job = part.job(TCP, 2).variant(call).env("RANKWISE_ENCRYPT", encrypt).start();
        assert_eq!(job.heard(1, "shown").text, (encrypt == 0).to_string());
        job.all_heard("passed");
        job.open("end");
        job.succeeds();
    });
}

#[test]
fn damage_to_a_collective_names_the_link_and_gives_no_wrong_sum() {
    let part = part(|me| {
        let mut world = me.init()?;
        world.barrier()?;
        if me.rank == 1 {
            let (way, harm) = both_ways().nth(me.variant.parse().unwrap()).unwrap();
            relay_in_link(&[], 4096).harm(way, harm);
            me.say("ready", "");
        }
        me.wait_for("sum");
        // Each checks its result.
        (0..3).try_for_each(|_| world.sum(20_000))
    });
    each(both_ways().enumerate(), |(number, (_, harm))| {
        let setup = Setup { blocking: number % 2 == 0, ..TCP };
        let mut job = part.job(setup, 2).variant(number).env("RANKWISE_ENCRYPT", 1).start();
        job.heard(1, "ready");
        job.open("sum");
        job.fails(&[], RankLost, &[0, 1], &["the link between rank 0 (", "rank 1 (", cause(harm)]);
    });
}

#[test]
fn damage_to_a_message_names_the_link_and_delivers_nothing_wrong() {
    let part = part(|me| {
        let (mut world, (call, harm)) = (join(me)?, me.variant.split_once(' ').unwrap());
        world.barrier()?;
        let older = links();
        for number in 0..4u8 {
            let mut got = [0; 100];
            match (me.rank, call) {
                (1, _) => world.send(&[number; 100], 0, 0)?,
                (_, "recv") => world.recv(&mut got, 1, 0)?,
                _ => assert_eq!(world.recv_any(&mut got, 0)?, 1),
            }
            assert!(me.rank == 1 || got == [number; 100]);
            if (me.rank, number) == (1, 0) {
                // Each piece is one whole record.
                relay_in_link(&older, OVERHEAD + 100)
                    .harm(Way::There, Harm::ALL[harm.parse::<usize>().unwrap()]);
            }
        }
        world.recv(&mut [0u8], 1 - me.rank, 1)
    });
    let cases = Harm::ALL.into_iter().enumerate().flat_map(|harm| [("recv", harm), ("any", harm)]);
    each(cases, |(call, (number, harm))| {
        let mut job = part.job(TCP, 2).variant(format!("{call} {number}")).env("RANKWISE_ENCRYPT", 1).start();
        job.fails(&[], RankLost, &[0, 1], &["the link between rank 0 (", "rank 1 (", cause(harm)]);
    });
}

#[test]
fn damage_on_the_way_to_or_from_the_coordinator_is_named_at_both_ends() {
    let part = part(|me| {
        let mut world = join(me)?;
        world.barrier()?;
        me.say("ready", "");
        // It keeps rank 0 waiting, with no deadlock.
        if me.rank == 1 {
            me.wait_for("told");
        }
        world.barrier()
    });
    each(both_ways(), |(way, harm)| {
        let plan = part.job(TCP, 2).env("RANKWISE_SECRET", SECRET).env("RANKWISE_DEAD_AFTER", 10);
        let (relay, mut job) = (Relay::to(plan.addr), plan.empty());
        job.add(0, &[]);
        job.add(1, &[("RANKWISE_ADDR", &relay.addr)]);
        job.all_heard("ready");
        relay.harm(way, harm);
        job.failure(0);
        job.open("told");
        job.fails(&[], RankLost, &[1], &["rank 1", "connection to the coordinator", cause(harm)]);
    });
}

#[test]
fn the_store_is_encrypted_whatever_the_setting() {
    let part = part(|me| {
        let world = join(me)?;
        world.put("token", &marked(50_000))?;
        assert!(world.get(1 - me.rank, "token")? == marked(50_000));
        world.close()
    });
    let plan = part.job(TCP, 2).env("RANKWISE_SECRET", SECRET);
    let (relay, mut job) = (Relay::to(plan.addr), plan.empty());
    job.add(0, &[]);
    job.add(1, &[("RANKWISE_ADDR", &relay.addr)]);
    job.succeeds();
    assert!(!relay.shows(Way::There, 50_000, MARK) && !relay.shows(Way::Back, 50_000, MARK));
}

/// Runs two launchers with a relay between them, and a rank under each that prints its `TOKEN` and then runs `script`.
/// Returns the status of each and all that it printed.
fn run_nodes(secret: &str, script: &str, meanwhile: impl FnOnce(&Relay)) -> [(i32, String); 2] {
    let ((_reserved, addr), dir) = (reserve_port([127, 0, 0, 1]), tempfile::tempdir().unwrap());
    let (relay, log) = (Relay::to(addr), |node: usize| dir.path().join(node.to_string()));
    let mut nodes = [(0, addr.to_string()), (1, relay.addr.clone())].map(|(node, addr)| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rankwise"));
        command.args([
            "run",
            "--nnodes",
            "2",
            "--node-rank",
            &node.to_string(),
            "--addr",
            &addr,
            "-x",
            "TOKEN",
        ]);
        command.args(["sh", "-c", &format!("echo $TOKEN; {script}")]).env("RANKWISE_SECRET", secret);
        command.env("TOKEN", String::from_utf8(marked(8000)).unwrap()).env("RANKWISE_DEAD_AFTER", "10");
        let output = fs::File::create(log(node)).unwrap();
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap()
    });
    meanwhile(&relay);
    [0, 1].map(|node| (exit_status(&mut nodes[node]), fs::read_to_string(log(node)).unwrap()))
}

#[test]
fn variables_and_output_do_not_show_between_launchers() {
    let [(status, printed), _] = run_nodes(SECRET, "true", |relay| {
        assert!(!relay.shows(Way::Back, 8000, MARK) && !relay.shows(Way::There, 8000, MARK));
    });
    assert_eq!((status, printed.into_bytes()), (0, [marked(8000), b"\n".into()].concat().repeat(2)));
}

#[test]
fn damage_between_launchers_ends_the_job_and_is_named_by_both() {
    let cut = [Way::There, Way::Back].map(|way| (way, Harm::Shorten));
    each(
        [(Way::There, Harm::Replay), (Way::Back, Harm::ChangeLast)].into_iter().chain(cut),
        |(way, harm)| {
            let ended = run_nodes(SECRET, "sleep 100", |relay| {
                relay.shows(Way::There, 8000, MARK);
                relay.harm(way, harm);
            });
            for (status, printed) in ended {
                assert!(status != 0 && printed.contains(cause(harm)), "{status}: {printed}");
            }
        },
    );
}

#[test]
fn a_short_secret_gets_a_warning() {
    let part = part(|me| me.init()?.close());
    each([("fifteen letters", 1), (SECRET, 0)], |(secret, expected)| {
        let mut job = part.job(TCP, 2).env("RANKWISE_SECRET", secret).start();
        job.succeeds();
        let launchers = run_nodes(secret, "true", |_| {}).map(|(_, printed)| printed);
        for said in launchers.into_iter().chain([job.warnings(0).concat()]) {
            assert_eq!(said.matches("RANKWISE_SECRET is short enough to guess").count(), expected, "{said}");
            assert!(!said.contains(secret));
        }
    });
}

#[test]
fn ranks_that_disagree_on_encryption_do_not_start() {
    let part = part(|me| match &*me.variant {
        "setter" => World::init_with(Config::new().encrypt(me.rank == 1)).map(drop),
        _ => me.init().map(drop),
    });
    each([("setter", ["1", "0"]), ("variable", ["on", ""])], |(variant, values)| {
        let mut job = part.job(Setup::BY_HAND, 2).variant(variant).empty();
        (0..2).for_each(|rank| job.add(rank, &[("RANKWISE_ENCRYPT", values[rank])]));
        let on = format!("on for rank {}", usize::from(variant == "setter"));
        job.fails(&[], ErrorKind::Config, &[], &["ranks disagree on encryption", &on, "RANKWISE_ENCRYPT"]);
    });
    let mut job = part.job(Setup::BY_HAND, 2).env("RANKWISE_ENCRYPT", "aes").start();
    job.fails(&[], ErrorKind::Config, &[], &["RANKWISE_ENCRYPT is `aes`", "1 or 0"]);
}

#[test]
fn the_flag_reaches_the_ranks_and_the_setter_reaches_a_spawned_job() {
    let words = ["sh", "-c", "echo $RANKWISE_ENCRYPT"];
    let mut launcher = Command::new(env!("CARGO_BIN_EXE_rankwise"));
    launcher
        .args(["run", "-n", "2", "--timeout", "100", "--encrypt"])
        .args(words)
        .env("RANKWISE_ENCRYPT", "0");
    assert_eq!(launcher.output().unwrap().stdout, b"1\n1\n");

    let world = World::init_with(Config::new().encrypt(true)).unwrap();
    let child =
        world.spawn(&launch::Job::new().program(Program::new("sh").args(&words[1..]).ranks(1))).unwrap();
    child.wait(DEADLINE).unwrap();
    assert_eq!(child.take_stdout(0), b"1\n");
}

/// Runs `test` with a relay to a server that echoes tensors.
fn with_service(encrypt: bool, test: impl AsyncFnOnce(&Relay)) {
    let server =
        Server::new().secret(SECRET).handle_tensor("echo", async |(), bytes: Vec<u8>| Ok(((), bytes)));
    let served = async {
        let server = server.encrypt(encrypt).bind("127.0.0.1:0").await.unwrap();
        tokio::time::timeout(DEADLINE, test(&Relay::to(server.address()))).await.unwrap();
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(served);
}

async fn connect(relay: &Relay, encrypt: bool) -> Result<Client> {
    Client::builder().secret(SECRET).encrypt(encrypt).connect(&relay.addr).await
}

async fn echo(client: &Client, len: usize) -> Result<()> {
    let ((), echoed): ((), Vec<u8>) = client.call_tensor("echo", &(), &marked(len)).await?;
    assert!(echoed == marked(len));
    Ok(())
}

#[test]
fn a_service_encrypts_if_both_ends_ask_and_refuses_if_one_does() {
    each([false, true], |encrypt| {
        with_service(encrypt, async |relay| {
            let error = connect(relay, !encrypt).await.unwrap_err();
            let expected =
                if encrypt { "encryption is off here and on there" } else { "is on here and off there" };
            assert!(error.kind() == ErrorKind::Config && error.to_string().contains(expected), "{error}");
            let client = connect(relay, encrypt).await.unwrap();
            echo(&client, 300_000).await.unwrap();
            assert_eq!([Way::There, Way::Back].map(|way| relay.shows(way, 300_000, MARK)), [!encrypt; 2]);
            // A call that is dropped in the middle of its request harms no other.
            let dropped = echo(&client.with_deadline(Duration::ZERO), 16 << 20).await.unwrap_err();
            assert_eq!(dropped.kind(), ErrorKind::Timeout);
            echo(&client, 16).await.unwrap();
        });
    });
}

#[test]
fn damage_to_a_call_or_its_reply_fails_it_and_names_the_server() {
    each(both_ways(), |(way, harm)| {
        with_service(true, async |relay| {
            let client = connect(relay, true).await.unwrap();
            relay.harm(way, harm);
            let error = echo(&client, 6000).await.and(echo(&client, 16).await).unwrap_err();
            let text = error.to_string();
            assert!(
                error.kind() == RankLost && text.contains(&relay.addr) && text.contains(cause(harm)),
                "{error}"
            );
        });
    });
}
