//! Started calls on borrowed buffers.

use std::{
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    Gathered, World, blocking,
    started::{BoxedCall, store_in},
    started_forms::started_forms,
};
use crate::{
    Element, HalfFloat, Op, Pending, Result,
    engine::{Loans, Mode, Started},
    net::codec,
    signature::{Kind, Signature},
};

/// A world whose `start_` calls may borrow whatever was there before the scope began, for `'env`.
/// [`blocking::World::scope`] makes one.
///
/// Waiting for a call gives its buffers back, to compute on or to lend to another call, while later calls go on.
/// Buffers that are passed by value work too. Every other call is that of the [`blocking::World`].
///
/// ```
/// # rankwise::testing::run(2, |mut world| -> rankwise::Result<()> {
/// // Each rank has its own half of every layer, and needs the whole of one at a time.
/// let halves = [[1.0f32; 4], [2.0; 4], [3.0; 4]];
/// let (mut first, mut second) = ([0.0; 8], [0.0; 8]);
/// let total = world.scope(|scope| {
///     let (mut total, mut spare) = (0.0, &mut second);
///     let mut arriving = scope.start_allgather(&halves[0], &mut first);
///     for next in &halves[1..] {
///         let prefetch = scope.start_allgather(next, spare);
///         let (_, layer) = arriving.wait()?;
///         total += layer.iter().sum::<f32>(); // The next layer arrives meanwhile.
///         (arriving, spare) = (prefetch, layer);
///     }
///     Ok(total + arriving.wait()?.1.iter().sum::<f32>())
/// })?;
/// assert_eq!(total, 48.0);
/// # Ok(()) }).into_iter().for_each(Result::unwrap);
/// ```
///
/// What the scope itself has made would not last long enough, so move it into the call instead of lending it:
///
/// ```compile_fail,E0597
/// # let mut world = rankwise::blocking::World::init().unwrap();
/// world.scope(|scope| {
///     let mut local = [1.0f32; 4];
///     std::mem::forget(scope.start_allreduce(&mut local, rankwise::Op::Sum));
///     Ok(())
/// });
/// ```
///
/// Until the scope ends, only its `Pending` leads to a buffer that was lent:
///
/// ```compile_fail,E0506
/// # let mut world = rankwise::blocking::World::init().unwrap();
/// let mut data = [1.0f32; 4];
/// world.scope(|scope| {
///     std::mem::forget(scope.start_allreduce(&mut data, rankwise::Op::Sum));
///     data[0] = 2.0;
///     Ok(())
/// });
/// ```
pub struct Scope<'scope, 'env> {
    world: &'scope mut blocking::World,
    loans: &'scope mut Loans<'env>,
}

impl blocking::World {
    /// Calls `body` with a [`Scope`], whose started calls may borrow their buffers, and then waits for those calls.
    ///
    /// It waits whether their `Pending`s were kept, dropped or forgotten, and also when `body` returns an error.
    /// If `body` succeeds but the world is broken by then, the result is the world's error. To pass on an error of
    /// your own, return it inside `Ok`.
    ///
    /// ```
    /// # rankwise::testing::run(2, |mut world| -> rankwise::Result<()> {
    /// let mut gradient = vec![1.0f32; 1000];
    /// world.scope(|scope| {
    ///     for layer in gradient.chunks_mut(100).rev() {
    ///         layer.fill(2.0); // The backward pass, while the layers above are being summed.
    ///         drop(scope.start_allreduce(layer, rankwise::Op::Sum));
    ///     }
    ///     Ok(())
    /// })?;
    /// assert_eq!(gradient, [4.0; 1000]);
    /// # Ok(()) }).into_iter().for_each(Result::unwrap);
    /// ```
    ///
    /// # Panics
    ///
    /// If `body` does. Calls that are still running then end without waiting for the other ranks, which get
    /// [`ErrorKind::RankLost`](crate::ErrorKind::RankLost), even if the panic is caught.
    pub fn scope<'env, R>(&mut self, body: impl FnOnce(&mut Scope<'_, 'env>) -> Result<R>) -> Result<R> {
        let outcome = Loans::with(|loans| {
            let outcome = catch_unwind(AssertUnwindSafe(|| body(&mut Scope { world: self, loans })));
            if !loans.are_returned() {
                self.0.engine.leave_to_background(outcome.is_err());
            }
            outcome
        });
        let result = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        self.0.engine.check_after_background()?;
        Ok(result)
    }
}

