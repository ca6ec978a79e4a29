//! A file of JSON Lines with exactly one line for each step.

use std::error::Error as _;
use std::fs::{self, File};
use std::io::ErrorKind::{QuotaExceeded, StorageFull};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use gradmesh_comms::notice;

use super::callback::{Callback, RunStart};
use super::report::StepReport;
use crate::durable::{parent_of, replace_file};
use crate::{Error, Result};

/// A callback with which rank 0 writes each [`StepReport`] as a line of JSON.
///
/// A run keeps the file's lines up to the step that it starts from, and replaces the rest. If the
/// disk is full, training goes on, and lines are held until they can be written.
#[derive(Debug)]
pub struct MetricsFile {
    path: PathBuf,
    /// Whether this rank writes it, whatever its number.
    is_on_any_rank: bool,
    /// The step that the run started from, once it has, on a rank that writes.
    start: Option<u64>,
    /// What replaces the file's content when it is opened.
    history: Option<Vec<u8>>,
    /// The line of step `start`, in case the file ends just before it.
    last_line: Option<String>,
    /// Absent for as long as a full disk keeps it from being opened.
    file: Option<File>,
    /// What a failed write has left.
    unwritten: Vec<u8>,
    /// Why the file is behind, if it is.
    failure: Option<Error>,
}

impl MetricsFile {
    /// The file, and its folder, are created when training starts.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            is_on_any_rank: false,
            start: None,
            history: None,
            last_line: None,
            file: None,
            unwritten: Vec::new(),
            failure: None,
        }
    }

    /// For the one rank that writes on its disk. `history` is another disk's file, if that is better.
    pub(crate) fn on_this_rank(path: PathBuf, history: Option<Vec<u8>>) -> Self {
        Self { is_on_any_rank: true, history, ..Self::new(path) }
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.failure.is_some()
    }

    /// Drops the lines after `step`, since those steps will be taken again.
    fn open_after(&mut self, step: u64) -> Result<()> {
        let path = &self.path;
        let failed = |action| move |cause| Error::io(action, path, &cause).with_source(cause);
        fs::create_dir_all(parent_of(path)).map_err(failed("write"))?;
        if let Some(history) = &self.history {
            replace_file(path, history)?;
            self.history = None;
        }
        let mut options = File::options();
        let file = options.create(true).truncate(false).read(true).write(true).open(path);
        let file = file.map_err(failed("write"))?;
        let (bytes, lines) = lines_up_to(&file, step).map_err(failed("read"))?;
        let appending = file.set_len(bytes).and_then(|()| File::options().append(true).open(path));
        self.file = Some(appending.map_err(failed("write"))?);
        if let Some(line) = self.last_line.take().filter(|_| lines + 1 == step) {
            self.unwritten.splice(..0, line.bytes().chain([b'\n']));
        } else if lines < step {
            let path = path.display();
            notice::warning(&format!("{path} has only {lines} of the {step} steps so far"));
        }
        Ok(())
    }

    fn note_outcome(&mut self, outcome: Result<()>) {
        if let (None, Err(error)) = (&self.failure, &outcome) {
            notice::warning(&format!(
                "{error}; training continues, and the lines are held until they can be written"
            ));
        }
        self.failure = outcome.err();
    }

    /// Writes all that is held.
    fn catch_up(&mut self) -> Result<()> {
        if let (None, Some(start)) = (&self.file, self.start) {
            self.open_after(start)?;
        }
        let Some(file) = &mut self.file else { return Ok(()) };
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
        if start.mesh.rank() > 0 && !self.is_on_any_rank {
            return Ok(());
        }
        (self.start, self.file) = (Some(start.steps_taken), None);
        self.last_line = start.last_line.map(Into::into);
        match self.catch_up() {
            Err(error) if self.history.is_none() && !is_of_full_disk(&error) => return Err(error),
            outcome => self.note_outcome(outcome),
        }
        Ok(())
    }

    fn on_step(&mut self, report: &StepReport) -> Result<()> {
        if self.start.is_some() {
            self.unwritten.extend(serde_json::to_vec(report).unwrap_or_default());
            self.unwritten.push(b'\n');
            let outcome = self.catch_up();
            self.note_outcome(outcome);
        }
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
        self.failure = self.catch_up().err();
        self.failure.clone().map_or(Ok(()), Err)
    }
}

fn is_of_full_disk(error: &Error) -> bool {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| matches!(cause.kind(), StorageFull | QuotaExceeded))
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
