//! A file of JSON Lines with exactly one line for each step.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use gradmesh_comms::notice;

use super::callback::{Callback, RunStart};
use super::report::StepReport;
use crate::durable::parent_of;
use crate::{Error, Result};

/// A callback with which rank 0 writes each [`StepReport`] as a line of JSON.
///
/// A run keeps the file's lines up to the step that it starts from, and replaces the rest. If the
/// disk is full, training goes on, and lines are held until they can be written.
#[derive(Debug)]
pub struct MetricsFile {
    path: PathBuf,
    /// Only rank 0 opens it.
    file: Option<File>,
    /// What a failed write has left.
    unwritten: Vec<u8>,
    /// Why the file is behind, if it is.
    failure: Option<Error>,
}

impl MetricsFile {
    /// The file, and its folder, are created when training starts.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), file: None, unwritten: Vec::new(), failure: None }
    }

    /// Drops the lines after `step`, since those steps will be taken again. Counts the others.
    fn open_after(&mut self, step: u64) -> io::Result<u64> {
        fs::create_dir_all(parent_of(&self.path))?;
        let mut options = File::options();
        let file = options.create(true).truncate(false).read(true).write(true).open(&self.path)?;
        let (bytes, lines) = lines_up_to(&file, step)?;
        file.set_len(bytes)?;
        self.file = Some(File::options().append(true).open(&self.path)?);
        Ok(lines)
    }

    fn write(&mut self, report: &StepReport) -> Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        self.unwritten.extend(serde_json::to_vec(report).unwrap_or_default());
        self.unwritten.push(b'\n');
        while !self.unwritten.is_empty() {
            match file.write(&self.unwritten) {
                Ok(0) => return Err(Error::io("write", &self.path, "it takes no more")),
                Ok(count) => drop(self.unwritten.drain(..count)),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(Error::io("write", &self.path, &cause).with_source(cause)),
            }
        }
        Ok(())
    }
}

impl Callback for MetricsFile {
    fn on_start(&mut self, start: &RunStart) -> Result<()> {
        if start.mesh.rank() > 0 {
            return Ok(());
        }
        let taken = start.steps_taken;
        let lines = self
            .open_after(taken)
            .map_err(|cause| Error::io("write", &self.path, &cause).with_source(cause))?;
        if lines < taken {
            notice::warning(&format!(
                "{} has only {lines} of the {taken} steps so far",
                self.path.display()
            ));
        }
        Ok(())
    }

    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        let failure = self.write(report).err();
        if let (None, Some(error)) = (&self.failure, &failure) {
            notice::warning(&format!(
                "{error}; training continues, and the lines are held until they can be written"
            ));
        }
        self.failure = failure;
        Ok(())
    }

    /// Keeps a loss of power from leaving a checkpoint without its steps' lines.
    fn before_save(&mut self) -> Result<()> {
        if let Some(file) = &self.file {
            // The checkpoint is worth having even if this fails.
            file.sync_data().ok();
        }
        Ok(())
    }

    fn on_end(&mut self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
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