impl World {
    /// [`blocking::World::scope`]: started calls on borrowed buffers. **It blocks the thread** until they have ended,
    /// and the calls in `body` are those of the blocking world.
    ///
    /// It cannot be `async`. Safe code may poll a future once and then `mem::forget` it, which ends its borrows and
    /// runs no destructor, so the progress thread would go on writing to memory that is freed. A function cannot be
    /// left in that way.
    ///
    /// So call it where you would run the computing that it overlaps, such as in tokio's `block_in_place`. A task
    /// that must not block can move its buffers into [`start_allreduce`](Self::start_allreduce) and its like.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> rankwise::Result<()> {
    /// let mut world = rankwise::World::init().await?;
    /// let mut weights = [0.5f32; 64];
    /// let (lower, upper) = weights.split_at_mut(32);
    /// let sum = tokio::task::block_in_place(|| {
    ///     world.scope(|scope| {
    ///         let lower = scope.start_broadcast(lower, 0);
    ///         drop(scope.start_broadcast(upper, 0));
    ///         Ok(lower.wait()?.iter().sum::<f32>())
    ///     })
    /// })?;
    /// assert_eq!(sum, 16.0);
    /// world.close().await
    /// # }
    /// ```
    pub fn scope<'env, R>(&mut self, body: impl FnOnce(&mut Scope<'_, 'env>) -> Result<R>) -> Result<R> {
        let mode = std::mem::replace(&mut self.engine.mode, Mode::Blocking);
        let outcome = catch_unwind(AssertUnwindSafe(|| self.as_blocking().scope(body)));
        self.engine.mode = mode;
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    #[allow(unsafe_code)]
    fn as_blocking(&mut self) -> &mut blocking::World {
        // SAFETY: that is a `repr(transparent)` wrapper of this type.
        unsafe { &mut *std::ptr::from_mut(self).cast() }
    }
}

impl<'env> Scope<'_, 'env> {
    /// Starts an [`allreduce`](World::allreduce) of `buffer`, as [`World::start_allreduce`] does, but may borrow it.
    #[track_caller]
    pub fn start_allreduce<T: Element, B: AsMut<[T]> + Send + 'env>(
        &mut self,
        buffer: B,
        op: Op,
    ) -> Pending<B> {
        self.start(buffer, move |world, buffer| Box::pin(world.allreduce(buffer.as_mut(), op)))
    }

    started_forms!('env);

    /// Starts a [`send`](World::send) of `buffer`, as [`World::start_send`] does, but may borrow it.
    #[track_caller]
    pub fn start_send<T: Element, B: AsRef<[T]> + Send + 'env>(
        &mut self,
        buffer: B,
        to: usize,
        tag: u32,
    ) -> Pending<B> {
        let request = self.world.0.send_request(buffer, to, tag);
        self.submit(request)
    }

    /// Starts a [`recv`](World::recv) into `buffer`, as [`World::start_recv`] does, but may borrow it.
    #[track_caller]
    pub fn start_recv<T: Element, B: AsMut<[T]> + Send + 'env>(
        &mut self,
        buffer: B,
        from: usize,
        tag: u32,
    ) -> Pending<B> {
        let request = self.world.0.recv_request(buffer, from, tag);
        self.submit(request)
    }

    /// Starts a [`recv_any`](World::recv_any) into `buffer`, as [`World::start_recv_any`] does, but may borrow it.
    #[track_caller]
    pub fn start_recv_any<T: Element, B: AsMut<[T]> + Send + 'env>(
        &mut self,
        buffer: B,
        tag: u32,
    ) -> Pending<(B, usize)> {
        let request = self.world.0.recv_any_request(buffer, tag);
        self.submit(request)
    }

    #[track_caller]
    fn start<B: Send + 'env>(
        &mut self,
        buffers: B,
        call: impl for<'a> FnOnce(&'a mut World, &'a mut B) -> BoxedCall<'a> + Send + 'env,
    ) -> Pending<B> {
        let request = self.world.0.collective_request(buffers, call);
        self.submit(request)
    }

    fn submit<B>(&mut self, (request, pending): (Option<Started<'env>>, Pending<B>)) -> Pending<B> {
        if let Some(request) = request {
            self.loans.start(&mut self.world.0.engine, request);
        }
        pending
    }
}

impl Deref for Scope<'_, '_> {
    type Target = blocking::World;

    fn deref(&self) -> &blocking::World {
        self.world
    }
}

impl DerefMut for Scope<'_, '_> {
    fn deref_mut(&mut self) -> &mut blocking::World {
        self.world
    }
}

impl std::fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scope").field("world", &self.world).finish_non_exhaustive()
    }
}
