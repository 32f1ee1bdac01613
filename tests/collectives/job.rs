//! Runs a test's body in every rank of a real job, by starting this test program again under the launcher.

use std::{env, process::Command};

use rankwise::{Error, ErrorKind, blocking::World};

/// Runs `body` at each size, on each transport.
pub fn on_ranks(sizes: &[usize], body: impl Fn(World)) {
    if env::var_os("RANKWISE_RANK").is_some() {
        return body(World::init().unwrap());
    }
    // The closure's type is named after the test that it is written in.
    let path = std::any::type_name_of_val(&body);
    let test = path.split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    for (&size, transport) in sizes.iter().flat_map(|size| [(size, "auto"), (size, "tcp")]) {
        let mut job = Command::new(env!("CARGO_BIN_EXE_rankwise"));
        job.args(["run", "-n", &size.to_string()]).arg(env::current_exe().unwrap());
        job.args(["--exact", test, "--include-ignored", "--nocapture"]).env("RANKWISE_TRANSPORT", transport);
        let printed = crate::command::succeed(&mut job);
        assert_eq!(
            printed.matches("1 passed").count(),
            size,
            "{test} at {size} ranks over {transport}:\n{printed}"
        );
    }
}

#[track_caller]
pub fn assert_error(error: Error, kind: ErrorKind, ranks: &[usize], words: &[&str]) {
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    assert!(words.iter().all(|words| error.to_string().contains(words)), "{error}");
}

/// Makes `call` on a duplicate of `world`, which survives, and checks how it fails.
#[track_caller]
pub fn assert_fails<R: std::fmt::Debug>(
    world: &mut World,
    (kind, ranks, words): (ErrorKind, &[usize], &[&str]),
    call: impl FnOnce(&mut World) -> rankwise::Result<R>,
) {
    let mut doomed = world.duplicate().unwrap();
    assert_error(call(&mut doomed).unwrap_err(), kind, ranks, words);
    // A broken world stays open meanwhile, so that no rank owes its error to another's leaving.
    world.barrier().unwrap();
}
