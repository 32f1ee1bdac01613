//! Bringing the ranks that are behind up to the one that has come furthest.

use std::{any::type_name, cmp::Reverse};

use serde::{Serialize, de::DeserializeOwned};

use super::{World, collectives::gather, values::with_type};
use crate::{
    Element, Result,
    client::{comm::Tell, recovery::Standing},
    engine::{Note, Work},
    job::fault::Fault,
    net::codec,
    ordered::sort_by_key,
    reduce::type_of,
    schedule::{Blocks, Collective},
    signature::{Kind, Signature},
};

/// The bytes of one plan. Ranks that get no copy hear from the others once in each, so they do not time out.
const PIECE: usize = 64 << 20;
/// Slices shorter than this travel together, in packs of up to about `PACK` bytes.
const WORTH_A_PLAN: usize = 256 << 10;
const PACK: usize = 2 << 20;

/// Who copies to whom.
#[derive(Debug, PartialEq)]
struct Transfer {
    source: usize,
    step: u64,
    behind: Vec<usize>,
    /// The rank that must keep its older state until the others have the new one, since only the source has that.
    reserve: Option<usize>,
}

impl Transfer {
    /// From each rank's step and standing. There is none if no rank has a state to give.
    fn choose(ranks: &[(u64, Standing)]) -> Option<Self> {
        let furthest = |fits: &dyn Fn(usize) -> bool| {
            (0..ranks.len()).filter(|&rank| fits(rank)).max_by_key(|&rank| (ranks[rank].0, Reverse(rank)))
        };
        let is_whole = |rank: usize| ranks[rank].1 == Standing::Whole;
        // A newcomer that has taken steps has got its state in some other way.
        let has_caught_up = |rank: usize| ranks[rank].1 == Standing::New && ranks[rank].0 > 0;
        let source = furthest(&is_whole).or_else(|| furthest(&has_caught_up))?;
        let step = ranks[source].0;
        let is_level = |rank: usize| rank == source || is_whole(rank) && ranks[rank].0 == step;
        let behind = Vec::from_iter((0..ranks.len()).filter(|&rank| !is_level(rank)));
        let is_only_copy = behind.len() == ranks.len() - 1 && behind.len() > 1;
        let reserve = furthest(&|rank| is_only_copy && rank != source && is_whole(rank));
        Some(Self { source, step, behind, reserve })
    }
}

impl World {
    /// Copies the `step` and the slices of the rank that has come furthest to the ranks that are behind, in place.
    ///
    /// Call it after a [`shrink`](Self::shrink) or an [`admit`](Self::admit). A newcomer is behind in its first call,
    /// whatever its step. Ranks with equal steps are taken to have equal state, so if all are level it costs one small
    /// collective. All ranks list slices of the same lengths in the same order. For state of a second element type,
    /// call it again with a counter of its own.
    ///
    /// ```
    /// # rankwise::testing::run(3, |mut world| {
    /// let mut step = [7, 8, 7][world.rank()];
    /// let (mut weights, mut velocity) = (vec![step as f32; 1000], vec![0.0; 1000]);
    /// world.sync_state(&mut step, &mut [&mut weights, &mut velocity]).unwrap();
    /// assert_eq!((step, weights[0]), (8, 8.0));
    /// # });
    /// ```
    ///
    /// # Errors
    ///
    /// After an error, a rank that was behind may have half a copy, and step 0. Shrink and call it again: that rank
    /// then counts as behind. One rank keeps its older state for as long as only the source has the newer, so the
    /// source's death loses nothing but its lead. If no whole state is left all the same, as with two ranks, the job
    /// fails with [`ErrorKind::Aborted`](crate::ErrorKind::Aborted).
    #[inline]
    #[track_caller]
    pub fn sync_state<T: Element>(
        &mut self,
        step: &mut u64,
        state: &mut [impl AsMut<[T]>],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move { self.sync_slices(step, &mut Vec::from_iter(state.iter_mut().map(AsMut::as_mut))).await }
    }

    pub(super) async fn sync_slices<T: Element>(
        &mut self,
        step: &mut u64,
        slices: &mut [&mut [T]],
    ) -> Result<()> {
        let counts = Vec::from_iter(slices.iter().map(|slice| slice.len()));
        let call = Signature::new(Kind::SyncState).element(type_of::<T>()).len(counts.iter().sum());
        let Some(transfer) = self.compare_steps(call.counts(&counts), Note::Counts(&counts), *step).await?
        else {
            return Ok(());
        };
        let Transfer { source, step: furthest, mut behind, reserve } = transfer;
        behind.retain(|&rank| Some(rank) != reserve);
        if let Some(reserve) = reserve {
            self.copy_slices(source, &behind, (step, furthest), slices).await?;
            self.engine.run(&mut Work::barrier()).await?;
            behind = vec![reserve];
        }
        self.copy_slices(source, &behind, (step, furthest), slices).await?;
        // Whoever returns knows that all have the state, and so may leave the job.
        self.engine.finish(&mut Work::barrier()).await
    }

    /// [`sync_state`](Self::sync_state) of a value, which changes only once all of it has arrived.
    pub(super) async fn sync_value<V: Serialize + DeserializeOwned>(
        &mut self,
        step: &mut u64,
        state: &mut V,
    ) -> Result<()> {
        let (call, note) = (with_type::<V>(Signature::new(Kind::Recover)), Note::Text(type_name::<V>()));
        let Some(Transfer { source, step: furthest, behind, .. }) =
            self.compare_steps(call, note, *step).await?
        else {
            return Ok(());
        };
        let encoded = if self.rank() == source { codec::encode_state(state) } else { Ok(Vec::new()) };
        let mut bytes = encoded.map_err(|why| self.engine.refuse(why))?;
        let len = self.gather_counts(bytes.len(), Note::None).await?[source];
        let is_behind = behind.contains(&self.rank());
        if is_behind {
            bytes = self.allocate(len)?;
        }
        self.multicast(&self.chain(source, &behind), len, &mut bytes).await?;
        if is_behind {
            codec::decode_state(&bytes, state).map_err(|why| self.engine.refuse(why))?;
            *step = furthest;
            self.comm.job.recovery.set_standing(Standing::Whole);
        }
        drop(bytes);
        self.engine.finish(&mut Work::barrier()).await
    }

