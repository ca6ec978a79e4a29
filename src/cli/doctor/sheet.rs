//! Where `doctor` writes: the terminal, and with `--report` a file too.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::cli::console::say;
use crate::{Error, Result};

/// Each line reaches the file at once, so a driver that crashes leaves all that came before.
pub(super) struct Sheet {
    file: Option<(PathBuf, File)>,
    /// The count of lines that say `FAILS:`.
    pub failures: usize,
}

impl Sheet {
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self { file: None, failures: 0 }) };
        let file = File::create(path).map_err(|cause| {
            Error::Input(format!("cannot write the report to {}: {cause}", path.display()))
        })?;
        Ok(Self { file: Some((path.into(), file)), failures: 0 })
    }

    pub fn line(&mut self, line: impl AsRef<str>) -> Result<()> {
        let line = line.as_ref();
        say(line);
        self.failures += usize::from(line.contains("FAILS:"));
        let Some((path, file)) = &mut self.file else { return Ok(()) };
        writeln!(file, "{line}").map_err(|cause| Error::io("write", path, cause))
    }

    pub fn section(&mut self, title: &str, lines: impl IntoIterator<Item = String>) -> Result<()> {
        for (index, line) in lines.into_iter().enumerate() {
            self.line(format!("{:10}{line}", if index == 0 { title } else { "" }))?;
        }
        Ok(())
    }
}
