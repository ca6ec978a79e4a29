//! Everything that a run reads, opened on every rank and checked to be the same.

use std::collections::BTreeMap;

use serde_json::Value;

use super::auto::deciding_flags;
use super::data::RunData;
use super::files::moved_model;
use super::first_release::{DATA_RULES, FirstReleaseRun};
use super::layout::Layout;
use super::rank::Rank;
use super::settings::{FlagValue, Settings};
use super::source::{ModelSource, Origin, find_folder};
use super::token_rows::untrained_tokens;
use crate::data::Dataset;
use crate::hub::cached_model;
use crate::models::AnyModel;
use crate::nn::Param;
use crate::parallel::check_same;
use crate::train::{FingerprintEntries, RunFingerprint, keys};
use crate::{Error, Result};

pub(super) struct Inputs {
    pub source: ModelSource,
    pub settings: Settings,
    pub data: RunData,
    /// Its weights have not been read or drawn yet.
    pub model: AnyModel,
    pub resumes_first_release: bool,
}

impl Inputs {
    /// Every rank calls it.
    pub fn open(rank: &Rank) -> Result<Self> {
        let Rank { options, mesh, consensus, layout, .. } = rank;
        let name = moved_model(options).or_else(|| options.model.clone());
        let source = ModelSource::open(find_model(rank, name.as_deref())?);
        let source = consensus.agree(source.and_then(|source| source.with_flags(options)))?;
        let mut settings = consensus.agree(Settings::new(options, &source))?;
        let first_release = FirstReleaseRun::find(rank)?;
        match &first_release {
            Some(run) if options.seq_len.is_none() => {
                settings.seq_len = settings.seq_len.and(run.seq_len())
            }
            Some(_) => {}
            None => consensus.agree(source.check_end_tokens())?,
        }
        let build_model = |settings: &Settings| {
            mesh.device().set_seed(settings.config.seed);
            let (device, lora) = (mesh.device(), settings.lora.as_ref());
            let model = match options.only_evaluates {
                true => source.build_for_inference(device, lora)?,
                false => source.build(device, lora)?,
            };
            settings.objective.prepare(model, &source.config)
        };
        // A fault in the model must not wait for the data to be tokenized.
        let mut model = consensus.agree(build_model(&settings))?;
        consensus.agree(Layout::check_stages(options, model.block_names().len()))?;
        if let Some(name) = &options.reference {
            let origin = find_model(rank, Some(name))?;
            let reference = consensus.agree(build_reference(rank, name, origin, &source))?;
            model = model.with_reference_model(&reference);
        }

        // The other ranks of a machine then find the tokens in the cache.
        let open_data = || match &first_release {
            Some(run) => run.open_data(options, &source, settings.seq_len),
            None => RunData::open(options, &source, settings.seq_len),
        };
        let data = consensus.in_turn(rank.is_local_rank_0(), open_data)?;
        let trains_rows = settings.lora.is_some() && settings.trains_token_rows;
        if trains_rows && first_release.is_none() && !options.only_evaluates {
            let used = data.training.dataset().token_ids();
            let untrained = consensus.agree(untrained_tokens(&source, &used))?;
            if !untrained.is_empty() {
                settings.lora = settings.lora.map(|lora| lora.trainable_tokens(untrained));
                model = consensus.agree(build_model(&settings))?;
            }
        }
        consensus.agree(settings.fit_to(options, &data))?;
        let max_len = data.datasets().filter_map(|dataset| dataset.max_len()).max();
        if options.layout.is_none() {
            consensus.agree(settings.check_token_limit(layout, max_len))?;
        }
        let inputs =
            Self { source, settings, data, model, resumes_first_release: first_release.is_some() };
        consensus.agree(inputs.compare(rank)).map(|()| inputs)
    }

    fn compare(&self, rank: &Rank) -> Result<()> {
        let world = rank.mesh.world();
        let flags =
            self.settings.all_flags().into_iter().map(|(flag, value)| format!("{flag} {value}"));
        check_same(world, "flags", &Vec::from_iter(flags.chain([rank.layout.to_string()])))?;
        // What timing may choose depends on which flags were left out.
        let is_timed = rank.options.layout.is_some() || rank.layout.pp > 1;
        let given = is_timed.then(|| deciding_flags(rank.options, &self.settings).join(" "));
        check_same(world, "flags", &[given.unwrap_or("no --layout".into())])?;
        let config = self.source.config.to_json();
        let config = config.lines().map(|line| line.trim().trim_end_matches(',').to_owned());
        let weights = self.model.layer.parameters();
        let weights = weights.iter().filter_map(Param::recipe_identity);
        check_same(world, "model", &Vec::from_iter(config.chain(weights)))?;
        check_same(world, "data", &Vec::from_iter(self.data.datasets().map(Dataset::fingerprint)))
    }

