//! This host's names.

use crate::{net::socket::interfaces, sys};

/// The ways to spell this host that need no look-up.
pub(super) fn own_names() -> Vec<String> {
    let name = sys::host_name();
    let short = name.split('.').next().unwrap_or_default().to_owned();
    let addresses = interfaces().unwrap_or_default().into_iter().map(|(_, ip)| ip.to_string());
    ["localhost".into(), "::1".into(), name, short].into_iter().chain(addresses).collect()
}
