//! How many times the job has been restarted.
//!
//! Each torchrun counts only the failures of its own host's workers, so there the ranks agree on a number in `init`.

use std::sync::Mutex;

use super::{launcher::Launcher, nesting::Nesting};
use crate::sys::lock;

static AGREED: Mutex<Option<u32>> = Mutex::new(None);

/// Takes the highest of the ranks' `counts`, if they have any.
pub(crate) fn agree_on_attempt(counts: impl Iterator<Item = u32>) {
    if let agreed @ Some(_) = counts.max() {
        *lock(&AGREED) = agreed;
    }
}

pub(crate) fn attempt() -> u32 {
    if let Some(agreed) = *lock(&AGREED) {
        return agreed;
    }
    let nesting = Nesting::ours();
    let [ours, torchruns] = ["RANKWISE_ATTEMPT", "TORCHELASTIC_RESTART_COUNT"]
        .map(|name| nesting.env.get(name).and_then(|count| count.parse().ok()));
    match nesting.launcher() {
        Ok(Some(Launcher::Torchrun)) => torchruns.or(ours),
        _ => ours.or(torchruns),
    }
    .unwrap_or(0)
}
