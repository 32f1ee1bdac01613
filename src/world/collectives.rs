//! The collectives that give every rank the whole result.

use super::{Gathered, World, arguments};
use crate::{
    Element, Op, Result,
    engine::{Note, Work},
    reduce::{Reducer, type_of},
    schedule::{Blocks, Collective, Widths},
    signature::{Kind, Signature},
};

impl World {
    /// Returns once every rank has called it.
    #[inline]
    #[track_caller]
    pub fn barrier(&mut self) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            self.engine.begin(Signature::new(Kind::Barrier), Ok(()))?;
            self.engine.finish(&mut Work::barrier()).await
        }
    }

    /// Copies `root`'s `data` into every other rank's, which must be as long.
    ///
    /// The root too waits until all have arrived, to learn whether they agree.
    #[inline]
    #[track_caller]
    pub fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            self.engine.begin(
                Signature::of(Kind::Broadcast, data).root(root),
                arguments::rank("root", root, self.size()),
            )?;
            let blocks = Blocks::Only { rank: root, len: size_of_val(data) };
            self.engine.finish(&mut gather(None, data, blocks)).await
        }
    }

    /// Combines all ranks' `data`, element by element, in place.
    ///
    /// Every rank gets the same bits, in every run and on every transport: see [`Op`] for the order.
    #[inline]
    #[track_caller]
    pub fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        self.combine_in_place(data, op)
    }

    async fn combine_in_place<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.engine.wait_for_started().await?;
        let element = type_of::<T>();
        let reducer = Reducer::new(element, op, self.size());
        let reducer = self.engine.begin(Signature::of(Kind::Allreduce, data).op(op), reducer)?;
        let collective = Collective::Allreduce { len: size_of_val(data), widths: Widths::of(element) };
        self.engine.finish(&mut Work::new(collective, &[], data).reducing(reducer)).await
    }

    /// [`allreduce`](Self::allreduce) out of place: `data` stays as it is, and `output` must be as long.
    ///
    /// Other ranks may call `allreduce` instead.
    #[inline]
    #[track_caller]
    pub fn allreduce_into<T: Element>(
        &mut self,
        data: &[T],
        output: &mut [T],
        op: Op,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let element = type_of::<T>();
            let checked = arguments::length("output", output.len(), data.len())
                .and_then(|()| Reducer::new(element, op, self.size()));
            let reducer = self.engine.begin(Signature::of(Kind::Allreduce, data).op(op), checked)?;
            let collective =
                Collective::AllreduceInto { len: size_of_val(data), widths: Widths::of(element) };
            self.engine.finish(&mut Work::new(collective, data, output).reducing(reducer)).await
        }
    }

    /// [`allreduce`](Self::allreduce) of one value.
    #[inline]
    #[track_caller]
    pub fn allreduce_one<T: Element>(&mut self, mut value: T, op: Op) -> impl Future<Output = Result<T>> {
        self.engine.note_caller();
        async move {
            self.combine_in_place(std::slice::from_mut(&mut value), op).await?;
            Ok(value)
        }
    }

    /// Returns all ranks' `data`, which must be equally long, joined in rank order.
    #[inline]
    #[track_caller]
    pub fn allgather<T: Element>(&mut self, data: &[T]) -> impl Future<Output = Result<Vec<T>>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let all = arguments::allocate(data.len().saturating_mul(self.size()));
            let mut all = self.engine.begin(Signature::of(Kind::Allgather, data), all)?;
            self.engine.finish(&mut gather(Some(data), &mut all, Blocks::Equal(size_of_val(data)))).await?;
            Ok(all)
        }
    }

    /// [`allgather`](Self::allgather) into `output`, which must have `size() × data.len()` elements.
    #[inline]
    #[track_caller]
    pub fn allgather_into<T: Element>(
        &mut self,
        data: &[T],
        output: &mut [T],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let fits = arguments::length("output", output.len(), data.len().saturating_mul(self.size()));
            self.engine.begin(Signature::of(Kind::Allgather, data), fits)?;
            self.engine.finish(&mut gather(Some(data), output, Blocks::Equal(size_of_val(data)))).await
        }
    }

    /// [`allgather`](Self::allgather) where rank `r`'s part is already block `r` of `data`.
    ///
    /// The length must be a multiple of `size()`.
    #[inline]
    #[track_caller]
    pub fn allgather_in_place<T: Element>(&mut self, data: &mut [T]) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let call = Signature::of(Kind::Allgather, data).len(data.len() / self.size());
            let block = self.engine.begin(call, arguments::share(data.len(), self.size()))?;
            self.engine.finish(&mut gather(None, data, Blocks::Equal(block * size_of::<T>()))).await
        }
    }

    /// Returns all ranks' `data`, of any lengths, joined in rank order.
    #[inline]
    #[track_caller]
    pub fn allgatherv<T: Element>(&mut self, data: &[T]) -> impl Future<Output = Result<Gathered<T>>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            self.engine.begin(Signature::new(Kind::Allgatherv).element(type_of::<T>()), Ok(()))?;
            let counts = self.gather_counts(data.len(), Note::None).await?;
            let mut all = self.allocate_blocks(&counts)?;
            self.engine.finish(&mut gather(Some(data), &mut all, Blocks::Starts(&self.starts))).await?;
            Ok(Gathered::new(all, counts))
        }
    }

    /// [`allgatherv`](Self::allgatherv) into `output`, when all ranks know every rank's count.
    ///
    /// `data` must have `counts[rank()]` elements, and `output` their sum.
    #[inline]
    #[track_caller]
    pub fn allgatherv_into<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        output: &mut [T],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let fits = arguments::divide(output, "output", counts, self.size(), &mut self.starts)
                .and_then(|()| arguments::length("input", data.len(), counts[self.rank()]));
            self.engine.begin(Signature::of(Kind::AllgathervInto, output).counts(counts), fits)?;
            self.engine
                .finish(
                    &mut gather(Some(data), output, Blocks::Starts(&self.starts))
                        .noting(Note::Counts(counts)),
                )
                .await
        }
    }

    /// [`allgatherv_into`](Self::allgatherv_into) where each rank's part is already in its place in `data`.
    #[inline]
    #[track_caller]
    pub fn allgatherv_in_place<T: Element>(
        &mut self,
        data: &mut [T],
        counts: &[usize],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            self.engine.wait_for_started().await?;
            let fits = arguments::divide(data, "output", counts, self.size(), &mut self.starts);
            self.engine.begin(Signature::of(Kind::AllgathervInto, data).counts(counts), fits)?;
            self.engine
                .finish(&mut gather(None, data, Blocks::Starts(&self.starts)).noting(Note::Counts(counts)))
                .await
        }
    }

    /// Runs the plan that tells every rank all ranks' counts.
    pub(super) async fn gather_counts(&mut self, ours: usize, note: Note<'_>) -> Result<Vec<usize>> {
        let mut counts = vec![0; self.size()];
        self.engine
            .run(&mut gather(Some(&[ours]), &mut counts, Blocks::Equal(size_of::<usize>())).noting(note))
            .await?;
        // Ours may have come back through a peer, and must still fit our buffer.
        counts[self.rank()] = ours;
        Ok(counts)
    }
}

/// An allgather, in place if there is no `input`.
#[inline]
pub(super) fn gather<'a, T: Element>(
    input: Option<&'a [T]>,
    output: &'a mut [T],
    blocks: Blocks<'a>,
) -> Work<'a> {
    Work::new(Collective::Allgather { blocks, in_place: input.is_none() }, input.unwrap_or_default(), output)
}
