//! The job's output. Threads of its own do the writing, so a slow reader slows only the ranks.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{
    job::Job,
    lines::{Merger, Origin},
    protocol::{Source, Stream},
};
use crate::{Error, Result, sys, text::escape};

/// From the writer threads, or from the parent of a spawned job, to the supervisor. The channel closes when all is written.
pub(super) enum Feedback {
    Written(Source),
    /// Nobody reads the output any more.
    ReaderLeft,
    /// The output is being lost.
    Unwritable(io::Error),
    LogFailed(usize, io::Error),
    /// The parent of a spawned job kills it.
    Kill,
}

/// The default one shows nothing.
#[derive(Default)]
pub(super) struct Console {
    /// A writer for standard output, and one for standard error unless they are one file.
    writers: Vec<mpsc::Sender<(Origin, Bytes)>>,
    logs: Arc<Option<Logs>>,
}

impl Console {
    /// With `resume`, logs keep what an earlier attempt wrote.
    pub fn open(job: &Job, size: usize, resume: bool) -> Result<(Self, UnboundedReceiver<Feedback>)> {
        let logs =
            Arc::new(job.output_dir.as_deref().map(|dir| Logs::create(dir, size, resume)).transpose()?);
        let identity = |fd: BorrowedFd| rustix::fs::fstat(fd).ok().map(|file| (file.st_dev, file.st_ino));
        let mut targets: Vec<Box<dyn AsFd + Send>> = vec![Box::new(io::stdout())];
        if identity(io::stdout().as_fd()) != identity(io::stderr().as_fd()) {
            targets.push(Box::new(io::stderr()));
        }
        let (feedback, received_feedback) = unbounded_channel();
        let mut writers = Vec::new();
        for target in targets {
            let (sender, chunks) = mpsc::channel();
            let max_wait = Duration::from_secs(if target.as_fd().is_terminal() { 1 } else { 5 });
            let merger = Merger::new(job.tag_output, max_wait);
            let (logs, feedback) = (logs.clone(), feedback.clone());
            let write = move || write_out(target.as_fd(), &chunks, merger, (*logs).as_ref(), &feedback);
            sys::spawn_thread("output", Box::new(write))
                .map_err(|cause| Error::io("start a thread", cause))?;
            writers.push(sender);
        }
        Ok((Self { writers, logs }, received_feedback))
    }

    /// Begins the log of a newcomer, if logs are kept.
    pub fn add_log(&self, rank: usize) -> io::Result<()> {
        (*self.logs).as_ref().map_or(Ok(()), |logs| open_log(&logs.dir, rank, logs.resume).map(drop))
    }

    /// Shows a rank's chunk. An empty one ends its stream.
    pub fn show(&self, source: Source, chunk: Bytes) {
        let writer = if source.stream == Stream::Out { self.writers.first() } else { self.writers.last() };
        if let Some(writer) = writer {
            let _ = writer.send((Some(source), chunk));
        }
    }

    /// Prints a line of the launcher's own.
    pub fn print(&self, line: &str) {
        if let Some(writer) = self.writers.last() {
            let _ = writer.send((None, format!("rankwise: {line}\n").into()));
        }
    }

    /// Takes no more, and lets the writers finish.
    pub fn close(&mut self) {
        self.writers.clear();
    }
}

fn write_out(
    target: BorrowedFd,
    chunks: &mpsc::Receiver<(Origin, Bytes)>,
    mut merger: Merger,
    logs: Option<&Logs>,
    feedback: &UnboundedSender<Feedback>,
) {
    let notify = |item| _ = feedback.send(item);
    // This clock runs only while we wait for the ranks, so a slow reader makes no rank look slow.
    let mut now = Duration::ZERO;
    let (mut due, mut open, mut writable) = (None::<Duration>, true, true);
    while open {
        let began = Instant::now();
        let received = chunks.recv_timeout(due.map_or(Duration::MAX, |due| due.saturating_sub(now)));
        now += began.elapsed();
        open = !matches!(received, Err(RecvTimeoutError::Disconnected));
        for (origin, chunk) in received.into_iter().chain(chunks.try_iter().take(64)) {
            if let (Some(logs), Some(source)) = (logs, origin)
                && let Some(cause) = logs.append(source.rank, &chunk)
            {
                notify(Feedback::LogFailed(source.rank, cause));
            }
            if let (Some(logs), None) = (logs, origin) {
                logs.append_own(&chunk);
            }
            merger.push(origin, &chunk, now);
        }
        if !open {
            merger.end();
        }
        due = merger.merge(now);
        if writable && let Err(cause) = write_all(target, &merger.merged) {
            writable = false;
            notify(if cause == Errno::PIPE {
                Feedback::ReaderLeft
            } else {
                Feedback::Unwritable(cause.into())
            });
        }
        merger.merged.clear();
        for source in merger.used.drain(..) {
            notify(Feedback::Written(source));
        }
    }
}

/// Also waits for a file that another process has made non-blocking.
fn write_all(target: BorrowedFd, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(target, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&target, PollFlags::OUT)], None),
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

/// A file per rank, with both its streams as they come, and one for the launcher's own lines if it has any.
struct Logs {
    /// Those from launch. A newcomer's is opened for each chunk, so that none stays open.
    ranks: Vec<(File, AtomicBool)>,
    dir: PathBuf,
    resume: bool,
    own: PathBuf,
}

fn open_log(dir: &Path, rank: usize, resume: bool) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).truncate(!resume).custom_flags(libc::O_APPEND);
    options.open(dir.join(format!("rank-{rank}.log")))
}

impl Logs {
    fn create(dir: &Path, size: usize, resume: bool) -> Result<Self> {
        let failed = |cause| Error::io(&format!("write logs in {}", escape(&dir.to_string_lossy())), cause);
        fs::create_dir_all(dir).map_err(failed)?;
        let files = (0..size).map(|rank| Ok((open_log(dir, rank, resume)?, false.into())));
        let (ranks, own) = (files.collect::<io::Result<_>>().map_err(failed)?, dir.join("launcher.log"));
        if !resume && own.exists() {
            fs::remove_file(&own).map_err(failed)?;
        }
        Ok(Self { ranks, dir: dir.into(), resume, own })
    }

    /// A failure is not reported, since the report would be one more line to log.
    fn append_own(&self, line: &[u8]) {
        if let Ok(mut file) = File::options().append(true).create(true).open(&self.own) {
            let _ = file.write_all(line);
        }
    }

    /// Returns a log's first error, and then leaves it alone, so that it ends early but has no gaps.
    fn append(&self, rank: usize, chunk: &[u8]) -> Option<io::Error> {
        if rank >= self.ranks.len() {
            return open_log(&self.dir, rank, true).and_then(|mut file| file.write_all(chunk)).err();
        }
        let (file, failed) = self.ranks.get(rank).filter(|(_, failed)| !failed.load(Relaxed))?;
        let cause = (&*file).write_all(chunk).err()?;
        failed.store(true, Relaxed);
        Some(cause)
    }
}
