//! Collectives that go on while the caller computes. The engine polls the ordinary calls, in order.

use std::pin::Pin;

use serde::{Serialize, de::DeserializeOwned};

use super::{Gathered, World, started_forms::started_forms};
use crate::{
    Element, HalfFloat, Op, Pending, Result,
    engine::Started,
    net::codec,
    signature::{Kind, Signature},
};

pub(super) type BoxedCall<'a> = Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>>;

/// Makes `call`, and puts what it returns in `result`.
pub(super) fn store_in<'a, R: Send>(
    result: &'a mut R,
    call: impl Future<Output = Result<R>> + Send + 'a,
) -> BoxedCall<'a> {
    Box::pin(async move {
        *result = call.await?;
        Ok(())
    })
}

impl World {
    /// Starts an [`allreduce`](Self::allreduce) of `buffer`, and returns at once.
    ///
    /// Collectives run in the order in which they were called, so an ordinary one first waits for those
    /// that were started. Other ranks may make the same call in either way. Every started form takes
    /// its buffers by value, and its [`Pending`] gives them back, followed by any result that the call allocates.
    /// In a [`scope`](Self::scope) they may be borrowed.
    ///
    /// ```
    /// # rankwise::testing::run(2, |mut world| {
    /// let pending = world.start_allreduce(vec![1.0f32; 1024], rankwise::Op::Sum);
    /// // Compute the next layer's gradient here.
    /// assert_eq!(pending.wait().unwrap()[0], 2.0);
    /// # });
    /// ```
    #[track_caller]
    pub fn start_allreduce<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        buffer: B,
        op: Op,
    ) -> Pending<B> {
        self.start(buffer, move |world, buffer| Box::pin(world.allreduce(buffer.as_mut(), op)))
    }

    /// Has the engine poll `call`, which makes one collective.
    #[track_caller]
    pub(super) fn start<B: Send + 'static>(
        &mut self,
        buffers: B,
        call: impl for<'a> FnOnce(&'a mut World, &'a mut B) -> BoxedCall<'a> + Send + 'static,
    ) -> Pending<B> {
        let request = self.collective_request(buffers, call);
        self.submit(request)
    }

    /// Starts the request. Where there is none, its `Pending` has the world's error.
    pub(super) fn submit<B>(
        &mut self,
        (request, pending): (Option<Started<'static>>, Pending<B>),
    ) -> Pending<B> {
        if let Some(request) = request {
            self.engine.start(request);
        }
        pending
    }

    #[track_caller]
    pub(super) fn collective_request<'env, B: Send + 'env>(
        &mut self,
        buffers: B,
        call: impl for<'a> FnOnce(&'a mut World, &'a mut B) -> BoxedCall<'a> + Send + 'env,
    ) -> (Option<Started<'env>>, Pending<B>) {
        self.engine.note_caller();
        let mut world = Self {
            comm: self.comm.clone(),
            engine: self.engine.for_started(),
            starts: Vec::new(),
            is_in_step: false,
        };
        self.engine.collective_request(buffers, |mut completer| async move {
            let result = call(&mut world, completer.buffer()).await;
            completer.finish(result);
        })
    }
}

impl World {
    started_forms!('static);
}
