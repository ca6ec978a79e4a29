//! What a checkpoint says of how it came to be saved. Those of earlier releases say nothing.

use std::path::Path;

use super::dir::CheckpointDir;
use super::keys;
use crate::Result;
use crate::checkpoint::State;
use crate::checkpoint::folder::Folder;
use crate::checkpoint::outline::Outline;
use crate::train::consensus::Consensus;
use crate::train::health::Health;

#[derive(Clone, Default)]
pub(in crate::train) struct SaveNotes {
    pub health: Health,
    /// The optimizer's base rate.
    pub learning_rate: f64,
    /// Whether nobody asked for it, so that it goes when a newer one is complete.
    pub is_rolling: bool,
    /// Its step's line of metrics, if the rank that writes those may have been lost before it did.
    pub metrics_line: Option<String>,
}

impl SaveNotes {
    pub fn add_to(self, mut checkpoint: State) -> State {
        let entries = [
            (keys::HEALTH, self.health.to_state()),
            (keys::LEARNING_RATE, self.learning_rate.into()),
            (keys::IS_ROLLING, self.is_rolling.into()),
        ];
        let line = self.metrics_line.map(|line| (keys::METRICS_LINE, line.into()));
        if let State::Map(tree) = &mut checkpoint {
            tree.insert(keys::NOTES.into(), State::map(entries.into_iter().chain(line)));
        }
        checkpoint
    }

    /// Of the checkpoint at `path`, from any rank whose disk has its manifest. Every rank calls it.
    pub fn read(path: &Path, consensus: &Consensus) -> Result<Self> {
        let local = stored_at(path).and_then(|outline| serde_json::to_vec(&outline).ok());
        let all = consensus.world.exchange(&local.unwrap_or_default())?;
        let outline = all.iter().find_map(|json| serde_json::from_slice(json).ok());
        Ok(outline.and_then(Self::from_outline).unwrap_or_default())
    }

    pub(super) fn on_this_disk(path: &Path) -> Option<Self> {
        stored_at(path).and_then(Self::from_outline)
    }

    fn from_outline(outline: Outline) -> Option<Self> {
        let state = outline.without_tensors();
        Some(Self {
            health: Health::from_state(state.get(keys::HEALTH).ok()?),
            learning_rate: *state.get(keys::LEARNING_RATE).and_then(State::as_float).ok()?,
            is_rolling: *state.get(keys::IS_ROLLING).and_then(State::as_bool).ok()?,
            metrics_line: state.get(keys::METRICS_LINE).and_then(State::as_text).ok().cloned(),
        })
    }
}

fn stored_at(path: &Path) -> Option<Outline> {
    let Outline::Map(tree) = &Folder::open(path).ok()?.manifest.state else { return None };
    tree.get(keys::NOTES).cloned()
}

/// The steps of the rolling checkpoints on this disk.
pub(super) fn rolling_steps(dir: &CheckpointDir) -> Result<Vec<u64>> {
    let mut steps = dir.steps()?;
    steps.retain(|&step| {
        SaveNotes::on_this_disk(&dir.path(step)).is_some_and(|notes| notes.is_rolling)
    });
    Ok(steps)
}
