//! burn's checkpoint files, which rank 0 reads for all ranks. They do not depend on the number of ranks.

use burn::tensor::Bytes;
use burn::train::checkpoint::{Checkpoint, Checkpointer, CheckpointerError, FileCheckpointer};

use super::{Ranks, Result};

pub struct SharedCheckpointer(pub Ranks, pub FileCheckpointer);

impl<R: Checkpoint> Checkpointer<R> for SharedCheckpointer {
    fn save(&self, epoch: usize, record: R) -> Result<(), CheckpointerError> {
        self.1.save(epoch, record)
    }

    fn delete(&self, epoch: usize) -> Result<(), CheckpointerError> {
        Checkpointer::<R>::delete(&self.1, epoch)
    }

    fn restore(&self, epoch: usize) -> Result<R, CheckpointerError> {
        let Self(ranks, files) = self;
        let share = || -> Result<R> {
            let mut bytes = Vec::new();
            if ranks.rank == 0 {
                let record: R = files
                    .restore(epoch)
                    .map_err(|error| format!("cannot read the checkpoint of epoch {epoch}: {error}"))?;
                bytes = record.checkpoint_into_bytes()?.to_vec();
            }
            let bytes = ranks.world().allgatherv(&bytes)?.into_vec();
            Ok(R::checkpoint_from_bytes(Bytes::from_bytes_vec(bytes))?)
        };
        ranks.abort_on_error(share()).map_err(|error| CheckpointerError::Unknown(error.to_string()))
    }
}
