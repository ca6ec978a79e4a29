//! `gradmesh eval`.

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::Args;
use serde::Serialize;

use super::announcement::input_warnings;
use super::evaluations::describe_metrics;
use super::files::MODEL;
use super::finished::FinishedRun;
use super::inputs::Inputs;
use super::launch::on_ranks;
use super::options::{ObjectiveFlag, Options};
use super::rank::Rank;
use crate::data::Dataset;
use crate::train::Evaluation;
use crate::units::{counted, duration};
use crate::{Error, Result};

#[derive(Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("model", |arg| arg.help("A Hugging Face folder, such as a run's `model`, or a Hub id")))]
#[command(mut_arg("data", |arg| arg.help("The data to evaluate on. Of a folder with a validation or test set, that set")))]
#[command(mut_arg("adapter", |arg| arg.help("A PEFT LoRA adapter for the model, such as a run's `adapter`")))]
#[command(mut_arg("eval_fraction", |arg| arg.help("Evaluate only on the share of --data that a run with this flag holds out")))]
pub(crate) struct EvalOptions {
    #[command(flatten)]
    pub train: Options,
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

pub(crate) fn eval(EvalOptions { train, json }: &EvalOptions) -> Result<ExitCode> {
    if train.model.is_none() || train.data.is_empty() {
        return Err(Error::Input("`gradmesh eval` needs --model and --data; give both".into()));
    }
    if train.quantize.is_some() && train.adapter.is_none() {
        let problem = "--quantize is for the base model of an --adapter; add that, or drop it";
        return Err(Error::Input(problem.into()));
    }
    let mut options = train.clone();
    options.only_evaluates = true;
    options.seq_len = train.seq_len.or_else(|| seq_len_of_run(train));
    on_ranks(&options, &|rank, inputs| {
        if let Some(len) = options.seq_len.filter(|_| train.seq_len.is_none()) {
            rank.note(format!("note: --seq-len is {len}, as in the run that trained the model"));
        }
        evaluate(rank, inputs, *json)
    })
}

/// A text's windows decide its loss, so a run's own model is evaluated as that run did.
fn seq_len_of_run(options: &Options) -> Option<usize> {
    let finished = |folder: &Path| FinishedRun::read(folder).ok().flatten();
    let run = match &options.adapter {
        Some(adapter) => finished(adapter).or_else(|| finished(&adapter.with_file_name(MODEL))),
        None => finished(Path::new(options.model_name())),
    };
    run?.fixed_flag("--seq-len")?.parse().ok()
}

fn evaluate(rank: &Rank, inputs: &Inputs, prints_json: bool) -> Result<()> {
    let Inputs { settings, data, model, .. } = inputs;
    // With JSON, standard output holds nothing else.
    let show = |line: String| if prints_json { rank.note(line) } else { rank.say(line) };
    for (label, text) in data.summaries() {
        show(format!("{label:8}{text}"));
    }
    warnings(rank, inputs).iter().for_each(|warning| rank.note(warning));

    let mut trainer = settings.trainer(&rank.mesh, rank.layout, model);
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
    if rank.options.objective == ObjectiveFlag::Dpo && rank.options.adapter.is_none() {
        let warning = "warning: with no --adapter the model is its own reference, so DPO's loss is \
                       ln 2; name the base model and the run's --adapter";
        all.push(warning.into());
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
