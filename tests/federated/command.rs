//! `rankwise federated`.

use rankwise::ErrorKind;
use rustix::process::Signal;

use crate::calls::every_call;
use crate::harness::{assert_says, federated, isolated, site, sites};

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
