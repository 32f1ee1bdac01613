//! Runs a test's body in every rank of a real job, by starting this test program again under the launcher.

use std::{env, process::Command};

use rankwise::blocking::World;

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
