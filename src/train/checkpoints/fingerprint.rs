//! What a run says of itself, so that a resume can tell whether it is the same run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::keys;
use crate::Result;
use crate::checkpoint::State;
use crate::data::Dataset;
use crate::models::hf::export::adapters;
use crate::nn::{Module, Param};
use crate::train::step::StepRunner;

const MOST_DIFFERENCES_NAMED: usize = 4;

/// Values by the names that messages give them.
pub(crate) type FingerprintEntries = BTreeMap<String, String>;

/// Of where the frozen weights come from.
#[derive(Clone, Copy, Default)]
pub(in crate::train) struct FrozenHash {
    of_all: u32,
    /// Of those that had not been used yet, which is all that earlier releases knew.
    of_unused: u32,
}

impl FrozenHash {
    pub fn with(self, weights: &[Param]) -> Self {
        let extend = |hash: u32, identity: fn(&Param) -> Option<String>| {
            let mut hasher = crc32fast::Hasher::new_with_initial(hash);
            weights.iter().filter_map(identity).for_each(|text| hasher.update(text.as_bytes()));
            hasher.finalize()
        };
        Self {
            of_all: extend(self.of_all, Param::source_identity),
            of_unused: extend(self.of_unused, Param::recipe_identity),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunFingerprint {
    /// What a resume must keep, such as the data and their order.
    pub fixed: FingerprintEntries,
    /// The settings that a resume may change.
    pub adjustable: FingerprintEntries,
}

impl RunFingerprint {
    /// The trained parameters need no entry, since loading compares their names and shapes.
    pub(in crate::train) fn of<M: Module + ?Sized>(
        runner: &StepRunner<M>,
        data: &impl Dataset,
    ) -> Self {
        let config = &runner.config;
        let adapters = adapters(&runner.model.erased());
        let scales =
            BTreeSet::from_iter(adapters.values().map(|adapter| adapter.scale.to_string()));
        let scales = Vec::from_iter(scales).join(" and ");
        let fixed = [
            (keys::DATA, data.fingerprint()),
            (keys::SAMPLE_COUNT, data.len().to_string()),
            (keys::FROZEN_WEIGHTS, format!("{:08x}", runner.frozen_hash.of_all)),
            (keys::UNUSED_FROZEN_WEIGHTS, format!("{:08x}", runner.frozen_hash.of_unused)),
            (keys::LORA_SCALE, if scales.is_empty() { keys::UNSET.into() } else { scales }),
            (keys::DEVICE_SEED, runner.mesh.device().dropout_state().seed.to_string()),
            (keys::SEED, config.seed.to_string()),
            (keys::SHUFFLE, config.shuffle.to_string()),
        ];
        let adjustable = [
            (keys::STEPS, config.steps.to_string()),
            (keys::BATCH_SIZE, config.batch_size.to_string()),
        ];
        Self {
            fixed: fixed.map(|(key, value)| (key.into(), value)).into(),
            adjustable: adjustable.map(|(key, value)| (key.into(), value)).into(),
        }
    }

    pub(super) fn to_state(&self) -> State {
        let texts = |entries: &FingerprintEntries| {
            State::map(entries.iter().map(|(key, value)| (key, value.as_str().into())))
        };
        State::map([(keys::FIXED, texts(&self.fixed)), (keys::ADJUSTABLE, texts(&self.adjustable))])
    }

    pub(super) fn from_state(state: &State) -> Result<Self> {
        let entries_at = |key: &str| -> Result<FingerprintEntries> {
            let entries = state.get(key)?.as_map()?.iter();
            entries.map(|(key, value)| Ok((key.clone(), value.as_text()?.clone()))).collect()
        };
        Ok(Self { fixed: entries_at(keys::FIXED)?, adjustable: entries_at(keys::ADJUSTABLE)? })
    }

    /// Why this run cannot continue `earlier`, in words.
    pub fn conflicts_with(&self, earlier: &Self) -> Option<String> {
        let mut earlier = earlier.fixed.clone();
        if earlier.contains_key(keys::FROZEN_WEIGHTS) {
            earlier.remove(keys::UNUSED_FROZEN_WEIGHTS);
        }
        let mut conflicts = differences(&earlier, &self.fixed);
        if conflicts.len() > MOST_DIFFERENCES_NAMED {
            let more = conflicts.split_off(MOST_DIFFERENCES_NAMED).len();
            conflicts.push(format!("and {more} more"));
        }
        (!conflicts.is_empty()).then(|| conflicts.join("; "))
    }

    /// The adjustable settings that differ from those of `earlier`, in words.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        differences(&earlier.adjustable, &self.adjustable)
    }
}

/// An entry that only a later release records is no difference.
fn differences(earlier: &FingerprintEntries, now: &FingerprintEntries) -> Vec<String> {
    let difference = |(name, was): (&String, &String)| {
        let is = now.get(name).map_or("absent", String::as_str);
        let words = format!("{name} was {was}, and is now {is}");
        (was != is).then(|| words.replace(char::is_control, " "))
    };
    earlier.iter().filter_map(difference).collect()
}
