//! Messages from one rank to another.

use std::{
    marker::PhantomData,
    sync::{Arc, atomic::Ordering},
};

use tokio::sync::oneshot;
use tracing::Instrument;

use super::{Guard, Pending, World, arguments, lent::Lent};
use crate::{
    Element, Error, Result,
    job::fault::Fault,
    mail::{
        Counter, Envelope, Message, Parcel,
        post::{Errand, Post, Receiving},
    },
    reduce::{bytes_of, bytes_of_mut, type_of},
    signature::{Kind, Signature},
    sys::{block_on, lock},
    telemetry::stats::CallStats,
    transport::wait::Mode,
};

/// A world's post, made when it is first used.
pub(super) struct Office {
    pub post: Lent<Post>,
    counter: Arc<Counter>,
    stats: Arc<CallStats>,
}

impl World {
    /// Sends `data` to rank `to`, whose [`recv`](Self::recv) with this `tag` gets it.
    ///
    /// It returns at once while the messages that `to` has not yet received from this rank total at most
    /// 256 KiB, each counting 64 bytes extra. Beyond that it waits for the `recv`. Ranks that would wait
    /// for each other for ever get [`ErrorKind::Deadlock`](crate::ErrorKind::Deadlock).
    pub async fn send<T: Element>(&mut self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.exchange(Signature::of(Kind::Send, data), Some((to, envelope(data, tag), bytes_of(data))), None)
            .await
    }

    /// Receives the oldest message with this `tag` from rank `from`. Other tags may be received before or after it.
    ///
    /// The message must have the type and the length of `data`, or it is a mismatch.
    pub async fn recv<T: Element>(&mut self, data: &mut [T], from: usize, tag: u32) -> Result<()> {
        let call = Signature::of(Kind::Recv, data);
        self.exchange(call, None, Some(Receiving::new(from, envelope(data, tag), bytes_of_mut(data)))).await
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at the same time, so that a ring of them cannot deadlock.
    pub async fn send_recv<T: Element, U: Element>(
        &mut self,
        data: &[T],
        to: usize,
        output: &mut [U],
        from: usize,
        tag: u32,
    ) -> Result<()> {
        let recv = Receiving::new(from, envelope(output, tag), bytes_of_mut(output));
        self.exchange(
            Signature::of(Kind::SendRecv, data),
            Some((to, envelope(data, tag), bytes_of(data))),
            Some(recv),
        )
        .await
    }

    /// Starts a [`send`](Self::send) of `buffer`, and returns at once.
    ///
    /// It keeps its place among this rank's messages. No other call waits for it, except [`close`](Self::close).
    /// At most 65,536 may be waiting for one rank to receive them.
    pub fn start_send<T: Element, B: AsRef<[T]> + Send + 'static>(
        &mut self,
        buffer: B,
        to: usize,
        tag: u32,
    ) -> Pending<B> {
        if let Err(error) =
            self.open_office(&Signature::of(Kind::Send, buffer.as_ref()), &[("receiver", Some(to))])
        {
            return Pending::failed(error);
        }
        let (sender, pending) = Pending::new(&self.comm.awaited);
        let envelope = envelope(buffer.as_ref(), tag);
        let parcel = Box::new(Started { buffer, sender, element: PhantomData });
        self.comm.tell(to);
        lock(&self.office().counter.messages).push_back((to, Message { envelope, parcel: Some(parcel) }));
        // A courier that is already out may be asleep.
        self.comm.inbox.ring_bells();
        self.call_courier().map_or_else(Pending::failed, |()| pending)
    }

    /// Waits until every message has gone.
    pub(super) async fn flush_messages(&mut self) -> Result<()> {
        if self.office.is_none() {
            Ok(())
        } else {
            self.exchange(Signature::new(Kind::Send), None, None).await
        }
    }

