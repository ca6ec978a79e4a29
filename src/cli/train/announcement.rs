//! What a run says of itself at its start.

use super::inputs::Inputs;
use super::lora_flags::base_warning;
use super::options::Precision;
use super::preview::{data_changes, data_lines};
use super::run::Run;
use super::run_folder::{RunFolder, adapter_folder};
use super::source::model_name;
use crate::Result;
use crate::console::{bytes, quantity};
use crate::data::ChatTemplate;
use crate::models::Lora;
use crate::models::any::Model;

/// Each with its label.
pub(super) type Facts = Vec<(&'static str, String)>;

impl Run<'_> {
    /// Every rank calls it.
    pub fn facts(&self, inputs: &Inputs, plan: String) -> Result<Facts> {
        let Inputs { source, settings, batches, evaluation, model } = inputs;
        let start = if source.has_weights() { "pretrained" } else { "from random weights" };
        let (name, [all, trained]) =
            (model_name(self.options.model.as_deref()), parameter_counts(inputs));
        let mut facts = vec![("model", format!("{name}: {} parameters, {start}", quantity(all)))];
        if let Some(lora) = &settings.lora {
            let (rank, trained) = (lora.rank_and_alpha().0, quantity(trained));
            let from =
                self.options.adapter.as_ref().map(|path| format!(", from {}", path.display()));
            let from = from.unwrap_or_default();
            facts.push(("lora", format!("adapters of rank {rank} train {trained} of them{from}")));
            facts.push(("frozen", describe_frozen(model, lora)));
        }
        facts.extend(data_lines(&batches.samples, evaluation.as_ref().map(|own| &own.samples)));
        if source.tokenizer.is_bytes() && model.language().is_some() {
            facts.push(("tokens", "one for each byte".into()));
        }
        let samples =
            match (batches.samples.dataset.common_size(), batches.samples.dataset.longest()) {
                (_, 0) => " images".into(),
                (Some(_), length) => format!(", {length} tokens each"),
                (None, longest) => format!(", up to {longest} tokens each"),
            };
        let (steps, size, rate) = (settings.steps, settings.batch_size, settings.lr);
        let epochs = steps as f64 * size as f64 / batches.samples.len as f64;
        facts.push((
            "steps",
            format!("{steps} ({epochs:.2} epochs), batch {size}{samples}, learning rate {rate:e}"),
        ));
        let link = (self.mesh.size() > 1).then(|| format!(" over {}", self.mesh.transport()));
        let layout =
            format!("{}{}, on {}", self.layout, link.unwrap_or_default(), self.describe_devices()?);
        facts.extend([("layout", layout), ("plan", plan)]);
        Ok(facts)
    }

    /// Names each kind, if the ranks' differ.
    fn describe_devices(&self) -> Result<String> {
        let device = self.mesh.device();
        let own = format!("{}\0{}", device.kernels().arithmetic(), device.name());
        let mut kinds: Vec<(String, String, usize)> = Vec::new();
        for told in self.mesh.world().exchange(own.as_bytes())? {
            let told = String::from_utf8_lossy(&told);
            let (kind, name) = told.split_once('\0').unwrap_or_default();
            match kinds.iter_mut().find(|known| known.0 == kind) {
                Some(known) => known.2 += 1,
                None => kinds.push((kind.into(), name.into(), 1)),
            }
        }
        let each = kinds.iter().map(|(_, name, count)| format!("{count} x {name}"));
        Ok(if kinds.len() == 1 { device.name() } else { Vec::from_iter(each).join(" and ") })
    }

    /// For a run that has `taken` steps.
    pub fn warnings(&self, inputs: &Inputs, folder: &RunFolder, taken: u64) -> Vec<String> {
        let Inputs { source, settings, batches, evaluation, model } = inputs;
        let changes = data_changes(&batches.samples, evaluation.as_ref().map(|own| &own.samples));
        let mut all = Vec::from_iter(
            changes.into_iter().filter(|own| own.1).map(|own| format!("warning: {}", own.0)),
        );
        if let Some(vocabulary) = source.config.vocabulary() {
            all.extend(
                source.tokenizer.warning_for(vocabulary.size).filter(|_| source.has_weights()),
            );
            let most = vocabulary.positions;
            let too_long =
                format!("warning: --seq-len is past the {most} positions of the model's config");
            all.extend((batches.samples.dataset.longest() > most).then_some(too_long));
        }
        let template = self
            .options
            .chat_template
            .as_ref()
            .and_then(|_| ChatTemplate::of(&source.tokenizer_files, &source.tokenizer).ok());
        if template.is_some_and(|own| own.end_token.is_none()) && !source.tokenizer.is_bytes() {
            all.push("warning: the chat template ends no answer with a special token, such as {{ eos_token }}, so the model will not learn to stop".into());
        }
        all.extend(self.layout.warning_for(&source.config));
        all.extend(self.precision_note());
        let adapter = adapter_folder(self.options);
        all.extend(adapter.and_then(|folder| base_warning(source, &folder, self.options.quantize)));
        if self.options.quantize.is_some() && model.quantized_layers().0 == 0 {
            all.push("warning: --quantize has no effect, since no linear layer has an input width that divides by 32".into());
        }
        if self.options.warmup > Some(settings.steps) {
            all.push("warning: --warmup is past --steps, so the rate never reaches --lr".into());
        }
        if settings.stop_after > Some(settings.steps) {
            all.push("warning: --stop-after is past --steps, so it has no effect".into());
        }
        // A checkpoint has each trained weight and its two averages. One more exists while it is written.
        let saves =
            settings.checkpoint_every.map_or(0, |every| settings.steps / every - taken / every);
        let kept = settings.keep.map_or(saves, |keep| saves.min(keep as u64 + 1));
        let [_, trained] = parameter_counts(inputs);
        let needed = (inputs.export_bytes() as f64 + 12.0 * trained * kept as f64) as u64;
        if let Some(free) = folder.free_bytes().filter(|&free| free < needed) {
            let [needed, free] = [needed, free].map(bytes);
            all.push(format!(
                "warning: the checkpoints and the model will take {needed}, and this disk has \
                 {free} free; --keep limits them"
            ));
        }
        all
    }

    /// What the card would do better in another precision.
    fn precision_note(&self) -> Option<String> {
        let card = self.card.as_ref()?;
        let is_older = || {
            let (major, minor) = (card.capability / 10, card.capability % 10);
            format!("needs compute capability 8.0, and this card has {major}.{minor}")
        };
        match (self.options.precision, self.options.tf32, card.has_bf16_tensor_cores()) {
            (Precision::F32, false, true) => Some(
                "note: f32 leaves this card's tensor cores idle; --precision bf16 runs matrix \
                 products on them, at a higher rate, and makes activations smaller"
                    .into(),
            ),
            (Precision::F32, true, false) => {
                Some(format!("note: TF32 {}, so --tf32 has no effect", is_older()))
            }
            (Precision::Bf16, _, false) => Some(format!(
                "note: bf16 on tensor cores {}, so products run in f32; bf16 still makes \
                 activations smaller, but --precision f32 may be faster",
                is_older()
            )),
            _ => None,
        }
    }
}

fn describe_frozen(model: &Model, lora: &Lora) -> String {
    let frozen = model.layer.parameters().into_iter().filter(|param| !param.is_trainable());
    let size = bytes(frozen.map(|param| param.stored_bytes() as u64).sum());
    let (quantized, all) = model.quantized_layers();
    match lora.quantization() {
        Some(format) => {
            format!("{size} of weights, with {quantized} of {all} linear layers in {format}")
        }
        None => format!("{size} of weights"),
    }
}

/// Of all, and of those that train.
fn parameter_counts(Inputs { model, .. }: &Inputs) -> [f64; 2] {
    let trained: usize = model.trained().iter().map(|(_, own)| own.numel()).sum();
    [model.layer.parameter_count() as f64, trained as f64]
}
