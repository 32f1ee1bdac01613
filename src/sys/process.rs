//! Starting processes so that none outlives us.
//!
//! Each rank leads a process group, and carries a mark in its environment that its descendants
//! inherit. A [`ProcessGuard`] kills those groups, and whatever left them but still has the mark: when it
//! is dropped, or from a process of its own if we die first.
#![allow(unsafe_code)]

use std::{
    env,
    io::{self, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command},
    ptr,
};

use rustix::{
    io::Errno,
    process::{self as system, Pid, Resource, Rlimit, WaitId, WaitIdOptions, WaitOptions},
};

#[cfg_attr(all(target_os = "linux", not(rankwise_portable)), path = "process/linux.rs")]
#[cfg_attr(not(all(target_os = "linux", not(rankwise_portable))), path = "process/portable.rs")]
mod os;

pub(crate) use os::{Cpus, adopts_orphans, domains, is_traced, reap_orphans};

/// The variable with the marks of all the guards above a process, outermost first.
const MARKS: &str = "RANKWISE_GUARDS";

/// The limit on descriptors that we were started with, and that our children get back.
#[derive(Clone, Copy)]
pub(crate) struct DescriptorLimit(Rlimit);

impl DescriptorLimit {
    /// Raises our own limit as far as the system allows.
    pub fn raise() -> Self {
        let old = system::getrlimit(Resource::Nofile);
        // Some systems refuse their own hard limit, and this is the least that they accept.
        for current in [old.maximum, old.current.map(|soft| soft.max(10_240))] {
            if system::setrlimit(Resource::Nofile, Rlimit { current, ..old }).is_ok() {
                break;
            }
        }
        Self(old)
    }
}

/// Whose keys, such as Ctrl-C, send signals to a child.
#[derive(Clone, Copy)]
pub(crate) enum Keys {
    /// No terminal's, although it is free to read ours.
    None,
    /// Those of its standard input, which is a terminal of its own.
    OfInput,
}

/// Makes `command` lead a process group, with no signal blocked. Where the system can, it is killed when the
/// thread that starts it ends.
pub(crate) fn detach(command: &mut Command, keys: Keys, limit: DescriptorLimit, cpus: Option<Cpus>) {
    let parent = system::getpid();
    let prepare = move || {
        match keys {
            Keys::None => os::leave_terminal()?,
            Keys::OfInput => {
                system::setsid()?;
                // SAFETY: the command's input is in place, and stays open.
                system::ioctl_tiocsctty(unsafe { std::os::fd::BorrowedFd::borrow_raw(0) })?;
            }
        }
        os::die_with(parent)?;
        unblock_all();
        system::setrlimit(Resource::Nofile, limit.0)?;
        cpus.as_ref().map_or(Ok(()), Cpus::bind)
    };
    // SAFETY: `prepare` only makes system calls: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}

/// Gives `fd` to the process that `command` starts, as `number`. The caller must hold that number
/// with a descriptor of its own, so that nothing else is replaced.
pub(crate) fn pass_descriptor(command: &mut Command, fd: OwnedFd, number: RawFd) {
    // SAFETY: no memory is involved, and only the child's descriptors change.
    let place = move || match unsafe { libc::dup2(fd.as_raw_fd(), number) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    };
    // SAFETY: `place` makes one system call.
    unsafe { command.pre_exec(place) };
}

/// Sends `signal` to the process group that `leader` leads, if any of it is left.
pub(crate) fn signal_group(leader: u32, signal: i32) {
    // SAFETY: no memory is involved.
    unsafe { libc::killpg(leader as libc::pid_t, signal) };
}

/// How a child ended.
pub(crate) enum Exit {
    Status(i32),
    Signal(i32),
}

/// Looks without reaping, so that the child's id cannot pass to another process while we may still signal it.
pub(crate) fn exit_of(child: u32) -> Option<Exit> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = system::waitid(WaitId::Pid(Pid::from_raw(child as i32)?), options).ok()??;
    status.exit_status().map(Exit::Status).or(status.terminating_signal().map(Exit::Signal))
}

