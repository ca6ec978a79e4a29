//! How far a run has come, and what its checkpoints hold.

use std::path::Path;

use super::best::BestCheckpoint;
use super::fingerprint::RunFingerprint;
use super::keys;
use crate::checkpoint::folder::Folder;
use crate::checkpoint::{State, load_trained_state, trained_state};
use crate::nn::Layer;
use crate::text_file::bad_file;
use crate::train::optimizer::AnyOptimizer;
use crate::{Error, Result};

/// How far a run has come. With the seeds, it decides the learning rate, the samples and the masks
/// of dropout from here on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TrainState {
    /// The count of steps taken.
    pub step: u64,
    /// The count of samples taken, over all ranks.
    pub samples: u64,
    /// The count of the latest steps that were skipped, since their gradient was not finite.
    pub skipped_in_a_row: u64,
}

impl TrainState {
    fn to_state(self) -> State {
        let counts = [
            (keys::STEP, self.step),
            (keys::SAMPLES, self.samples),
            (keys::SKIPPED_IN_A_ROW, self.skipped_in_a_row),
        ];
        State::map(counts.map(|(key, count)| (key, count.cast_signed().into())))
    }

    fn from_state(state: &State) -> Result<Self> {
        let count = |key: &str| {
            let count = u64::try_from(*state.get(key)?.as_integer()?);
            count.map_err(|_| Error::invalid("state", format!("its `{key}` is negative")))
        };
        Ok(Self {
            step: count(keys::STEP)?,
            samples: count(keys::SAMPLES)?,
            skipped_in_a_row: count(keys::SKIPPED_IN_A_ROW)?,
        })
    }
}

/// What a checkpoint holds besides its tensors.
pub(crate) struct SavedRun {
    pub state: TrainState,
    pub fingerprint: RunFingerprint,
    pub best: Option<BestCheckpoint>,
}

impl SavedRun {
    pub(super) fn from_checkpoint(checkpoint: &State) -> Result<Self> {
        Ok(Self {
            state: TrainState::from_state(checkpoint.get(keys::POSITION)?)?,
            fingerprint: RunFingerprint::from_state(checkpoint.get(keys::RUN)?)?,
            best: checkpoint.get(keys::BEST).ok().map(BestCheckpoint::from_state).transpose()?,
        })
    }

    /// From the checkpoint at `path`, whose shards need not be there.
    pub fn from_manifest(path: &Path) -> Result<Self> {
        Self::from_checkpoint(&Folder::open(path)?.manifest.state.without_tensors())
            .map_err(|_| bad_file("checkpoint", path, "gradmesh's trainer did not write it"))
    }

    /// Frozen weights are left out, since the model's own files still have them.
    pub(super) fn to_checkpoint(
        &self,
        model: &Layer,
        optimizer: &dyn AnyOptimizer,
    ) -> Result<State> {
        let entries = [
            (keys::MODEL, trained_state(model)?),
            (keys::OPTIMIZER, optimizer.state(model)?),
            (keys::POSITION, self.state.to_state()),
            (keys::RUN, self.fingerprint.to_state()),
        ];
        let best = self.best.map(|best| (keys::BEST, best.to_state()));
        Ok(State::map(entries.into_iter().chain(best)))
    }
}

pub(super) fn load_tensors(
    checkpoint: &State,
    model: &Layer,
    optimizer: &mut dyn AnyOptimizer,
) -> Result<()> {
    load_trained_state(model, checkpoint.get(keys::MODEL)?)?;
    optimizer.load_state(model, checkpoint.get(keys::OPTIMIZER)?)
}
