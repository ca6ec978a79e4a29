//! What a run says of itself, so that a resume can tell whether it is the same run.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::inputs::Inputs;
use super::keys::{self, UNSET};
use crate::checkpoint::State;
use crate::durable::write_file;
use crate::models::Lora;
use crate::models::weights::WeightFiles;
use crate::text_file::{bad_file, read_json};
use crate::{Error, Result};

/// In the exported model's folder, or the adapter's if there is none, if the run took all its steps.
pub(super) const FINISHED_FILE: &str = "training.json";
const VERSION: u64 = 1;
const LIMIT_BYTES: u64 = 16 << 20;
const MOST_DIFFERENCES_NAMED: usize = 4;
/// Flags that the first release did not have, so a record that lacks one ran without it.
const LATER_FLAGS: [&str; 3] = ["--adapter", "--lora-dropout", "--quantize"];

type Facts = BTreeMap<String, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    /// What a resume must keep: the model, the data and their order.
    fixed: Facts,
    /// The flags that a resume may change.
    adjustable: Facts,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Finished {
    version: u64,
    pub steps: u64,
    pub record: Record,
}

impl Record {
    /// Before the model's weights have been made.
    pub fn of(Inputs { source, settings, batches, model, .. }: &Inputs) -> Self {
        let config: BTreeMap<String, Value> =
            serde_json::from_str(&source.config.to_json()).unwrap_or_default();
        let config = config.into_iter().filter(|(key, _)| key != "transformers_version");
        let mut fixed: Facts = config
            .map(|(key, value)| (format!("{}{key}", keys::CONFIG_PREFIX), value.to_string()))
            .collect();
        let start = if source.has_weights() {
            // An adapter's recipe follows from the seed and the flags, which have their own lines.
            let mut params = model.layer.parameters();
            params.retain(|own| settings.lora.is_none() || !own.is_trainable());
            let rows: String = params.iter().flat_map(|own| own.recipe_identity()).collect();
            format!("{}{:08x}", keys::PRETRAINED_PREFIX, crc32fast::hash(rows.as_bytes()))
        } else {
            keys::RANDOM_WEIGHTS.into()
        };
        fixed.insert(keys::INITIAL_WEIGHTS.into(), start);
        fixed.insert(keys::DATA.into(), batches.samples.dataset.identity());
        let named = |(flag, value): (&str, String)| (flag.to_owned(), value);
        fixed.extend(settings.fixed_flags().map(named));
        let adjustable = settings.adjustable_flags().into_iter().chain(settings.saving_flags());
        Self { fixed, adjustable: adjustable.map(named).collect() }
    }

    pub fn to_state(&self) -> State {
        let texts =
            |facts: &Facts| State::map(facts.iter().map(|(key, own)| (key, own.as_str().into())));
        State::map([(keys::FIXED, texts(&self.fixed)), (keys::ADJUSTABLE, texts(&self.adjustable))])
    }

    pub fn from_state(state: &State) -> Result<Self> {
        let facts = |key: &str| -> Result<Facts> {
            let entries = state.get(key)?.as_map()?.iter();
            entries.map(|(key, own)| Ok((key.clone(), own.as_text()?.clone()))).collect()
        };
        Ok(Self { fixed: facts(keys::FIXED)?, adjustable: facts(keys::ADJUSTABLE)? })
    }

    /// Fails unless this run continues `earlier`, which is at `place`. Gives what else has changed.
    pub fn check_continues(&self, earlier: &Self, place: &Path) -> Result<Vec<String>> {
        let mut fixed = Facts::from(LATER_FLAGS.map(|flag| (flag.into(), UNSET.into())));
        fixed.extend(earlier.fixed.clone());
        let mut conflicts = differences(&fixed, &self.fixed);
        if conflicts.is_empty() {
            return Ok(differences(&earlier.adjustable, &self.adjustable));
        }
        if conflicts.len() > MOST_DIFFERENCES_NAMED {
            let more = conflicts.split_off(MOST_DIFFERENCES_NAMED).len();
            conflicts.push(format!("and {more} more"));
        }
        Err(Error::Input(format!(
            "{} is of another run: {}; resume with that run's model, data and flags, or choose \
             another --out",
            place.display(),
            conflicts.join("; ")
        )))
    }

    /// The value of a flag that a resume must keep, if it was given.
    pub fn fixed_flag(&self, flag: &str) -> Option<&str> {
        self.fixed.get(flag).map(String::as_str).filter(|&value| value != UNSET)
    }

    pub fn write_as_finished(&self, folder: &Path, steps: u64) -> Result<()> {
        let finished =
            serde_json::json!(Finished { version: VERSION, steps, record: self.clone() });
        write_file(&folder.join(FINISHED_FILE), format!("{finished:#}\n").as_bytes())
    }
}

impl Finished {
    /// From the folder of a model or an adapter.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        const WHAT: &str = "record of a run";
        let path = folder.join(FINISHED_FILE);
        let has_weights = matches!(WeightFiles::open(folder), Ok(Some(_)))
            || WeightFiles::open_file(&folder.join(Lora::WEIGHTS_FILE)).is_ok();
        // A model that has been harmed can be made again from a checkpoint.
        let json = read_json::<Value>(&path, WHAT, LIMIT_BYTES).ok().filter(|_| has_weights);
        let Some(json) = json else { return Ok(None) };
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
            return Err(bad_file(
                WHAT,
                &path,
                format!("it has version {version}; use a newer gradmesh"),
            ));
        }
        Ok(serde_json::from_value(json).ok())
    }
}

/// A fact that only a later release records is no difference.
fn differences(earlier: &Facts, now: &Facts) -> Vec<String> {
    let difference = |(name, was): (&String, &String)| {
        let is = now.get(name).map_or("absent", String::as_str);
        let plain = |text: &str| text.replace(char::is_control, " ");
        (was != is).then(|| plain(&format!("{name} was {was}, and is now {is}")))
    };
    earlier.iter().filter_map(difference).collect()
}
