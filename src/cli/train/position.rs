//! How far a run has come, and the state that its checkpoints hold.

use super::keys;
use super::record::Record;
use crate::checkpoint::{
    State, load_optimizer_state, load_params, optimizer_state, state_of_params,
};
use crate::models::any::Model;
use crate::optim::AdamW;
use crate::{Error, Result};

/// With the seed, it decides the rate, the samples and the masks of dropout from here on.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Position {
    /// The count of steps taken.
    pub step: u64,
    /// The count of samples taken.
    pub samples: u64,
    /// The steps just before that were skipped.
    pub skipped_in_a_row: u64,
}

impl Position {
    /// Frozen weights are left out, since `--model` still has them.
    pub fn state_with(self, model: &Model, optimizer: &AdamW, run: &Record) -> Result<State> {
        let Self { step, samples, skipped_in_a_row } = self;
        let counts = [
            (keys::STEP, step),
            (keys::SAMPLES, samples),
            (keys::SKIPPED_IN_A_ROW, skipped_in_a_row),
        ];
        Ok(State::map([
            (keys::MODEL, state_of_params(&model.trained())?),
            (keys::OPTIMIZER, optimizer_state(&model.layer, optimizer)?),
            (
                keys::POSITION,
                State::map(counts.map(|(key, count)| (key, count.cast_signed().into()))),
            ),
            (keys::RUN, run.to_state()),
        ]))
    }

    pub fn from_state(state: &State) -> Result<Self> {
        let count = |key: &str| {
            let count = u64::try_from(*state.get(keys::POSITION)?.get(key)?.as_integer()?);
            count.map_err(|_| Error::invalid("state", format!("its `{key}` is negative")))
        };
        let (step, samples) = (count(keys::STEP)?, count(keys::SAMPLES)?);
        Ok(Self { step, samples, skipped_in_a_row: count(keys::SKIPPED_IN_A_ROW)? })
    }
}

/// The optimizer keeps its own rates and decays, which are those of the flags.
pub(super) fn restore(state: &State, model: &Model, optimizer: &mut AdamW) -> Result<()> {
    load_params(&model.trained(), state.get(keys::MODEL)?)?;
    let groups = optimizer_state(&model.layer, optimizer)?.get("param_groups")?.clone();
    let histories = state.get(keys::OPTIMIZER)?.get("state")?.clone();
    let merged = State::map([("state", histories), ("param_groups", groups)]);
    load_optimizer_state(&model.layer, optimizer, &merged)
}
