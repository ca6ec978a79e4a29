//! Which of a run's checkpoints has the lowest evaluation loss.

use super::keys;
use crate::checkpoint::State;
use crate::{Error, Result};

/// Each checkpoint records the best up to its own step, so a resume on any disks finds it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BestCheckpoint {
    pub step: u64,
    pub loss: f32,
    /// The hash of the evaluation data's fingerprint, and of any settings that decide the loss.
    pub data_hash: u32,
    /// Whether it was saved only for being the best, and so goes when another is.
    pub is_extra: bool,
}

impl BestCheckpoint {
    pub(super) fn to_state(self) -> State {
        State::map([
            (keys::STEP, State::Integer(self.step.cast_signed())),
            (keys::EVAL_LOSS, State::Float(self.loss.into())),
            (keys::EVAL_DATA_HASH, State::Integer(self.data_hash.into())),
            (keys::IS_EXTRA, State::Bool(self.is_extra)),
        ])
    }

    pub(super) fn from_state(state: &State) -> Result<Self> {
        let out_of_range = |_| Error::invalid("state", "its record of the best step is wrong");
        let integer = |key: &str| state.get(key)?.as_integer().copied();
        Ok(Self {
            step: integer(keys::STEP)?.try_into().map_err(out_of_range)?,
            loss: *state.get(keys::EVAL_LOSS)?.as_float()? as f32,
            data_hash: integer(keys::EVAL_DATA_HASH)?.try_into().map_err(out_of_range)?,
            is_extra: *state.get(keys::IS_EXTRA)?.as_bool()?,
        })
    }
}
