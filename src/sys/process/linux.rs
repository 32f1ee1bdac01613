//! What Linux adds: a signal on the parent's death, `/proc`, and CPU affinity.
//!
//! What is `pub(super)` runs after a fork, so it must not allocate.

use std::{collections::HashMap, ffi::CStr, fs, io, mem::MaybeUninit, os::fd::AsRawFd, time::Duration};

use rustix::{
    fd::OwnedFd,
    fs::{Mode, OFlags, RawDir, open, openat},
    process::{Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal, setpgid},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

const READ: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC);

/// A session of its own would be simpler, but the scheduler may treat each session as a group, and
/// ranks that share a core could then no longer yield it to each other.
pub(super) fn leave_terminal() -> io::Result<()> {
    setpgid(None, None)?;
    if let Ok(terminal) = open(c"/dev/tty", READ | OFlags::NONBLOCK, Mode::empty()) {
        // SAFETY: this request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
    Ok(())
}

pub(super) fn die_with(parent: Pid) -> io::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
}

/// A name of its own saves the watcher from whoever kills the launcher by name.
pub(super) fn name_watcher() {
    let _ = rustix::thread::set_name(c"rank-guard");
}

/// Closes every descriptor from `first` on, and says whether it could.
///
/// # Safety
/// Their owners must never use or drop them again.
pub(super) unsafe fn close_from(first: u32) -> bool {
    // SAFETY: the caller gives the descriptors up.
    unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) == 0 }
}

/// Kills every process with `mark` in its environment. Looks again until none is left, since one
/// may fork meanwhile, but not for ever, since one may be stuck in the kernel.
pub(super) fn kill_marked(mark: &[u8]) {
    for pause in 0..64 {
        if sweep(mark).unwrap_or(0) == 0 {
            return;
        }
        std::thread::sleep(Duration::from_millis(pause));
    }
}

fn sweep(mark: &[u8]) -> rustix::io::Result<usize> {
    let all = open(c"/proc", READ | OFlags::DIRECTORY, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(&all, &mut buffer);
    let (me, mut killed) = (getpid(), 0);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        let pid = name.to_str().ok().and_then(|name| Pid::from_raw(name.parse().ok()?));
        if let Some(pid) = pid.filter(|pid| *pid != me && has_mark(&all, name, mark).unwrap_or(false)) {
            killed += usize::from(kill_process(pid, Signal::KILL).is_ok());
        }
    }
    Ok(killed)
}

fn has_mark(all: &OwnedFd, pid: &CStr, mark: &[u8]) -> rustix::io::Result<bool> {
    let process = openat(all, pid, READ | OFlags::DIRECTORY, Mode::empty())?;
    let environment = openat(process, c"environ", READ, Mode::empty())?;
    let (mut buffer, mut offset) = ([0; 16_384], 0);
    loop {
        let read = rustix::io::pread(&environment, &mut buffer, offset)?;
        // SAFETY: both ranges are inside their slices.
        let found = unsafe { libc::memmem(buffer.as_ptr().cast(), read, mark.as_ptr().cast(), mark.len()) };
        if !found.is_null() || read < buffer.len() {
            return Ok(!found.is_null());
        }
        // The mark may straddle two reads.
        offset += (read - mark.len()) as u64;
    }
}

/// Whether this thread becomes the parent of orphans, as the first thread of a container's first process does.
pub(crate) fn adopts_orphans() -> bool {
    let is_subreaper = matches!(rustix::process::child_subreaper(), Ok(Some(_)));
    rustix::thread::gettid() == getpid() && (getpid().is_init() || is_subreaper)
}

/// Reaps this thread's children that have ended. Those of other threads, such as ranks, are left alone.
pub(crate) fn reap_orphans() {
    // SAFETY: the call takes a null pointer for a status that is not wanted.
    while unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG | libc::__WNOTHREAD) } > 0 {}
}

/// Whether a debugger, or another tracer, is attached to the process.
pub(crate) fn is_traced(pid: u32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    status.lines().filter_map(|line| line.strip_prefix("TracerPid:")).any(|tracer| tracer.trim() != "0")
}

/// The CPUs that a process may run on.
pub(crate) struct Cpus(CpuSet);

impl Cpus {
    pub fn new(cpus: &[usize]) -> Self {
        let mut set = CpuSet::new();
        cpus.iter().for_each(|&cpu| set.set(cpu));
        Self(set)
    }

    pub(super) fn bind(&self) -> io::Result<()> {
        Ok(sched_setaffinity(None, &self.0)?)
    }
}

/// The CPUs that we may use, grouped by `level` ("core", "socket" or "numa"), neighbours first.
pub(crate) fn domains(level: &str) -> io::Result<Vec<Vec<usize>>> {
    let allowed = sched_getaffinity(None)?;
    let mut groups: HashMap<_, Vec<usize>> = HashMap::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let folder = format!("/sys/devices/system/cpu/cpu{cpu}");
        let read = |name| fs::read_to_string(format!("{folder}/topology/{name}")).ok();
        // Where the system hides its topology, each CPU is a core, and all share a socket.
        let key = match level {
            "core" => (read("physical_package_id"), read("thread_siblings_list").or(Some(cpu.to_string()))),
            "socket" => (read("physical_package_id"), None),
            _ => {
                let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
                let mut names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
                (names.find(|name| name.starts_with("node")), None)
            }
        };
        groups.entry(key).or_default().push(cpu);
    }
    let mut groups = Vec::from_iter(groups.into_iter().map(|((socket, _), cpus)| (socket, cpus)));
    crate::ordered::sort(&mut groups);
    Ok(groups.into_iter().map(|(_, cpus)| cpus).collect())
}
