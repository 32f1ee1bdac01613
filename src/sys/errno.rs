//! The meaning of the system's errors.

use std::io;

use rustix::process::{Resource, getrlimit};

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// The error's text, with the limit if descriptors ran out.
pub(crate) fn explain(error: &io::Error) -> String {
    match getrlimit(Resource::Nofile).current {
        Some(limit) if is_out_of_descriptors(error) => {
            format!("{error}; the limit is {limit} file descriptors: raise it with `ulimit -n`")
        }
        _ => error.to_string(),
    }
}
