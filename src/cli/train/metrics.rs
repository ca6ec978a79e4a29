//! `metrics.jsonl`, which has exactly one line for each step.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use super::step::StepReport;
use crate::{Error, Result};

pub(super) const METRICS_FILE: &str = "metrics.jsonl";

pub(super) struct Metrics {
    path: PathBuf,
    file: File,
    /// What a failed write has left. A full disk may have room again later.
    unwritten: Vec<u8>,
}

impl Metrics {
    /// Keeps the lines up to `step`, since later steps will be taken again. Also gives their count.
    pub fn continue_after(folder: &Path, step: u64) -> Result<(Self, u64)> {
        let path = folder.join(METRICS_FILE);
        let open = || {
            let mut options = File::options();
            let file = options.create(true).truncate(false).read(true).write(true).open(&path)?;
            let (bytes, lines) = lines_up_to(&file, step)?;
            file.set_len(bytes)?;
            Ok((File::options().append(true).open(&path)?, lines))
        };
        let (file, lines) = open().map_err(|cause: io::Error| Error::io("write", &path, cause))?;
        Ok((Self { path, file, unwritten: Vec::new() }, lines))
    }

    pub fn record(&mut self, report: &StepReport) -> Result<()> {
        self.unwritten.extend(serde_json::to_vec(report).unwrap_or_default());
        self.unwritten.push(b'\n');
        while !self.unwritten.is_empty() {
            match self.file.write(&self.unwritten) {
                Ok(0) => return Err(Error::io("write", &self.path, "it takes no more")),
                Ok(count) => drop(self.unwritten.drain(..count)),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(Error::io("write", &self.path, cause)),
            }
        }
        Ok(())
    }

    /// Keeps a loss of power from leaving a checkpoint without its steps' lines.
    pub fn sync(&self) {
        // A checkpoint is worth having even so.
        self.file.sync_data().ok();
    }
}

/// The length and count of the whole lines at the start that are of steps up to `last`.
fn lines_up_to(file: &File, last: u64) -> io::Result<(u64, u64)> {
    #[derive(serde::Deserialize)]
    struct Line {
        step: u64,
    }
    let (mut reader, mut line, mut bytes, mut lines) = (BufReader::new(file), Vec::new(), 0, 0);
    while last > 0 && reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        match serde_json::from_slice(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line)) {
            Ok(Line { step }) if step > last => break,
            Ok(_) => lines += 1,
            // Not ours to judge, or to remove.
            Err(_) => {}
        }
        bytes += line.len() as u64;
        line.clear();
    }
    Ok((bytes, lines))
}
