//! A key-value store of the caller's, through which the members of a world find each other.
//!
//! The control thread needs the store, but only the caller may touch it: it can belong to an interpreter, or to one
//! thread. So the control thread sends requests, and the caller answers them while it waits in `init_with_store`.

use std::{fmt, io, time::Duration};

use tokio::sync::{mpsc, oneshot};

use crate::net::retry::Backoff;

/// Where rank 0 puts its contact.
const KEY: &str = "rankwise/contact";

/// A store that all members of a new world can reach, such as PyTorch's, Redis, etcd or a shared folder.
///
/// [`World::init_with_store`](crate::World::init_with_store) uses one key, `rankwise/contact`, for under 1 KiB of
/// text. Worlds that are being formed at the same time need stores of their own, or different prefixes in one.
/// A value left by an earlier world does no harm.
///
/// Whoever can read the store can join the world, unless its members have a [secret](crate::Config::secret).
pub trait KeyValueStore {
    /// Stores `value` under `key`, in place of any earlier one.
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value under `key`, if there is one yet. It must not wait for one: the caller asks again.
    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>>;
}

struct Request {
    /// What to set. Without it, the request is to get.
    contact: Option<String>,
    reply: oneshot::Sender<io::Result<Option<Vec<u8>>>>,
}

/// The control thread's end.
#[derive(Clone)]
pub(crate) struct CallerStore(mpsc::UnboundedSender<Request>);

/// The caller's end.
pub(crate) struct Requests(mpsc::UnboundedReceiver<Request>);

impl CallerStore {
    pub fn new() -> (Self, Requests) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), Requests(receiver))
    }

    /// Stores `ours` if there is one, and otherwise waits until there is a contact.
    pub(super) async fn exchange(&self, ours: Option<&str>) -> io::Result<String> {
        if let Some(contact) = ours {
            self.ask(ours).await?;
            return Ok(contact.into());
        }
        let mut backoff = Backoff::new(Duration::MAX, Duration::from_millis(100));
        loop {
            if let Some(value) = self.ask(None).await? {
                return Ok(String::from_utf8_lossy(&value).into_owned());
            }
            backoff.wait().await;
        }
    }

    async fn ask(&self, contact: Option<&str>) -> io::Result<Option<Vec<u8>>> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(Request { contact: contact.map(Into::into), reply });
        answer.await.map_err(|_| io::ErrorKind::Interrupted)?
    }
}

impl Requests {
    /// Answers from `store` until `joining` has ended.
    pub async fn serve_during<T>(
        mut self,
        store: &mut (impl KeyValueStore + ?Sized),
        joining: impl Future<Output = T>,
    ) -> T {
        tokio::pin!(joining);
        loop {
            tokio::select! {
                biased;
                outcome = &mut joining => return outcome,
                Some(Request { contact, reply }) = self.0.recv() => {
                    let _ = reply.send(match contact {
                        Some(contact) => store.set(KEY, contact.as_bytes()).map(|()| None),
                        None => store.get(KEY),
                    });
                }
            }
        }
    }
}

impl PartialEq for CallerStore {
    fn eq(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }
}

impl fmt::Debug for CallerStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CallerStore")
    }
}
