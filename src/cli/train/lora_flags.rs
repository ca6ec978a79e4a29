//! The adapters that a run's flags ask for.

use std::path::Path;

use super::files::{MODEL, adapter_folder};
use super::finished::FinishedRun;
use super::options::Options;
use super::options::PrecisionFlag;
use super::source::ModelSource;
use crate::accel::Quantization;
use crate::models::Lora;
use crate::{DType, Error, Result};

/// `None` if the whole model trains.
pub(super) fn lora_of(options: &Options) -> Result<Option<Lora>> {
    let mut lora = match (adapter_folder(options), options.lora_rank) {
        (Some(folder), _) => load(&folder, options)?,
        (None, Some(rank)) => Lora::new(rank),
        (None, None) => return refuse_flags_for_adapters(options).map(|()| None),
    };
    if options.no_merge && options.export_dtype.is_some() {
        let problem =
            "--export-dtype is for the merged model, which --no-merge leaves out; drop one";
        return Err(Error::Input(problem.into()));
    }
    if !options.lora_targets.is_empty() {
        lora = lora.targets(options.lora_targets.iter().map(|target| target.trim()));
    }
    if let Some(alpha) = options.lora_alpha {
        lora = lora.alpha(alpha);
    }
    if let Some(probability) = options.lora_dropout {
        lora = lora.dropout(probability);
    }
    if let Some(format) = options.quantize {
        lora = lora.quantize(format);
    }
    if options.precision == PrecisionFlag::Bf16 {
        lora = lora.frozen_dtype(DType::BF16);
    }
    Ok(Some(lora))
}

fn load(folder: &Path, options: &Options) -> Result<Lora> {
    let lora = Lora::load(folder)?;
    if options.model.is_none() {
        let named = lora.base_model().map(|name| format!(", which its config gives as {name:?}"));
        return Err(Error::Input(format!(
            "--adapter needs --model; name the model that it was trained on{}",
            named.unwrap_or_default()
        )));
    }
    let (rank, alpha) = lora.rank_and_alpha();
    for (flag, given, key, saved) in [
        ("--lora-rank", options.lora_rank.map(|given| given as f64), "r", rank as f64),
        ("--lora-alpha", options.lora_alpha, "lora_alpha", alpha),
    ] {
        if let Some(given) = given.filter(|&given| given != saved) {
            return Err(Error::Input(format!(
                "{flag} {given} contradicts the adapter {}, whose `{key}` is {saved}; drop the flag",
                folder.display()
            )));
        }
    }
    Ok(lora)
}

/// What a run's own files say against using `adapter` on `source` with this `quantization`.
pub(crate) fn base_warning(
    source: &ModelSource,
    adapter: &Path,
    quantization: Option<Quantization>,
) -> Option<String> {
    let merged = adapter.canonicalize().ok()?.parent()?.join(MODEL);
    let finished = |folder: &Path| FinishedRun::read(folder).ok().flatten();
    let run = finished(adapter).or_else(|| finished(&merged))?;
    run.fixed_flag("--lora-rank")?;
    if source.folder().and_then(|folder| folder.canonicalize().ok()) == Some(merged) {
        let warning = "warning: --model is the merged model of the adapter's own run, so the \
                       adapter counts twice; name the base model, or drop --adapter";
        return Some(warning.into());
    }
    let trained_on = run.fixed_flag("--quantize")?.escape_debug().to_string();
    (quantization.is_none_or(|format| format.to_string() != trained_on)).then(|| {
        format!("warning: the adapter was trained with --quantize {trained_on}; give that to use it on the same weights")
    })
}

fn refuse_flags_for_adapters(options: &Options) -> Result<()> {
    let flags = [
        ("--lora-alpha", options.lora_alpha.is_some()),
        ("--lora-targets", !options.lora_targets.is_empty()),
        ("--lora-dropout", options.lora_dropout.is_some()),
        ("--quantize", options.quantize.is_some()),
        ("--no-token-rows", options.no_token_rows),
        ("--no-merge", options.no_merge),
    ];
    match flags.iter().find(|(_, is_given)| *is_given) {
        Some((flag, _)) => Err(Error::Input(format!(
            "{flag} is for adapters, which need --lora-rank or --adapter; add one, or drop it"
        ))),
        None => Ok(()),
    }
}
