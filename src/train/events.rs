//! A run's metrics as an event file for TensorBoard: protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use super::step::StepReport;
use crate::{Error, Result};

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".gradmesh";
/// A `SessionLog` whose status is `START`.
const SESSION_START: &[u8] = &[0x08, 1];

pub(super) struct Events {
    path: PathBuf,
    file: File,
}

fn now() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl Events {
    /// A new file, for a run that has `taken` steps. TensorBoard drops any later ones of earlier files.
    pub fn create(folder: &Path, taken: u64) -> Result<Self> {
        let names = folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|own| own.file_name().into_string().ok());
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
        events.write(0, &field(3, b"brain.Event:2"))?;
        events.write(taken + 1, &field(7, SESSION_START)).map(|()| events)
    }

    pub fn record(&mut self, report: &StepReport) -> Result<()> {
        let evaluation = report.evaluation.as_ref();
        let scalars = [
            ("train/loss", Some(report.loss)),
            ("train/grad_norm", Some(report.grad_norm)),
            ("train/lr", Some(report.lr as f32)),
            ("eval/loss", evaluation.map(|own| own.eval_loss)),
            ("eval/accuracy", evaluation.and_then(|own| own.eval_accuracy).map(|own| own as f32)),
            ("system/step_seconds", Some(report.step_seconds as f32)),
            ("system/tokens_per_second", Some((report.tokens as f64 / report.step_seconds) as f32)),
            ("system/peak_bytes", Some(report.peak_bytes as f32)),
        ];
        // A `Summary.Value` has a tag, and in its field 2 a float.
        let value = |(tag, own): (&str, Option<f32>)| {
            Some(field(1, &[&field(1, tag.as_bytes()), &[0x15][..], &own?.to_le_bytes()].concat()))
        };
        self.write(
            report.step,
            &field(5, &Vec::from_iter(scalars.into_iter().filter_map(value).flatten())),
        )
    }

    /// An `Event` has a time, a step, and one more field.
    fn write(&mut self, step: u64, rest: &[u8]) -> Result<()> {
        let event = [&[0x09][..], &now().as_secs_f64().to_le_bytes(), &[0x10], &varint(step), rest]
            .concat();
        let length = (event.len() as u64).to_le_bytes();
        let frame = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&frame).map_err(|cause| Error::io("write", &self.path, cause))
    }
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn varint(value: u64) -> Vec<u8> {
    if value < 0x80 {
        vec![value as u8]
    } else {
        [vec![value as u8 | 0x80], varint(value >> 7)].concat()
    }
}

/// One whose content has a length.
fn field(number: u8, content: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2][..], &varint(content.len() as u64), content].concat()
}
