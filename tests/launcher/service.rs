//! Named handlers, over real sockets.

use std::{sync::Arc, time::Duration};

use rankwise::{
    ErrorKind,
    service::{Client, Running, Server},
};
use tokio::{
    sync::{Barrier, Semaphore},
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::harness::{Sandbox, in_rank, this_test};

pub fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    runtime.block_on(async { timeout(Duration::from_secs(90), test).await }).unwrap();
}

pub fn server() -> Server {
    Server::new().handle("add", async |(a, b): (i64, i64)| Ok(a + b)).handle_tensor(
        "double",
        async |(), tensor: Vec<u32>| {
            Ok((tensor.len(), Vec::from_iter(tensor.into_iter().map(|value| 2 * u64::from(value)))))
        },
    )
}

pub async fn worker(server: &Running, name: &str) -> Client {
    Client::builder().worker(name).connect(&server.address().to_string()).await.unwrap()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: rankwise::Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn many_calls_run_at_once_on_one_connection() {
    run(async {
        let all_here = Arc::new(Barrier::new(200));
        let meet = move |number: u32| {
            let all_here = all_here.clone();
            async move { Ok((all_here.wait().await, number).1) }
        };
        let server = server().handle("meet", meet).bind("localhost:0").await.unwrap();
        let client = worker(&server, "one").await;
        let calls = JoinSet::from_iter((0..200u32).map(|number| {
            let client = client.clone();
            async move {
                assert_eq!(client.call::<_, u32>("meet", &number).await.unwrap(), number);
                let tensor = Vec::from_iter(number..number + number * number % 9973);
                let (len, doubled): (usize, Vec<u64>) =
                    client.call_tensor("double", &(), &tensor).await.unwrap();
                assert!(
                    len == tensor.len()
                        && doubled.into_iter().eq(tensor.into_iter().map(|value| 2 * u64::from(value)))
                );
            }
        }));
        assert_eq!(calls.join_all().await.len(), 200);
    });
}

#[test]
fn each_failure_is_its_callers_alone() {
    run(async {
        let server = server()
            .handle("fail", async |()| Err::<(), _>("no such\nlayer".into()))
            .handle("panic", async |index: usize| Ok([1][index]))
            .handle("hang", async |()| Ok(std::future::pending::<u8>().await))
            .max_request(40 << 20);
        let server = server.bind("[::1]:0").await.unwrap();
        let client = worker(&server, "one").await;
        assert_fails(
            client.call::<_, ()>("sub", &()).await,
            ErrorKind::InvalidArgument,
            "the server has add, double",
        );
        assert_fails(client.call::<_, ()>("fail", &()).await, ErrorKind::Handler, "no such\\nlayer");
        assert_fails(
            client.call::<_, i32>("panic", &5usize).await,
            ErrorKind::Handler,
            "panicked: index out of bounds",
        );
        assert_fails(client.call::<_, i64>("add", "text").await, ErrorKind::Mismatch, "(i64, i64)");
        let hasty = client.with_deadline(Duration::from_millis(2));
        assert_fails(hasty.call::<_, u8>("hang", &()).await, ErrorKind::Timeout, "`hang`");

        let double = async |client: &Client, len| {
            client.call_tensor::<_, _, usize, u64>("double", &(), &vec![1u32; len]).await.map(drop)
        };
        assert_fails(
            double(&client, 11 << 20).await,
            ErrorKind::InvalidArgument,
            "over the server's limit of 41943040",
        );
        // This deadline passes in the middle of the frame.
        assert_fails(double(&hasty, 9 << 20).await, ErrorKind::Timeout, "`double`");
        assert_fails(
            client.call_tensor::<_, _, usize, u64>("double", &(), &[1f32]).await,
            ErrorKind::Mismatch,
            "tensor of u32",
        );
        assert_fails(
            client.call_tensor::<_, _, usize, u8>("double", &(), &[1u32]).await,
            ErrorKind::Mismatch,
            "tensor of u64",
        );

        assert_eq!(client.call::<_, i64>("add", &(2i64, 3i64)).await.unwrap(), 5);
        server.stop();
        server.wait().await.unwrap();
        assert_fails(
            client.call::<_, i64>("add", &(2i64, 3i64)).await,
            ErrorKind::RankLost,
            "stopped or is lost",
        );
    });
}

#[test]
fn it_stops_for_distinct_workers_after_the_calls_in_flight() {
    run(async {
        let (entered, released) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
        let gates = (entered.clone(), released.clone());
        let slow = move |()| {
            let (entered, released) = gates.clone();
            entered.add_permits(1);
            async move { Ok(released.acquire().await.map(|_| 7u8)?) }
        };
        let server = server().handle("slow", slow).fan_in(2).bind("127.0.0.1:0").await.unwrap();
        worker(&server, "a").await.stop().await.unwrap();
        worker(&server, "a").await.stop().await.unwrap();
        let unnamed = Client::connect(&server.address().to_string()).await.unwrap();
        assert_fails(unnamed.clone().stop().await, ErrorKind::InvalidArgument, "only a worker");

        let in_flight = tokio::spawn(async move { unnamed.call::<_, u8>("slow", &()).await });
        drop(entered.acquire().await);
        worker(&server, "b").await.stop().await.unwrap();
        let stopped = tokio::spawn(server.wait());
        sleep(Duration::from_millis(100)).await;
        assert!(!stopped.is_finished());
        released.add_permits(1);
        assert_eq!(in_flight.await.unwrap().unwrap(), 7);
        stopped.await.unwrap().unwrap();
    });
}

#[test]
fn a_worker_that_dies_is_named_and_not_waited_for() {
    if in_rank() {
        return run(async {
            let client = Client::builder()
                .worker("doomed")
                .secret("")
                .connect(&std::env::var("SERVER").unwrap())
                .await
                .unwrap();
            // The server takes calls in order, so the one that never ends is in flight by the time the other is answered.
            tokio::select! {
                biased;
                _ = client.call::<_, ()>("hang", &()) => {}
                _ = client.call::<_, i64>("add", &(1i64, 1i64)) => crate::elastic::die(),
            }
        });
    }
    run(async {
        let (sandbox, server) = (
            Sandbox::new(),
            server()
                .handle("hang", async |()| Ok(std::future::pending::<u8>().await))
                .fan_in(2)
                .bind("127.0.0.1:0")
                .await
                .unwrap(),
        );
        let _job =
            sandbox.start(sandbox.run("-n 1").args(this_test()).env("SERVER", server.address().to_string()));
        worker(&server, "sound").await.stop().await.unwrap();
        assert_fails(server.wait().await, ErrorKind::RankLost, "worker `doomed` (127.0.0.1) hung up");
    });
}

#[test]
fn a_busy_port_and_a_late_server_are_retried() {
    run(async {
        // No other test has this address.
        let ip = std::net::Ipv4Addr::from_bits(127 << 24 | 1 << 23 | std::process::id());
        let address = format!("{ip}:9999");
        let soon = Duration::from_millis(200);
        assert_fails(
            Client::builder().retry_for(soon).connect(&address).await,
            ErrorKind::Timeout,
            "within 0.2 s",
        );

        let squatter = std::net::TcpListener::bind(&address).unwrap();
        assert_fails(
            server().retry_for(soon).bind(&address).await,
            ErrorKind::Config,
            "port 9999 is already in use",
        );
        let leave = async {
            sleep(soon).await;
            drop(squatter);
        };
        let (server, client, ()) =
            tokio::join!(server().retry_for(300 * soon).bind(&address), Client::connect(&address), leave);
        assert_eq!(client.unwrap().call::<_, i64>("add", &(1i64, 1i64)).await.unwrap(), 2);
        drop(server.unwrap());
    });
}

#[test]
fn a_server_needs_its_secret() {
    run(async {
        assert_fails(server().secret("").bind("0.0.0.0:0").await, ErrorKind::Config, "needs a secret");
        assert_fails(
            server().handle("add", async |()| Ok(())).bind("localhost:0").await,
            ErrorKind::Config,
            "`add` is used twice",
        );
        let server = server().secret("right").bind("localhost:0").await.unwrap();
        assert_fails(
            Client::builder().secret("wrong").connect(&server.address().to_string()).await,
            ErrorKind::Config,
            "secrets differ",
        );
    });
}
