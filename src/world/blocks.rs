//! The collectives that give each rank a different part of the result.

use super::{Gathered, World, arguments, collectives::gather};
use crate::{
    Element, Op, Result,
    engine::{Note, Work},
    job::fault::{Fault, at_site},
    reduce::{Reducer, type_of},
    schedule::{Blocks, Collective, Widths},
    signature::{Kind, Signature},
    sys::describe_site,
};

const ONE_COUNT_EACH: Blocks<'static> = Blocks::Equal(size_of::<usize>());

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

    /// Gives `root` all ranks' `data`, which must be equally long, joined in rank order. The others get `None`.
    #[inline]
    #[track_caller]
    pub fn gather<T: Element>(
        &mut self,
        data: &[T],
        root: usize,
    ) -> impl Future<Output = Result<Option<Vec<T>>>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let is_root = self.rank() == root;
            let len = if is_root { data.len().saturating_mul(self.size()) } else { 0 };
            let all = arguments::rank("root", root, self.size()).and_then(|()| arguments::allocate(len));
            let mut all = self.engine.begin(Signature::of(Kind::Gather, data).root(root), all)?;
            let collective = Collective::Gather { blocks: Blocks::Equal(size_of_val(data)), root };
            self.engine.finish(&mut Work::new(collective, data, &mut all)).await?;
            Ok(is_root.then_some(all))
        }
    }

    /// [`gather`](Self::gather) of parts of any lengths.
    #[inline]
    #[track_caller]
    pub fn gatherv<T: Element>(
        &mut self,
        data: &[T],
        root: usize,
    ) -> impl Future<Output = Result<Option<Gathered<T>>>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let (size, is_root) = (self.size(), self.comm.rank == root);
            self.engine.begin(
                Signature::new(Kind::Gatherv).element(type_of::<T>()).root(root),
                arguments::rank("root", root, size),
            )?;
            let counts = self.gather_counts(data.len(), Note::None).await?;
            let total = self.lay_out::<T>(&counts)?;
            let mut all = self.allocate(if is_root { total } else { 0 })?;
            let collective = Collective::Gather { blocks: Blocks::Starts(&self.starts), root };
            self.engine.finish(&mut Work::new(collective, data, &mut all)).await?;
            Ok(is_root.then(|| Gathered::new(all, counts)))
        }
    }

    /// Gives rank `r` block `r` of `root`'s `data`, which must have `size() × output.len()` elements.
    ///
    /// On other ranks `data` is ignored, and may be empty.
    #[inline]
    #[track_caller]
    pub fn scatter<T: Element>(
        &mut self,
        data: &[T],
        output: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let (size, is_root) = (self.size(), self.comm.rank == root);
            let needed = if is_root { output.len().saturating_mul(size) } else { data.len() };
            let checked = arguments::rank("root", root, size)
                .and_then(|()| arguments::length("input", data.len(), needed));
            self.engine.begin(Signature::of(Kind::Scatter, output).root(root), checked)?;
            let collective = Collective::Scatter { blocks: Blocks::Equal(size_of_val(output)), root };
            self.engine.finish(&mut Work::new(collective, data, output)).await
        }
    }

    /// Cuts `root`'s `data` into parts of `counts`, and returns this rank's.
    ///
    /// On other ranks `data` and `counts` are ignored, and may be empty.
    #[inline]
    #[track_caller]
    pub fn scatterv<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        root: usize,
    ) -> impl Future<Output = Result<Vec<T>>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let (size, is_root) = (self.size(), self.comm.rank == root);
            let checked = if is_root {
                arguments::divide(data, "input", counts, size, &mut self.starts)
            } else {
                arguments::rank("root", root, size)
            };
            self.engine.begin(Signature::new(Kind::Scatterv).element(type_of::<T>()).root(root), checked)?;
            let mut told = if is_root { counts.to_vec() } else { vec![0; size] };
            self.engine
                .run(&mut gather(
                    None,
                    &mut told,
                    Blocks::Only { rank: root, len: size * size_of::<usize>() },
                ))
                .await?;
            let counts = if is_root { counts } else { &told };
            self.lay_out::<T>(counts)?;
            let mut part = self.allocate(counts[self.comm.rank])?;
            let collective = Collective::Scatter { blocks: Blocks::Starts(&self.starts), root };
            self.engine.finish(&mut Work::new(collective, data, &mut part)).await?;
            Ok(part)
        }
    }

    /// Sends block `r` of `data` to rank `r`, and puts what comes from rank `r` in block `r` of `output`.
    ///
    /// Both have the same length, a multiple of `size()`.
    #[inline]
    #[track_caller]
    pub fn alltoall<T: Element>(&mut self, data: &[T], output: &mut [T]) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let size = self.size();
            let checked = arguments::length("output", output.len(), data.len())
                .and_then(|()| arguments::share(data.len(), size));
            let blocks = Blocks::Equal(
                self.engine.begin(Signature::of(Kind::Alltoall, data), checked)? * size_of::<T>(),
            );
            self.engine.finish(&mut exchange(data, blocks, output, blocks)).await
        }
    }

    /// Sends the next `counts[r]` elements of `data` to each rank `r` in turn, and returns what the ranks sent here.
    #[inline]
    #[track_caller]
    pub fn alltoallv<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
    ) -> impl Future<Output = Result<Gathered<T>>> {
        self.engine.note_caller();
        async move {
            let incoming = self.exchange_counts(data, counts, Ok(())).await?;
            let sends = std::mem::take(&mut self.starts);
            let mut all = self.allocate_blocks(&incoming)?;
            self.engine
                .finish(&mut exchange(data, Blocks::Starts(&sends), &mut all, Blocks::Starts(&self.starts)))
                .await?;
            Ok(Gathered::new(all, incoming))
        }
    }

    /// [`alltoallv`](Self::alltoallv) into `output`, where `output_counts[r]` must be what rank `r` sends here.
    #[inline]
    #[track_caller]
    pub fn alltoallv_into<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        output: &mut [T],
        output_counts: &[usize],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            let mut starts = Vec::new();
            let fits = arguments::divide(output, "output", output_counts, self.size(), &mut starts);
            let incoming = self.exchange_counts(data, counts, fits).await?;
            if let Some(from) = (0..incoming.len()).find(|&from| incoming[from] != output_counts[from]) {
                let [sent, expected] = [incoming[from], output_counts[from]]
                    .map(|count| format!("{} × {count}", type_of::<T>()));
                let expected = expected + &at_site(&describe_site(self.engine.site()));
                let (ends, what) = (
                    [self.comm.members[from], self.comm.job_rank()],
                    format!("collective #{}, an alltoallv", self.engine.number()),
                );
                return Err(self.engine.fail(Fault::PairMismatch { ends, what, sent, expected }, None));
            }
            self.engine
                .finish(&mut exchange(data, Blocks::Starts(&self.starts), output, Blocks::Starts(&starts)))
                .await
        }
    }

    /// Begins an alltoallv, and returns how much each rank will send here.
    async fn exchange_counts<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        fits: arguments::Checked,
    ) -> Result<Vec<usize>> {
        self.engine.wait_for_started().await?;
        let size = self.size();
        let checked = arguments::divide(data, "input", counts, size, &mut self.starts).and(fits);
        self.engine.begin(Signature::new(Kind::Alltoallv).element(type_of::<T>()), checked)?;
        let mut incoming = vec![0; size];
        self.engine.run(&mut exchange(counts, ONE_COUNT_EACH, &mut incoming, ONE_COUNT_EACH)).await?;
        Ok(incoming)
    }
}

#[inline]
fn exchange<'a, T: Element>(
    input: &'a [T],
    sends: Blocks<'a>,
    output: &'a mut [T],
    receives: Blocks<'a>,
) -> Work<'a> {
    Work::new(Collective::Alltoall { sends, receives }, input, output)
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