    /// The count of elements in the parameters that train.
    pub fn trainable_count(&self) -> usize {
        self.model.trainable_parameters().iter().map(|(_, param)| param.numel()).sum()
    }

    /// It reads the weights' recipes, so it comes before the weights are made.
    pub fn fingerprint(&self) -> RunFingerprint {
        let Self { source, settings, data, model, .. } = self;
        let mut config: BTreeMap<String, Value> =
            serde_json::from_str(&source.config.to_json()).unwrap_or_default();
        config.remove("transformers_version");
        let mut fixed: FingerprintEntries = config
            .into_iter()
            .map(|(key, value)| (format!("{}{key}", keys::CONFIG_PREFIX), value.to_string()))
            .collect();
        let weights = initial_weights(source, model, settings.lora.is_some());
        fixed.insert(keys::INITIAL_WEIGHTS.into(), weights);
        fixed.insert(keys::DATA.into(), data.training.dataset().fingerprint());
        if !self.resumes_first_release {
            fixed.insert(DATA_RULES.0.into(), DATA_RULES.1.into());
        }
        let to_entry = |(flag, value): FlagValue| (flag.to_owned(), value);
        fixed.extend(settings.fixed_flags().map(to_entry));
        let adjustable = settings.adjustable_flags().into_iter().chain(settings.saving_flags());
        RunFingerprint { fixed, adjustable: adjustable.map(to_entry).collect() }
    }
}

/// A fingerprint's words for the weights that `model` starts from, before they are made.
pub(super) fn initial_weights(source: &ModelSource, model: &AnyModel, has_lora: bool) -> String {
    if !source.has_weights() {
        return keys::RANDOM_WEIGHTS.into();
    }
    // An adapter's recipe follows from the seed and the flags, which have their own entries.
    let mut params = model.layer.parameters();
    params.retain(|param| !has_lora || !param.is_trainable());
    let recipes: String = params.iter().filter_map(Param::recipe_identity).collect();
    format!("{}{:08x}", keys::PRETRAINED_PREFIX, crc32fast::hash(recipes.as_bytes()))
}

/// The model `name` as DPO's reference. It takes the layout of the model of `source`, so it needs its shapes.
fn build_reference(
    rank: &Rank,
    name: &str,
    origin: Origin,
    source: &ModelSource,
) -> Result<AnyModel> {
    let device = rank.mesh.device();
    let reference_source = ModelSource::open(origin)?;
    let reference = reference_source.build(device, None)?;
    let shapes = |model: &AnyModel| {
        let params = model.layer.named_parameters().into_iter();
        Vec::from_iter(params.map(|(name, param)| (name, param.shape().to_vec())))
    };
    let problem = if !reference_source.has_weights() {
        "it has no weights"
    } else if shapes(&reference) != shapes(&source.config.build(device)?) {
        "its architecture is not that of --model"
    } else {
        return Ok(reference);
    };
    Err(Error::Input(format!(
        "cannot use --reference {name}: {problem}; name the model that the run started from"
    )))
}

/// Rank 0 goes first, so that the download shown is the one being waited for. Then one rank of each
/// other machine asks the Hub, and the rest find the model in the cache.
fn find_model(rank: &Rank, name: Option<&str>) -> Result<Origin> {
    let find = |asks_the_hub: bool| {
        Origin::find(name, |name| {
            let cached = if asks_the_hub { None } else { cached_model(name) };
            cached.map_or_else(|| find_folder(name, rank.is_rank_0()), Ok)
        })
    };
    let mut found = rank.consensus.agree(rank.is_rank_0().then(|| find(true)).transpose())?;
    let goes_first = rank.is_local_rank_0();
    rank.consensus.in_turn(goes_first, || found.take().map_or_else(|| find(goes_first), Ok))
}
