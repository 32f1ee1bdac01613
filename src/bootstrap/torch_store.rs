//! A client of the `TCPStore` that `torchrun` serves, for one value and a counter.

use std::{io, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3C85_F7CE;
const STOP_WAITING: u8 = 0;

#[derive(Debug, PartialEq)]
pub(super) struct TorchStore {
    pub host: String,
    pub port: u16,
    /// The same after a restart: the hosts of one job count their restarts differently.
    pub key: String,
    pub may_restart: bool,
}

fn blob(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl TorchStore {
    async fn connect(&self) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
        stream.set_nodelay(true)?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_le_bytes()].concat()).await?;
        Ok(stream)
    }

    /// For rank 0: how many workers have been rank 0 before this one. Each worker leads a session, so one that calls
    /// `init` again, or runs a second program, counts once.
    pub async fn count_restarts(&self) -> Option<u32> {
        const PATIENCE: Duration = Duration::from_secs(10);
        let session = rustix::process::getsid(None).ok().filter(|_| self.may_restart)?;
        let count = async {
            let mut stream = self.connect().await?;
            let mut add = async |name: &str, amount: i64| {
                let key = blob(&format!("{}/{name}", self.key));
                stream.write_all(&[&[ADD][..], &key, &amount.to_le_bytes()].concat()).await?;
                stream.read_i64_le().await
            };
            let worker = format!("worker/{}/{}", crate::sys::host_name(), session.as_raw_nonzero());
            let is_new = add(&worker, 1).await? == 1;
            add("workers", is_new.into()).await
        };
        u32::try_from(tokio::time::timeout(PATIENCE, count).await.ok()?.ok()?).ok()?.checked_sub(1)
    }

    /// Sets the key to `ours` if there is one, waits until it has a value, and returns that, of up to `max_len` bytes.
    pub async fn exchange(&self, ours: Option<&str>, max_len: usize) -> io::Result<String> {
        let key = blob(&self.key);
        let mut request = Vec::new();
        if let Some(value) = ours {
            request.extend([&[SET][..], &key, &blob(value)].concat());
        }
        request.extend([&[WAIT][..], &1_u64.to_le_bytes(), &key].concat());

        let wrong_server = || io::Error::other("what answers there is not that store");
        let mut stream = self.connect().await?;
        stream.write_all(&request).await?;
        if stream.read_u8().await? != STOP_WAITING {
            return Err(wrong_server());
        }
        stream.write_all(&[&[GET][..], &key].concat()).await?;
        let len = Some(stream.read_u64_le().await?)
            .filter(|&len| len <= max_len as u64)
            .ok_or_else(wrong_server)?;
        let mut value = vec![0; len as usize];
        stream.read_exact(&mut value).await?;
        String::from_utf8(value).map_err(|_| wrong_server())
    }
}
