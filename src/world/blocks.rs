//! The collectives that move a different block to or from each rank: gather, scatter and alltoall.

use super::{Gathered, World, arguments, collectives::gather};
use crate::{
    Element, Error, Result,
    engine::{Note, Work},
    job::fault::{Fault, at_site},
    reduce::{ElementType, type_of},
    schedule::{Blocks, Collective},
    signature::{Kind, Signature},
    sys::describe_site,
};

const ONE_COUNT_EACH: Blocks<'static> = Blocks::Equal(size_of::<usize>());

impl World {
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

    /// [`gather`](Self::gather) into `root`'s `output`, which must have `size() × data.len()` elements.
    ///
    /// On other ranks `output` is left alone, and may be empty.
    #[inline]
    #[track_caller]
    pub fn gather_into<T: Element>(
        &mut self,
        data: &[T],
        output: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let (size, is_root) = (self.size(), self.comm.rank == root);
            let needed = if is_root { data.len().saturating_mul(size) } else { output.len() };
            let checked = arguments::rank("root", root, size)
                .and_then(|()| arguments::length("output", output.len(), needed));
            self.engine.begin(Signature::of(Kind::Gather, data).root(root), checked)?;
            let collective = Collective::Gather { blocks: Blocks::Equal(size_of_val(data)), root };
            self.engine.finish(&mut Work::new(collective, data, output)).await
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

    /// [`gatherv`](Self::gatherv) into `root`'s `output`, where `counts[r]` must be the length of rank `r`'s `data`.
    ///
    /// On other ranks `counts` is ignored and `output` is left alone. Both may be empty there.
    #[inline]
    #[track_caller]
    pub fn gatherv_into<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        output: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let (size, is_root) = (self.size(), self.comm.rank == root);
            let checked = if is_root {
                arguments::divide(output, "output", counts, size, &mut self.starts)
                    .and_then(|()| arguments::length("input", data.len(), counts[root]))
            } else {
                arguments::rank("root", root, size)
            };
            self.engine.begin(Signature::new(Kind::Gatherv).element(type_of::<T>()).root(root), checked)?;
            let incoming = self.gather_counts(data.len(), Note::None).await?;
            if is_root {
                self.expect_counts("a gatherv", &incoming, counts)?;
            }
            self.lay_out::<T>(&incoming)?;
            let collective = Collective::Gather { blocks: Blocks::Starts(&self.starts), root };
            self.engine.finish(&mut Work::new(collective, data, output)).await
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
            let count = self.broadcast_counts(data, counts, None, root).await?;
            let mut part = self.allocate(count)?;
            let collective = Collective::Scatter { blocks: Blocks::Starts(&self.starts), root };
            self.engine.finish(&mut Work::new(collective, data, &mut part)).await?;
            Ok(part)
        }
    }

    /// [`scatterv`](Self::scatterv) into `output`, whose length must be `root`'s count for this rank.
    #[inline]
    #[track_caller]
    pub fn scatterv_into<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        output: &mut [T],
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            let count = self.broadcast_counts(data, counts, Some(output.len()), root).await?;
            if count != output.len() {
                return Err(self.wrong_count("a scatterv", root, count, output.len()));
            }
            let collective = Collective::Scatter { blocks: Blocks::Starts(&self.starts), root };
            self.engine.finish(&mut Work::new(collective, data, output)).await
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
            let mut sends = Vec::new();
            let checked = arguments::divide(data, "input", counts, self.size(), &mut sends);
            let incoming = self.exchange_counts(type_of::<T>(), counts, checked).await?;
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
            let checked = arguments::divide(data, "input", counts, self.size(), &mut self.starts).and(fits);
            let incoming = self.exchange_counts(type_of::<T>(), counts, checked).await?;
            self.expect_counts("an alltoallv", &incoming, output_counts)?;
            self.engine
                .finish(&mut exchange(data, Blocks::Starts(&self.starts), output, Blocks::Starts(&starts)))
                .await
        }
    }

    /// Begins a scatterv, lays out `root`'s counts, and returns this rank's.
    async fn broadcast_counts<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        output_len: Option<usize>,
        root: usize,
    ) -> Result<usize> {
        self.engine.wait_for_started().await?;
        let (size, is_root) = (self.size(), self.comm.rank == root);
        let checked = if is_root {
            arguments::divide(data, "input", counts, size, &mut self.starts).and_then(|()| {
                output_len.map_or(Ok(()), |len| arguments::length("output", len, counts[root]))
            })
        } else {
            arguments::rank("root", root, size)
        };
        self.engine.begin(Signature::new(Kind::Scatterv).element(type_of::<T>()).root(root), checked)?;
        let mut told = if is_root { counts.to_vec() } else { vec![0; size] };
        self.engine
            .run(&mut gather(None, &mut told, Blocks::Only { rank: root, len: size * size_of::<usize>() }))
            .await?;
        let counts = if is_root { counts } else { &told };
        self.lay_out::<T>(counts)?;
        Ok(counts[self.comm.rank])
    }

    /// Fails `call` unless every rank sends here what is `expected` of it.
    pub(super) fn expect_counts(&mut self, call: &str, incoming: &[usize], expected: &[usize]) -> Result<()> {
        match (0..incoming.len()).find(|&from| incoming[from] != expected[from]) {
            Some(from) => Err(self.wrong_count(call, from, incoming[from], expected[from])),
            None => Ok(()),
        }
    }

    #[cold]
    fn wrong_count(&mut self, call: &str, from: usize, sent: usize, expected: usize) -> Error {
        let signature = self.engine.signature();
        let [sent, expected] =
            [sent, expected].map(|count| signature.len(count).contents().unwrap_or_default());
        let expected = expected + &at_site(&describe_site(self.engine.site()));
        let ends = [self.comm.members[from], self.comm.job_rank()];
        let what = format!("collective #{}, {call}", signature.number);
        self.engine.fail(
            Fault::PairMismatch { ends, collective: Some(signature.number), what, sent, expected },
            None,
        )
    }

    /// Begins an alltoallv, and returns how much each rank will send here.
    pub(super) async fn exchange_counts(
        &mut self,
        element: ElementType,
        counts: &[usize],
        checked: arguments::Checked,
    ) -> Result<Vec<usize>> {
        self.engine.wait_for_started().await?;
        self.engine.begin(Signature::new(Kind::Alltoallv).element(element), checked)?;
        let mut incoming = vec![0; self.size()];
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
