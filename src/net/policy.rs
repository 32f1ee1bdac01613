//! Which connections are encrypted.
//!
//! | connection | encrypted |
//! |---|---|
//! | over a Unix socket | never |
//! | a link or a service | if the user asks |
//! | to the coordinator or its store | unless both ends hold the same socket pair of one kernel |
//! | any other | always |
//!
//! That exception keeps the start of an unoptimised build quick, whose key exchange takes a hundred times as long.

use sha2::{Digest, Sha256};
use tokio::net::TcpStream;

use super::purpose::Purpose;
use crate::sys;

/// A digest of a connection's two addresses, its network namespace and its kernel's boot. Its ends get the same one
/// only if nothing lies between them: a loopback address alone does not show that, since it may lead into a tunnel.
pub(crate) type SocketId = [u8; 16];

/// What an end has that does not know, or does not ask.
const NO_ID: SocketId = [0; 16];

/// One end's part in the choice.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    is_network: bool,
    encrypts_data: bool,
    pub(super) socket_id: SocketId,
}

impl Policy {
    pub const UNIX: Self = Self { is_network: false, encrypts_data: false, socket_id: NO_ID };

    pub fn tcp(encrypts_data: bool) -> Self {
        Self { is_network: true, encrypts_data, socket_id: NO_ID }
    }

    /// Lets `stream` stay plain if it turns out not to leave the kernel.
    pub(super) fn sparing(self, stream: &TcpStream) -> Self {
        Self { socket_id: socket_id(stream).unwrap_or(NO_ID), ..self }
    }

    /// `theirs` is the other end's [`SocketId`].
    pub(super) fn encrypts(self, purpose: Purpose, theirs: SocketId) -> bool {
        let is_direct = theirs == self.socket_id && theirs != NO_ID;
        self.is_network
            && match purpose {
                Purpose::Link(_) | Purpose::Service => self.encrypts_data,
                Purpose::Coordinator | Purpose::Store => !is_direct,
                Purpose::Agent { .. } | Purpose::Observer => true,
            }
    }

    /// Whether a listener agrees to a dialler's choice. The dialler has compared the ids, and its proof covers ours.
    pub(super) fn allows(self, purpose: Purpose, encrypt: bool) -> bool {
        [self.socket_id, NO_ID].into_iter().any(|theirs| self.encrypts(purpose, theirs) == encrypt)
    }
}

fn socket_id(stream: &TcpStream) -> Option<SocketId> {
    let ends = [stream.local_addr().ok()?, stream.peer_addr().ok()?];
    let [ours, theirs] = ends.map(|end| (end.ip().to_canonical(), end.port()));
    let is_local = ours.0 == theirs.0 || theirs.0.is_loopback();
    let network = is_local.then(sys::network_id).filter(|network| !network.is_empty())?;
    Sha256::digest(format!("{network} {:?} {:?}", ours.min(theirs), ours.max(theirs))).first_chunk().copied()
}

#[cfg(all(test, target_os = "linux", not(rankwise_portable)))]
mod tests {
    use super::*;
    use crate::net::socket;

    #[test]
    fn only_the_two_ends_of_one_connection_spare_it_and_only_for_a_rank() {
        crate::sys::runtime().unwrap().block_on(async {
            let listener =
                tokio::net::TcpListener::from_std(socket::listen(socket::loopback(), None).unwrap()).unwrap();
            let connect = async || {
                let near = socket::connect(listener.local_addr().unwrap()).await.unwrap();
                [near, listener.accept().await.unwrap().0].map(|end| Policy::tcp(true).sparing(&end))
            };
            let ([near, far], [_, other]) = (connect().await, connect().await);
            assert!(!near.encrypts(Purpose::Store, far.socket_id) && far.allows(Purpose::Store, false));
            assert!(near.encrypts(Purpose::Store, other.socket_id) && other.allows(Purpose::Store, true));
            for purpose in [Purpose::Agent { index: 1 }, Purpose::Observer, Purpose::Service] {
                assert!(near.encrypts(purpose, far.socket_id) && !far.allows(purpose, false));
            }
            let far_away = Policy::tcp(false);
            assert!(
                far_away.encrypts(Purpose::Coordinator, NO_ID)
                    && !far_away.allows(Purpose::Coordinator, false)
            );
        });
    }
}
