//! Worlds made from worlds.

use super::{World, collectives::gather};
use crate::{
    Result,
    ordered::sort_by_key,
    schedule::Blocks,
    signature::{Kind, Signature},
};

impl World {
    /// Divides the ranks into new worlds, one for each `colour`, and returns this rank's.
    ///
    /// Ranks are numbered by `key`, then by their number here. A new world has links of its own, so it can be
    /// used from another task or thread, and may outlive this one.
    ///
    /// ```
    /// let sizes = rankwise::testing::run(3, |mut world| world.split(world.rank() % 2, 0).unwrap().size());
    /// assert_eq!(sizes, [2, 1, 2]);
    /// ```
    pub async fn split(&mut self, colour: usize, key: usize) -> Result<World> {
        self.divide(Kind::Split, colour as u64, key).await
    }

    /// A new world of the same ranks, whose calls are independent of this one's.
    pub async fn duplicate(&mut self) -> Result<World> {
        self.divide(Kind::Duplicate, 0, 0).await
    }

    /// A new world of the ranks on this host.
    pub async fn split_by_host(&mut self) -> Result<World> {
        self.divide(Kind::SplitByHost, self.comm.info(self.rank()).host_id, 0).await
    }

    async fn divide(&mut self, kind: Kind, colour: u64, key: usize) -> Result<World> {
        self.engine.wait_for_started().await?;
        self.engine.begin(Signature::new(kind), Ok(()))?;
        let reservation = self.comm.reserve(self.engine.number());
        let mut choices = vec![0; 2 * self.size()];
        self.engine.finish(&mut gather(Some(&[colour, key as u64]), &mut choices, Blocks::Equal(16))).await?;
        let mut ranks = Vec::from_iter((0..self.size()).filter(|rank| choices[2 * rank] == colour));
        sort_by_key(&mut ranks, |rank| choices[2 * rank + 1]);
        let comm = self.comm.subgroup(reservation, &ranks);
        comm.and_then(|comm| Self::new(comm, None, self.engine.mode))
            .map_err(|error| self.fail_for_lack(error.to_string()))
    }
}
