//! What Linux offers.

#![allow(unsafe_code)]

use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    event::{EventfdFlags, eventfd},
    fs::{FallocateFlags, MemfdFlags, SealFlags},
    mm::{Advice, madvise},
    net::{RecvFlags, SendFlags},
    process::{Resource, getrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use super::Mapping;

/// Flags for every send: a closed peer is an error, never a signal.
pub const SEND: SendFlags = SendFlags::NOSIGNAL;
/// Flags for receiving descriptors: programs that the rank starts do not inherit them.
pub const RECEIVE_FDS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

/// A wake-up flag that `poll` can wait on.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Tells a forked child from its parent with no system call: the kernel zeroes this page in the child.
pub enum ForkGuard {
    Page(Mapping),
    /// Where a sandbox or an old kernel refuses such a page.
    Pid(u32),
}

impl ForkGuard {
    pub fn new() -> Self {
        let page = Mapping::private(1).ok().filter(|page| {
            // SAFETY: the page is ours alone, and writable.
            unsafe {
                page.start().write(1);
                madvise(page.start().cast(), 1, Advice::LinuxWipeOnFork).is_ok()
            }
        });
        page.map_or_else(|| Self::Pid(std::process::id()), Self::Page)
    }

    #[inline]
    pub fn in_child(&self) -> bool {
        match self {
            // SAFETY: the page stays mapped, and nobody writes it after `new`.
            Self::Page(page) => (unsafe { page.start().read_volatile() }) == 0,
            Self::Pid(pid) => *pid != std::process::id(),
        }
    }
}

/// Gets memory for a part of a [`shared_file`], so that a lack of it is an error here and not SIGBUS later.
pub fn reserve(mapping: &Mapping, range: std::ops::Range<usize>) -> io::Result<()> {
    assert!(range.start <= range.end && range.end <= mapping.size());
    let start = range.start - range.start % rustix::param::page_size();
    // SAFETY: the range is inside the mapping, and this advice changes none of its bytes.
    match unsafe { madvise(mapping.start().add(start).cast(), range.end - start, Advice::LinuxPopulateWrite) }
    {
        Err(rustix::io::Errno::NOMEM | rustix::io::Errno::FAULT) => Err(io::ErrorKind::OutOfMemory.into()),
        // Before Linux 5.14 the advice is unknown, and pages come when they are touched.
        _ => Ok(()),
    }
}

/// A nameless file of zeroes, with its size sealed. Only its first `reserved` bytes take memory until they are used.
pub fn shared_file(len: usize, reserved: usize) -> io::Result<OwnedFd> {
    // Going over this limit raises SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(io::Error::other(format!("it needs {len} bytes, which is more than `ulimit -f` allows")));
    }
    let file = rustix::fs::memfd_create("rankwise", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::io::retry_on_intr(|| rustix::fs::ftruncate(&file, len as u64))?;
    if reserved > 0 {
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, reserved as u64)
        })?;
    }
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Equal for processes that share a kernel and a network namespace.
pub fn network_id() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    format!("{boot}{}", namespace.display())
}

/// The abstract names at which Unix sockets listen in this network namespace.
pub fn abstract_sockets() -> Vec<String> {
    const LISTENING: &str = "00010000";
    // While sockets come and go, one reading may skip one or list it twice.
    let table = [(); 3].map(|()| fs::read("/proc/net/unix").unwrap_or_default()).concat();
    let name = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, _, _, LISTENING, _, _, _, name] => name.strip_prefix('@').map(str::to_owned),
        _ => None,
    };
    let mut names = Vec::from_iter(String::from_utf8_lossy(&table).lines().filter_map(name));
    crate::ordered::sort(&mut names);
    names.dedup();
    names
}

/// The CPUs that this thread may run on, if the system says.
pub fn allowed_cpus() -> Option<Vec<usize>> {
    let set = sched_getaffinity(None).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// The CPU that this thread is on, if the system says.
pub fn current_cpu() -> Option<usize> {
    Some(rustix::thread::sched_getcpu()).filter(|&cpu| cpu < CpuSet::MAX_CPU)
}

/// Moves this thread to `cpu` if it may run there, and leaves it free to move on.
pub fn move_to(cpu: usize) {
    if current_cpu() != Some(cpu)
        && let Ok(allowed) = sched_getaffinity(None)
        && allowed.is_set(cpu)
    {
        let mut only = CpuSet::new();
        only.set(cpu);
        let _ = sched_setaffinity(None, &only).and_then(|()| sched_setaffinity(None, &allowed));
    }
}

/// The name of a socket's congestion control.
pub fn congestion_control(socket: &socket2::Socket) -> Vec<u8> {
    socket.tcp_congestion().unwrap_or_default().into_iter().take_while(|&byte| byte != 0).collect()
}

/// The system may refuse, which costs only speed.
pub fn set_congestion_control(socket: &socket2::Socket, name: &[u8]) {
    let _ = socket.set_tcp_congestion(name);
}

/// How long a TCP peer's kernel has left our retransmissions or probes unanswered.
///
/// `TCP_USER_TIMEOUT` would not do: it also cuts off a live peer that is too busy to read.
pub fn unanswered_for(socket: BorrowedFd<'_>) -> Duration {
    let info = tcp_info(socket);
    let retrying = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2;
    Duration::from_millis(if retrying { info.tcpi_last_ack_recv.into() } else { 0 })
}

/// The shortest round trip that the kernel has measured on a connection.
pub fn round_trip(socket: BorrowedFd<'_>) -> Duration {
    Duration::from_micros(tcp_info(socket).tcpi_min_rtt.into())
}

/// Whether most of a full send buffer is on its way. The kernel keeps it below half for as long as the buffer may grow.
/// What only waits in the network's queues is no reason for more connections, so half must be needed even without them.
pub fn is_limited_by_send_buffer(socket: BorrowedFd<'_>) -> bool {
    let info = tcp_info(socket);
    let in_flight = info.tcpi_unacked as usize * info.tcpi_snd_mss as usize;
    let needed = (info.tcpi_delivery_rate as f64 * f64::from(info.tcpi_min_rtt) / 1e6) as usize;
    rustix::net::sockopt::socket_send_buffer_size(socket)
        .is_ok_and(|size| in_flight > size / 8 * 5 && needed > size / 2)
}

/// Limits what waits unsent in a socket to what it now delivers in `time`, and returns that limit.
pub fn limit_unsent(socket: BorrowedFd<'_>, time: Duration) -> usize {
    let info = tcp_info(socket);
    let bytes = (info.tcpi_delivery_rate as f64 * time.as_secs_f64()) as u32;
    let limit = bytes.clamp(16 << 10, 64 << 20);
    let _ = socket2::SockRef::from(&socket).set_tcp_notsent_lowat(limit);
    limit as usize
}

fn tcp_info(socket: BorrowedFd<'_>) -> libc::tcp_info {
    // SAFETY: `tcp_info` is plain integers, and the kernel writes at most `len` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    }
}
