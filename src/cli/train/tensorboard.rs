//! A run's metrics as an event file for TensorBoard: protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use super::progress::inputs_read;
use crate::train::{Evaluation, StepReport};
use crate::{Error, Result};

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".gradmesh";
const STATUS_START: i32 = 1;

/// The part of TensorBoard's `event.proto` that a run needs. One of the last three fields is set.
#[derive(Message)]
struct Event {
    #[prost(double, required, tag = "1")]
    wall_time: f64,
    #[prost(uint64, required, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<SummaryValue>,
}

#[derive(Message)]
struct SummaryValue {
    #[prost(string, tag = "1")]
    name: String,
    /// Without `required` a zero would be left out, and TensorBoard would see no value.
    #[prost(float, required, tag = "2")]
    simple_value: f32,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub(super) struct EventFile {
    path: PathBuf,
    file: File,
}

fn now() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl EventFile {
    /// A new file, for a run that has `taken` steps. TensorBoard drops any later ones of earlier files.
    pub fn create(folder: &Path, taken: u64) -> Result<Self> {
        let names = folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        for name in
            names.filter(|name| taken == 0 && name.starts_with(PREFIX) && name.ends_with(SUFFIX))
        {
            fs::remove_file(folder.join(name)).ok();
        }
        let time = now();
        let path =
            folder.join(format!("{PREFIX}{}.{:06}{SUFFIX}", time.as_secs(), time.subsec_micros()));
        let file = File::create(&path).map_err(|cause| Error::io("write", &path, cause))?;
        let mut events = Self { path, file };
        let file_version = Some("brain.Event:2".into());
        events.write(Event { file_version, ..Event::default() })?;
        let session_log = Some(SessionLog { status: STATUS_START });
        events.write(Event { step: taken + 1, session_log, ..Event::default() })?;
        Ok(events)
    }

    pub fn record(&mut self, report: &StepReport) -> Result<()> {
        if let Some(initial) = &report.initial_evaluation {
            self.write_scalars(0, evaluation_scalars(initial))?;
        }
        let mut scalars = vec![
            scalar("train/loss", report.loss.into()),
            scalar("train/grad_norm", report.grad_norm.into()),
            scalar("train/lr", report.learning_rate),
            scalar("system/step_seconds", report.step_seconds),
            scalar("system/tokens_per_second", inputs_read(report) / report.step_seconds),
            scalar("system/peak_bytes", report.peak_bytes as f64),
        ];
        let metrics = report.metrics.iter();
        scalars.extend(metrics.map(|(name, &mean)| scalar(format!("train/{name}"), mean)));
        scalars.extend(report.evaluation.iter().flat_map(evaluation_scalars));
        self.write_scalars(report.step, scalars)
    }

    fn write_scalars(&mut self, step: u64, values: Vec<SummaryValue>) -> Result<()> {
        self.write(Event { step, summary: Some(Summary { values }), ..Event::default() })
    }

    fn write(&mut self, mut event: Event) -> Result<()> {
        event.wall_time = now().as_secs_f64();
        let event = event.encode_to_vec();
        let length = (event.len() as u64).to_le_bytes();
        let frame = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&frame).map_err(|cause| Error::io("write", &self.path, cause))
    }
}

fn scalar(name: impl Into<String>, value: f64) -> SummaryValue {
    SummaryValue { name: name.into(), simple_value: value as f32 }
}

fn evaluation_scalars(Evaluation { loss, metrics, .. }: &Evaluation) -> Vec<SummaryValue> {
    let metrics = metrics.iter().map(|(name, &mean)| scalar(format!("eval/{name}"), mean));
    [scalar("eval/loss", f64::from(*loss))].into_iter().chain(metrics).collect()
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