    async fn exchange(
        &mut self,
        call: Signature,
        send: Option<(usize, Envelope, &[u8])>,
        recv: Option<Receiving<'_>>,
    ) -> Result<()> {
        let to = send.map(|(to, ..)| to);
        self.open_office(&call, &[("receiver", to), ("sender", recv.as_ref().map(|recv| recv.from))])?;
        let bytes = send.map_or(0, |(_, envelope, _)| envelope.len)
            + recv.as_ref().map_or(0, |recv| recv.envelope.len);
        let peer = self.job_rank(recv.as_ref().map(|recv| recv.from).or(to).unwrap_or(self.rank()));
        self.office().stats.wait_for(peer);
        self.office().stats.begin(&call);
        let mut errand = Errand { call, collectives: self.collectives_begun(), send, recv };
        let (mode, span) = (self.mode, call.span(self.rank()));
        self.posting = Some(call);
        let guard = Guard(self);
        let outcome = async {
            guard.0.recall_courier().await?;
            to.inspect(|&to| guard.0.comm.tell(to));
            guard.0.office().post.get().run(mode, &mut errand).await
        };
        let outcome = outcome.instrument(span).await;
        guard.0.posting = None;
        guard.0.office().stats.end(&call, bytes);
        outcome?;
        if guard.0.office().post.get().has_work() { guard.0.call_courier() } else { Ok(()) }
    }

    fn open_office(&mut self, call: &Signature, peers: &[(&str, Option<usize>)]) -> Result<()> {
        self.check()?;
        let checked = |&(role, peer): &(&str, Option<usize>)| {
            peer.map_or(Ok(()), |peer| arguments::rank(role, peer, self.size()))
        };
        if let Err(why) = peers.iter().try_for_each(checked) {
            return Err(
                self.confess(Fault::Invalid { rank: self.comm.job_rank(), call: call.title(), why }, call)
            );
        }
        if self.office.is_none() {
            let counter = Arc::<Counter>::default();
            let post = Post::new(self.comm.clone(), counter.clone()).map_err(|error| self.give_up(&error))?;
            self.office =
                Some(Office { post: Lent::new(Box::new(post)), counter, stats: self.comm.stats(false) });
        }
        Ok(())
    }

    fn office(&mut self) -> &mut Office {
        self.office.as_mut().expect("`open_office` comes first")
    }

    /// Fails the messages that have not gone.
    pub(super) fn abandon_messages(&mut self, error: &Error) {
        let Some(Office { post, .. }) = &mut self.office else { return };
        match post.at_home() {
            Some(post) => post.abandon(error),
            None => {
                let error = error.clone();
                let _ = post.lend(move |mut post| {
                    post.abandon(&error);
                    post
                });
            }
        }
    }

    fn call_courier(&mut self) -> Result<()> {
        let deliver = |mut post: Box<Post>| {
            // An error reaches those who wait for the messages, and breaks the world.
            let _ = block_on(post.run(Mode::Background, &mut Errand::flush(0)));
            post
        };
        self.office().post.lend(deliver).map_err(|error| self.give_up(&error))
    }

    async fn recall_courier(&mut self) -> Result<()> {
        if self.office().post.at_home().is_none() {
            self.office().counter.recalled.store(true, Ordering::Relaxed);
            self.comm.inbox.ring_bells();
            self.office().post.reclaim().await?;
            self.office().counter.recalled.store(false, Ordering::Relaxed);
        }
        Ok(())
    }
}

fn envelope<T: Element>(data: &[T], tag: u32) -> Envelope {
    Envelope { tag, element: type_of::<T>(), len: size_of_val(data) }
}

/// The buffer of a `start_send`.
struct Started<T, B> {
    buffer: B,
    sender: oneshot::Sender<Result<B>>,
    element: PhantomData<T>,
}

impl<T: Element, B: AsRef<[T]> + Send> Parcel for Started<T, B> {
    fn bytes(&self) -> &[u8] {
        bytes_of(self.buffer.as_ref())
    }

    fn settle(self: Box<Self>, outcome: Result<()>) {
        let Self { buffer, sender, .. } = *self;
        let _ = sender.send(outcome.map(|()| buffer));
    }
}
