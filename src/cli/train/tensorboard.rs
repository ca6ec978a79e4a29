//! A run's metrics as an event file for TensorBoard: protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;
use serde_json::Value;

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

fn event_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let is_ours = |name: &str| name.starts_with(PREFIX) && name.ends_with(SUFFIX);
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(move |entry| entry.file_name().to_str().is_some_and(is_ours)).map(|e| e.path())
}

impl EventFile {
    pub fn is_any_in(folder: &Path) -> bool {
        event_files(folder).next().is_some()
    }

    pub fn remove_all_in(folder: &Path) {
        event_files(folder).for_each(|path| drop(fs::remove_file(path)));
    }

    /// A new file, for a run that has `taken` steps. TensorBoard drops any later ones of earlier files.
    pub fn create(folder: &Path, taken: u64) -> Result<Self> {
        if taken == 0 {
            Self::remove_all_in(folder);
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

    /// A new file in place of all earlier ones, with the `rows` of metrics so far.
    pub fn recreate(folder: &Path, mut rows: impl Iterator<Item = Value>) -> Result<Self> {
        let mut events = Self::create(folder, 0)?;
        rows.try_for_each(|row| events.record(&row)).map(|()| events)
    }

    /// `row` is a step's line of metrics.
    pub fn record(&mut self, row: &Value) -> Result<()> {
        let initial = Vec::from_iter(scalars_under(row, "initial_eval_", "eval"));
        if !initial.is_empty() {
            self.write_scalars(0, initial)?;
        }
        let inputs = number(row.get("input_tokens").unwrap_or(&row["tokens"]));
        let mut scalars = vec![
            scalar("train/loss", number(&row["loss"])),
            scalar("train/grad_norm", number(&row["grad_norm"])),
            scalar("train/lr", number(&row["lr"])),
            scalar("system/step_seconds", number(&row["step_seconds"])),
            scalar("system/tokens_per_second", inputs / number(&row["step_seconds"])),
            scalar("system/peak_bytes", number(&row["peak_bytes"])),
        ];
        scalars.extend(scalars_under(row, "train_", "train"));
        scalars.extend(scalars_under(row, "eval_", "eval"));
        self.write_scalars(row["step"].as_u64().unwrap_or_default(), scalars)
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

/// JSON has null for a number that is not finite.
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

/// The keys of `row` that start with `prefix`, as scalars of the `group`.
fn scalars_under(row: &Value, prefix: &str, group: &str) -> impl Iterator<Item = SummaryValue> {
    row.as_object().into_iter().flatten().filter_map(move |(key, value)| {
        Some(scalar(format!("{group}/{}", key.strip_prefix(prefix)?), number(value)))
    })
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
