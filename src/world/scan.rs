//! Prefix scans.

use super::World;
use crate::{
    Datatype, Element, Op, Result,
    engine::Work,
    reduce::{Reducer, WireType, identity, type_of},
    schedule::{Collective, Widths},
    signature::{Kind, Signature},
};

impl World {
    /// An inclusive prefix scan: replaces rank `r`'s `data` with the combination of that of ranks `0..=r`.
    ///
    /// The bits are those of an [`allreduce`](Self::allreduce) among just those ranks, so [`Op::Mean`] divides by `r + 1`.
    ///
    /// ```
    /// # rankwise::testing::run(3, |mut world| {
    /// let mut tokens = [[5], [7], [2]][world.rank()];
    /// world.scan(&mut tokens, rankwise::Op::Sum).unwrap();
    /// assert_eq!(tokens, [[5], [12], [14]][world.rank()]);
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn scan<T: Element>(&mut self, data: &mut [T], op: Op) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        self.prefix_scan(Kind::Scan, data, op)
    }

    /// An exclusive prefix scan: replaces rank `r`'s `data` with what [`scan`](Self::scan) gives rank `r − 1`.
    ///
    /// Rank 0 gets the operator's identity: 1 for `Prod`, the type's greatest value for `Min` and its least for `Max`
    /// (infinite, for floats), all bits set for `BitAnd`, and otherwise 0.
    ///
    /// ```
    /// # rankwise::testing::run(3, |mut world| {
    /// let mut offset = [[5], [7], [2]][world.rank()];
    /// world.exscan(&mut offset, rankwise::Op::Sum).unwrap();
    /// assert_eq!(offset, [[0], [5], [12]][world.rank()]);
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn exscan<T: Element>(&mut self, data: &mut [T], op: Op) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        self.prefix_scan(Kind::Exscan, data, op)
    }

    async fn prefix_scan<T: Element>(&mut self, kind: Kind, data: &mut [T], op: Op) -> Result<()> {
        self.engine.wait_for_started().await?;
        let (element, inclusive) = (type_of::<T>(), kind == Kind::Scan);
        let ranks = self.rank() + usize::from(inclusive);
        let reducer =
            self.engine.begin(Signature::of(kind, data).op(op), Reducer::new(element, op, ranks))?;
        let collective = Collective::Scan { len: size_of_val(data), widths: Widths::of(element), inclusive };
        self.engine.finish(&mut Work::new(collective, &[], data).reducing(reducer)).await?;
        if ranks == 0 {
            // Among booleans, 1 is the greatest and has all bits set.
            let is_bool = WireType::of::<T>(self.engine.datatype).datatype == Some(Datatype::Bool);
            data.fill(identity(if is_bool && matches!(op, Op::Min | Op::BitAnd) { Op::Prod } else { op }));
        }
        Ok(())
    }
}
