//! The collectives whose blocks are separate slices, one for each rank.

use super::{
    World,
    arguments::{self, Checked},
};
use crate::{
    Element, Op, Result,
    engine::{Lists, Note, Work},
    reduce::{ElementType, Reducer},
    schedule::{Blocks, Collective, Widths},
    signature::{Kind, Signature},
};

impl World {
    /// Puts rank `r`'s `data` in `outputs[r]`, on every rank. Their lengths may differ, but all ranks pass the same ones.
    ///
    /// The list forms use each slice where it lies, with no joined copy. If the lengths are equal, other ranks may call
    /// [`allgather`](Self::allgather) instead, and otherwise [`allgatherv_into`](Self::allgatherv_into).
    ///
    /// ```
    /// # rankwise::testing::run(2, |mut world| {
    /// let mut shards = [vec![0; 1], vec![0; 2]];
    /// world.allgather_list(&vec![7; world.rank() + 1], &mut shards).unwrap();
    /// assert_eq!(shards, [vec![7], vec![7, 7]]);
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn allgather_list<T: Element>(
        &mut self,
        data: &[T],
        outputs: &mut [impl AsMut<[T]>],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move { self.allgather_lists(Lists::new([data], outputs.iter_mut().map(AsMut::as_mut)), false).await }
    }

    /// [`allgather_list`](Self::allgather_list) where rank `r`'s part is already `blocks[r]`.
    #[inline]
    #[track_caller]
    pub fn allgather_list_in_place<T: Element>(
        &mut self,
        blocks: &mut [impl AsMut<[T]>],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move { self.allgather_lists(Lists::new([], blocks.iter_mut().map(AsMut::as_mut)), true).await }
    }

