//! Ranks whose plans differ must not meet, so the protocol's version has to change with them.

use super::{
    costs::Cluster,
    scale::{BF16, F32, LOGARITHMIC, call},
};
use crate::{
    net::handshake::VERSION,
    schedule::{step::Step, tuning::Tuning},
    signature::digest,
};

/// Each version, and the digest of its plans. Entries are added, and never changed.
const DIGESTS: &[(u32, u64)] = &[
    (2, 0x947f027d262e86b0),
    (3, 0x76efa837197703a8),
    (4, 0xc2728fd084455849),
    (5, 0xc2728fd084455849),
    (6, 0xc2728fd084455849),
    (7, 0xc2728fd084455849),
];

/// The tuning, and every frame of a sample of calls.
fn digest_of_plans() -> u64 {
    let far = |milliseconds| Tuning::across_hosts(4, std::time::Duration::from_millis(milliseconds), None);
    let tunings = format!(
        "{:?}",
        [Tuning::SHARED, Tuning::LOOPBACK, Tuning::NETWORK, far(0), far(4), far(5), far(20), far(99)]
    );
    let numbers =
        tunings.split(|letter: char| !letter.is_ascii_digit()).filter_map(|number| number.parse().ok());
    let (mut words, mut step) = (Vec::from_iter(numbers), Step::default());
    for (size, per_host) in [(2, 2), (5, 5), (3, 1), (8, 4), (9, 3), (21, 1), (40, 40)] {
        let cluster = Cluster::new(size, per_host);
        for name in LOGARITHMIC.into_iter().chain(["scan"]) {
            for (len, widths) in [(8, F32), (200_000, BF16), (3_000_000, F32)] {
                for plan in
                    cluster.selectors.iter().map(|selector| selector.plan(&call(name, size, len, widths).0))
                {
                    for index in 0..plan.steps {
                        plan.write(index, &mut step);
                        words.extend(
                            step.sends
                                .iter()
                                .flat_map(|send| [send.peer, send.from.start, send.from.len])
                                .map(|word| word as u64),
                        );
                    }
                }
            }
        }
    }
    digest(words)
}

#[test]
fn plans_change_only_with_the_version() {
    let ours = (VERSION, digest_of_plans());
    assert!(
        DIGESTS.last() == Some(&ours),
        "the plans have changed: raise VERSION, and list it with {:#x}",
        ours.1
    );
    assert!(DIGESTS.is_sorted_by(|earlier, later| earlier.0 < later.0));
}
