//! The started collectives that a world and a scope both have.

/// Writes their methods. What they take must live for `$buffers`.
macro_rules! started_forms {
    ($buffers:lifetime) => {
        /// Starts an [`allreduce_one`](World::allreduce_one), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allreduce_one<T: Element>(&mut self, value: T, op: Op) -> Pending<T> {
            self.start(value, move |world, value| Box::pin(world.allreduce(std::slice::from_mut(value), op)))
        }

        /// Starts a [`barrier`](World::barrier), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_barrier(&mut self) -> Pending<()> {
            self.start((), |world, ()| Box::pin(world.barrier()))
        }

        /// Starts a [`broadcast`](World::broadcast), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_broadcast<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            buffer: B,
            root: usize,
        ) -> Pending<B> {
            self.start(buffer, move |world, buffer| Box::pin(world.broadcast(buffer.as_mut(), root)))
        }

        /// Starts an [`allreduce_into`](World::allreduce_into), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allreduce_into<T: Element, I, O>(
            &mut self,
            data: I,
            output: O,
            op: Op,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, output), move |world, (data, output)| {
                Box::pin(world.allreduce_into(I::as_ref(data), output.as_mut(), op))
            })
        }

        /// Starts a [`scan`](World::scan), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_scan<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            buffer: B,
            op: Op,
        ) -> Pending<B> {
            self.start(buffer, move |world, buffer| Box::pin(world.scan(buffer.as_mut(), op)))
        }

        /// Starts an [`exscan`](World::exscan), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_exscan<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            buffer: B,
            op: Op,
        ) -> Pending<B> {
            self.start(buffer, move |world, buffer| Box::pin(world.exscan(buffer.as_mut(), op)))
        }

        /// Starts an [`allgather_into`](World::allgather_into), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allgather<T: Element, I, O>(&mut self, data: I, output: O) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, output), move |world, (data, output)| {
                Box::pin(world.allgather_into(I::as_ref(data), output.as_mut()))
            })
        }

        /// Starts an [`allgather_in_place`](World::allgather_in_place), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allgather_in_place<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            buffer: B,
        ) -> Pending<B> {
            self.start(buffer, |world, buffer| Box::pin(world.allgather_in_place(buffer.as_mut())))
        }

        /// Starts an [`allgatherv`](World::allgatherv), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allgatherv<T: Element, I: AsRef<[T]> + Send + $buffers>(
            &mut self,
            data: I,
        ) -> Pending<(I, Gathered<T>)> {
            self.start((data, Gathered::empty()), move |world, (data, result)| {
                store_in(result, world.allgatherv(I::as_ref(data)))
            })
        }

        /// Starts an [`allgatherv_into`](World::allgatherv_into), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allgatherv_into<T: Element, I, O>(
            &mut self,
            data: I,
            counts: &[usize],
            output: O,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            let counts = counts.to_vec();
            self.start((data, output), move |world, (data, output)| {
                let (data, output) = (I::as_ref(data), output.as_mut());
                Box::pin(async move { world.allgatherv_into(data, &counts, output).await })
            })
        }

        /// Starts an [`allgatherv_in_place`](World::allgatherv_in_place), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allgatherv_in_place<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            buffer: B,
            counts: &[usize],
        ) -> Pending<B> {
            let counts = counts.to_vec();
            self.start(buffer, move |world, buffer| {
                Box::pin(async move { world.allgatherv_in_place(buffer.as_mut(), &counts).await })
            })
        }

        /// Starts a [`reduce`](World::reduce), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce<T: Element, I, O>(
            &mut self,
            data: I,
            output: O,
            op: Op,
            root: usize,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, output), move |world, (data, output)| {
                Box::pin(world.reduce(I::as_ref(data), output.as_mut(), op, root))
            })
        }

        /// Starts a [`reduce_in_place`](World::reduce_in_place), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_in_place<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            buffer: B,
            op: Op,
            root: usize,
        ) -> Pending<B> {
            self.start(buffer, move |world, buffer| {
                Box::pin(world.reduce_in_place(buffer.as_mut(), op, root))
            })
        }

        /// Starts a [`reduce_scatter`](World::reduce_scatter), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_scatter<T: Element, I, O>(
            &mut self,
            data: I,
            output: O,
            op: Op,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, output), move |world, (data, output)| {
                Box::pin(world.reduce_scatter(I::as_ref(data), output.as_mut(), op))
            })
        }

        /// Starts a [`reduce_scatterv`](World::reduce_scatterv), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_scatterv<T: Element, I, O>(
            &mut self,
            data: I,
            counts: &[usize],
            output: O,
            op: Op,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            let counts = counts.to_vec();
            self.start((data, output), move |world, (data, output)| {
                let (data, output) = (I::as_ref(data), output.as_mut());
                Box::pin(async move { world.reduce_scatterv(data, &counts, output, op).await })
            })
        }

        /// Starts a [`reduce_scatter_in_place`](World::reduce_scatter_in_place), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_scatter_in_place<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            buffer: B,
            op: Op,
        ) -> Pending<B> {
            self.start(buffer, move |world, buffer| {
                Box::pin(world.reduce_scatter_in_place(buffer.as_mut(), op))
            })
        }

        /// Starts a [`reduce_scatterv_in_place`](World::reduce_scatterv_in_place), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_scatterv_in_place<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            buffer: B,
            counts: &[usize],
            op: Op,
        ) -> Pending<B> {
            let counts = counts.to_vec();
            self.start(buffer, move |world, buffer| {
                Box::pin(async move { world.reduce_scatterv_in_place(buffer.as_mut(), &counts, op).await })
            })
        }

        /// Starts a [`reduce_scatter_to_f32`](World::reduce_scatter_to_f32), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_scatter_to_f32<T: HalfFloat, I, O>(
            &mut self,
            data: I,
            output: O,
            op: Op,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[f32]> + Send + $buffers,
        {
            self.start((data, output), move |world, (data, output)| {
                Box::pin(world.reduce_scatter_to_f32(I::as_ref(data), output.as_mut(), op))
            })
        }

        /// Starts a [`reduce_scatterv_to_f32`](World::reduce_scatterv_to_f32), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_scatterv_to_f32<T: HalfFloat, I, O>(
            &mut self,
            data: I,
            counts: &[usize],
            output: O,
            op: Op,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[f32]> + Send + $buffers,
        {
            let counts = counts.to_vec();
            self.start((data, output), move |world, (data, output)| {
                let (data, output) = (I::as_ref(data), output.as_mut());
                Box::pin(async move { world.reduce_scatterv_to_f32(data, &counts, output, op).await })
            })
        }

        /// Starts a [`gather`](World::gather), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_gather<T: Element, I: AsRef<[T]> + Send + $buffers>(
            &mut self,
            data: I,
            root: usize,
        ) -> Pending<(I, Option<Vec<T>>)> {
            self.start((data, None), move |world, (data, result)| {
                store_in(result, world.gather(I::as_ref(data), root))
            })
        }

        /// Starts a [`gather_into`](World::gather_into), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_gather_into<T: Element, I, O>(
            &mut self,
            data: I,
            output: O,
            root: usize,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, output), move |world, (data, output)| {
                Box::pin(world.gather_into(I::as_ref(data), output.as_mut(), root))
            })
        }

        /// Starts a [`gatherv`](World::gatherv), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_gatherv<T: Element, I: AsRef<[T]> + Send + $buffers>(
            &mut self,
            data: I,
            root: usize,
        ) -> Pending<(I, Option<Gathered<T>>)> {
            self.start((data, None), move |world, (data, result)| {
                store_in(result, world.gatherv(I::as_ref(data), root))
            })
        }

        /// Starts a [`gatherv_into`](World::gatherv_into), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_gatherv_into<T: Element, I, O>(
            &mut self,
            data: I,
            counts: &[usize],
            output: O,
            root: usize,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            let counts = counts.to_vec();
            self.start((data, output), move |world, (data, output)| {
                let (data, output) = (I::as_ref(data), output.as_mut());
                Box::pin(async move { world.gatherv_into(data, &counts, output, root).await })
            })
        }

        /// Starts a [`scatter`](World::scatter), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_scatter<T: Element, I, O>(&mut self, data: I, output: O, root: usize) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, output), move |world, (data, output)| {
                Box::pin(world.scatter(I::as_ref(data), output.as_mut(), root))
            })
        }

        /// Starts a [`scatterv`](World::scatterv), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_scatterv<T: Element, I: AsRef<[T]> + Send + $buffers>(
            &mut self,
            data: I,
            counts: &[usize],
            root: usize,
        ) -> Pending<(I, Vec<T>)> {
            let counts = counts.to_vec();
            self.start((data, Vec::new()), move |world, (data, result)| {
                let data = I::as_ref(data);
                store_in(result, async move { world.scatterv(data, &counts, root).await })
            })
        }

        /// Starts a [`scatterv_into`](World::scatterv_into), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_scatterv_into<T: Element, I, O>(
            &mut self,
            data: I,
            counts: &[usize],
            output: O,
            root: usize,
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            let counts = counts.to_vec();
            self.start((data, output), move |world, (data, output)| {
                let (data, output) = (I::as_ref(data), output.as_mut());
                Box::pin(async move { world.scatterv_into(data, &counts, output, root).await })
            })
        }

        /// Starts an [`alltoall`](World::alltoall), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_alltoall<T: Element, I, O>(&mut self, data: I, output: O) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, output), move |world, (data, output)| {
                Box::pin(world.alltoall(I::as_ref(data), output.as_mut()))
            })
        }

        /// Starts an [`alltoallv`](World::alltoallv), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_alltoallv<T: Element, I: AsRef<[T]> + Send + $buffers>(
            &mut self,
            data: I,
            counts: &[usize],
        ) -> Pending<(I, Gathered<T>)> {
            let counts = counts.to_vec();
            self.start((data, Gathered::empty()), move |world, (data, result)| {
                let data = I::as_ref(data);
                store_in(result, async move { world.alltoallv(data, &counts).await })
            })
        }

        /// Starts an [`alltoallv_into`](World::alltoallv_into), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_alltoallv_into<T: Element, I, O>(
            &mut self,
            data: I,
            counts: &[usize],
            output: O,
            output_counts: &[usize],
        ) -> Pending<(I, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            let (counts, output_counts) = (counts.to_vec(), output_counts.to_vec());
            self.start((data, output), move |world, (data, output)| {
                let (data, output) = (I::as_ref(data), output.as_mut());
                Box::pin(async move { world.alltoallv_into(data, &counts, output, &output_counts).await })
            })
        }

        /// Starts an [`allgather_list`](World::allgather_list), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allgather_list<T: Element, I, O>(
            &mut self,
            data: I,
            outputs: Vec<O>,
        ) -> Pending<(I, Vec<O>)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, outputs), move |world, (data, outputs)| {
                Box::pin(world.allgather_list(I::as_ref(data), outputs))
            })
        }

        /// Starts an [`allgather_list_in_place`](World::allgather_list_in_place), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allgather_list_in_place<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            blocks: Vec<B>,
        ) -> Pending<Vec<B>> {
            self.start(blocks, move |world, blocks| Box::pin(world.allgather_list_in_place(blocks)))
        }

        /// Starts a [`reduce_scatter_list`](World::reduce_scatter_list), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_scatter_list<T: Element, I, O>(
            &mut self,
            inputs: Vec<I>,
            output: O,
            op: Op,
        ) -> Pending<(Vec<I>, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((inputs, output), move |world, (inputs, output)| {
                let inputs = Vec::from_iter(inputs.iter().map(I::as_ref));
                Box::pin(async move { world.reduce_scatter_list(&inputs, output.as_mut(), op).await })
            })
        }

        /// Starts a [`reduce_scatter_list_in_place`](World::reduce_scatter_list_in_place), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_reduce_scatter_list_in_place<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            blocks: Vec<B>,
            op: Op,
        ) -> Pending<Vec<B>> {
            self.start(blocks, move |world, blocks| Box::pin(world.reduce_scatter_list_in_place(blocks, op)))
        }

        /// Starts a [`gather_list`](World::gather_list), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_gather_list<T: Element, I, O>(
            &mut self,
            data: I,
            outputs: Vec<O>,
            root: usize,
        ) -> Pending<(I, Vec<O>)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((data, outputs), move |world, (data, outputs)| {
                Box::pin(world.gather_list(I::as_ref(data), outputs, root))
            })
        }

        /// Starts a [`scatter_list`](World::scatter_list), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_scatter_list<T: Element, I, O>(
            &mut self,
            inputs: Vec<I>,
            output: O,
            root: usize,
        ) -> Pending<(Vec<I>, O)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((inputs, output), move |world, (inputs, output)| {
                let inputs = Vec::from_iter(inputs.iter().map(I::as_ref));
                Box::pin(async move { world.scatter_list(&inputs, output.as_mut(), root).await })
            })
        }

        /// Starts an [`alltoall_list`](World::alltoall_list), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_alltoall_list<T: Element, I, O>(
            &mut self,
            inputs: Vec<I>,
            outputs: Vec<O>,
        ) -> Pending<(Vec<I>, Vec<O>)>
        where
            I: AsRef<[T]> + Send + $buffers,
            O: AsMut<[T]> + Send + $buffers,
        {
            self.start((inputs, outputs), move |world, (inputs, outputs)| {
                let inputs = Vec::from_iter(inputs.iter().map(I::as_ref));
                Box::pin(async move { world.alltoall_list(&inputs, outputs).await })
            })
        }

        /// Starts an [`allreduce_many`](World::allreduce_many), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allreduce_many<T: Element, B: AsMut<[T]> + Send + $buffers>(
            &mut self,
            tensors: Vec<B>,
            op: Op,
        ) -> Pending<Vec<B>> {
            self.start(tensors, move |world, tensors| Box::pin(world.allreduce_many(tensors, op)))
        }

        /// Starts an [`allreduce_named`](World::allreduce_named), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allreduce_named<T: Element, N, B>(
            &mut self,
            tensors: Vec<(N, B)>,
            op: Op,
        ) -> Pending<Vec<(N, B)>>
        where
            N: AsRef<str> + Send + $buffers,
            B: AsMut<[T]> + Send + $buffers,
        {
            self.start(tensors, move |world, tensors| Box::pin(world.allreduce_named(tensors, op)))
        }

        /// Starts a [`check_same`](World::check_same), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_check_same<T: Element, B: AsRef<[T]> + Send + $buffers>(
            &mut self,
            tensors: Vec<B>,
        ) -> Pending<Vec<B>> {
            self.start(tensors, |world, tensors| {
                let slices = Vec::from_iter(tensors.iter().map(B::as_ref));
                Box::pin(async move { world.check_same(&slices).await })
            })
        }

        /// Starts a [`broadcast_value`](World::broadcast_value), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_broadcast_value<V: Serialize + DeserializeOwned + Send + $buffers>(
            &mut self,
            value: V,
            root: usize,
        ) -> Pending<V> {
            self.start(value, move |world, value| Box::pin(world.broadcast_value(value, root)))
        }

        /// Starts an [`allgather_value`](World::allgather_value), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allgather_value<V: Serialize + DeserializeOwned + Send + $buffers>(
            &mut self,
            value: V,
        ) -> Pending<(V, Vec<V>)> {
            self.start((value, Vec::new()), |world, (value, all)| {
                let shared = world.share(
                    Signature::new(Kind::AllgatherValue),
                    codec::encode_value(value),
                    0..world.size(),
                );
                store_in(all, shared)
            })
        }

        /// Starts an [`allreduce_with`](World::allreduce_with), as [`start_allreduce`](Self::start_allreduce) does.
        #[track_caller]
        pub fn start_allreduce_with<V: Serialize + DeserializeOwned + Send + $buffers>(
            &mut self,
            value: V,
            combine: impl FnMut(V, V) -> V + Send + 'static,
        ) -> Pending<V> {
            self.start(value, |world, value| {
                Box::pin(async move {
                    if let Some(combined) = world.combine(codec::encode_value(value), combine).await? {
                        *value = combined;
                    }
                    Ok(())
                })
            })
        }
    };
}
pub(super) use started_forms;
