//! Rank 0's invitation, and its ways to the other ranks.
//!
//! An invitation reads `secret@host:port,host:port`. A secret that the user has given stays out of it.

use std::{
    fs,
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener},
    os::{
        fd::RawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout_at};

use super::{pmi, torch_store::Store};
use crate::{
    Config, Error, ErrorKind, Result,
    config::Secret,
    error::Details,
    job::WARN_AFTER,
    net::socket,
    sys,
    text::{escape, seconds},
};

/// The most bytes of an invitation, and the most addresses, which keeps it within one line of PMI.
pub(super) const LONGEST: usize = 1024;
const MOST_ADDRESSES: usize = 12;

#[derive(Debug, PartialEq)]
pub(super) enum Way {
    /// The socket of a PMI-1 server, which serves once.
    Pmi(RawFd),
    Store(Store),
    /// A file in a directory that the launcher removes.
    File(PathBuf),
    /// The invitation has come, and no other will.
    Delivered(String),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Bootstrap {
    way: Way,
    one_host: bool,
    /// The number of this rank's program, once a PMI server has told it.
    pub program: OnceLock<usize>,
}

/// Where the meeting point may be found, and the job's secret.
pub(crate) type Invitation = (Vec<(String, u16)>, Secret);

impl Bootstrap {
    pub(super) fn new(way: Way, one_host: bool) -> Self {
        Self { way, one_host, program: OnceLock::new() }
    }

    /// Rank 0's part: opens a port for the meeting point, and invites the others to it.
    pub async fn invite(&mut self, config: &Config, deadline: Instant) -> Result<TcpListener> {
        let ip = if self.one_host { socket::loopback() } else { socket::ANYWHERE };
        let listener = socket::listen(ip, config.ports.clone())?;
        let bound = listener.local_addr().map_err(|cause| Error::io("host the meeting point", cause))?;
        let ips = socket::candidates(bound.ip())?.into_iter().take(MOST_ADDRESSES);
        let addresses = Vec::from_iter(ips.map(|ip| SocketAddr::new(ip, bound.port()).to_string()));
        let secret = if config.secret.is_some() { String::new() } else { sys::random_hex()? };
        let text = format!("{secret}@{}", addresses.join(","));
        self.carry(Some(&text), config, deadline).await?;
        self.way = Way::Delivered(text);
        Ok(listener)
    }

    /// Waits for an invitation. A store or a file may hold one from before a restart, or from an earlier
    /// program of the same job, so a rank that finds nobody there must ask again.
    pub async fn latest(&mut self, config: &Config, deadline: Instant) -> Result<Invitation> {
        let text = self.carry(None, config, deadline).await?;
        let invitation = read(&text, config);
        if let Way::Pmi(_) = self.way {
            self.way = Way::Delivered(text);
        }
        invitation
    }

    /// Leaves `ours` if there is one, and returns what is there.
    async fn carry(&self, ours: Option<&str>, config: &Config, deadline: Instant) -> Result<String> {
        let (attempt, who, ranks) = match &self.way {
            Way::Pmi(fd) => (format!("ask the launcher at PMI_FD={fd}"), "some rank", vec![]),
            Way::Store(store) => {
                (format!("use torchrun's store at {}:{}", store.host, store.port), "rank 0", vec![0])
            }
            Way::File(path) => (format!("use {}", path.display()), "rank 0", vec![0]),
            Way::Delivered(text) => return Ok(text.clone()),
        };
        let errand = async {
            match &self.way {
                Way::Pmi(fd) => pmi::exchange(sys::inherited_socket(*fd)?, ours, &self.program).await,
                Way::Store(store) => store.exchange(ours).await,
                Way::File(path) => through_file(path, ours).await,
                Way::Delivered(text) => Ok(text.clone()),
            }
        };
        let warn = async {
            sleep(WARN_AFTER).await;
            tracing::warn!(target: "rankwise", "{who} has not arrived at init");
            std::future::pending().await
        };
        match timeout_at(deadline, async {
            tokio::select! { text = errand => text, never = warn => never }
        })
        .await
        {
            Ok(text) => text.map_err(|cause| Error::io(&escape(&attempt), cause)),
            Err(_) => {
                let message =
                    format!("{who} has not arrived at init after {} of waiting", seconds(config.timeout));
                Err(Details { kind: ErrorKind::Timeout, ranks, message }.into_error())
            }
        }
    }
}

fn read(text: &str, config: &Config) -> Result<Invitation> {
    let garbled = || Error::config("the launcher passed on something other than the address of rank 0");
    let (secret, addresses) = text.split_once('@').ok_or_else(garbled)?;
    let addresses = addresses.split(',').map(|address| {
        let address: SocketAddr = address.parse().map_err(|_| garbled())?;
        Ok((address.ip().to_string(), address.port()))
    });
    let secret = match (&config.secret, secret) {
        (Some(given), _) => given.clone(),
        (None, "") => return Err(Error::config("rank 0 has a RANKWISE_SECRET, but this rank has none")),
        (None, made) => Secret::new(made.into()),
    };
    Ok((addresses.collect::<Result<_>>()?, secret))
}

async fn through_file(path: &Path, ours: Option<&str>) -> io::Result<String> {
    if let Some(text) = ours {
        let draft = path.with_extension(sys::random_hex().map_err(io::Error::other)?);
        fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?
            .write_all(text.as_bytes())?;
        fs::rename(draft, path)?;
    }
    let file = loop {
        match fs::File::open(path) {
            Err(cause)
                if cause.kind() == io::ErrorKind::NotFound && path.parent().is_some_and(Path::exists) =>
            {
                sleep(Duration::from_millis(10)).await
            }
            opened => break opened?,
        }
    };
    if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    io::read_to_string(file.take(LONGEST as u64))
}