    /// Combines all ranks' `inputs[r]` into rank `r`'s `output`. Their lengths may differ, but all ranks pass the same ones.
    ///
    /// If the lengths are equal, other ranks may call [`reduce_scatter`](Self::reduce_scatter) instead, and otherwise
    /// [`reduce_scatterv`](Self::reduce_scatterv).
    #[inline]
    #[track_caller]
    pub fn reduce_scatter_list<T: Element>(
        &mut self,
        inputs: &[impl AsRef<[T]>],
        output: &mut [T],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.reduce_scatter_lists(Lists::new(inputs.iter().map(AsRef::as_ref), [output]), op, false).await
        }
    }

    /// [`reduce_scatter_list`](Self::reduce_scatter_list) that leaves rank `r`'s result in `blocks[r]`. The other
    /// blocks stay as they are.
    #[inline]
    #[track_caller]
    pub fn reduce_scatter_list_in_place<T: Element>(
        &mut self,
        blocks: &mut [impl AsMut<[T]>],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.reduce_scatter_lists(Lists::new([], blocks.iter_mut().map(AsMut::as_mut)), op, true).await
        }
    }

    /// Puts rank `r`'s `data` in `root`'s `outputs[r]`. All are equally long.
    ///
    /// On other ranks `outputs` is left alone, and may be empty. Any rank may call [`gather`](Self::gather) instead.
    #[inline]
    #[track_caller]
    pub fn gather_list<T: Element>(
        &mut self,
        data: &[T],
        outputs: &mut [impl AsMut<[T]>],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let mut lists = Lists::new([data], outputs.iter_mut().map(AsMut::as_mut));
            let checked = self.check_root_list("output", lists.output_counts(), data.len(), root);
            self.engine.begin(Signature::of(Kind::Gather, data).root(root), checked)?;
            let collective = Collective::Gather { blocks: Blocks::Equal(size_of_val(data)), root };
            self.engine.finish(&mut Work::on_lists(collective, &mut lists)).await
        }
    }

    /// Puts `root`'s `inputs[r]` in rank `r`'s `output`. All are equally long.
    ///
    /// On other ranks `inputs` is ignored, and may be empty. Any rank may call [`scatter`](Self::scatter) instead.
    #[inline]
    #[track_caller]
    pub fn scatter_list<T: Element>(
        &mut self,
        inputs: &[impl AsRef<[T]>],
        output: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let (call, len) = (Signature::of(Kind::Scatter, output).root(root), output.len());
            let collective = Collective::Scatter { blocks: Blocks::Equal(size_of_val(output)), root };
            let mut lists = Lists::new(inputs.iter().map(AsRef::as_ref), [output]);
            let checked = self.check_root_list("input", lists.input_counts(), len, root);
            self.engine.begin(call, checked)?;
            self.engine.finish(&mut Work::on_lists(collective, &mut lists)).await
        }
    }

    /// Sends `inputs[r]` to rank `r`, and puts what comes from rank `r` in `outputs[r]`, which must be as long as that.
    ///
    /// Other ranks may call [`alltoallv`](Self::alltoallv) instead.
    #[inline]
    #[track_caller]
    pub fn alltoall_list<T: Element>(
        &mut self,
        inputs: &[impl AsRef<[T]>],
        outputs: &mut [impl AsMut<[T]>],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.alltoall_lists(Lists::new(
                inputs.iter().map(AsRef::as_ref),
                outputs.iter_mut().map(AsMut::as_mut),
            ))
            .await
        }
    }

    async fn allgather_lists(&mut self, mut lists: Lists<'_>, in_place: bool) -> Result<()> {
        self.engine.wait_for_started().await?;
        let layout = Layout::new(lists.output_counts(), lists.element);
        let own = lists.input_counts().first().copied();
        let call = match layout.equal {
            Some(len) => Signature::new(Kind::Allgather).element(lists.element).len(len),
            None => layout.whole(Kind::AllgathervInto),
        };
        self.engine.begin(call, self.check_list("output", &layout, own.map(|len| ("input", len))))?;
        let collective = Collective::Allgather { blocks: layout.blocks(), in_place };
        self.engine.finish(&mut Work::on_lists(collective, &mut lists).noting(layout.note())).await
    }

    async fn reduce_scatter_lists(&mut self, mut lists: Lists<'_>, op: Op, in_place: bool) -> Result<()> {
        self.engine.wait_for_started().await?;
        let (inputs, outputs, element) = (lists.input_counts(), lists.output_counts(), lists.element);
        let own = (!in_place).then(|| ("output", outputs[0]));
        let layout = Layout::new(if in_place { outputs } else { inputs }, element);
        let kind = if layout.equal.is_some() { Kind::ReduceScatter } else { Kind::ReduceScatterv };
        let checked =
            self.check_list("input", &layout, own).and_then(|()| Reducer::new(element, op, self.size()));
        let reducer = self.engine.begin(layout.whole(kind).op(op), checked)?;
        let (blocks, widths) = (layout.blocks(), Widths::of(element));
        let collective = match in_place {
            true => Collective::ReduceScatterInPlace { blocks, widths },
            false => Collective::ReduceScatter { blocks, widths },
        };
        let work = Work::on_lists(collective, &mut lists).reducing(reducer);
        self.engine.finish(&mut work.noting(layout.note())).await
    }

    async fn alltoall_lists(&mut self, mut lists: Lists<'_>) -> Result<()> {
        let element = lists.element;
        let [sent, received] =
            [lists.input_counts(), lists.output_counts()].map(|counts| Layout::new(counts, element));
        let checked = self.check_list("input", &sent, None).and(self.check_list("output", &received, None));
        let incoming = self.exchange_counts(element, &sent.counts, checked).await?;
        self.expect_counts("an alltoallv", &incoming, &received.counts)?;
        // Even if our blocks are equal, other ranks' may not be.
        let collective = Collective::Alltoall {
            sends: Blocks::Starts(&sent.starts),
            receives: Blocks::Starts(&received.starts),
        };
        self.engine.finish(&mut Work::on_lists(collective, &mut lists)).await
    }

    /// Checks that a list has a slice for each rank, and that the buffer for this rank's `own` block fits.
    fn check_list(&self, name: &str, layout: &Layout, own: Option<(&str, usize)>) -> Checked {
        arguments::slices(name, layout.counts.len(), self.size())?;
        own.map_or(Ok(()), |(name, len)| arguments::length(name, len, layout.counts[self.rank()]))
    }

    /// Checks that `root` has a slice of `len` for each rank.
    fn check_root_list(&self, name: &str, counts: Vec<usize>, len: usize, root: usize) -> Checked {
        if self.rank() != root {
            return arguments::rank("root", root, self.size());
        }
        arguments::slices(name, counts.len(), self.size())?;
        match counts.iter().position(|&count| count != len) {
            Some(rank) => arguments::length(&format!("{name} for rank {rank}"), counts[rank], len),
            None => Ok(()),
        }
    }
}

/// A list's slices as the blocks of one buffer.
struct Layout {
    element: ElementType,
    counts: Vec<usize>,
    /// In bytes, and then the end.
    starts: Vec<usize>,
    /// The count of all, if they have the same.
    equal: Option<usize>,
}

impl Layout {
    fn new(counts: Vec<usize>, element: ElementType) -> Self {
        let mut starts = vec![0];
        for (index, count) in counts.iter().enumerate() {
            starts.push(starts[index] + count * element.size());
        }
        let equal = counts.first().copied().filter(|first| counts.iter().all(|count| count == first));
        Self { element, counts, starts, equal }
    }

    /// A call with the length of all blocks.
    fn whole(&self, kind: Kind) -> Signature {
        let call = Signature::new(kind).element(self.element).len(self.counts.iter().sum());
        if self.equal.is_some() { call } else { call.counts(&self.counts) }
    }

    fn blocks(&self) -> Blocks<'_> {
        self.equal.map_or(Blocks::Starts(&self.starts), |count| Blocks::Equal(count * self.element.size()))
    }

    fn note(&self) -> Note<'_> {
        if self.equal.is_some() { Note::None } else { Note::Counts(&self.counts) }
    }
}
