//! A client of the `TCPStore` that `torchrun` serves, for one value.

use std::io;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3C85_F7CE;
const STOP_WAITING: u8 = 0;

#[derive(Debug, PartialEq)]
pub(super) struct TorchStore {
    pub host: String,
    pub port: u16,
    /// The same after a restart: the hosts of one job count their restarts differently.
    pub key: String,
}

impl TorchStore {
    /// Sets the key to `ours` if there is one, waits until it has a value, and returns that, of up to `max_len` bytes.
    pub async fn exchange(&self, ours: Option<&str>, max_len: usize) -> io::Result<String> {
        let blob = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        let key = blob(&self.key);
        let mut request = [&[VALIDATE][..], &MAGIC.to_le_bytes()].concat();
        if let Some(value) = ours {
            request.extend([&[SET][..], &key, &blob(value)].concat());
        }
        request.extend([&[WAIT][..], &1_u64.to_le_bytes(), &key].concat());

        let wrong_server = || io::Error::other("what answers there is not that store");
        let mut stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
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
