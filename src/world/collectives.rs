//! The collectives that give every rank the whole result.

use super::{Gathered, World, arguments};
use crate::{
    Element, Op, Result,
    collective::{Blocks, Request, Widths, executor::Work},
    control::{
        call::{Call, Kind},
        fault::Fault,
    },
    reduce::{Reducer, bytes_of, bytes_of_mut, type_of},
};

impl World {
    /// Returns once every rank has called it.
    pub async fn barrier(&mut self) -> Result<()> {
        self.engine.begin(Call::new(Kind::Barrier), Ok(()))?;
        self.engine
            .finish(&mut Work {
                request: Request::Barrier,
                input: &[],
                output: &mut [],
                reducer: None,
                counts: &[],
            })
            .await
    }

    /// Copies `root`'s `data` into every other rank's, which must be as long.
    ///
    /// The root too waits until all have arrived, to learn whether they agree.
    pub async fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        let call = Call::new(Kind::Broadcast).element(type_of::<T>()).len(data.len()).root(root);
        self.engine.begin(call, arguments::rank("root", root, self.seat.size()))?;
        self.engine
            .finish(&mut gather(None, data, Blocks::Only { rank: root, len: size_of_val(data) }, &[]))
            .await
    }

    /// Combines all ranks' `data`, element by element, in place.
    ///
    /// Every rank gets the same bits, in every run and on every transport: see [`Op`] for the order.
    pub async fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        let element = type_of::<T>();
        let call = Call::new(Kind::Allreduce).element(element).len(data.len()).op(op);
        let reducer = self.engine.begin(call, Reducer::new(element, op, self.seat.size()))?;
        let request = Request::Allreduce { len: size_of_val(data), widths: Widths::of(element) };
        self.engine
            .finish(&mut Work {
                request,
                input: &[],
                output: bytes_of_mut(data),
                reducer: Some(reducer),
                counts: &[],
            })
            .await
    }

    /// [`allreduce`](Self::allreduce) of one value.
    pub async fn allreduce_one<T: Element>(&mut self, mut value: T, op: Op) -> Result<T> {
        self.allreduce(std::slice::from_mut(&mut value), op).await?;
        Ok(value)
    }

    /// Returns all ranks' `data`, which must be equally long, joined in rank order.
    pub async fn allgather<T: Element>(&mut self, data: &[T]) -> Result<Vec<T>> {
        let call = Call::new(Kind::Allgather).element(type_of::<T>()).len(data.len());
        let all = arguments::allocate(data.len().saturating_mul(self.seat.size()));
        let mut all = self.engine.begin(call, all)?;
        self.engine.finish(&mut gather(Some(data), &mut all, Blocks::Equal(size_of_val(data)), &[])).await?;
        Ok(all)
    }

    /// [`allgather`](Self::allgather) into `output`, which must have `size() × data.len()` elements.
    pub async fn allgather_into<T: Element>(&mut self, data: &[T], output: &mut [T]) -> Result<()> {
        let call = Call::new(Kind::Allgather).element(type_of::<T>()).len(data.len());
        let fits = arguments::length("output", output.len(), data.len().saturating_mul(self.seat.size()));
        self.engine.begin(call, fits)?;
        self.engine.finish(&mut gather(Some(data), output, Blocks::Equal(size_of_val(data)), &[])).await
    }

    /// Returns all ranks' `data`, of any lengths, joined in rank order.
    pub async fn allgatherv<T: Element>(&mut self, data: &[T]) -> Result<Gathered<T>> {
        self.engine.begin(Call::new(Kind::Allgatherv).element(type_of::<T>()), Ok(()))?;
        let mut counts = vec![0; self.seat.size()];
        self.engine
            .run(&mut gather(Some(&[data.len()]), &mut counts, Blocks::Equal(size_of::<usize>()), &[]))
            .await?;
        let all =
            arguments::lay_out::<T>(&counts, counts.len(), &mut self.starts).and_then(arguments::allocate);
        let mut all =
            all.map_err(|why| self.engine.confess(Fault::Unable { rank: self.seat.job_rank(), why }))?;
        self.engine.finish(&mut gather(Some(data), &mut all, Blocks::Starts(&self.starts), &[])).await?;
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
        self.allgather_counted(Some(data), counts, output).await
    }

    /// [`allgatherv_into`](Self::allgatherv_into) where each rank's part is already in its place in `data`.
    pub async fn allgatherv_in_place<T: Element>(&mut self, data: &mut [T], counts: &[usize]) -> Result<()> {
        self.allgather_counted(None, counts, data).await
    }

    #[inline]
    async fn allgather_counted<T: Element>(
        &mut self,
        data: Option<&[T]>,
        counts: &[usize],
        output: &mut [T],
    ) -> Result<()> {
        let call = Call::new(Kind::AllgathervInto).element(type_of::<T>()).len(output.len());
        let fits = arguments::lay_out::<T>(counts, self.seat.size(), &mut self.starts).and_then(|total| {
            data.map_or(Ok(()), |data| arguments::length("input", data.len(), counts[self.seat.rank]))?;
            arguments::length("output", output.len(), total)
        });
        self.engine.begin(call.digest(counts.iter().map(|&count| count as u64)), fits)?;
        self.engine.finish(&mut gather(data, output, Blocks::Starts(&self.starts), counts)).await
    }
}

/// An allgather, in place if there is no `input`.
#[inline]
pub(super) fn gather<'a, T: Element>(
    input: Option<&'a [T]>,
    output: &'a mut [T],
    blocks: Blocks<'a>,
    counts: &'a [usize],
) -> Work<'a> {
    let request = Request::Allgather { blocks, in_place: input.is_none() };
    Work {
        request,
        input: bytes_of(input.unwrap_or_default()),
        output: bytes_of_mut(output),
        reducer: None,
        counts,
    }
}
