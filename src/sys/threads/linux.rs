//! Finds out from `/proc` whether this process's other threads sleep, and whether they can wake by themselves.

#![allow(unsafe_code)]

use std::fs;

use libc::{c_int, c_long};

/// The kernel's number for the calling thread.
pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}

/// All the other threads of this process, each seen asleep in a system call.
pub struct SleepingThreads(Vec<Thread>);

struct Thread {
    id: u32,
    switches: u64,
    /// Whether only another thread of this process, or a signal, can wake it.
    is_parked: bool,
}

impl SleepingThreads {
    /// `None` if a thread is running, or if the system does not say.
    pub fn find() -> Option<Self> {
        let observe = |id| {
            let switches = switches(id)?;
            let (number, arguments) = system_call(id)?;
            Some(Thread { id, switches, is_parked: is_parked(number, arguments) })
        };
        other_threads()?.into_iter().map(observe).collect::<Option<_>>().map(Self)
    }

    /// Those that a timer, a descriptor or another process can wake.
    pub fn wakeable(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter(|thread| !thread.is_parked).map(|thread| thread.id)
    }

    /// Whether none has run, and none has started, since they were found.
    pub fn have_not_run(&self) -> bool {
        let still_sleeps = |thread: &Thread| {
            system_call(thread.id).is_some() && switches(thread.id) == Some(thread.switches)
        };
        self.0.iter().all(still_sleeps)
            && other_threads().is_some_and(|ids| ids.iter().eq(self.0.iter().map(|thread| &thread.id)))
    }
}

fn other_threads() -> Option<Vec<u32>> {
    let mut ids = Vec::new();
    for entry in fs::read_dir("/proc/self/task").ok()? {
        ids.push(entry.ok()?.file_name().to_str()?.parse().ok()?);
    }
    // If `/proc` belongs to another pid namespace, its numbers are not ours.
    let own = thread_id();
    ids.remove(ids.iter().position(|&id| id == own)?);
    Some(ids)
}

/// How often a thread has left a CPU.
fn switches(thread: u32) -> Option<u64> {
    let status = fs::read(format!("/proc/self/task/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let count = |name| status.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
    Some(count("voluntary_ctxt_switches:")? + count("nonvoluntary_ctxt_switches:")?)
}

/// The number and the first arguments of the call in which a thread sleeps. For any other the file says "running".
fn system_call(thread: u32) -> Option<(c_long, [u64; 4])> {
    let line = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
    let mut words = line.split_whitespace();
    let number = words.next()?.parse().ok()?;
    let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    Some((number, [argument()?, argument()?, argument()?, argument()?]))
}

/// Locks, channels and `join` sleep on a futex, and an async runtime in `epoll`.
fn is_parked(number: c_long, [first, second, _, timeout]: [u64; 4]) -> bool {
    #[cfg(target_arch = "x86_64")]
    let number = if number == libc::SYS_epoll_wait { libc::SYS_epoll_pwait } else { number };
    match number {
        libc::SYS_futex => {
            let operation = second as c_int;
            let command = operation & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME);
            matches!(command, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET)
                && timeout == 0
                && (operation & libc::FUTEX_PRIVATE_FLAG != 0 || is_private_memory(first))
        }
        libc::SYS_epoll_pwait => (timeout as c_int) < 0 && watches_only_wakers(first as c_int),
        _ => false,
    }
}

fn is_private_memory(address: u64) -> bool {
    let holds_privately = |line: &str| {
        let mut words = line.split(' ');
        let (start, end) = words.next()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        Some(range.contains(&address) && words.next()?.ends_with('p'))
    };
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().any(|line| holds_privately(line) == Some(true))
}

/// Whether `epoll` has no more than an idle tokio runtime puts there: an `eventfd` by which other threads wake it,
/// and one end of a socket pair by which signals do.
fn watches_only_wakers(epoll: c_int) -> bool {
    let Ok(info) = fs::read_to_string(format!("/proc/self/fdinfo/{epoll}")) else { return false };
    let (mut events, mut pairs) = (0, 0);
    for entry in info.lines().filter_map(|line| line.strip_prefix("tfd:")) {
        let Some(Ok(watched)) = entry.split_whitespace().next().map(str::parse::<c_int>) else {
            return false;
        };
        match fs::read_link(format!("/proc/self/fd/{watched}")) {
            Ok(target) if target.as_os_str() == "anon_inode:[eventfd]" => events += 1,
            _ if is_own_socket_pair(watched) => pairs += 1,
            _ => return false,
        }
    }
    events == 1 && pairs <= 1
}

fn is_own_socket_pair(descriptor: c_int) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes of `peer`. A descriptor that has closed gives an error.
    let status = unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    status == 0 && peer.pid as u32 == std::process::id()
}
