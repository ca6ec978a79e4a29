//! The flags of `gradmesh train`.

use std::path::PathBuf;

use clap::{ArgAction, Args};

pub(super) use super::choices::{
    ExportDtype, LayoutFlag, ObjectiveFlag, PrecisionFlag, ReduceDtype, ScheduleFlag,
};
use super::presets::PRESETS;
use super::stored_flags::RunFlags;
use crate::accel::Quantization;
use crate::cli::cluster_options::ClusterOptions;
use crate::cli::flag_values::{
    adam_eps, fraction, layer_count, memory_size, not_negative, positive, probability,
    quantization, share, size, stage_count, steps, thread_count,
};
use crate::launch::{CommsChoice, DeviceChoice};
use crate::train::MAX_STEPS;

#[derive(Args, Clone, Debug)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct Options {
    /// A TOML file with the same names as these flags, which win over it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A Hugging Face folder, a GGUF file, a Hub id, or a preset: tiny, small, cnn, llama3-8b, llama3-70b, llama3-405b [default: tiny]
    #[arg(long)]
    pub model: Option<String>,
    /// Files, folders with splits, or Hub ids: text, JSON Lines, JSON, Parquet, CSV, TSV or IDX images; gzip and zstd are unpacked [default: a built-in tale]
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub data: Vec<PathBuf>,
    /// Mix the sources in --data by these weights, one for each, such as 3,1 [default: by their sizes]
    #[arg(long, help_heading = "Data", value_name = "LIST", value_delimiter = ',')]
    #[arg(action = ArgAction::Set, value_parser = positive)]
    pub data_weights: Vec<f64>,
    /// Other names of a record's keys, such as prompt=question,completion=answer
    #[arg(long, help_heading = "Data", value_name = "KEY=NAME", value_delimiter = ',')]
    #[arg(action = ArgAction::Set)]
    pub columns: Vec<String>,
    /// chatml, llama3 or a Jinja file, to use and export in place of the model's chat template
    #[arg(long, help_heading = "Data", value_name = "TEMPLATE")]
    pub chat_template: Option<PathBuf>,
    /// The folder for metrics and the trained model [default: runs/MODEL]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Replace the run that is in --out
    #[arg(long, conflicts_with = "resume")]
    pub overwrite: bool,
    /// The type of the weights in the trained model's files [default: f32]
    #[arg(long, value_name = "TYPE", value_enum)]
    pub export_dtype: Option<ExportDtype>,

    /// Save a checkpoint after every N steps [default: see --checkpoint-minutes]
    #[arg(long, help_heading = "Checkpoints", value_name = "N", value_parser = steps())]
    pub checkpoint_every: Option<u64>,
    /// Keep one rolling checkpoint, renewed after so many minutes, until the run is finished; 0 for none [default: without --checkpoint-every, 10, or 1 with --nnodes MIN:MAX]
    #[arg(long, help_heading = "Checkpoints", value_name = "X", value_parser = not_negative)]
    pub checkpoint_minutes: Option<f64>,
    /// How long to go on trying, if the disk does not take the model, or the checkpoint of a stop by signal
    #[arg(long, help_heading = "Checkpoints", value_name = "X", default_value_t = 30.0)]
    #[arg(value_parser = not_negative)]
    pub retry_minutes: f64,
    /// Keep only the newest K checkpoints, the best, and the last good one if the loss has risen [default: all]
    #[arg(long, help_heading = "Checkpoints", value_name = "K", value_parser = size())]
    pub keep: Option<usize>,
    /// Also keep the checkpoint with the lowest evaluation loss [default: with LoRA or --checkpoint-every]
    #[arg(long, help_heading = "Checkpoints", overrides_with = "no_keep_best")]
    pub keep_best: bool,
    /// Save no checkpoint for being the best
    #[arg(long, help_heading = "Checkpoints")]
    pub no_keep_best: bool,
    /// Save a checkpoint after step N and exit; the schedule stays that of --steps
    #[arg(long, help_heading = "Checkpoints", value_name = "N", value_parser = steps())]
    pub stop_after: Option<u64>,
    /// Continue from the newest undamaged checkpoint in --out, on any layout, or start if there is none. It needs no other flag
    #[arg(long, help_heading = "Checkpoints")]
    pub resume: bool,

    /// Train only adapters of this rank, beside frozen weights
    #[arg(long, help_heading = "LoRA", value_name = "R")]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..=4096))]
    pub lora_rank: Option<usize>,
    /// The adapters are scaled by this over the rank [default: twice the rank]
    #[arg(long, help_heading = "LoRA", value_name = "X", value_parser = positive)]
    pub lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: all-linear, which is all but the output]
    #[arg(long, help_heading = "LoRA", value_name = "LIST", value_delimiter = ',')]
    #[arg(action = ArgAction::Set)]
    pub lora_targets: Vec<String>,
    /// Dropout on each adapter's own input [default: that of --adapter, else 0]
    #[arg(long, help_heading = "LoRA", value_name = "P", value_parser = probability)]
    pub lora_dropout: Option<f64>,
    /// Continue training this PEFT LoRA adapter, whose config gives the rank, scale and targets
    #[arg(long, help_heading = "LoRA", value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Hold the frozen weights of the decoder's linear layers as blocks of 8 or 4 bits
    #[arg(long, help_heading = "LoRA", value_name = "FORMAT", value_parser = quantization())]
    pub quantize: Option<Quantization>,
    /// Do not train the embeddings of tokens that the model never learnt, for a plain LoRA adapter
    #[arg(long, help_heading = "LoRA")]
    pub no_token_rows: bool,
    /// Write only the adapter, and no merged model
    #[arg(long, help_heading = "LoRA", overrides_with = "merge")]
    pub no_merge: bool,
    /// Undo --no-merge
    #[arg(long, help_heading = "LoRA")]
    merge: bool,

    /// Data to evaluate on [default: the validation split of --data, or the test set of a folder of images]
    #[arg(long, help_heading = "Evaluation", value_name = "PATH", num_args = 1..)]
    pub eval_data: Vec<PathBuf>,
    /// Hold this share of --data out of training, and evaluate on it
    #[arg(long, help_heading = "Evaluation", value_name = "X", value_parser = fraction)]
    #[arg(conflicts_with = "eval_data")]
    pub eval_fraction: Option<f64>,
    /// Evaluate after every N steps, besides before the first and after the last [default: a quarter of the steps]
    #[arg(long, help_heading = "Evaluation", value_name = "N", value_parser = steps())]
    pub eval_every: Option<u64>,
    /// Samples that the trained model continues in report.html [default: 2, or 0 under 20 steps]
    #[arg(long, help_heading = "Evaluation", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u8).range(..=100))]
    pub samples: Option<u8>,

    /// What the model learns
    #[arg(long, help_heading = "Objective", value_enum, default_value_t = ObjectiveFlag::Sft)]
    pub objective: ObjectiveFlag,
    /// How strongly DPO holds the model to its reference [default: 0.1]
    #[arg(long, help_heading = "Objective", value_name = "X", value_parser = positive)]
    pub dpo_beta: Option<f64>,
    /// Optimizer steps [default: 300]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = steps())]
    pub steps: Option<u64>,
    /// As many steps as go through the data this often
    #[arg(long, help_heading = "Training", value_name = "X", value_parser = positive)]
    #[arg(overrides_with = "steps")]
    pub epochs: Option<f64>,
    /// Samples in a step, over all ranks [default: 64 images, 16 for a preset, else 4]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = size())]
    pub batch_size: Option<usize>,
    /// The most tokens in a sample [default: 1024 for records; for text, 64 for tiny, else 256]
    #[arg(long, help_heading = "Data", value_name = "N", value_parser = size())]
    pub seq_len: Option<usize>,
    /// Gradient accumulation: the most samples that a rank holds at once [default: its share; with P stages, that over 8 P]
    #[arg(long, help_heading = "Training", value_name = "N", value_parser = size())]
    pub micro_batch_size: Option<usize>,
    /// The learning rate [default: 5e-5 from trained weights, 3e-4 with LoRA, else 1e-3 or the preset's]
    #[arg(long, help_heading = "Optimizer", value_name = "X", value_parser = not_negative)]
    pub lr: Option<f64>,
    /// Steps over which the learning rate rises to --lr [default: a twentieth of --steps]
    #[arg(long, help_heading = "Optimizer", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=MAX_STEPS))]
    pub warmup: Option<u64>,
    /// The learning rate after the warm-up
    #[arg(long, help_heading = "Optimizer", value_enum, default_value_t = ScheduleFlag::Cosine)]
    pub schedule: ScheduleFlag,
    /// The length of the decay of --schedule wsd [default: a fifth of --steps]
    #[arg(long, help_heading = "Optimizer", value_name = "N", value_parser = steps())]
    pub decay_steps: Option<u64>,
    /// The learning rate that the schedule falls to [default: a tenth of --lr for cosine, else 0]
    #[arg(long, help_heading = "Optimizer", value_name = "X", value_parser = not_negative)]
    pub min_lr: Option<f64>,
    /// AdamW's decay of the gradient's moving average
    #[arg(long, help_heading = "Optimizer", value_name = "X", default_value_t = 0.9)]
    #[arg(value_parser = probability)]
    pub adam_beta1: f64,
    /// AdamW's decay of the squared gradient's moving average
    #[arg(long, help_heading = "Optimizer", value_name = "X", default_value_t = 0.95)]
    #[arg(value_parser = probability)]
    pub adam_beta2: f64,
    /// The term that AdamW adds to its denominator
    #[arg(long, help_heading = "Optimizer", value_name = "X", default_value = "1e-8")]
    #[arg(value_parser = adam_eps)]
    pub adam_eps: f64,
    /// AdamW's decay of the matrices
    #[arg(long, help_heading = "Optimizer", value_name = "X", default_value_t = 0.1)]
    #[arg(value_parser = not_negative)]
    pub weight_decay: f64,
    /// Gradient clipping: the largest norm of the gradient, or 0 for none
    #[arg(long, help_heading = "Optimizer", value_name = "X", default_value_t = 1.0)]
    #[arg(value_parser = not_negative)]
    pub clip: f64,
    /// Overrides the dropout in the model's config
    #[arg(long, help_heading = "Training", value_name = "P", value_parser = probability)]
    pub dropout: Option<f64>,
    /// The seed of random weights, dropout and the order of the samples
    #[arg(long, help_heading = "Training", value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Take the samples in the order of the file
    #[arg(long, help_heading = "Training", overrides_with = "shuffle")]
    pub no_shuffle: bool,
    /// Undo --no-shuffle
    #[arg(long, help_heading = "Training")]
    pub shuffle: bool,

    /// Time the devices and links, and choose whichever of these flags are not given, and the micro-batches
    #[arg(long, help_heading = "Layout", value_name = "HOW", value_enum)]
    pub layout: Option<LayoutFlag>,
    /// Ranks to start here, unless a launcher did [default: the mesh's, or one for each GPU]
    #[arg(long, help_heading = "Layout", value_name = "N", value_parser = size())]
    pub nproc: Option<usize>,
    /// Pipeline stages, each with some of the layers. They send little, so they suit a slow network [default: 1]
    #[arg(long, help_heading = "Layout", value_name = "N", value_parser = stage_count())]
    pub pp: Option<usize>,
    /// The layers of each stage, such as 10,20. The last stage also has the output layer [default: by speed and memory]
    #[arg(long, help_heading = "Layout", value_name = "LIST", value_delimiter = ',')]
    #[arg(action = ArgAction::Set, value_parser = layer_count)]
    pub stages: Vec<usize>,
    /// More micro-batches that each stage runs ahead of the next, which hides a slow link and takes memory [default: by the link between machines]
    #[arg(long, help_heading = "Layout", value_name = "N")]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(..=64))]
    pub extra_in_flight: Option<usize>,
    /// Ranks that each hold a copy of the model [default: 1; with LoRA, all that are left if it fits]
    #[arg(long, help_heading = "Layout", value_name = "N", value_parser = size())]
    pub dp: Option<usize>,
    /// Ranks that each copy is sharded over [default: all that are left]
    #[arg(long, help_heading = "Layout", value_name = "N", value_parser = size())]
    pub fsdp: Option<usize>,
    /// Ranks that each layer's work is divided among [default: 1]
    #[arg(long, help_heading = "Layout", value_name = "N", value_parser = size())]
    pub tp: Option<usize>,
    /// Each data-parallel rank's share of the batch, such as 3,1 [default: equal]
    #[arg(long, help_heading = "Layout", value_name = "LIST", value_delimiter = ',')]
    #[arg(action = ArgAction::Set, value_parser = share)]
    pub shares: Vec<usize>,
    /// With --tp, also divide the positions between the layers
    #[arg(long, help_heading = "Layout")]
    pub sequence_parallel: bool,
    /// Gradient checkpointing: keep only each layer's input, and compute the rest again in backward
    #[arg(long, help_heading = "Layout")]
    pub recompute: bool,
    /// Undo --sequence-parallel
    #[arg(long, help_heading = "Layout", overrides_with = "sequence_parallel")]
    pub no_sequence_parallel: bool,
    /// Undo --recompute
    #[arg(long, help_heading = "Layout", overrides_with = "recompute")]
    pub no_recompute: bool,

    /// auto, cpu, wgpu or cuda, or a list with one for each rank here; auto takes a GPU if there is one
    #[arg(long, help_heading = "Hardware", default_value = "auto", value_delimiter = ',')]
    #[arg(action = ArgAction::Set)]
    pub device: Vec<DeviceChoice>,
    /// auto, nccl, tcp or quic; auto takes NCCL if each rank has its own CUDA device, else shared memory and TCP
    #[arg(long, help_heading = "Hardware", default_value = "auto")]
    pub comms: CommsChoice,
    /// CPU threads for each rank [default: cores / local ranks]
    #[arg(long, help_heading = "Hardware", value_name = "N", value_parser = thread_count())]
    pub threads: Option<usize>,
    /// The type of the arithmetic
    #[arg(long, help_heading = "Hardware", value_enum, default_value_t = PrecisionFlag::F32)]
    pub precision: PrecisionFlag,
    /// The type in which data-parallel ranks sum their gradients
    #[arg(long, help_heading = "Hardware", value_enum, default_value_t = ReduceDtype::F32)]
    pub reduce_dtype: ReduceDtype,
    /// On CUDA, round the factors of f32 matrix products to TF32, for speed
    #[arg(long, help_heading = "Hardware")]
    pub tf32: bool,
    /// On CUDA, run bf16 attention on cuBLAS, which is slower than the fused kernels
    #[arg(long, help_heading = "Hardware")]
    pub no_fused_attention: bool,
    /// A device's memory, such as 80GiB, or a list with one for each machine or rank, for the plan to fit [default: what the device says]
    #[arg(long, help_heading = "Hardware", value_name = "SIZE", value_parser = memory_size)]
    #[arg(action = ArgAction::Set, value_delimiter = ',')]
    pub memory: Vec<u64>,
    /// Start even if the plan says that a step will not fit
    #[arg(long, help_heading = "Hardware")]
    pub ignore_plan: bool,
    /// Write a timeline of three steps to profile.json in --out, for Perfetto
    #[arg(long, help_heading = "Hardware")]
    pub profile: bool,

    #[command(flatten)]
    pub cluster: ClusterOptions,

    /// The flags above as the run stores them.
    #[arg(skip)]
    pub run_flags: RunFlags,
    /// Whether `--data` is evaluated on, and nothing is trained.
    #[arg(skip)]
    pub only_evaluates: bool,
    /// The model that `gradmesh eval` takes as DPO's reference.
    #[arg(skip)]
    pub reference: Option<String>,
}

impl Options {
    /// What `--model` says, or the default preset's name.
    pub fn model_name(&self) -> &str {
        self.model.as_deref().unwrap_or(PRESETS[0].name)
    }

    /// The count of pipeline stages, if a flag gives it.
    pub fn stage_count(&self) -> Option<usize> {
        self.pp.or((!self.stages.is_empty()).then_some(self.stages.len()))
    }

    pub fn is_built_in_run(&self) -> bool {
        self.model.is_none() && self.data.is_empty()
    }
}
