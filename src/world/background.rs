//! Collectives that go on while the caller computes. A progress thread makes the ordinary calls, in order.

use super::{Pending, World, blocking};
use crate::{Element, Op, Result, sys, transport::wait::Mode};

impl World {
    /// Starts an [`allreduce`](Self::allreduce) of `buffer`, and returns at once.
    ///
    /// Collectives run in the order in which they were called, so an ordinary one first waits for those
    /// that were started. Other ranks may make the same call in either way.
    ///
    /// ```
    /// # rankwise::testing::run(2, |mut world| {
    /// let pending = world.start_allreduce(vec![1.0f32; 1024], rankwise::Op::Sum);
    /// // Compute the next layer's gradient here.
    /// assert_eq!(pending.wait().unwrap()[0], 2.0);
    /// # });
    /// ```
    pub fn start_allreduce<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        mut buffer: B,
        op: Op,
    ) -> Pending<B> {
        self.start(move |world| world.allreduce(buffer.as_mut(), op).map(|()| buffer))
    }

    /// Starts a [`broadcast`](Self::broadcast), as [`start_allreduce`](Self::start_allreduce) does.
    pub fn start_broadcast<T: Element, B: AsMut<[T]> + Send + 'static>(
        &mut self,
        mut buffer: B,
        root: usize,
    ) -> Pending<B> {
        self.start(move |world| world.broadcast(buffer.as_mut(), root).map(|()| buffer))
    }

    /// Starts a [`barrier`](Self::barrier), as [`start_allreduce`](Self::start_allreduce) does.
    pub fn start_barrier(&mut self) -> Pending<()> {
        self.start(blocking::World::barrier)
    }

    /// Starts an [`allgather_into`](Self::allgather_into), as [`start_allreduce`](Self::start_allreduce) does.
    pub fn start_allgather<T: Element, I, O>(&mut self, data: I, mut output: O) -> Pending<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start(move |world| world.allgather_into(data.as_ref(), output.as_mut()).map(|()| (data, output)))
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter), as [`start_allreduce`](Self::start_allreduce) does.
    pub fn start_reduce_scatter<T: Element, I, O>(
        &mut self,
        data: I,
        mut output: O,
        op: Op,
    ) -> Pending<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start(move |world| {
            world.reduce_scatter(data.as_ref(), output.as_mut(), op).map(|()| (data, output))
        })
    }

    /// Starts an [`alltoall`](Self::alltoall), as [`start_allreduce`](Self::start_allreduce) does.
    pub fn start_alltoall<T: Element, I, O>(&mut self, data: I, mut output: O) -> Pending<(I, O)>
    where
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start(move |world| world.alltoall(data.as_ref(), output.as_mut()).map(|()| (data, output)))
    }

    /// Has the progress thread run `call`, which makes one collective.
    pub(super) fn start<B: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut blocking::World) -> Result<B> + Send + 'static,
    ) -> Pending<B> {
        if let Err(error) = self.check() {
            return Pending::failed(error);
        }
        let (sender, pending) = Pending::new(&self.comm.awaited);
        let begun = self.collectives_begun();
        // With no core to spare, the work must come out of the caller's, or else two ranks' shares pile up on one.
        let cpu = sys::current_cpu().filter(|_| self.comm.load.is_eq());
        let lent = self.engine.lend(move |engine| {
            cpu.into_iter().for_each(sys::move_to);
            let mut world = blocking::World(Self::around(engine, Mode::Background));
            let _ = sender.send(call(&mut world));
            world.0.engine.take()
        });
        self.promised = begun + 1;
        lent.map_or_else(|error| Pending::failed(self.give_up(&error)), |()| pending)
    }
}
