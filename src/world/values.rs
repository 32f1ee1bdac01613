//! Collectives of `serde` values.

use std::any::type_name;

use serde::{Serialize, de::DeserializeOwned};

use super::{Gathered, World, collectives::gather};
use crate::{
    Result,
    engine::{Note, Work},
    net::codec,
    schedule::Blocks,
    signature::{Kind, Signature},
};

impl World {
    /// Replaces every rank's `value` with `root`'s.
    ///
    /// Values travel in a compact format that does not describe itself, up to 1 GiB each. So types that need
    /// `deserialize_any` (`#[serde(untagged)]`, `#[serde(flatten)]`, `serde_json::Value`) are refused, as invalid
    /// arguments: send those as text. Fields are known only by their order, so `#[serde(skip_serializing_if)]` does not
    /// work either: once a field is skipped, the value is refused, or at worst later bytes are read as that field.
    /// `#[serde(skip)]` works. Ranks whose types differ in name have a mismatch.
    #[inline]
    #[track_caller]
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        &mut self,
        value: &mut V,
        root: usize,
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            let is_root = self.rank() == root;
            let encoded = super::arguments::rank("root", root, self.size())
                .and_then(|()| if is_root { codec::encode_value(value) } else { Ok(Vec::new()) });
            let shared = self
                .share(Signature::new(Kind::BroadcastValue).root(root), encoded, root..root.saturating_add(1))
                .await?;
            // The root keeps its own, which may hold fields that are not serialized.
            if let Some(theirs) = shared.into_iter().next().filter(|_| !is_root) {
                *value = theirs;
            }
            Ok(())
        }
    }

    /// Returns every rank's `value`, in rank order. [`broadcast_value`](Self::broadcast_value) says which types can travel.
    #[inline]
    #[track_caller]
    pub fn allgather_value<V: Serialize + DeserializeOwned>(
        &mut self,
        value: V,
    ) -> impl Future<Output = Result<Vec<V>>> {
        self.engine.note_caller();
        async move {
            self.share(Signature::new(Kind::AllgatherValue), codec::encode_value(&value), 0..self.size())
                .await
        }
    }

    /// Combines every rank's `value` in the order of [`allreduce`](Self::allreduce), lower ranks on the left.
    ///
    /// Every rank gets all values and calls `combine` itself, so it should depend on its arguments alone.
    /// [`broadcast_value`](Self::broadcast_value) says which types can travel.
    ///
    /// ```
    /// # rankwise::testing::run(3, |mut world| {
    /// let gain = [0.2, 0.9, 0.4][world.rank()];
    /// let best = world.allreduce_with((gain, world.rank()), |a, b| if b.0 > a.0 { b } else { a });
    /// assert_eq!(best.unwrap(), (0.9, 1));
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn allreduce_with<V: Serialize + DeserializeOwned>(
        &mut self,
        value: V,
        combine: impl FnMut(V, V) -> V,
    ) -> impl Future<Output = Result<V>> {
        self.engine.note_caller();
        async move {
            let combined = self.combine(codec::encode_value(&value), combine).await?;
            Ok(combined.unwrap_or(value))
        }
    }

    /// [`allreduce_with`](Self::allreduce_with) of a value that is encoded already.
    pub(super) async fn combine<V: DeserializeOwned>(
        &mut self,
        encoded: Result<Vec<u8>, String>,
        mut combine: impl FnMut(V, V) -> V,
    ) -> Result<Option<V>> {
        let mut values = self.share(Signature::new(Kind::AllreduceWith), encoded, 0..self.size()).await?;
        while values.len() > 1 {
            let mut below = values.into_iter();
            let pair = || below.next().map(|left| below.next().into_iter().fold(left, &mut combine));
            values = std::iter::from_fn(pair).collect();
        }
        Ok(values.pop())
    }

    /// Gathers each rank's bytes, and decodes those of the ranks in `from`.
    pub(super) async fn share<V: DeserializeOwned>(
        &mut self,
        call: Signature,
        encoded: Result<Vec<u8>, String>,
        from: std::ops::Range<usize>,
    ) -> Result<Vec<V>> {
        self.engine.wait_for_started().await?;
        let note = Note::Text(type_name::<V>());
        let ours = self.engine.begin(with_type::<V>(call), encoded)?;
        let all = self.gather_bytes(&ours, note).await?;
        let values: Result<Vec<V>, String> = from.map(|rank| codec::decode_value(all.part(rank))).collect();
        let values = values.map_err(|why| self.engine.refuse(why))?;
        // Nobody succeeds until all could decode.
        self.engine.finish(&mut Work::barrier()).await?;
        Ok(values)
    }

    /// Runs the plans that give every rank all ranks' bytes, of any lengths.
    pub(super) async fn gather_bytes(&mut self, ours: &[u8], note: Note<'_>) -> Result<Gathered<u8>> {
        let counts = self.gather_counts(ours.len(), note).await?;
        let mut all = self.allocate_blocks(&counts)?;
        self.engine.run(&mut gather(Some(ours), &mut all, Blocks::Starts(&self.starts))).await?;
        Ok(Gathered::new(all, counts))
    }
}

/// `call`, with the name of `V` for ranks to agree on.
pub(super) fn with_type<V>(call: Signature) -> Signature {
    call.digest(bare_name(type_name::<V>()).map(u64::from))
}

/// A type's name without its modules, which differ between the programs of one job.
fn bare_name(name: &str) -> impl Iterator<Item = u8> {
    let in_path = |c: char| c.is_alphanumeric() || c == '_' || c == ':';
    name.split_inclusive(move |c| !in_path(c))
        .flat_map(|path| path.rsplit("::").next().unwrap_or(path).bytes())
}
