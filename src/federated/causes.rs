//! Reads the chains of causes in gRPC's errors.

use std::{error::Error as StdError, io, iter};

use crate::text::escape;

fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

/// The innermost cause. The outer ones say no more than "transport error".
pub(super) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    escape(&causes(error).last().unwrap_or(error).to_string())
}

/// A status with a source was made at this end, from a broken connection.
pub(super) fn explain(status: &tonic::Status) -> String {
    match status.source().map(root_cause) {
        Some(why) => format!("{why}; the server may have ended, or refused this site's TLS settings"),
        None => format!("{} (gRPC status {:?})", escape(status.message()), status.code()),
    }
}

/// Whether the TLS handshake failed, so that trying again would not help.
pub(super) fn is_tls_failure(error: &(dyn StdError + 'static)) -> bool {
    let mut inner = causes(error).filter_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref());
    inner.any(|cause| cause.is::<tokio_rustls::rustls::Error>())
}
