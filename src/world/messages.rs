//! Messages from one rank to another.

use super::{World, arguments};
use crate::{
    Element, Pending, Result,
    engine::{Envelope, Exchange, FromAny, Pattern, Started, Typed},
    signature::{Kind, Signature},
};

impl World {
    /// Sends `data` to rank `to`, whose [`recv`](Self::recv) with this `tag` gets it.
    ///
    /// It returns at once while the messages that `to` has not yet received from this rank total at most
    /// 256 KiB, each counting 64 bytes extra. Beyond that eager limit it waits for the `recv`. Ranks that would wait
    /// for each other for ever get [`ErrorKind::Deadlock`](crate::ErrorKind::Deadlock).
    ///
    /// Once it has returned `Ok`, the message can be received however late, even after this process has ended.
    #[inline]
    #[track_caller]
    pub fn send<T: Element>(&mut self, data: &[T], to: usize, tag: u32) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            let envelope = self.envelope(data, tag);
            let mut exchange = Exchange::new(envelope.pattern().signature(Kind::Send));
            exchange.set_send(data, to, envelope);
            self.check_message(&exchange.signature, Some(to), None)?;
            self.engine.exchange(&mut exchange).await
        }
    }

    /// Receives the oldest message with this `tag` from rank `from`. Other tags may be received before or after it.
    ///
    /// The message must have the type and the length of `data`, or it is a mismatch.
    #[inline]
    #[track_caller]
    pub fn recv<T: Element>(
        &mut self,
        mut data: &mut [T],
        from: usize,
        tag: u32,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            let pattern = self.envelope(data, tag).pattern();
            let mut exchange = Exchange::new(pattern.signature(Kind::Recv));
            exchange.set_recv(&mut data, Some(from), pattern);
            self.check_message(&exchange.signature, None, Some(from))?;
            self.engine.exchange(&mut exchange).await
        }
    }

    /// [`recv`](Self::recv) from whichever rank sends this `tag` first. Returns that rank.
    ///
    /// Of several messages that are here already it takes the one that was seen first, and it passes no rank over
    /// for ever. Ranks that have left are no error until all have.
    ///
    /// ```
    /// # rankwise::testing::run(3, |mut world| {
    /// if world.rank() > 0 {
    ///     return world.send(&[10 * world.rank()], 0, 7).unwrap();
    /// }
    /// for _ in 1..world.size() {
    ///     let mut result = [0];
    ///     let worker = world.recv_any(&mut result, 7).unwrap();
    ///     assert_eq!(result, [10 * worker]);
    /// }
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn recv_any<T: Element>(
        &mut self,
        mut data: &mut [T],
        tag: u32,
    ) -> impl Future<Output = Result<usize>> {
        self.engine.note_caller();
        async move {
            let pattern = self.envelope(data, tag).pattern();
            let mut exchange = Exchange::new(pattern.signature(Kind::RecvAny));
            exchange.set_recv(&mut data, None, pattern);
            self.check_message(&exchange.signature, None, None)?;
            self.engine.exchange(&mut exchange).await?;
            Ok(exchange.sender().expect("a message has matched"))
        }
    }

    /// [`recv`](Self::recv) of a message of any length.
    #[inline]
    #[track_caller]
    pub fn recv_vec<T: Element>(&mut self, from: usize, tag: u32) -> impl Future<Output = Result<Vec<T>>> {
        self.engine.note_caller();
        async move {
            let (mut data, pattern) =
                (Vec::new(), Pattern { len: None, ..self.envelope::<T>(&[], tag).pattern() });
            let mut exchange = Exchange::new(pattern.signature(Kind::RecvVec));
            exchange.set_recv(&mut data, Some(from), pattern);
            self.check_message(&exchange.signature, None, Some(from))?;
            self.engine.exchange(&mut exchange).await?;
            Ok(data)
        }
    }

    /// A [`send`](Self::send) and a [`recv`](Self::recv) at the same time, so that a ring of them cannot deadlock.
    #[inline]
    #[track_caller]
    pub fn send_recv<T: Element, U: Element>(
        &mut self,
        data: &[T],
        to: usize,
        mut output: &mut [U],
        from: usize,
        tag: u32,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            let (envelope, pattern) = (self.envelope(data, tag), self.envelope(output, tag).pattern());
            let mut exchange = Exchange::new(envelope.pattern().signature(Kind::SendRecv));
            exchange.set_send(data, to, envelope);
            exchange.set_recv(&mut output, Some(from), pattern);
            self.check_message(&exchange.signature, Some(to), Some(from))?;
            self.engine.exchange(&mut exchange).await
        }
    }

    /// Starts a [`send`](Self::send) of `buffer`, and returns at once.
    ///
    /// It keeps its place among this rank's messages. No other call waits for it, except [`close`](Self::close), and
    /// it cannot time out until somebody does. At most 65,536 may be waiting for one rank to receive them.
    #[track_caller]
    pub fn start_send<T: Element, B: AsRef<[T]> + Send + 'static>(
        &mut self,
        buffer: B,
        to: usize,
        tag: u32,
    ) -> Pending<B> {
        let request = self.send_request(buffer, to, tag);
        self.submit(request)
    }

    #[track_caller]
    pub(super) fn send_request<'a, T: Element, B: AsRef<[T]> + Send + 'a>(
        &mut self,
        buffer: B,
        to: usize,
        tag: u32,
    ) -> (Option<Started<'a>>, Pending<B>) {
        let envelope = self.envelope(buffer.as_ref(), tag);
        let call = envelope.pattern().signature(Kind::Send);
        self.engine.note_caller();
        let (completer, pending) = self.engine.message_completer(buffer, call, to, envelope.len);
        let is_valid = self.check_message(&call, Some(to), None).is_ok();
        (is_valid.then(|| Started::Send { to, envelope, buffer: Typed::<T, B>::new(completer) }), pending)
    }

    /// Starts a [`recv`](Self::recv) into `buffer`, and returns at once.
    ///
    /// Receives match in the order in which they were called. No other call waits for it, except
    /// [`close`](Self::close), and it cannot time out until somebody does.
    ///
    /// ```
    /// # rankwise::testing::run(2, |mut world| {
    /// let peer = 1 - world.rank();
    /// let theirs = world.start_recv(vec![0usize; 100_000], peer, 0);
    /// world.send(&vec![world.rank(); 100_000], peer, 0).unwrap();
    /// assert_eq!(theirs.wait().unwrap()[0], peer);
    /// # });
    /// ```
    #[track_caller]
    pub fn start_recv<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        buffer: B,
        from: usize,
        tag: u32,
    ) -> Pending<B> {
        let request = self.recv_request(buffer, from, tag);
        self.submit(request)
    }

    #[track_caller]
    pub(super) fn recv_request<'a, T: Element, B: AsMut<[T]> + Send + 'a>(
        &mut self,
        mut buffer: B,
        from: usize,
        tag: u32,
    ) -> (Option<Started<'a>>, Pending<B>) {
        let envelope = self.envelope(buffer.as_mut(), tag);
        let pattern = envelope.pattern();
        let call = pattern.signature(Kind::Recv);
        self.engine.note_caller();
        let (completer, pending) = self.engine.message_completer(buffer, call, from, envelope.len);
        let is_valid = self.check_message(&call, None, Some(from)).is_ok();
        (
            is_valid.then(|| Started::Recv {
                from: Some(from),
                pattern,
                buffer: Typed::<T, B>::new(completer),
            }),
            pending,
        )
    }

    /// Starts a [`recv_any`](Self::recv_any) into `buffer`, as [`start_recv`](Self::start_recv) does. The
    /// [`Pending`] gives the buffer back, with the sender.
    ///
    /// A message goes to it only if no other kind of receive is waiting for that message when it comes.
    #[track_caller]
    pub fn start_recv_any<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        buffer: B,
        tag: u32,
    ) -> Pending<(B, usize)> {
        let request = self.recv_any_request(buffer, tag);
        self.submit(request)
    }

    #[track_caller]
    pub(super) fn recv_any_request<'a, T: Element, B: AsMut<[T]> + Send + 'a>(
        &mut self,
        mut buffer: B,
        tag: u32,
    ) -> (Option<Started<'a>>, Pending<(B, usize)>) {
        let envelope = self.envelope(buffer.as_mut(), tag);
        let pattern = envelope.pattern();
        let call = pattern.signature(Kind::RecvAny);
        self.engine.note_caller();
        let (completer, pending) =
            self.engine.message_completer((buffer, 0), call, self.rank(), envelope.len);
        let is_valid = self.check_message(&call, None, None).is_ok();
        (
            is_valid.then(|| Started::Recv { from: None, pattern, buffer: FromAny::<T, B>::new(completer) }),
            pending,
        )
    }

    #[inline(always)]
    fn envelope<T: Element>(&self, data: &[T], tag: u32) -> Envelope {
        Envelope::of(data, self.engine.datatype, tag)
    }

    #[inline(always)]
    fn check_message(&mut self, call: &Signature, to: Option<usize>, from: Option<usize>) -> Result<()> {
        self.engine.check()?;
        let check =
            |role, peer: Option<usize>| peer.map_or(Ok(()), |peer| arguments::rank(role, peer, self.size()));
        check("receiver", to).and_then(|()| check("sender", from)).map_err(|why| self.refuse(*call, why))?;
        self.engine.check_message_verdict(call, [to, from])
    }
}
