//! Carries the coordinator's *contact* from rank 0 to the other ranks, through the launcher.
//!
//! A contact reads `secret@host:port,host:port`. A secret that the user has given stays out of it.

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

use super::{pmi, torch_store::TorchStore};
use crate::{
    Config, Error, ErrorKind, Result,
    config::Secret,
    job::{WARN_AFTER, fault::describe_late},
    net::socket,
    sys,
    text::escape,
};

/// The most bytes of a contact, and the most addresses, which keeps it within one line of PMI.
const MAX_CONTACT: usize = 1024;
const MAX_ADDRESSES: usize = 12;

#[derive(Debug, PartialEq)]
pub(super) enum Channel {
    /// The socket of a PMI-1 server, which serves once.
    Pmi(RawFd),
    Store(TorchStore),
    /// A file in a directory that the launcher removes.
    File(PathBuf),
    /// The contact has come, and no other will.
    Delivered(String),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Bootstrap {
    channel: Channel,
    one_host: bool,
    /// The number of this rank's program, once a PMI server has told it.
    pub program: OnceLock<usize>,
}

/// Where the coordinator may be found, and the job's secret.
pub(crate) type Contact = (Vec<(String, u16)>, Secret);

impl Bootstrap {
    pub(super) fn new(channel: Channel, one_host: bool) -> Self {
        Self { channel, one_host, program: OnceLock::new() }
    }

    /// Rank 0's part: opens a port for the coordinator, and publishes its contact.
    pub async fn publish(&mut self, config: &Config, deadline: Instant) -> Result<TcpListener> {
        let ip = if self.one_host { socket::loopback() } else { socket::ANYWHERE };
        let listener = socket::listen(ip, config.ports.clone())?;
        let bound = listener.local_addr().map_err(|cause| Error::io("host the coordinator", cause))?;
        let ips = socket::candidates(bound.ip())?.into_iter().take(MAX_ADDRESSES);
        let addresses = Vec::from_iter(ips.map(|ip| SocketAddr::new(ip, bound.port()).to_string()));
        let secret = if config.secret.is_some() { String::new() } else { sys::random_hex()? };
        let text = format!("{secret}@{}", addresses.join(","));
        self.exchange(Some(&text), config, deadline).await?;
        self.channel = Channel::Delivered(text);
        Ok(listener)
    }

    /// Waits for a contact. A store or a file may hold one from before a restart, or from an earlier
    /// program of the same job, so a rank that finds nobody there must ask again.
    pub async fn look_up(&mut self, config: &Config, deadline: Instant) -> Result<Contact> {
        let text = self.exchange(None, config, deadline).await?;
        let contact = read(&text, config);
        if let Channel::Pmi(_) = self.channel {
            self.channel = Channel::Delivered(text);
        }
        contact
    }

    /// Stores `ours` if there is one, and returns what is there.
    async fn exchange(&self, ours: Option<&str>, config: &Config, deadline: Instant) -> Result<String> {
        let (attempt, who, ranks) = match &self.channel {
            Channel::Pmi(fd) => (format!("ask the launcher at PMI_FD={fd}"), "some rank", vec![]),
            Channel::Store(store) => {
                (format!("use torchrun's store at {}:{}", store.host, store.port), "rank 0", vec![0])
            }
            Channel::File(path) => (format!("use {}", path.display()), "rank 0", vec![0]),
            Channel::Delivered(text) => return Ok(text.clone()),
        };
        let exchange = async {
            match &self.channel {
                Channel::Pmi(fd) => {
                    pmi::exchange(sys::inherited_socket(*fd)?, ours, &self.program, MAX_CONTACT).await
                }
                Channel::Store(store) => store.exchange(ours, MAX_CONTACT).await,
                Channel::File(path) => through_file(path, ours).await,
                Channel::Delivered(text) => Ok(text.clone()),
            }
        };
        let warn = async {
            sleep(WARN_AFTER).await;
            tracing::warn!(target: "rankwise", "{who} has not arrived at init");
            std::future::pending().await
        };
        match timeout_at(deadline, async {
            tokio::select! { text = exchange => text, never = warn => never }
        })
        .await
        {
            Ok(text) => text.map_err(|cause| Error::io(&escape(&attempt), cause)),
            Err(_) => {
                let message = describe_late(who, 1, "not arrived at init", config.timeout);
                Err(Error::blaming(ErrorKind::Timeout, ranks, message))
            }
        }
    }
}

fn read(text: &str, config: &Config) -> Result<Contact> {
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
    io::read_to_string(file.take(MAX_CONTACT as u64))
}
