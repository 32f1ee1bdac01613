//! What the tests need from Linux.

use std::{fs, net::SocketAddr, time::Duration};

use rustix::{
    process::{Pid, Resource, Rlimit, Signal, WaitOptions},
    time::{ClockId, clock_gettime},
};

/// A clock that all processes share.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn raise(signal: Signal) {
    self::signal(std::process::id(), signal);
}

/// The state letter of `ps`, while there is such a process.
pub fn state(pid: u32) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub fn limit(resource: Resource, to: u64) {
    let maximum = rustix::process::getrlimit(resource).maximum;
    rustix::process::setrlimit(resource, Rlimit { current: Some(to), maximum }).unwrap();
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count() - 1
}

/// This process's private resident memory, in KiB.
pub fn private_memory() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// The loopback TCP addresses at which a process of ours listens.
pub fn listeners(pid: u32) -> Vec<SocketAddr> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let files = Vec::from_iter(files.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()));
    let listener = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let socket = format!("socket:[{}]", fields[9]);
        let (ip, port) = fields[1].split_once(':')?;
        let is_everywhere = ip.bytes().all(|digit| digit == b'0');
        let ip = if is_everywhere { [127, 0, 0, 1] } else { u32::from_str_radix(ip, 16).ok()?.to_ne_bytes() };
        let addr = (ip, u16::from_str_radix(port, 16).ok()?);
        (fields[3] == "0A" && files.iter().any(|file| file.as_os_str() == &*socket)).then(|| addr.into())
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let rows = tables.iter().flat_map(|table| table.lines().skip(1));
    rows.filter_map(listener).filter(|addr: &SocketAddr| addr.ip().is_loopback()).collect()
}

/// Runs `child` in a forked child, which exits with 0 if it returns true. The result waits for that answer.
pub fn fork(child: impl FnOnce() -> bool) -> impl FnOnce() -> bool {
    // SAFETY: the C library keeps its allocator usable in the child, and `child` takes no other lock.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let status = i32::from(!child());
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(status) }
    }
    assert!(pid > 0);
    move || {
        let ended = rustix::process::waitpid(Pid::from_raw(pid), WaitOptions::empty());
        ended.unwrap().unwrap().1.exit_status() == Some(0)
    }
}

/// Gives `signal` a handler that does nothing, and that makes system calls fail with `EINTR`.
pub fn interrupt_on(signal: i32) {
    extern "C" fn nothing(_: i32) {}
    // SAFETY: zeroes are a valid `sigaction`, and the handler touches nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = nothing as extern "C" fn(i32) as usize;
        assert_eq!(libc::sigaction(signal, &action, std::ptr::null_mut()), 0);
    }
}

/// Makes system calls fail with `EPERM` on this thread and those that it starts, as a container's filter does.
pub fn deny(calls: &[libc::c_long]) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    }
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the filter, which outlives the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) }, 0);
}
