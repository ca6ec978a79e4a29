//! A few samples, and what the trained model makes of them.

use std::time::{Duration, Instant};

use crate::cli::train::data::AnySample;
use crate::cli::train::inputs::Inputs;
use crate::data::{Dataset, Image, PreferencePair, TextSpan, Tokens, collate_images};
use crate::generate::{FinishReason, Generator};
use crate::parallel::DeviceMesh;
use crate::{Error, Result, no_grad};

const TEXTS: usize = 3;
const IMAGES: usize = 12;
/// The prompt's length, for a text in which every token is a target.
const PROMPT_TOKENS: usize = 16;
const NEW_TOKENS: usize = 48;
/// For each text. A sharded model gathers all its weights for every token.
const MOST_TIME: Duration = Duration::from_secs(4);

pub(in crate::cli::train) enum SampleOutput {
    /// For a preference pair, `spans` are those of the chosen side.
    Text {
        spans: Vec<TextSpan>,
        rejected: Option<Vec<TextSpan>>,
        generated: Option<GeneratedText>,
    },
    Image {
        image: Image,
        predicted: Option<u32>,
    },
}

pub(in crate::cli::train) struct GeneratedText {
    /// The start of the sample.
    pub prompt: String,
    pub continuation: String,
    /// What cut it short, if the model did not end it.
    pub cut_by: Option<String>,
}

/// From the evaluation data, if there is any. The model is tried on the first `tried` texts, or if
/// that is not 0 on all images, so every rank calls it.
pub(in crate::cli::train) fn sample_outputs(
    inputs: &Inputs,
    mesh: &DeviceMesh,
    tried: usize,
) -> Result<Vec<SampleOutput>> {
    let samples = inputs.data.evaluation.as_ref().unwrap_or(&inputs.data.training);
    let usual = if inputs.model.language().is_some() { TEXTS } else { IMAGES };
    inputs.model.layer.eval();
    let tokenizer = &inputs.source.tokenizer;
    let text_output = |index: usize, tokens: Tokens, rejected: Option<Tokens>| {
        Ok(SampleOutput::Text {
            spans: tokens.spans(tokenizer)?,
            rejected: rejected.map(|tokens| tokens.spans(tokenizer)).transpose()?,
            generated: if index < tried { generate(inputs, mesh, &tokens)? } else { None },
        })
    };
    let output = |index: usize| match samples.sample(index)? {
        AnySample::Text(tokens) => text_output(index, tokens, None),
        AnySample::Pair(PreferencePair { chosen, rejected }) => {
            text_output(index, chosen, Some(rejected))
        }
        AnySample::Image(image) => {
            let predicted = (tried > 0).then(|| classify(inputs, mesh, &image)).transpose()?;
            Ok(SampleOutput::Image { image, predicted })
        }
    };
    (0..samples.len().min(usual.max(tried))).map(output).collect()
}

fn classify(inputs: &Inputs, mesh: &DeviceMesh, image: &Image) -> Result<u32> {
    let batch = collate_images(mesh.device(), std::slice::from_ref(image))?;
    let scores = no_grad(|| inputs.model.layer.forward(&batch.inputs))?;
    Ok(scores.argmax(-1)?.to_ids()?[0])
}

fn generate(inputs: &Inputs, mesh: &DeviceMesh, tokens: &Tokens) -> Result<Option<GeneratedText>> {
    let (Inputs { source, model, .. }, started) = (inputs, Instant::now());
    let Some((model, vocabulary)) = model.language().zip(source.config.vocabulary()) else {
        return Ok(None);
    };
    let prompt_len = match tokens.target_mask().position(|is_target| is_target) {
        Some(first_target @ 2..) => first_target,
        _ => PROMPT_TOKENS.min(tokens.ids().len().div_ceil(2)),
    };
    let generator = Generator::new(model, &source.tokenizer, vocabulary).across(mesh);
    let prompt = Vec::from_iter(tokens.ids().take(prompt_len));
    let mut continuation = String::new();
    let outcome = generator.stream_with_reason(&prompt, NEW_TOKENS, |part| {
        continuation.push_str(part);
        started.elapsed() < MOST_TIME
    });
    let cut_by = match outcome {
        Ok(FinishReason::EndToken) => None,
        Ok(FinishReason::MaxTokens) => Some(format!("the limit of {NEW_TOKENS} tokens")),
        Ok(FinishReason::LastPosition) => Some("the model's last position".into()),
        Ok(FinishReason::Interrupted) => {
            Some(format!("the limit of {} seconds", MOST_TIME.as_secs()))
        }
        // Logits that are not finite only end the sample. Every rank has that error.
        Err(Error::Input(problem)) => Some(format!("an error: {problem}")),
        Err(error) => return Err(error),
    };
    Ok(Some(GeneratedText { prompt: source.tokenizer.decode(&prompt)?, continuation, cut_by }))
}
