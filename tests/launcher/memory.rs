//! Values and requests that do not fit in memory are errors, not aborts.

use rankwise::{
    ErrorKind,
    blocking::World,
    service::{Client, Server},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::*;

const LARGE: usize = 256 << 20;

/// As `ulimit -v` does.
fn limit_address_space(bytes: u64) {
    setrlimit(Resource::As, Rlimit { current: Some(bytes), ..getrlimit(Resource::As) }).unwrap();
}

/// Leaves this process too little memory for another `LARGE` buffer.
fn leave_no_room() {
    let size = status_field(std::process::id(), "VmSize").unwrap();
    let kilobytes: u64 = size.trim_end_matches(" kB").parse().unwrap();
    limit_address_space((kilobytes << 10) + LARGE as u64 / 2);
}

/// Runs the calling test again as `ranks` ranks, so that its limits affect no other test.
fn rerun(ranks: usize) {
    let sandbox = Sandbox::new();
    let mut command = sandbox.run(&format!("-n {ranks}"));
    let ended = sandbox.start(command.args(this_test()).arg("--include-ignored")).wait();
    assert_eq!(ended.lines().iter().filter(|line| line.contains("1 passed")).count(), ranks, "{ended:?}");
}

#[test]
#[ignore = "full tier: needs 2.6 GiB"]
fn value_over_the_limit_is_an_invalid_argument_under_a_memory_limit() {
    if !in_rank() {
        return rerun(2);
    }
    limit_address_space(3_000_000 << 10);
    let mut world = World::init().unwrap();
    let mebibytes = if world.rank() == 0 { 1638 } else { 0 };
    let mut value = vec!["x".repeat(1 << 20); mebibytes];
    assert_eq!(world.broadcast_value(&mut value, 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn value_that_cannot_be_encoded_for_lack_of_memory_is_an_invalid_argument() {
    if !in_rank() {
        return rerun(1);
    }
    let mut world = World::init().unwrap();
    let mut value = String::from_utf8(vec![0; LARGE]).unwrap();
    leave_no_room();
    let error = world.broadcast_value(&mut value, 0).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("no memory"), "{error}");
}

#[test]
fn request_or_reply_that_does_not_fit_fails_only_its_own_call() {
    if !in_rank() {
        return rerun(1);
    }
    let large: &[u8] = vec![0; LARGE].leak();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let server = Server::new()
            .handle_tensor("take", async |(), tensor: Vec<u8>| Ok((tensor.len(), [0u8; 0])))
            .handle_tensor("give", move |(), _: Vec<u8>| async move { Ok((0usize, large)) })
            .max_request(2 * LARGE);
        let server = server.bind("localhost:0").await.unwrap();
        let client = Client::connect(&server.address().to_string()).await.unwrap();
        let call = async |name, tensor: &[u8]| {
            client.call_tensor::<_, _, usize, u8>(name, &(), tensor).await.map(|(len, _)| len)
        };
        leave_no_room();
        for (name, tensor, words) in [("take", large, "for the request"), ("give", &[], "for the reply")] {
            let error = call(name, tensor).await.unwrap_err();
            assert!(error.kind() == ErrorKind::Io && error.to_string().contains(words), "{error}");
            assert_eq!(call("take", &[1, 2, 3]).await.unwrap(), 3);
        }
    });
}
