//! `rankwise status` and `rankwise profile`. These functions serve the binary only,
//! and may change in any release.

use std::{fmt::Display, io, path::Path};

use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};
use serde::Serialize;
use tokio::time::timeout;

use crate::{
    Config, Error, ErrorKind, Result,
    net::{handshake::Purpose, socket},
    ordered::sort_by_key,
    sys::Tasks,
    telemetry::{
        observer::{self, Answer, LocalTarget, Question, TIMEOUT},
        profile::TraceFile,
    },
    text::{escape, list},
};

enum Target {
    Local(LocalTarget),
    Remote(String),
}

/// The state of `target`, an address or a process id, or else of all this user's jobs on this host.
pub fn status(target: Option<&str>) -> Result<Vec<impl Serialize + Display + use<>>> {
    let targets = find(target)?;
    let mut all = Vec::new();
    for answer in ask(targets, Question::Status)? {
        match answer {
            Ok(Answer::Status(status)) => all.push(status),
            Err(error) if target.is_some() => return Err(error),
            // It has ended since it was found.
            _ => {}
        }
    }
    sort_by_key(&mut all, |status| status.pid);
    Ok(all)
}

/// Starts a recording, and returns what to print.
pub fn start(target: Option<&str>) -> Result<String> {
    ask_one(target, Question::StartRecording)
        .map(|_| "recording; end it with `rankwise profile stop`\n".into())
}

/// Ends a recording, writes its trace to `path`, and returns its summary.
pub fn stop(target: Option<&str>, path: &Path) -> Result<String> {
    let (existed, mut file) = (path.exists(), TraceFile::open(path)?);
    let answer = ask_one(target, Question::StopRecording);
    if answer.is_err() && !existed {
        let _ = std::fs::remove_file(path);
    }
    let Answer::Profile(mut profile) = answer? else {
        return Err(Error::config("the answer is not a profile"));
    };
    file.write(&mut profile)?;
    Ok(format!("{profile}the trace is in {}\n", escape(&path.to_string_lossy())))
}

fn find(target: Option<&str>) -> Result<Vec<Target>> {
    let named = |local: &LocalTarget| {
        target.is_none_or(|target| target == local.address || target.parse() == Ok(local.pid))
    };
    let found = Vec::from_iter(LocalTarget::all().into_iter().filter(named).map(Target::Local));
    match target.filter(|_| found.is_empty()) {
        None => Ok(found),
        Some(target) => match target.parse() {
            Ok(pid) => find_by_rank(pid),
            Err(_) => socket::split_address(target).map(|_| vec![Target::Remote(target.into())]),
        },
    }
}

/// The job on this host that has a rank with this process id.
fn find_by_rank(pid: u32) -> Result<Vec<Target>> {
    let mut found = Vec::new();
    // A rank on another host may have any number.
    let exists = i32::try_from(pid)
        .ok()
        .and_then(Pid::from_raw)
        .is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH));
    for answer in ask(if exists { find(None)? } else { Vec::new() }, Question::Status)? {
        if let Ok(Answer::Status(status)) = answer
            && status.has_rank_with_pid(pid)
        {
            found.push(Target::Local(LocalTarget { pid: status.pid, address: status.address }));
        }
    }
    if found.is_empty() {
        let why =
            "hosts no job or service of yours, and is no rank of a job whose coordinator is on this host";
        return Err(Error::config(format!("process {pid} {why}")));
    }
    Ok(found)
}

fn ask_one(target: Option<&str>, question: Question) -> Result<Answer> {
    let targets = find(target)?;
    if targets.len() > 1 {
        return Err(Error::config(format!(
            "there are several; name one of {}",
            list(targets.iter().map(Target::name))
        )));
    }
    ask(targets, question)?
        .pop()
        .unwrap_or_else(|| Err(Error::config("none of your jobs is running on this host")))
}

fn ask(targets: Vec<Target>, question: Question) -> Result<Vec<Result<Answer>>> {
    let asking = async {
        let (mut tasks, mut answers) = (Tasks::new(), Vec::new());
        for target in targets {
            tasks.spawn(target.ask(question));
        }
        while let Some(answer) = tasks.join_next().await {
            answers.push(answer.expect("asking does not panic"));
        }
        answers
    };
    Ok(crate::sys::runtime()?.block_on(asking))
}

impl Target {
    fn name(&self) -> String {
        match self {
            Self::Local(LocalTarget { address, .. }) | Self::Remote(address) => escape(address),
        }
    }

    async fn ask(self, question: Question) -> Result<Answer> {
        let exchange = async {
            match &self {
                Self::Local(local) => observer::ask(local.connect().await?.into(), question).await,
                Self::Remote(address) => {
                    let (host, port) = socket::split_address(address).map_err(io::Error::other)?;
                    let secret = Config::new().secret.unwrap_or_default();
                    let stream = socket::dial_any(&[(host.into(), port)], &secret, Purpose::Observer).await;
                    observer::ask(stream.map_err(io::Error::other)?.into(), question).await
                }
            }
        };
        let limit = if question == Question::StopRecording { TIMEOUT } else { TIMEOUT / 6 };
        match timeout(limit, exchange).await {
            Err(_) => Err(Error::new(
                ErrorKind::Timeout,
                format!("{} does not answer; is it suspended?", self.name()),
            )),
            Ok(Err(cause)) => Err(Error::io(&format!("ask {}", self.name()), cause)),
            Ok(Ok(Answer::Refused(why))) => Err(Error::config(format!("{}: {}", self.name(), escape(&why)))),
            Ok(Ok(answer)) => Ok(answer),
        }
    }
}
