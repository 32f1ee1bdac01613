//! Services whose calls, replies or descriptors reach their limits.

use std::{
    env,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use rankwise::{
    ErrorKind,
    service::{Client, Server},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::{Barrier, Semaphore},
    task::{JoinSet, spawn_blocking},
    time::sleep,
};

use crate::{
    common::Warnings,
    harness::{Running, Sandbox, await_file, eventually, this_test},
    service::{assert_fails, run, server, worker},
};

const MB: usize = 1_000_000;

/// Runs the calling test in another process, which finds `role` in [`role`].
fn start_copy<'a>(sandbox: &'a Sandbox, role: &str) -> Running<'a> {
    let [program, arguments @ ..] = this_test();
    let mut command = sandbox.command(program);
    sandbox.start(command.args(arguments).env("SERVICE_ROLE", role).env("RANKWISE_TIMEOUT", "3"))
}

fn role() -> Option<String> {
    env::var("SERVICE_ROLE").ok()
}

#[test]
fn a_killed_worker_is_noticed_however_many_of_its_calls_wait() {
    if let Some(role) = role() {
        let (address, numbers) = role.split_once(' ').unwrap();
        let numbers = Vec::from_iter(numbers.split(' ').map(|number| number.parse::<usize>().unwrap()));
        let [connections, calls, bytes] = numbers[..] else { panic!("{role}") };
        return run(async {
            let mut waiting = JoinSet::new();
            for _ in 0..connections {
                let client = Client::builder().worker("doomed").connect(address).await.unwrap();
                for _ in 0..calls {
                    let client = client.with_deadline(Duration::from_secs(1800));
                    waiting.spawn(async move {
                        client.call_tensor::<_, _, (), u8>("hang", &(), &vec![0u8; bytes]).await
                    });
                }
            }
            waiting.join_all().await;
        });
    }
    // In the second case the requests fill the sockets, so that the end of the stream never leaves the worker.
    for (connections, calls, bytes, admitted, stopping) in
        [(1, 1100, 0, 1024, false), (1, 40, MB / 2, 4, false), (2, 5, 0, 10, false), (1, 1100, 0, 1024, true)]
    {
        run(async {
            let entered = Arc::new(Semaphore::new(0));
            let counter = entered.clone();
            let hang = move |(), _: Vec<u8>| {
                counter.add_permits(1);
                async { Ok(((), std::future::pending::<[u8; 0]>().await)) }
            };
            let server = Server::new().handle_tensor("hang", hang).max_request(MB).fan_in(1);
            let (sandbox, server) = (Sandbox::new(), server.bind("127.0.0.1:0").await.unwrap());
            let doomed = start_copy(&sandbox, &format!("{} {connections} {calls} {bytes}", server.address()));
            entered.acquire_many(admitted).await.unwrap().forget();
            if stopping {
                server.stop();
            }
            sleep(Duration::from_millis(300)).await;
            assert_eq!(entered.available_permits(), 0);
            doomed.signal(libc::SIGKILL);
            match stopping {
                true => server.wait().await.unwrap(),
                false => assert_fails(server.wait().await, ErrorKind::RankLost, "worker `doomed`"),
            }
        });
    }
}

#[test]
fn a_live_worker_whose_calls_wait_for_room_gets_every_reply() {
    run(async {
        let gate = Arc::new(Semaphore::new(0));
        let shared = gate.clone();
        let echo = move |number: u32| {
            let gate = shared.clone();
            async move { Ok(gate.acquire().await.map(|_| number)?) }
        };
        let server = Server::new().handle("echo", echo).fan_in(1).bind("127.0.0.1:0").await.unwrap();
        let client = worker(&server, "patient").await;
        let calls = JoinSet::from_iter((0..1100u32).map(|number| {
            let client = client.clone();
            async move { assert_eq!(client.call::<_, u32>("echo", &number).await.unwrap(), number) }
        }));
        sleep(Duration::from_millis(500)).await;
        gate.add_permits(1);
        assert_eq!(calls.join_all().await.len(), 1100);
        client.stop().await.unwrap();
        server.wait().await.unwrap();
    });
}

#[test]
fn a_call_whose_request_cannot_be_written_ends_with_the_connection() {
    run(async {
        let server = server().bind("127.0.0.1:0").await.unwrap();
        let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let call = async {
            let client = Client::connect(&relay.local_addr().unwrap().to_string()).await.unwrap();
            client.call_tensor::<_, _, usize, u64>("double", &(), &vec![0u32; 16 << 20]).await
        };
        // It stops reading in the middle of the request, and ends the replies. The socket stays open.
        let carry = async {
            let mut near = relay.accept().await.unwrap().0;
            let mut far = TcpStream::connect(server.address()).await.unwrap();
            let ((requests, mut to_client), (mut replies, mut to_server)) = (near.split(), far.split());
            let mut requests = requests.take(MB as u64);
            tokio::select! {
                _ = copy(&mut requests, &mut to_server) => {}
                _ = copy(&mut replies, &mut to_client) => {}
            }
            to_client.shutdown().await.unwrap();
            near
        };
        assert_fails(tokio::join!(call, carry).0, ErrorKind::RankLost, "it hung up");
    });
}

