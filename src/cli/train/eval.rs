//! `gradmesh eval`.

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::Args;
use serde::Serialize;

use super::announcement::input_warnings;
use super::evaluations::describe_metrics;
use super::exported_step::ExportedStep;
use super::files::MODEL;
use super::finished::FinishedRun;
use super::inputs::Inputs;
use super::launch::on_ranks;
use super::options::{ObjectiveFlag, Options};
use super::rank::Rank;
use crate::data::Dataset;
use crate::train::{Evaluation, RunFingerprint};
use crate::units::{counted, duration};
use crate::{Error, Result};

#[derive(Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("model", |arg| arg.help("A Hugging Face folder, such as a run's `model`, or a Hub id")))]
#[command(mut_arg("data", |arg| arg.help("The data to evaluate on. Of a folder with a validation or test set, that set")))]
#[command(mut_arg("adapter", |arg| arg.help("A PEFT LoRA adapter for the model, such as a run's `adapter`")))]
#[command(mut_arg("chat_template", |arg| arg.help("chatml, llama3 or a Jinja file, in place of the model's chat template")))]
#[command(mut_arg("eval_data", |arg| arg.help("Evaluate on this in place of --data, as a run with these flags does")))]
#[command(mut_arg("dpo_beta", |arg| arg.help("The scale of DPO's rewards [default: that of the model's run, else 0.1]")))]
#[command(mut_arg("eval_fraction", |arg| arg.help("Evaluate only on the share of --data that a run with this flag holds out")))]
pub(crate) struct EvalOptions {
    #[command(flatten)]
    pub train: Options,
    /// With --objective dpo, the model that the run started from [default: --model without --adapter]
    #[arg(long = "reference", help_heading = None, value_name = "MODEL")]
    reference_model: Option<String>,
    /// Print one line of JSON
    #[arg(long, help_heading = None)]
    json: bool,
}

#[derive(Serialize)]
struct Results<'a> {
    #[serde(flatten)]
    evaluation: &'a Evaluation,
    #[serde(skip_serializing_if = "Option::is_none")]
    perplexity: Option<f64>,
    samples: usize,
    targets: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_tokens: Option<u64>,
}

pub(crate) fn eval(EvalOptions { train, reference_model, json }: &EvalOptions) -> Result<ExitCode> {
    let mut options = train.clone();
    options.only_evaluates = true;
    options.reference.clone_from(reference_model);
    check_flags(&options)?;
    // These decide the loss, so a run's own model is evaluated as that run did.
    if let Some(RunFingerprint { fixed, adjustable }) = run_of_model(train) {
        options.seq_len = train.seq_len.or_else(|| fixed.get("--seq-len")?.parse().ok());
        if train.objective == ObjectiveFlag::Dpo {
            options.dpo_beta =
                train.dpo_beta.or_else(|| adjustable.get("--dpo-beta")?.parse().ok());
        }
    }
    on_ranks(&options, &|rank, inputs| {
        if let Some(len) = options.seq_len.filter(|_| train.seq_len.is_none()) {
            rank.note(format!("note: --seq-len is {len}, as in the run that trained the model"));
        }
        if let Some(beta) = options.dpo_beta.filter(|_| train.dpo_beta.is_none()) {
            rank.note(format!("note: --dpo-beta is {beta}, as in the run that trained the model"));
        }
        evaluate(rank, inputs, *json)
    })
}

fn check_flags(options: &Options) -> Result<()> {
    let is_dpo = options.objective == ObjectiveFlag::Dpo;
    let problem = if options.model.is_none() || options.data.is_empty() {
        "`gradmesh eval` needs --model and --data; give both"
    } else if options.quantize.is_some() && options.adapter.is_none() {
        "--quantize is for the base model of an --adapter; add that, or drop it"
    } else if options.reference.is_some() && !is_dpo {
        "--reference needs --objective dpo; add it, or drop the flag"
    } else if is_dpo && options.adapter.is_none() && options.reference.is_none() {
        "--objective dpo compares the model with a reference; name the model that the run started \
         from with --reference, or give that as --model with the run's --adapter"
    } else {
        return Ok(());
    };
    Err(Error::Input(problem.into()))
}

