//! Settings in variables, and the variables of other launchers, which shell scripts imitate here.

use crate::harness::*;

#[test]
fn a_misspelt_variable_is_warned_of_once_with_the_likely_name() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.run("-n 3 -x RANKWISE_TRANSPROT=tcp true");
    let ended = sandbox.start(command.env("RANKWISE_TIMOUT", "2")).wait();
    ended.expect(
        0,
        &["RANKWISE_TIMOUT is not a setting", "mean RANKWISE_TIMEOUT?", "mean RANKWISE_TRANSPORT?"],
    );
    assert_eq!(ended.err.lines().count(), 2, "{ended:#?}");

    // An inner launcher knows all that an outer one sets.
    let nested = sandbox.start(sandbox.run("-n 1").args([RANKWISE, "run", "-n", "1", "true"])).wait();
    assert_eq!((nested.status, &nested.err[..]), (0, ""));
}

#[test]
fn times_may_have_units() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.run("-n 1 --timeout 2h --grace 1m30s true");
    command.env("RANKWISE_TIMEOUT", "1.5h").env("RANKWISE_DEAD_AFTER", "2min");
    sandbox.start(&mut command).wait().expect(0, &[]);
    sandbox.start(&mut sandbox.run("-n 1 --timeout 200ms sleep 300")).wait().expect(124, &["0.2 s"]);
}