#[test]
fn unsent_replies_stay_within_the_bound() {
    static ALIVE: AtomicUsize = AtomicUsize::new(0);
    static PEAK: AtomicUsize = AtomicUsize::new(0);

    /// A reply's tensor, which counts how many there are.
    struct Counted(Vec<u8>);

    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Counted {
        fn drop(&mut self) {
            ALIVE.fetch_sub(1, SeqCst);
        }
    }

    // Handlers answer at once, or all together when they have begun already.
    for (calls, together) in [(1024, 1), (256, 256)] {
        run(async {
            let barrier = Arc::new(Barrier::new(together));
            let fetch = move |number: usize, _: Vec<u8>| {
                let barrier = barrier.clone();
                async move {
                    barrier.wait().await;
                    PEAK.fetch_max(ALIVE.fetch_add(1, SeqCst) + 1, SeqCst);
                    Ok(((), Counted(vec![number as u8; MB + number])))
                }
            };
            let server = Server::new().handle_tensor("fetch", fetch).max_request(MB);
            let server = server.bind("127.0.0.1:0").await.unwrap();
            let client = worker(&server, "greedy").await;
            let replies = JoinSet::from_iter((0..calls).map(|number: usize| {
                let client = client.clone();
                async move {
                    let ((), reply): ((), Vec<u8>) =
                        client.call_tensor("fetch", &number, &[0u8; 0]).await.unwrap();
                    assert_eq!((reply.len(), reply[MB - 1]), (MB + number, number as u8));
                }
            }));
            assert_eq!(replies.join_all().await.len(), calls);
        });
        // One is under the limit of 1 MiB. Each of the two threads may be making another, or freeing one.
        assert!(PEAK.load(SeqCst) <= 3, "the server held {PEAK:?} replies");
    }
}

#[test]
fn a_server_that_runs_out_of_descriptors_says_so_and_recovers() {
    if let Some(limit) = role() {
        tracing::subscriber::set_global_default(Warnings(|text: &str| eprintln!("warning: {text}"))).unwrap();
        return run(async {
            let server = server().fan_in(2).bind("127.0.0.1:0").await.unwrap();
            // While a worker is connected, the server does not time out.
            let first = worker(&server, "first").await;
            let limit = Rlimit { current: limit.parse().ok(), ..getrlimit(Resource::Nofile) };
            setrlimit(Resource::Nofile, limit).unwrap();
            println!("address {}", server.address());
            spawn_blocking(|| await_file("done")).await.unwrap();
            first.stop().await.unwrap();
            assert_fails(server.wait().await, ErrorKind::Timeout, "the server had run out of descriptors");
        });
    }
    // A client takes two, so the last one leaves none or one.
    let sandboxes = [40, 41].map(|limit| (limit, Sandbox::new()));
    let servers = sandboxes.each_ref().map(|(limit, sandbox)| {
        let copy = start_copy(sandbox, &limit.to_string());
        let address = eventually("the server's address", || {
            Some(sandbox.read("out").split_once("address ")?.1.split_once('\n')?.0.to_owned())
        });
        run(async {
            let mut clients = Vec::new();
            let refusal = loop {
                assert!(clients.len() < 20);
                match Client::builder().retry_for(Duration::from_millis(300)).connect(&address).await {
                    Ok(client) => clients.push(client),
                    refusal => break refusal,
                }
            };
            assert_fails(refusal, ErrorKind::Io, &format!("the limit is {limit} file descriptors"));
            let add = async |client: &Client| client.call::<_, i64>("add", &(1i64, 2i64)).await.unwrap();
            for client in &clients {
                assert_eq!(add(client).await, 3);
            }
            let (late, ()) = tokio::join!(Client::connect(&address), async {
                sleep(Duration::from_millis(100)).await;
                clients.clear();
            });
            assert_eq!(add(&late.unwrap()).await, 3);
        });
        sandbox.write("done", "");
        copy
    });
    for server in servers {
        server
            .wait()
            .expect(0, &["warning: the server at 127.0.0.1:", "has run out of descriptors", "ulimit -n"]);
    }
}

#[test]
fn a_client_that_runs_out_of_descriptors_does_not_blame_the_server() {
    if role().is_none() {
        let sandbox = Sandbox::new();
        return assert!(
            start_copy(&sandbox, "client").wait().lines().iter().any(|line| line.contains("1 passed"))
        );
    }
    run(async {
        let server = server().bind("127.0.0.1:0").await.unwrap();
        setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) }).unwrap();
        let client = Client::builder().retry_for(Duration::ZERO).connect(&server.address().to_string()).await;
        assert_fails(client, ErrorKind::Io, "the limit is 3 file descriptors");
    });
}
