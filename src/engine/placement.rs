//! A world's selector, from where its ranks are. It depends on the peer table alone, so all ranks choose the same.

use std::collections::HashSet;

use crate::{
    client::comm::Comm,
    schedule::{selector::Selector, tuning::Tuning},
};

/// Without a `tuning`, it takes the one that suits the hosts and their links.
pub(super) fn selector_for(comm: &Comm, tuning: Option<Tuning>) -> Selector {
    let host = |rank| Some(comm.info(rank)).filter(|info| info.local.is_some()).map(|info| info.host_id);
    let hosts = Vec::from_iter((0..comm.size()).map(host));
    Selector::new(comm.rank, &hosts, tuning.unwrap_or_else(|| choose_tuning(comm, !hosts.contains(&None))))
}

fn choose_tuning(comm: &Comm, all_offer_memory: bool) -> Tuning {
    let members = || (0..comm.size()).map(|rank| comm.info(rank));
    if comm.local_ranks().count() == comm.size() {
        return if all_offer_memory { Tuning::SHARED } else { Tuning::LOOPBACK };
    }
    let round_trip = members().map(|info| info.round_trip).max().unwrap_or_default();
    let hosts = HashSet::<u64>::from_iter(members().map(|info| info.host_id)).len();
    Tuning::across_hosts(hosts, round_trip, members().filter_map(|info| info.window).max())
}
