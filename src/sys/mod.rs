//! The operating system. All Linux-only code is in this folder.
//!
//! Other Unix systems get `portable`, which has no shared memory, so that ranks use TCP.
//! `RUSTFLAGS="--cfg rankwise_portable"` selects it on Linux too.

use std::{
    io,
    ops::RangeInclusive,
    sync::{Mutex, MutexGuard, PoisonError},
};

use rustix::process::{Resource, getrlimit};

use crate::{Error, Result};

#[cfg_attr(all(target_os = "linux", not(rankwise_portable)), path = "linux.rs")]
#[cfg_attr(not(all(target_os = "linux", not(rankwise_portable))), path = "portable.rs")]
mod os;
#[cfg_attr(all(target_os = "linux", not(rankwise_portable)), path = "splice/linux.rs")]
#[cfg_attr(not(all(target_os = "linux", not(rankwise_portable))), path = "splice/portable.rs")]
mod splice;
#[cfg_attr(all(target_os = "linux", not(rankwise_portable)), path = "threads/linux.rs")]
#[cfg_attr(not(all(target_os = "linux", not(rankwise_portable))), path = "threads/portable.rs")]
mod threads;

mod block_on;
mod exit;
mod inherited;
mod mapping;
pub(crate) mod process;
mod sigterm;
mod site;
mod task;
pub(crate) mod terminal;
mod watch;

pub(crate) use crate::error::{explain, is_out_of_descriptors};
pub(crate) use block_on::block_on;
pub(crate) use exit::at_exit;
pub(crate) use inherited::{ancestors, control_groups, inherited_socket};
pub(crate) use mapping::Mapping;
pub(crate) use os::{
    Bell, ForkGuard, RECEIVE_FDS, SEND, abstract_sockets, allowed_cpus, congestion_control, current_cpu,
    is_limited_by_send_buffer, limit_unsent, move_to, network_id, reserve, round_trip,
    set_congestion_control, shared_file, unanswered_for,
};
pub(crate) use sigterm::{catch_sigterm, has_had_sigterm};
pub(crate) use site::{AtomicSite, Site, describe_site};
pub(crate) use splice::{MORE, Splicer};
pub(crate) use task::{RUNTIME_DESCRIPTORS, Runtime, Tasks, runtime, spawn, spawn_on, spawn_thread};
pub(crate) use threads::{SleepingThreads, thread_id};
pub(crate) use watch::watch;

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// 128 random bits, in hexadecimal.
pub(crate) fn random_hex() -> Result<String> {
    let bits = random().map_err(|cause| Error::io("get random bytes", cause))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bits)))
}

/// Locks state that stays whole when a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails unless this process can open the least of `more` descriptors, and then asks for the most.
pub(crate) fn require_descriptors(more: RangeInclusive<usize>) -> Result<()> {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return Ok(()) };
    let open = match std::fs::read_dir("/dev/fd") {
        Ok(entries) => entries.count().saturating_sub(1),
        Err(cause) if is_out_of_descriptors(&cause) => limit as usize,
        Err(_) => 0,
    };
    if (open + more.start()) as u64 <= limit {
        return Ok(());
    }
    let need = open + more.end();
    let message = format!(
        "too few file descriptors: the limit is {limit}, and this job needs {need}; raise it with `ulimit -n`"
    );
    Err(Error::new(crate::ErrorKind::Io, message))
}
