//! Started requests that borrow. The engine holds them as if they were `'static`, and the lender waits until it has
//! dropped them.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use super::{
    Handle,
    messages::{RecvBuffer, SendBuffer, StartedMessage},
    pending::{Completer, Pending},
    queue::{Started, StartedCollective},
};
use crate::sys::Site;

/// The requests that borrow for `'env`. Only [`with`](Self::with) makes one, so none can be forgotten.
pub(crate) struct Loans<'env> {
    /// Each ends when its request has been dropped. The program never has these, unlike the requests' own.
    returns: Vec<Pending<()>>,
    /// Invariant, so that no shorter borrow passes for one of `'env`.
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Loans<'env> {
    /// Calls `body`, and neither returns nor unwinds until the engine has dropped every request that it lent.
    pub fn with<R>(body: impl FnOnce(&mut Self) -> R) -> R {
        body(&mut Self { returns: Vec::new(), env: PhantomData })
    }

    /// Starts `request` on `engine`.
    pub fn start(&mut self, engine: &mut Handle, request: Started<'env>) {
        if self.returns.len() == self.returns.capacity() {
            self.returns.retain(|returned| !returned.is_finished());
            self.returns.reserve(self.returns.len());
        }
        let (loan, returned) = engine.completer(());
        self.returns.push(returned);
        let request = match request {
            Started::Collective(call) => Started::Collective(StartedCollective { loan: Some(loan), ..call }),
            Started::Send { to, envelope, buffer } => {
                Started::Send { to, envelope, buffer: Box::new(Lent { buffer, loan }) }
            }
            Started::Recv { from, pattern, buffer } => {
                Started::Recv { from, pattern, buffer: Box::new(Lent { buffer, loan }) }
            }
        };
        // SAFETY: only the lifetime changes. All that the request borrows is in a box that is dropped before `loan`,
        // and `Drop` below waits for that. It runs within `with`, and so within `'env`.
        engine.start(unsafe { std::mem::transmute::<Started<'env>, Started<'static>>(request) });
    }

    pub fn are_returned(&self) -> bool {
        self.returns.iter().all(Pending::is_finished)
    }
}

impl Drop for Loans<'_> {
    fn drop(&mut self) {
        for returned in self.returns.drain(..) {
            // A forked child does not wait, and has no thread that could use the request.
            let _ = returned.wait();
        }
    }
}

/// The buffer of a message. The fields are dropped in this order.
struct Lent<B: ?Sized> {
    buffer: Box<B>,
    loan: Completer<()>,
}

impl<B: StartedMessage + ?Sized> StartedMessage for Lent<B> {
    fn succeed(&mut self) {
        self.buffer.succeed();
    }

    fn is_awaited(&self) -> bool {
        self.buffer.is_awaited() || self.loan.is_awaited()
    }

    fn site(&self) -> Site {
        self.buffer.site()
    }
}

impl<B: SendBuffer + ?Sized> SendBuffer for Lent<B> {
    fn bytes(&mut self) -> &[u8] {
        self.buffer.bytes()
    }
}

impl<B: RecvBuffer + ?Sized> RecvBuffer for Lent<B> {
    fn bytes(&mut self) -> &mut [u8] {
        self.buffer.bytes()
    }

    fn set_sender(&mut self, sender: usize) {
        self.buffer.set_sender(sender);
    }
}
