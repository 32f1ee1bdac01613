//! The reductions whose result goes to a root, or in parts to all ranks.

use super::{World, arguments};
use crate::{
    Element, HalfFloat, Op, Result,
    engine::{Note, Work},
    reduce::{Reducer, bytes_of, bytes_of_mut, type_of},
    schedule::{Blocks, Collective, Widths},
    signature::{Kind, Signature},
};

impl World {
    /// Combines all ranks' `data` into `root`'s `output`, with the bits of [`allreduce`](Self::allreduce).
    ///
    /// On other ranks `output` is left alone, and may be empty.
    #[inline]
    #[track_caller]
    pub fn reduce<T: Element>(
        &mut self,
        data: &[T],
        output: &mut [T],
        op: Op,
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let checked = arguments::rank("root", root, self.size()).and_then(|()| {
                arguments::length(
                    "output",
                    output.len(),
                    if self.rank() == root { data.len() } else { output.len() },
                )?;
                Reducer::new(type_of::<T>(), op, self.size())
            });
            let reducer = self.engine.begin(Signature::of(Kind::Reduce, data).op(op).root(root), checked)?;
            self.engine
                .finish(&mut reduce_blocks(
                    data,
                    output,
                    Blocks::Only { rank: root, len: size_of_val(data) },
                    reducer,
                ))
                .await
        }
    }

    /// [`reduce`](Self::reduce) that leaves the result in `root`'s `data`.
    ///
    /// On other ranks `data` stays as it is. Any rank may call `reduce` instead.
    #[inline]
    #[track_caller]
    pub fn reduce_in_place<T: Element>(
        &mut self,
        data: &mut [T],
        op: Op,
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let checked = arguments::rank("root", root, self.size())
                .and_then(|()| Reducer::new(type_of::<T>(), op, self.size()));
            let reducer = self.engine.begin(Signature::of(Kind::Reduce, data).op(op).root(root), checked)?;
            let blocks = Blocks::Only { rank: root, len: size_of_val(data) };
            self.engine.finish(&mut reduce_blocks_in_place(data, blocks, reducer)).await
        }
    }

    /// Combines all ranks' `data`, and gives rank `r` block `r` of the result.
    ///
    /// `data` must have `size() × output.len()` elements. The bits are those of [`allreduce`](Self::allreduce).
    #[inline]
    #[track_caller]
    pub fn reduce_scatter<T: Element>(
        &mut self,
        data: &[T],
        output: &mut [T],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let fits = arguments::length("input", data.len(), output.len().saturating_mul(self.size()));
            let checked = fits.and_then(|()| Reducer::new(type_of::<T>(), op, self.size()));
            let reducer = self.engine.begin(Signature::of(Kind::ReduceScatter, data).op(op), checked)?;
            let blocks = Blocks::Equal(size_of_val(output));
            self.engine.finish(&mut reduce_blocks(data, output, blocks, reducer)).await
        }
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in which rank `r` gets `counts[r]` elements. All pass the same `counts`.
    #[inline]
    #[track_caller]
    pub fn reduce_scatterv<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        output: &mut [T],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let checked =
                arguments::divide(data, "input", counts, self.size(), &mut self.starts).and_then(|()| {
                    arguments::length("output", output.len(), counts[self.rank()])?;
                    Reducer::new(type_of::<T>(), op, self.size())
                });
            let reducer = self
                .engine
                .begin(Signature::of(Kind::ReduceScatterv, data).op(op).counts(counts), checked)?;
            self.engine
                .finish(
                    &mut reduce_blocks(data, output, Blocks::Starts(&self.starts), reducer)
                        .noting(Note::Counts(counts)),
                )
                .await
        }
    }

    /// [`reduce_scatter`](Self::reduce_scatter) that leaves rank `r`'s result in block `r` of `data`.
    ///
    /// The length must be a multiple of `size()`. The other blocks stay as they are.
    /// [`allgather_in_place`](Self::allgather_in_place) has the same layout. Other ranks may call `reduce_scatter` instead.
    ///
    /// ```
    /// # rankwise::testing::run(2, |mut world| {
    /// let mut data = [1, 2, 3, 4];
    /// world.reduce_scatter_in_place(&mut data, rankwise::Op::Sum).unwrap();
    /// assert_eq!(data, [[2, 4, 3, 4], [1, 2, 6, 8]][world.rank()]);
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn reduce_scatter_in_place<T: Element>(
        &mut self,
        data: &mut [T],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let checked = arguments::share(data.len(), self.size())
                .and_then(|block| Ok((block, Reducer::new(type_of::<T>(), op, self.size())?)));
            let (block, reducer) =
                self.engine.begin(Signature::of(Kind::ReduceScatter, data).op(op), checked)?;
            self.engine
                .finish(&mut reduce_blocks_in_place(data, Blocks::Equal(block * size_of::<T>()), reducer))
                .await
        }
    }

    /// [`reduce_scatter_in_place`](Self::reduce_scatter_in_place) in which block `r` has `counts[r]` elements.
    ///
    /// All pass the same `counts`. [`allgatherv_in_place`](Self::allgatherv_in_place) has the same layout.
    #[inline]
    #[track_caller]
    pub fn reduce_scatterv_in_place<T: Element>(
        &mut self,
        data: &mut [T],
        counts: &[usize],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let checked = arguments::divide(data, "input", counts, self.size(), &mut self.starts)
                .and_then(|()| Reducer::new(type_of::<T>(), op, self.size()));
            let reducer = self
                .engine
                .begin(Signature::of(Kind::ReduceScatterv, data).op(op).counts(counts), checked)?;
            let work = reduce_blocks_in_place(data, Blocks::Starts(&self.starts), reducer);
            self.engine.finish(&mut work.noting(Note::Counts(counts))).await
        }
    }

    /// [`reduce_scatter`](Self::reduce_scatter) of `f16` or `bf16`, with a result that is never rounded to that type.
    ///
    /// The bits are those of a `reduce_scatter` of the same values as `f32`, but the elements travel as 16 bits.
    /// Partial results, where an algorithm sends any, are `f32`.
    ///
    /// ```
    /// use rankwise::{Op, half::bf16};
    ///
    /// # rankwise::testing::run(2, |mut world| {
    /// let gradient = [bf16::from_f32([256.0, 1.0][world.rank()]); 2];
    /// let mut shard = [0.0];
    /// world.reduce_scatter_to_f32(&gradient, &mut shard, Op::Sum).unwrap();
    /// assert_eq!(shard, [257.0], "which no bf16 can hold");
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn reduce_scatter_to_f32<T: HalfFloat>(
        &mut self,
        data: &[T],
        output: &mut [f32],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let fits = arguments::length("input", data.len(), output.len().saturating_mul(self.size()));
            let checked = fits.and_then(|()| Reducer::widening(type_of::<T>(), op, self.size()));
            let reducer = self.engine.begin(Signature::of(Kind::ReduceScatterToF32, data).op(op), checked)?;
            let blocks = Blocks::Equal(size_of_val(output));
            self.engine.finish(&mut reduce_to_f32(data, output, blocks, reducer)).await
        }
    }

    /// [`reduce_scatter_to_f32`](Self::reduce_scatter_to_f32) in which rank `r` gets `counts[r]` elements. All pass
    /// the same `counts`.
    #[inline]
    #[track_caller]
    pub fn reduce_scatterv_to_f32<T: HalfFloat>(
        &mut self,
        data: &[T],
        counts: &[usize],
        output: &mut [f32],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let checked =
                arguments::divide(data, "input", counts, self.size(), &mut self.starts).and_then(|()| {
                    arguments::length("output", output.len(), counts[self.rank()])?;
                    arguments::lay_out::<f32>(counts, &mut self.starts)?;
                    Reducer::widening(type_of::<T>(), op, self.size())
                });
            let call = Signature::of(Kind::ReduceScattervToF32, data).op(op).counts(counts);
            let reducer = self.engine.begin(call, checked)?;
            let work = reduce_to_f32(data, output, Blocks::Starts(&self.starts), reducer);
            self.engine.finish(&mut work.noting(Note::Counts(counts))).await
        }
    }
}

#[inline]
fn reduce_blocks<'a, T: Element>(
    input: &'a [T],
    output: &'a mut [T],
    blocks: Blocks<'a>,
    reducer: Reducer,
) -> Work<'a> {
    let widths = Widths::of(type_of::<T>());
    Work::new(Collective::ReduceScatter { blocks, widths }, input, output).reducing(reducer)
}

#[inline]
fn reduce_blocks_in_place<'a, T: Element>(
    data: &'a mut [T],
    blocks: Blocks<'a>,
    reducer: Reducer,
) -> Work<'a> {
    let widths = Widths::of(type_of::<T>());
    Work::new(Collective::ReduceScatterInPlace { blocks, widths }, &[], data).reducing(reducer)
}

/// The `blocks` are those of the results.
#[inline]
fn reduce_to_f32<'a, T: HalfFloat>(
    input: &'a [T],
    output: &'a mut [f32],
    blocks: Blocks<'a>,
    reducer: Reducer,
) -> Work<'a> {
    let collective = Collective::ReduceScatterWidening { blocks, widths: Widths::of(type_of::<T>()) };
    Work::new(collective, bytes_of(input), bytes_of_mut(output)).reducing(reducer)
}
