//! What a run says of itself at its start.

use super::export::Exporter;
use super::files::adapter_folder;
use super::inputs::Inputs;
use super::lora_flags::base_warning;
use super::options::PrecisionFlag;
use super::rank::Rank;
use super::run_folder::RunFolder;
use super::token_rows::describe_token_rows;
use crate::Result;
use crate::data::Dataset;
use crate::models::{AnyModel, Lora};
use crate::parallel::DeviceMesh;
use crate::train::{Forecast, LrSchedule, free_bytes};
use crate::units::{bytes, counted, quantity};

/// A checkpoint has each trained weight and its two averages, in f32.
const CHECKPOINT_BYTES_PER_WEIGHT: f64 = 12.0;

/// A label and its text.
pub(super) type SummaryLine = (&'static str, String);

/// Every rank calls it.
pub(super) fn summary(
    rank: &Rank,
    inputs: &Inputs,
    forecast: &Forecast,
) -> Result<Vec<SummaryLine>> {
    let Inputs { source, settings, data, model, .. } = inputs;
    let start = if source.has_weights() { "pretrained" } else { "from random weights" };
    let (name, count) = (rank.options.model_name(), quantity(model.layer.parameter_count() as f64));
    let mut lines = vec![("model", format!("{name}: {count} parameters, {start}"))];
    if let Some(lora) = &settings.lora {
        let (lora_rank, _) = lora.rank_and_alpha();
        let trained = quantity(inputs.trainable_count() as f64);
        let from = rank.options.adapter.as_ref().map(|path| format!(", from {}", path.display()));
        let from = from.unwrap_or_default();
        lines.push(("lora", format!("adapters of rank {lora_rank} train {trained} of them{from}")));
        lines.extend(describe_token_rows(source, model).map(|text| ("rows", text)));
        lines.push(("frozen", describe_frozen(model, lora)));
    }
    lines.extend(data.summaries());
    if source.tokenizer.is_bytes() && model.language().is_some() {
        lines.push(("tokens", "one for each byte".into()));
    }
    lines.push(("steps", describe_steps(inputs)));
    let mesh = &rank.mesh;
    let link = if mesh.size() > 1 { format!(" over {}", mesh.transport()) } else { String::new() };
    lines.push(("layout", format!("{}{link}, on {}", rank.layout, describe_devices(mesh)?)));
    if rank.layout.pp > 1 {
        let size = counted(settings.largest_micro_batch(&rank.layout), "sample");
        let text = match settings.micro_batches(&rank.layout) {
            1 => format!("1 micro-batch of {size}, so the stages take turns"),
            count => format!("{count} micro-batches of up to {size} in a step"),
        };
        lines.push(("passes", text));
    }
    let plan = format!(
        "this rank holds up to {}, and in a step sends {} and does {:.1e} FLOPs",
        bytes(forecast.peak_bytes),
        bytes(forecast.sent_bytes()),
        forecast.flops
    );
    lines.push(("plan", plan));
    Ok(lines)
}

fn describe_frozen(model: &AnyModel, lora: &Lora) -> String {
    let frozen = model.layer.parameters().into_iter().filter(|param| !param.is_trainable());
    let size = bytes(frozen.map(|param| param.stored_bytes() as u64).sum());
    let layers = model.quantized_layers();
    let formats = if layers.formats.is_empty() {
        Vec::from_iter(lora.quantization())
    } else {
        layers.formats
    };
    if formats.is_empty() {
        return format!("{size} of weights");
    }
    let (quantized, total) = (layers.quantized, layers.total);
    let formats = Vec::from_iter(formats.iter().map(ToString::to_string)).join(", ");
    format!("{size} of weights, with {quantized} of {total} linear layers in {formats}")
}

fn describe_steps(Inputs { settings, data, .. }: &Inputs) -> String {
    let dataset = data.training.dataset();
    let samples = match dataset.max_len() {
        None => " images".into(),
        Some(len) if dataset.is_uniform() => format!(", {len} tokens each"),
        Some(len) => format!(", up to {len} tokens each"),
    };
    let config = &settings.config;
    let (steps, size, rate) = (config.steps, config.batch_size, config.learning_rate);
    let epochs = steps as f64 * size as f64 / data.training.len() as f64;
    format!("{steps} ({epochs:.2} epochs), batch {size}{samples}, learning rate {rate:e}")
}

/// Devices whose arithmetic is the same.
struct DeviceKind {
    arithmetic: String,
    /// That of the first.
    name: String,
    count: usize,
}

/// Names each kind, if the ranks' differ.
fn describe_devices(mesh: &DeviceMesh) -> Result<String> {
    let device = mesh.device();
    let local = format!("{}\0{}", device.kernels().arithmetic(), device.name());
    let mut kinds: Vec<DeviceKind> = Vec::new();
    for message in mesh.world().exchange(local.as_bytes())? {
        let message = String::from_utf8_lossy(&message);
        let (arithmetic, name) = message.split_once('\0').unwrap_or_default();
        match kinds.iter_mut().find(|kind| kind.arithmetic == arithmetic) {
            Some(kind) => kind.count += 1,
            None => kinds.push(DeviceKind {
                arithmetic: arithmetic.into(),
                name: name.into(),
                count: 1,
            }),
        }
    }
    let each = kinds.iter().map(|kind| format!("{} x {}", kind.count, kind.name));
    Ok(if kinds.len() == 1 { device.name() } else { Vec::from_iter(each).join(" and ") })
}

/// Warnings and notes, each with its prefix.
pub(super) fn warnings(
    rank: &Rank,
    inputs: &Inputs,
    folder: &RunFolder,
    steps_taken: u64,
) -> Vec<String> {
    let mut all = input_warnings(rank, inputs);
    all.extend(idle_flag_warnings(rank, inputs));
    if inputs.settings.lora.is_none() && inputs.source.gguf().is_some_and(|file| file.has_blocks())
    {
        all.push("note: every weight trains, so the file's blocks are widened to f32; with --lora-rank they stay as they are".into());
    }
    all.extend(disk_warning(rank, inputs, folder, steps_taken));
    all
}

/// Those about the model, the data and the hardware, which hold for an evaluation too.
pub(super) fn input_warnings(rank: &Rank, inputs: &Inputs) -> Vec<String> {
    let (Inputs { source, model, .. }, options) = (inputs, rank.options);
    let mut all = data_warnings(inputs);
    all.extend(rank.layout.warning_for(&source.config));
    all.extend(precision_note(rank));
    if let Some(adapter) = adapter_folder(options) {
        all.extend(base_warning(source, &adapter, options.quantize));
    }
    if options.quantize.is_some() && model.quantized_layers().quantized == 0 {
        all.push("warning: --quantize has no effect, since no linear layer has an input width that divides by 32".into());
    }
    all
}

/// For the flags that do not do what they say in this run.
fn idle_flag_warnings(Rank { options, layout, mesh, .. }: &Rank, inputs: &Inputs) -> Vec<String> {
    let config = &inputs.settings.config;
    let is_wsd = config.schedule == LrSchedule::Wsd;
    let has_extra = options.extra_in_flight > Some(0);
    let cases = [
        (has_extra && layout.pp == 1, "--extra-in-flight has no effect without --pp"),
        (
            has_extra && layout.pp > 1 && mesh.transport() == "nccl",
            "--extra-in-flight has no effect on NCCL; --comms tcp allows it",
        ),
        (
            config.warmup_steps > config.steps,
            "--warmup is past --steps, so the learning rate never reaches --lr",
        ),
        (
            config.stop_after > Some(config.steps),
            "--stop-after is past --steps, so it has no effect",
        ),
        (
            config.decay_steps.is_some() && !is_wsd,
            "--decay-steps has no effect without --schedule wsd",
        ),
        (
            is_wsd && config.decay_steps > Some(config.steps.saturating_sub(config.warmup_steps)),
            "--decay-steps is more than the steps after the warm-up, so the decay takes all of those",
        ),
        (
            options.min_lr.is_some() && config.schedule == LrSchedule::Constant,
            "--min-lr has no effect with --schedule constant",
        ),
        (
            options.keep_best && inputs.data.evaluation.is_none(),
            "--keep-best has no effect without --eval-data or --eval-fraction",
        ),
    ];
    let holding = cases.into_iter().filter(|&(holds, _)| holds);
    holding.map(|(_, warning)| format!("warning: {warning}")).collect()
}

fn data_warnings(Inputs { source, data, .. }: &Inputs) -> Vec<String> {
    let losses = data.changes().into_iter().filter(|change| change.loses_data);
    let mut all = Vec::from_iter(losses.map(|change| change.description));
    if let Some(vocabulary) = source.config.vocabulary() {
        if source.has_weights() {
            all.extend(source.tokenizer.missing_file_warning(vocabulary.size));
        }
        let positions = vocabulary.positions;
        if data.training.dataset().max_len() > Some(positions) {
            all.push(format!("--seq-len is past the {positions} positions of the model's config"));
        }
    }
    all.iter().map(|warning| format!("warning: {warning}")).collect()
}

fn disk_warning(
    rank: &Rank,
    inputs: &Inputs,
    folder: &RunFolder,
    steps_taken: u64,
) -> Option<String> {
    let config = &inputs.settings.config;
    let saves =
        config.checkpoint_every.map_or(0, |every| config.steps / every - steps_taken / every);
    // One more checkpoint exists while it is written.
    let kept = config.keep_checkpoints.map_or(saves, |keep| saves.min(keep as u64 + 1));
    // So does the best, beside the one that it beats.
    let kept = if config.keep_best_checkpoint { (kept + 1).max(2) } else { kept };
    let checkpoints = CHECKPOINT_BYTES_PER_WEIGHT * inputs.trainable_count() as f64 * kept as f64;
    let needed = (Exporter { rank, inputs }.total_bytes() as f64 + checkpoints) as u64;
    let free = free_bytes(folder.path()).filter(|&free| free < needed)?;
    Some(format!(
        "warning: the checkpoints and the model will take {}, and this disk has {} free; --keep \
         limits them",
        bytes(needed),
        bytes(free)
    ))
}

/// What the card would do better in another precision.
fn precision_note(Rank { card, options, .. }: &Rank) -> Option<String> {
    let card = card.as_ref()?;
    let (major, minor) = (card.capability / 10, card.capability % 10);
    let too_old = format!("needs compute capability 8.0, and this card has {major}.{minor}");
    match (options.precision, options.tf32, card.has_bf16_tensor_cores()) {
        (PrecisionFlag::F32, false, true) => Some(
            "note: f32 leaves this card's tensor cores idle; --precision bf16 runs matrix \
             products on them, at a higher rate, and makes activations smaller"
                .into(),
        ),
        (PrecisionFlag::F32, true, false) => {
            Some(format!("note: TF32 {too_old}, so --tf32 has no effect"))
        }
        (PrecisionFlag::Bf16, _, false) => Some(format!(
            "note: bf16 on tensor cores {too_old}, so products run in f32; bf16 still makes \
             activations smaller, but --precision f32 may be faster"
        )),
        _ => None,
    }
}
