//! Against the XGBoost 3.2.0 wheel. Its server binds every interface, so these run in a namespace.

use std::{env, path::PathBuf, process::Command};

use rankwise::federated::Client;
use rustix::process::Signal;

use crate::calls::every_call;
use crate::harness::{Certificates, Process, assert_says, config, federated, isolated, relay};

fn peer(arguments: &[&str], tls: &[String]) -> Process {
    let peers =
        env::var_os("PEERS").map_or(env::home_dir().unwrap().join(".cache/rankwise-peers"), PathBuf::from);
    let mut python = Command::new(peers.join("xgboost/bin/python"));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/federated/peer.py")).env("OMP_NUM_THREADS", "1");
    Process::start(python.args(arguments).args(tls))
}

/// The loss of the one model that three sites train through `address`.
fn train(address: &str, tls: &[String]) -> f64 {
    let results = ["0", "1", "2"].map(|rank| peer(&["train", address, rank], tls)).map(|mut site| {
        site.succeed();
        (site.line_after("model "), site.line_after("loss "))
    });
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results[0].1.parse().unwrap()
}

#[test]
#[ignore = "full tier: needs XGBoost, openssl and a network namespace"]
fn xgboost_trains_the_same_model_through_either_server() {
    if !isolated() {
        return;
    }
    let theirs = peer(&["serve", "9091"], &[]);
    let expected = train(&theirs.address(), &[]);
    assert!(expected < 0.4, "chance is 0.69, and the loss is {expected}");

    let files = Certificates::self_signed(&["server", "site"]);
    let [key, certificate, trusted] = files.files("server", "site");
    let mut plain = federated(&["--ranks", "3"]);
    let mut secure = federated(&[
        "--ranks",
        "3",
        "--server-key",
        &key,
        "--server-cert",
        &certificate,
        "--client-cert",
        &trusted,
    ]);
    let address = plain.address();
    let by_name = secure.address().replace("127.0.0.1", "localhost");
    let losses =
        [train(&address, &[]), train(&address, &[]), train(&by_name, &files.files("site", "server"))];
    eprintln!("the loss through XGBoost's server is {expected}, and through ours {losses:?}");
    assert_eq!(losses, [losses[0]; 3]);
    assert!((losses[0] - expected).abs() < 5e-7);
    assert_eq!([plain.stop(Signal::TERM), secure.stop(Signal::TERM)], [Some(0); 2]);
}

#[test]
#[ignore = "full tier: needs XGBoost"]
fn an_xgboost_site_is_told_who_is_missing() {
    let server = federated(&["--ranks", "3", "--timeout", "0.1"]);
    let mut site = peer(&["train", &server.address(), "1"], &[]);
    assert!(!site.wait().success());
    assert_says(site.errors(), "ranks 0 and 2 did not arrive");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "full tier: needs XGBoost"]
async fn xgboost_sites_are_told_who_died_during_its_upload() {
    let server = federated(&["--ranks", "3"]);
    let address = server.address();
    let _doomed = peer(&["reduce", &relay(&address, 1 << 20, u64::MAX).await, "2"], &[]);
    for mut site in ["0", "1"].map(|rank| peer(&["reduce", &address, rank], &[])) {
        assert!(!site.wait().success());
        assert_says(site.errors(), "rank 2 hung up while sending call #1");
    }
}

#[tokio::test]
#[ignore = "full tier: needs XGBoost, openssl and a network namespace"]
async fn our_client_works_with_their_server() {
    if !isolated() {
        return;
    }
    let files = Certificates::self_signed(&["server", "site"]);
    let plain = peer(&["serve", "9091"], &[]);
    let secure = peer(&["serve", "9092"], &files.files("server", "site"));
    for (address, tls) in [(plain.address(), None), (secure.address(), Some(files.tls("site", "server")))] {
        let run = async |rank| {
            let plain = config(&address, rank, 3);
            every_call(
                Client::connect(tls.clone().map_or(plain.clone(), |tls| plain.tls(tls))).await.unwrap(),
            )
            .await;
        };
        tokio::join!(run(0), run(1), run(2));
    }
}
