//! Which rank this process is, and where its coordinator is.

use std::net::{IpAddr, SocketAddr};

use super::{
    caller_store::CallerStore,
    detect,
    exchange::{Bootstrap, Channel},
    nesting::Nesting,
};
use crate::{
    Config, Error, Result,
    config::MAX_RANKS,
    net::socket::{spelled_loopback, split_address},
    text::list,
};

pub(crate) struct Identity {
    pub rank: usize,
    pub size: usize,
    /// The hosts and ports at which the coordinator may be found.
    pub addresses: Vec<(String, u16)>,
    /// Whether one of our launchers hosts the coordinator. If not, rank 0 does.
    pub launched: bool,
    /// Under another launcher, what brings the coordinator's address.
    pub bootstrap: Option<Bootstrap>,
    /// Where this rank reaches the coordinator that it has started.
    pub hosted_at: Option<SocketAddr>,
}

impl Identity {
    /// [`find`](Self::find), after the launcher that started this process has completed `config`.
    /// With a `store`, the job is one of its own, whatever has started this process.
    pub fn discover(config: &mut Config, store: Option<CallerStore>) -> Result<Option<Self>> {
        let bootstrap = match store {
            Some(store) => {
                (config.addr, config.job, config.program) = (None, None, None);
                (config.size != Some(1)).then(|| Bootstrap::new(Channel::Caller(store), false))
            }
            None if config.detect_launcher => detect::complete(config, &Nesting::ours())?,
            None => None,
        };
        match (bootstrap, config.rank, config.size) {
            (bootstrap @ Some(_), Some(rank), Some(size)) => Ok(Some(Self {
                rank,
                size,
                addresses: Vec::new(),
                launched: false,
                bootstrap,
                hosted_at: None,
            })),
            _ => Self::find(config),
        }
    }

    /// `None` for a process that is a job by itself.
    pub fn find(config: &Config) -> Result<Option<Self>> {
        let launched = config.job.is_some();
        let (rank, size, addr) = match (config.rank, config.size, &config.addr) {
            (None, None, None) => return Ok(None),
            (None | Some(0), Some(1), _) if !launched => return Ok(None),
            (Some(rank), Some(size), Some(addr)) => (rank, size, addr),
            (rank, size, addr) => {
                let all = [
                    ("RANKWISE_RANK", rank.is_some()),
                    ("RANKWISE_SIZE", size.is_some()),
                    ("RANKWISE_ADDR", addr.is_some()),
                ];
                let names =
                    |set: bool| list(all.iter().filter(|(_, is_set)| *is_set == set).map(|(name, _)| name));
                return Err(Error::config(format!(
                    "the job is half described: it has {} but lacks {}",
                    names(true),
                    names(false)
                )));
            }
        };
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::config(format!(
                "RANKWISE_SIZE is {size}, but a job has 1 to {MAX_RANKS} ranks"
            )));
        }
        // A newcomer has a number beyond those from launch. Only its launcher knows which.
        if rank >= size && (!launched || u32::try_from(rank).is_err()) {
            return Err(Error::config(format!(
                "RANKWISE_RANK is {rank}, but it must be less than RANKWISE_SIZE, {size}"
            )));
        }
        let addresses = addr.split(',').map(|one| match split_address(one)? {
            (_, 0) => Err(Error::config("RANKWISE_ADDR has port 0, but all ranks need to know the port")),
            (host, port) => Ok((host.to_owned(), port)),
        });
        Ok(Some(Self {
            rank,
            size,
            addresses: addresses.collect::<Result<_>>()?,
            launched,
            bootstrap: None,
            hosted_at: None,
        }))
    }

    /// The loopback address, if the coordinator's addresses are all such.
    pub fn loopback(&self) -> Option<IpAddr> {
        let all: Option<Vec<IpAddr>> =
            self.addresses.iter().map(|(host, _)| spelled_loopback(host)).collect();
        all?.first().copied()
    }

    /// Whether every rank is known to be on this host. A user's `localhost` does not show that, since other ranks
    /// may have been given this host's name, unless the job has no secret to let them in with.
    pub fn is_on_one_host(&self, config: &Config) -> bool {
        match &self.bootstrap {
            Some(bootstrap) => bootstrap.one_host,
            None => self.loopback().is_some() && (self.launched || config.secret.is_none()),
        }
    }

    pub fn hosts_coordinator(&self) -> bool {
        self.rank == 0 && !self.launched
    }
}