/// The run that trained the adapter, or else the model, if their folders say.
fn run_of_model(options: &Options) -> Option<RunFingerprint> {
    let run_of = |folder: &Path| match FinishedRun::read(folder) {
        Ok(Some(finished)) => Some(finished.fingerprint),
        _ => ExportedStep::read(folder).map(|exported| exported.fingerprint),
    };
    match &options.adapter {
        Some(adapter) => run_of(adapter).or_else(|| run_of(&adapter.with_file_name(MODEL))),
        None => run_of(Path::new(options.model_name())),
    }
}

fn describe_model(options: &Options) -> String {
    let mut text = options.model_name().to_owned();
    if let Some(format) = options.quantize {
        text += &format!(" in {format}");
    }
    match &options.adapter {
        Some(adapter) => text += &format!(", with the adapter {}", adapter.display()),
        None => text += ", with no adapter",
    }
    if let Some(reference) = &options.reference {
        text += &format!(", against the reference {reference}");
    }
    text
}

fn evaluate(rank: &Rank, inputs: &Inputs, prints_json: bool) -> Result<()> {
    let Inputs { settings, data, model, .. } = inputs;
    // With JSON, standard output holds nothing else.
    let show = |line: String| if prints_json { rank.note(line) } else { rank.say(line) };
    show(format!("model   {}", describe_model(rank.options)));
    for (label, text) in data.summaries() {
        show(format!("{label:8}{text}"));
    }
    warnings(rank, inputs).iter().for_each(|warning| rank.note(warning));

    let mut trainer = settings.trainer(&rank.mesh, &rank.layout, model);
    trainer.set_consensus(&rank.consensus);
    trainer.parallelize()?;
    trainer.materialize_weights()?;
    let samples = data.evaluation.as_ref().unwrap_or(&data.training);
    let started = Instant::now();
    let evaluation = trainer.evaluate(samples)?;

    let predicts_tokens =
        model.language().is_some() && rank.options.objective == ObjectiveFlag::Sft;
    let results = Results {
        evaluation: &evaluation,
        perplexity: predicts_tokens.then(|| f64::from(evaluation.loss).exp()),
        samples: samples.len(),
        targets: evaluation.targets,
        input_tokens: evaluation.input_tokens,
    };
    if prints_json {
        rank.say(serde_json::to_string(&results).unwrap_or_default());
    } else {
        rank.say(format!("{}, in {}", results.to_text(), duration(started.elapsed())));
    }
    if evaluation.loss.is_finite() {
        return Ok(());
    }
    let problem = "the loss is not finite; check the model's weights for NaN or infinity";
    rank.consensus.agree(Err(Error::Input(problem.into())))
}

fn warnings(rank: &Rank, inputs: &Inputs) -> Vec<String> {
    let mut all = input_warnings(rank, inputs);
    if !inputs.source.has_weights() {
        all.push("warning: the model has no weights, so this is the loss of random ones".into());
    }
    all
}

impl Results<'_> {
    fn to_text(&self) -> String {
        let Evaluation { loss, metrics, .. } = self.evaluation;
        let perplexity = self.perplexity.map(|value| format!("  perplexity {value:.2}"));
        let tokens =
            self.input_tokens.map(|count| format!(", {}", counted(count as usize, "token")));
        // Only next-token prediction has other targets than its samples.
        let targets = self.perplexity.map(|_| format!(" and {}", counted(self.targets, "target")));
        format!(
            "eval_loss {loss:.4}{}{}\nover {}{}{}",
            perplexity.unwrap_or_default(),
            describe_metrics(metrics),
            counted(self.samples, "sample"),
            tokens.unwrap_or_default(),
            targets.unwrap_or_default()
        )
    }
}
