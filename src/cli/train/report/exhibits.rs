//! A few samples, and what the trained model makes of them.

use std::time::{Duration, Instant};

use crate::cli::train::evaluation::likeliest_classes;
use crate::cli::train::inputs::Inputs;
use crate::data::{Sample, Tokens, collate};
use crate::generate::{Sampling, Writer};
use crate::parallel::DeviceMesh;
use crate::{Result, no_grad};

const TEXTS: usize = 3;
const IMAGES: usize = 12;
/// Of a text in which every token is a target.
const PROMPT_TOKENS: usize = 16;
const NEW_TOKENS: usize = 48;
/// For each text. A sharded model gathers all its weights for every token.
const MOST_TIME: Duration = Duration::from_secs(4);

pub(in crate::cli::train) enum Exhibit {
    Text {
        /// Each with whether its tokens are targets.
        runs: Vec<(String, bool)>,
        /// The start of the sample, and what the model wrote after it.
        written: Option<[String; 2]>,
    },
    Image {
        pixels: Vec<u8>,
        label: u8,
        chosen: Option<usize>,
    },
}

/// From the evaluation data, if there is any. The model is tried on the first `tried`, so every
/// rank calls it.
pub(in crate::cli::train) fn exhibits(
    inputs: &Inputs,
    mesh: &DeviceMesh,
    tried: usize,
) -> Result<Vec<Exhibit>> {
    let samples = &inputs.evaluation.as_ref().unwrap_or(&inputs.batches).samples;
    let usual = if inputs.model.language().is_some() { TEXTS } else { IMAGES };
    inputs.model.layer.eval();
    let exhibit = |index: usize| match samples.sample(index)? {
        Sample::Text(tokens) => Ok(Exhibit::Text {
            runs: tokens.runs(&inputs.source.tokenizer)?,
            written: if index < tried { continued(inputs, mesh, &tokens)? } else { None },
        }),
        Sample::Image { pixels, label } => {
            let classify = || {
                let image = collate(mesh.device(), &[samples.sample(index)?], 0)?.inputs;
                Ok::<_, crate::Error>(
                    likeliest_classes(&no_grad(|| inputs.model.layer.forward(&image))?)?[0],
                )
            };
            Ok(Exhibit::Image { pixels, label, chosen: (tried > 0).then(classify).transpose()? })
        }
    };
    (0..samples.len.min(usual.max(tried))).map(exhibit).collect()
}

fn continued(inputs: &Inputs, mesh: &DeviceMesh, tokens: &Tokens) -> Result<Option<[String; 2]>> {
    let (Inputs { source, model, .. }, started) = (inputs, Instant::now());
    let Some((model, mut vocabulary)) = model.language().zip(source.config.vocabulary()) else {
        return Ok(None);
    };
    vocabulary.ends.extend(source.encoder()?.and_then(|own| own.template()?.end_token));
    let length = match tokens.are_targets().position(|own| own) {
        Some(first @ 2..) => first,
        _ => PROMPT_TOKENS.min(tokens.ids().len().div_ceil(2)),
    };
    // Rank 0 decides, so that all ranks stop together.
    let agree = |own: Result<u32>| {
        let own = own.ok().filter(|_| started.elapsed() < MOST_TIME).map(u32::to_le_bytes);
        let all = mesh.world().exchange(own.as_ref().map_or(&[], |own| own))?;
        Ok(all[0].first_chunk().copied().map(u32::from_le_bytes))
    };
    let (tokenizer, sampling, device) = (&source.tokenizer, Sampling::default(), mesh.device());
    let writer = Writer { model, vocabulary, tokenizer, device, sampling, agree: &agree };
    let (prompt, mut text) = (Vec::from_iter(tokens.ids().take(length)), String::new());
    writer.write(&prompt, NEW_TOKENS, &mut |part| {
        text.push_str(part);
        true
    })?;
    Ok(Some([tokenizer.spell(&prompt)?, text]))
}
