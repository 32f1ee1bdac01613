//! `rankwise federated`.

use std::process::Command;

use rankwise::ErrorKind;
use rustix::process::Signal;

use crate::calls::every_call;
use crate::harness::{DEADLINE, Process, assert_says, federated, isolated, relay, site, sites};

#[tokio::test]
async fn it_serves_on_loopback_until_a_signal() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut server = federated(&["--ranks", "2"]);
        let address = server.address();
        assert!(address.starts_with("127.0.0.1:"), "{address}");
        sites(&address, 2, every_call).await;
        assert_eq!((server.stop(signal), server.errors()), (Some(0), String::new()));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_signal_during_a_call_tells_the_site_and_gives_status_1() {
    let mut server = federated(&["--ranks", "2"]);
    let mut twins = tokio::task::JoinSet::new();
    let address = server.address();
    for _ in 0..2 {
        let mut twin = site(&address, 0, 2).await;
        twins.spawn(async move { twin.allgatherv(&[1u8]).await.unwrap_err() });
    }
    // Once one of two sites with the same rank has been refused, the other is sure to be waiting.
    twins.join_next().await.unwrap().unwrap();
    assert_eq!(server.stop(Signal::TERM), Some(1));
    assert_eq!(twins.join_next().await.unwrap().unwrap().kind(), ErrorKind::Aborted);
    assert_says(server.errors(), "rankwise: the server was stopped during allgatherv #0");
}

#[tokio::test]
async fn a_site_that_dies_in_its_upload_while_the_server_is_not_running_is_named() {
    let server = federated(&["--ranks", "2"]);
    let address = server.address();
    let mut sound = site(&address, 0, 2).await;
    let mut doomed = site(relay(&address, 10_000, u64::MAX).await, 1, 2).await;
    tokio::try_join!(sound.allgather(&[0u8]), doomed.allgather(&[1u8])).unwrap();
    server.signal(Signal::STOP);
    doomed.allgatherv(&[1u8; 20_000]).await.unwrap_err();
    server.signal(Signal::CONT);
    assert_says(sound.allgatherv(&[0u8]).await.unwrap_err(), "rank 1 hung up while sending call #1");
}

#[tokio::test]
async fn a_server_that_runs_out_of_descriptors_tells_its_user_and_the_sites() {
    let script = "ulimit -n 32 && exec \"$0\" federated --ranks 1";
    let server = Process::start(Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_rankwise")]));
    let (address, mut connected) = (server.address(), Vec::new());
    let error = loop {
        assert!(connected.len() < 32);
        let mut client = site(&address, 0, 1).await;
        match client.allgather(&[1u8]).await {
            Ok(_) => connected.push(client),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::Io);
    // One that never calls does not keep the next from being told, and nor does a large request.
    let _silent = std::net::TcpStream::connect(&address).unwrap();
    let next = site(&address, 0, 1).await.allgather(&vec![1u8; 16 << 20]).await.unwrap_err();
    for text in [error.to_string(), next.to_string(), server.errors()] {
        assert_says(&text, "the server has run out of descriptors");
        assert_says(&text, "the limit is 32 file descriptors");
    }

    assert_eq!(connected.pop().unwrap().allgather(&[2u8]).await.unwrap(), [2]);
    connected.clear();
    let began = std::time::Instant::now();
    while site(&address, 0, 1).await.allgather(&[3u8]).await.is_err() {
        assert!(began.elapsed() < DEADLINE, "the server does not recover");
    }
}

#[test]
fn a_partial_set_of_tls_files_is_an_error() {
    let flags = ["--server-key", "--server-cert", "--client-cert"];
    for given in 1..7 {
        let is_given = |at: &usize| given >> at & 1 == 1;
        let mut arguments = vec!["--ranks", "2"];
        arguments.extend((0..3).filter(is_given).flat_map(|at| [flags[at], "file.pem"]));
        let mut server = federated(&arguments);
        assert_eq!(server.wait().code(), Some(2));
        let errors = server.errors();
        let missing = errors.split_once("not provided").unwrap().1.split_once("Usage").unwrap().0;
        (0..3).for_each(|at| assert_eq!(missing.contains(flags[at]), !is_given(&at), "{errors}"));
    }
}

#[tokio::test]
#[ignore = "second tier: needs a network namespace"]
async fn plaintext_beyond_loopback_must_be_asked_for() {
    if !isolated() {
        return;
    }
    let mut refused = federated(&["--ranks", "1", "--listen", "0.0.0.0:9091"]);
    assert_eq!(refused.wait().code(), Some(2));
    assert_says(refused.errors(), "--allow-plaintext");

    let allowed = federated(&["--ranks", "1", "--listen", "0.0.0.0:9091", "--allow-plaintext"]);
    assert_eq!(allowed.address(), "0.0.0.0:9091");
    sites("127.0.0.1:9091", 1, every_call).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn memory_does_not_grow_with_the_number_of_calls() {
    const MIB: usize = 1 << 20;
    let server = federated(&["--ranks", "2"]);
    // 600 MiB reach the server, each message above gRPC's usual limit of 4 MiB.
    sites(server.address(), 2, |mut client| async move {
        for call in 0..60 {
            let part = vec![call + client.rank() as u8; 5 * MIB];
            let whole = client.allgather(&part).await.unwrap();
            assert!(whole[client.rank() * 5 * MIB..][..5 * MIB] == part);
        }
    })
    .await;
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
    let peak_kib: usize =
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kib * 1024 < 250 * MIB, "the server's peak was {peak_kib} KiB");
}
