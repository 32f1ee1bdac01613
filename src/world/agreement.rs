//! Comparing what is too large for a signature, and saying how it differs.

use std::collections::HashMap;

use serde::{Serialize, de::DeserializeOwned};

use super::{Gathered, World, collectives::gather};
use crate::{
    Element, Error, Result,
    engine::{Note, Work},
    job::fault::{Callers, Fault},
    net::codec,
    reduce::{bytes_of, type_of},
    schedule::Blocks,
    signature::{Kind, Signature, checksum, digest},
    sys::describe_site,
    text::list,
};

impl World {
    /// Checks that every rank's `tensors` have the same bits, as the copies of a model's weights should.
    ///
    /// If not, all get [`ErrorKind::Mismatch`](crate::ErrorKind::Mismatch). Its [`ranks`](crate::Error::ranks) are
    /// those outside the largest group that agrees, or all on a tie, and its message gives the tensors that differ,
    /// by their indices. Like any mismatch it breaks the world, so check on a [`duplicate`](Self::duplicate) if you
    /// mean to go on.
    ///
    /// Each rank reads its tensors once, and sends only a checksum of 64 bits. That always shows a change to one
    /// element and almost surely any other, but is not cryptographic. `0.0` and `-0.0` differ, as do NaNs with
    /// different bits.
    ///
    /// ```
    /// # rankwise::testing::run(3, |mut world| {
    /// let (weights, mut biases) = (vec![0.5f32; 1000], vec![0.0; 10]);
    /// world.check_same(&[&weights, &biases]).unwrap();
    /// if world.rank() == 2 {
    ///     biases[3] = 1e-9;
    /// }
    /// let error = world.check_same(&[&weights, &biases]).unwrap_err();
    /// assert_eq!(error.ranks(), [2]);
    /// # });
    /// ```
    #[inline]
    #[track_caller]
    pub fn check_same<T: Element>(
        &mut self,
        tensors: &[impl AsRef<[T]>],
    ) -> impl Future<Output = Result<()>> {
        self.engine.note_caller();
        async move {
            let counts = Vec::from_iter(tensors.iter().map(|tensor| tensor.as_ref().len()));
            let ours = Vec::from_iter(tensors.iter().map(|tensor| checksum(bytes_of(tensor.as_ref()))));
            self.engine.wait_for_started().await?;
            let call = Signature::new(Kind::CheckSame).element(type_of::<T>()).len(counts.iter().sum());
            self.engine.begin(call.counts(&counts), Ok(()))?;
            let describe = |theirs: &Vec<u64>, rank| {
                let changed = Vec::from_iter((0..ours.len()).filter(|&at| theirs.get(at) != Some(&ours[at])));
                let noun = if changed.len() == 1 { "tensor" } else { "tensors" };
                match changed.is_empty() {
                    true => format!("the data of rank {rank}"),
                    false => format!("data that differs from rank {rank}'s in {noun} {}", list(changed)),
                }
            };
            self.agree(Note::Counts(&counts), digest(ours.iter().copied()), &ours, describe).await?;
            self.engine.finish(&mut Work::barrier()).await
        }
    }

    /// The first plan of the call that has begun. It is a mismatch unless all ranks have the same `digest` of `ours`.
    ///
    /// Only then do values travel. `describe` says how ours compares with that of a rank from the largest group.
    pub(super) async fn agree<V: Serialize + DeserializeOwned>(
        &mut self,
        note: Note<'_>,
        digest: u64,
        ours: &V,
        describe: impl FnOnce(&V, usize) -> String,
    ) -> Result<()> {
        let mut digests = vec![0; self.size()];
        let blocks = Blocks::Equal(size_of::<u64>());
        self.engine.run(&mut gather(Some(&[digest]), &mut digests, blocks).noting(note)).await?;
        if digests.iter().all(|&theirs| theirs == digest) {
            return Ok(());
        }

        let groups = groups_of(&digests);
        let (rank, model) =
            (self.rank(), groups.iter().rev().max_by_key(|group| group.len()).map_or(0, |group| group[0]));
        let encoded = if rank == model { codec::encode_value(ours) } else { Ok(Vec::new()) };
        let encoded = encoded.map_err(|why| self.engine.refuse(why))?;
        let values = self.gather_bytes(&encoded, Note::None).await?;
        let theirs = codec::decode_value(values.part(model)).map_err(|why| self.engine.refuse(why))?;

        // The first rank of each group speaks for it.
        let speaks = groups.iter().any(|group| group[0] == rank);
        let words = speaks.then(|| (describe(&theirs, model), describe_site(self.engine.site())));
        drop(theirs);
        let encoded = words.map_or(Ok(Vec::new()), |words| codec::encode_value(&words));
        let encoded = encoded.map_err(|why| self.engine.refuse(why))?;
        let words = self.gather_bytes(&encoded, Note::None).await?;
        Err(self.fail_for_mismatch(&groups, &words))
    }

    fn fail_for_mismatch(&mut self, groups: &[Vec<usize>], words: &Gathered<u8>) -> Error {
        let call = self.engine.signature();
        let sides = groups.iter().map(|group| {
            let (note, site): (String, Option<String>) =
                codec::decode_value(words.part(group[0])).unwrap_or_default();
            let ranks = group.iter().map(|&rank| self.comm.members[rank]).collect();
            Callers { call, note, sites: Vec::from_iter(site), ranks }
        });
        let fault = Fault::Mismatch(sides.collect());
        self.engine.fail(fault, None)
    }
}

/// The ranks that have each digest, in the order of their first ranks.
fn groups_of(digests: &[u64]) -> Vec<Vec<usize>> {
    let (mut groups, mut index) = (Vec::new(), HashMap::new());
    for (rank, digest) in digests.iter().enumerate() {
        let group = *index.entry(digest).or_insert(groups.len());
        if group == groups.len() {
            groups.push(Vec::new());
        }
        groups[group].push(rank);
    }
    groups
}
