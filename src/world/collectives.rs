//! The collectives that give every rank the whole result.

use super::{Gathered, World, arguments};
use crate::{
    Element, Op, Result,
    reduce::{Reducer, type_of},
    schedule::{
        Blocks, Request, Widths,
        executor::{Note, Work},
    },
    signature::{Kind, Signature},
};

impl World {
    /// Returns once every rank has called it.
    pub async fn barrier(&mut self) -> Result<()> {
        self.settle().await?;
        let engine = self.engine.get();
        engine.begin(Signature::new(Kind::Barrier), Ok(()))?;
        engine.finish(&mut Work::barrier()).await
    }

    /// Copies `root`'s `data` into every other rank's, which must be as long.
    ///
    /// The root too waits until all have arrived, to learn whether they agree.
    pub async fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        self.settle().await?;
        let engine = self.engine.get();
        engine.begin(
            Signature::of(Kind::Broadcast, data).root(root),
            arguments::rank("root", root, self.comm.size()),
        )?;
        let blocks = Blocks::Only { rank: root, len: size_of_val(data) };
        engine.finish(&mut gather(None, data, blocks)).await
    }

    /// Combines all ranks' `data`, element by element, in place.
    ///
    /// Every rank gets the same bits, in every run and on every transport: see [`Op`] for the order.
    pub async fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.settle().await?;
        let (engine, element) = (self.engine.get(), type_of::<T>());
        let reducer = Reducer::new(element, op, self.comm.size());
        let reducer = engine.begin(Signature::of(Kind::Allreduce, data).op(op), reducer)?;
        let request = Request::Allreduce { len: size_of_val(data), widths: Widths::of(element) };
        engine.finish(&mut Work::new(request, &[], data).reducing(reducer)).await
    }

    /// [`allreduce`](Self::allreduce) of one value.
    pub async fn allreduce_one<T: Element>(&mut self, mut value: T, op: Op) -> Result<T> {
        self.allreduce(std::slice::from_mut(&mut value), op).await?;
        Ok(value)
    }

    /// Returns all ranks' `data`, which must be equally long, joined in rank order.
    pub async fn allgather<T: Element>(&mut self, data: &[T]) -> Result<Vec<T>> {
        self.settle().await?;
        let (engine, all) =
            (self.engine.get(), arguments::allocate(data.len().saturating_mul(self.comm.size())));
        let mut all = engine.begin(Signature::of(Kind::Allgather, data), all)?;
        engine.finish(&mut gather(Some(data), &mut all, Blocks::Equal(size_of_val(data)))).await?;
        Ok(all)
    }

    /// [`allgather`](Self::allgather) into `output`, which must have `size() × data.len()` elements.
    pub async fn allgather_into<T: Element>(&mut self, data: &[T], output: &mut [T]) -> Result<()> {
        self.settle().await?;
        let fits = arguments::length("output", output.len(), data.len().saturating_mul(self.size()));
        let engine = self.engine.get();
        engine.begin(Signature::of(Kind::Allgather, data), fits)?;
        engine.finish(&mut gather(Some(data), output, Blocks::Equal(size_of_val(data)))).await
    }

    /// Returns all ranks' `data`, of any lengths, joined in rank order.
    pub async fn allgatherv<T: Element>(&mut self, data: &[T]) -> Result<Gathered<T>> {
        self.settle().await?;
        let engine = self.engine.get();
        engine.begin(Signature::new(Kind::Allgatherv).element(type_of::<T>()), Ok(()))?;
        let counts = engine.gather_counts(data.len(), Note::None).await?;
        let mut all = engine.allocate(&counts, &mut self.starts)?;
        engine.finish(&mut gather(Some(data), &mut all, Blocks::Starts(&self.starts))).await?;
        Ok(Gathered::new(all, counts))
    }

    /// [`allgatherv`](Self::allgatherv) into `output`, when all ranks know every rank's count.
    ///
    /// `data` must have `counts[rank()]` elements, and `output` their sum.
    pub async fn allgatherv_into<T: Element>(
        &mut self,
        data: &[T],
        counts: &[usize],
        output: &mut [T],
    ) -> Result<()> {
        self.settle().await?;
        let fits = arguments::divide(output, "output", counts, self.comm.size(), &mut self.starts)
            .and_then(|()| arguments::length("input", data.len(), counts[self.rank()]));
        let engine = self.engine.get();
        engine.begin(Signature::of(Kind::AllgathervInto, output).counts(counts), fits)?;
        engine
            .finish(
                &mut gather(Some(data), output, Blocks::Starts(&self.starts)).noting(Note::Counts(counts)),
            )
            .await
    }

    /// [`allgatherv_into`](Self::allgatherv_into) where each rank's part is already in its place in `data`.
    pub async fn allgatherv_in_place<T: Element>(&mut self, data: &mut [T], counts: &[usize]) -> Result<()> {
        self.settle().await?;
        let fits = arguments::divide(data, "output", counts, self.comm.size(), &mut self.starts);
        let engine = self.engine.get();
        engine.begin(Signature::of(Kind::AllgathervInto, data).counts(counts), fits)?;
        engine
            .finish(&mut gather(None, data, Blocks::Starts(&self.starts)).noting(Note::Counts(counts)))
            .await
    }
}

/// An allgather, in place if there is no `input`.
#[inline]
pub(super) fn gather<'a, T: Element>(
    input: Option<&'a [T]>,
    output: &'a mut [T],
    blocks: Blocks<'a>,
) -> Work<'a> {
    Work::new(Request::Allgather { blocks, in_place: input.is_none() }, input.unwrap_or_default(), output)
}
