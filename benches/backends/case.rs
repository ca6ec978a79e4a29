//! A run to time or to check: its model, what it tunes and its data.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::{Args, ValueEnum};
use serde_json::{Map, json};

use crate::Result;
use crate::programs::{StepMetrics, gradmesh};
use crate::random::{record_lengths, token_ids};
use crate::shape::Shape;

const LORA_RANK: usize = 16;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Model {
    Smollm2,
    #[value(name = "llama-1b")]
    Llama1b,
    Tiny,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Tuning {
    Full,
    Lora,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Data {
    /// Samples of one length
    Dense,
    /// Twice as many records, of many lengths
    Ragged,
}

#[derive(Args)]
pub struct Case {
    pub model: Model,
    tuning: Tuning,
    pub data: Data,
    /// Samples in a dense batch
    #[arg(long, value_parser = crate::batch_size())]
    batch_size: usize,
}

pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|possible| possible.get_name().into()).unwrap_or_default()
}

impl Case {
    pub fn title(&self) -> String {
        [name(self.model), name(self.tuning), name(self.data)].join(", ")
    }

    pub fn shape(&self) -> Shape {
        let shape = match self.model {
            Model::Smollm2 => Shape::SMOLLM2,
            Model::Llama1b => Shape::LLAMA_1B,
            Model::Tiny => Shape::TINY,
        };
        Shape { batch: self.batch_size * if self.data == Data::Ragged { 2 } else { 1 }, ..shape }
    }

    pub fn lora_rank(&self) -> Option<usize> {
        (self.tuning == Tuning::Lora).then_some(LORA_RANK)
    }

    /// The inputs in each sample of the run.
    fn sample_lengths(&self, steps: usize) -> Vec<usize> {
        let shape = self.shape();
        match self.data {
            Data::Dense => vec![shape.length; steps * shape.batch],
            Data::Ragged => record_lengths(shape).take(steps * shape.batch).collect(),
        }
    }

    /// Its tokens are their ids in decimal, which both trainers read alike.
    pub fn write_data(&self, folder: &Path, steps: usize) -> Result<PathBuf> {
        let lengths = self.sample_lengths(steps);
        let mut ids = token_ids(self.shape().vocabulary).map(|id| id.to_string());
        let mut text = |tokens| Vec::from_iter(ids.by_ref().take(tokens)).join(" ");
        let (file, contents) = match self.data {
            Data::Dense => ("data.txt", text(lengths.iter().sum::<usize>() + 1)),
            Data::Ragged => {
                let record = |length| format!("{}\n", json!({ "text": text(length + 1) }));
                ("data.jsonl", lengths.iter().map(record).collect())
            }
        };
        fs::write(folder.join(file), contents)?;
        Ok(folder.join(file))
    }

    /// A folder with no weights, so that they start random.
    fn write_model(&self, folder: &Path) -> Result<()> {
        let shape = self.shape();
        let vocab = Map::from_iter((0..shape.vocabulary).map(|id| (id.to_string(), id.into())));
        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "unk_token": "0", "vocab": vocab },
        });
        fs::create_dir(folder)?;
        fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
        Ok(fs::write(folder.join("config.json"), shape.config_json())?)
    }

    /// Writes the model and the data in `folder`, and gives the command that trains on them.
    pub fn prepare(&self, folder: &Path, steps: usize, flags: &str) -> Result<Command> {
        let (Shape { batch, length, .. }, model) = (self.shape(), folder.join("model"));
        self.write_model(&model)?;
        let tuning = match self.lora_rank() {
            None => "--export-dtype bf16".into(),
            Some(rank) => format!("--lora-rank {rank} --no-merge"),
        };
        let mut command = gradmesh(&format!(
            "train --nproc 1 --steps {steps} --samples 0 --batch-size {batch} --seq-len {length} \
             --no-shuffle --schedule constant --warmup 0 {tuning} {flags}"
        ))?;
        command.arg("--model").arg(model).arg("--data").arg(self.write_data(folder, steps)?);
        Ok(command)
    }

    pub fn check_tokens(&self, metrics: &[StepMetrics], steps: usize) -> Result<()> {
        let lengths = self.sample_lengths(steps);
        let expected = lengths.chunks(self.shape().batch).map(|batch| batch.iter().sum::<usize>());
        if !metrics.iter().map(|step| step.tokens).eq(expected) {
            return Err("the steps did not have the tokens that the data gives them".into());
        }
        Ok(())
    }
}