    /// Begins `call`, and finishes it too if all ranks are level.
    async fn compare_steps(
        &mut self,
        call: Signature,
        note: Note<'_>,
        step: u64,
    ) -> Result<Option<Transfer>> {
        self.engine.wait_for_started().await?;
        self.engine.begin(call, Ok(()))?;
        let ours = [step, self.comm.job.recovery.standing(self.is_newcomer()) as u64];
        let mut all = vec![0; 2 * self.size()];
        self.engine
            .run(&mut gather(Some(&ours), &mut all, Blocks::Equal(size_of_val(&ours))).noting(note))
            .await?;
        let ranks = Vec::from_iter(all.chunks(2).map(|pair| (pair[0], Standing::from_code(pair[1]))));
        let Some(transfer) = Transfer::choose(&ranks) else {
            let reason = "no whole copy of the state is left: the ranks that had one are gone".into();
            return Err(self.engine.fail_with(
                Tell::Job,
                Fault::Aborted { rank: self.comm.members[0], reason },
                None,
            ));
        };
        if transfer.source == self.rank() {
            self.comm.job.recovery.set_standing(Standing::Whole);
        }
        if transfer.behind.is_empty() {
            self.engine.finish_without_plan();
            return Ok(None);
        }
        Ok(Some(transfer))
    }

    /// Gives the slices of `source` to `receivers`, each of which then sets its `step` to `furthest`.
    async fn copy_slices<T: Element>(
        &mut self,
        source: usize,
        receivers: &[usize],
        (step, furthest): (&mut u64, u64),
        slices: &mut [&mut [T]],
    ) -> Result<()> {
        let (chain, receives) = (self.chain(source, receivers), receivers.contains(&self.rank()));
        if receives {
            *step = 0;
            self.comm.job.recovery.set_standing(Standing::Torn);
        }
        let (mut small, large): (Vec<_>, Vec<_>) =
            slices.iter_mut().partition(|slice| size_of_val(**slice) < WORTH_A_PLAN);
        for slice in large {
            self.multicast(&chain, slice.len(), slice).await?;
        }
        let mut packed = Vec::new();
        while !small.is_empty() {
            let (mut pack, mut len) = (Vec::new(), 0);
            while let Some(slice) = small.pop_if(|_| len * size_of::<T>() < PACK) {
                len += slice.len();
                pack.push(slice);
            }
            packed.clear();
            for slice in &pack {
                packed.extend_from_slice(slice);
            }
            self.multicast(&chain, len, &mut packed).await?;
            let mut rest = &packed[..];
            for slice in pack.into_iter().filter(|_| receives) {
                slice.copy_from_slice(&rest[..slice.len()]);
                rest = &rest[slice.len()..];
            }
        }
        if receives {
            *step = furthest;
            self.comm.job.recovery.set_standing(Standing::Whole);
        }
        Ok(())
    }

    /// `source` and then `receivers`, in an order in which the data enters each host once.
    fn chain(&self, source: usize, receivers: &[usize]) -> Vec<usize> {
        let host = |rank| self.comm.info(rank).host_id;
        let mut chain = [&[source], receivers].concat();
        sort_by_key(&mut chain[1..], |&rank| host(rank) ^ host(source));
        chain
    }

    /// Runs the plans that pass `len` elements along `chain`. Other ranks' `data` is not used.
    async fn multicast<T: Element>(&mut self, chain: &[usize], len: usize, data: &mut [T]) -> Result<()> {
        let (takes_part, most) = (chain.contains(&self.rank()), PIECE / size_of::<T>());
        for start in (0..len).step_by(most) {
            self.engine.run_call_hook();
            let count = most.min(len - start);
            let piece = if takes_part { &mut data[start..][..count] } else { &mut [] };
            let collective = Collective::Multicast { ranks: chain, len: count * size_of::<T>() };
            self.engine.run(&mut Work::new(collective, &[], piece)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{Standing::*, *};

    #[test]
    fn source_is_the_furthest_whole_rank_and_a_lone_source_has_a_reserve() {
        let choose = |ranks: &[(u64, Standing)]| {
            Transfer::choose(ranks).map(|Transfer { source, behind, reserve, .. }| (source, behind, reserve))
        };
        assert_eq!(choose(&[(3, Whole), (3, Whole)]), Some((0, vec![], None)));
        assert_eq!(choose(&[(2, Whole), (3, Whole), (3, Whole), (9, New)]), Some((1, vec![0, 3], None)));
        assert_eq!(choose(&[(0, Torn), (0, Whole), (0, New)]), Some((1, vec![0, 2], None)));
        assert_eq!(choose(&[(1, Whole), (3, Whole), (2, Whole)]), Some((1, vec![0, 2], Some(2))));
        assert_eq!(choose(&[(2, Whole), (3, Whole)]), Some((1, vec![0], None)));
        assert_eq!(choose(&[(0, New), (5, New), (5, New)]), Some((1, vec![0, 2], None)));
        assert_eq!(choose(&[(0, New), (0, Torn)]), None);
    }
}