/// Stops this process, and returns once it is continued.
pub(crate) fn suspend() {
    // SAFETY: no memory is involved.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Lets this thread receive `signal`, although whoever started us may have blocked it.
pub(crate) fn unblock(signal: i32) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set before it is read.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, set.as_ptr(), ptr::null_mut());
    }
}

fn unblock_all() {
    let mut none = MaybeUninit::uninit();
    // SAFETY: as above.
    unsafe {
        libc::sigemptyset(none.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
    }
}

pub(crate) fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: this only reads the disposition into `action`, for which zeroes are valid too.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Blocks every signal in this thread. Reading the terminal from the background then fails, rather
/// than stopping the process.
pub(crate) fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), ptr::null_mut());
    }
}

/// Owns process groups and everything that they start.
pub(crate) struct ProcessGuard {
    mark: String,
    children: Vec<Child>,
    watcher: Pid,
    /// Carries each new group's id to the watcher. Its end tells the watcher that we died.
    socket: UnixStream,
}

impl ProcessGuard {
    /// A guard for up to `capacity` children. `mark` must be unique.
    pub fn new(mark: String, capacity: usize) -> io::Result<Self> {
        let (socket, far_end) = UnixStream::pair()?;
        let mut groups = vec![0; capacity];
        // SAFETY: the child runs only `watch`, which neither allocates nor takes a lock, and never returns.
        let forked = unsafe { libc::fork() };
        if forked < 0 {
            return Err(io::Error::last_os_error());
        }
        let Some(watcher) = Pid::from_raw(forked) else { watch(&far_end, &mut groups, mark.as_bytes()) };
        // What kills our whole group must miss the watcher.
        system::setpgid(Some(watcher), Some(watcher))?;
        Ok(Self { mark, children: Vec::new(), watcher, socket })
    }

    /// Starts `command`, which must be [`detach`]ed.
    pub fn spawn(&mut self, command: &mut Command) -> io::Result<&mut Child> {
        let outer = env::var(MARKS).map_or(String::new(), |marks| marks + ",");
        let child = command.env(MARKS, outer + &self.mark).spawn()?;
        // If someone killed the watcher, dropping the guard still ends everything.
        let _ = self.socket.write_all(&child.id().to_ne_bytes());
        let at = self.children.len();
        self.children.push(child);
        Ok(&mut self.children[at])
    }
}

impl Drop for ProcessGuard {
    fn drop(&mut self) {
        kill_all(self.children.iter().map(Child::id), self.mark.as_bytes());
        let _ = system::kill_process(self.watcher, system::Signal::KILL);
        while matches!(system::waitpid(Some(self.watcher), WaitOptions::empty()), Err(Errno::INTR)) {}
        for child in &mut self.children {
            // One that is stuck in the kernel must not block us.
            let _ = child.try_wait();
        }
    }
}

fn kill_all(groups: impl Iterator<Item = u32>, mark: &[u8]) {
    groups.for_each(|leader| signal_group(leader, libc::SIGKILL));
    os::kill_marked(mark);
}

/// The body of the watcher. It is a fork of a threaded process, so it may only make system calls.
fn watch(socket: &UnixStream, groups: &mut [u32], mark: &[u8]) -> ! {
    block_signals();
    os::name_watcher();
    // SAFETY: nothing that owns a descriptor is used or dropped in this process again.
    let socket = unsafe {
        libc::dup2(socket.as_raw_fd(), 0);
        if !os::close_from(1) {
            let limit = system::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 16);
            (1..limit as i32).for_each(|fd| _ = libc::close(fd));
        }
        std::os::fd::BorrowedFd::borrow_raw(0)
    };
    let (ids, mut filled) = (bytemuck::cast_slice_mut::<u32, u8>(groups), 0);
    loop {
        let room = if filled < ids.len() { &mut ids[filled..] } else { &mut [0][..] };
        match rustix::io::read(socket, room) {
            Err(Errno::INTR) => {}
            Ok(0) | Err(_) => break,
            Ok(read) => filled += read,
        }
    }
    kill_all(groups.iter().copied().take(filled / size_of::<u32>()), mark);
    // SAFETY: this ends the process without running the parent's exit handlers.
    unsafe { libc::_exit(0) }
}
