//! Restores the line of metrics that was lost with the rank which writes them.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use serde_json::Value;

use super::files::METRICS_FILE;
use crate::cli::console::note;

/// Appends `line`, which is that of `step`, if the metrics in `folder` end just before it.
pub(super) fn restore_last_line(folder: &Path, step: u64, line: &str) {
    let path = folder.join(METRICS_FILE);
    if let Err(cause) = append_if_next(&path, step, line) {
        note(format!("warning: cannot add step {step} to {}: {cause}", path.display()));
    }
}

fn append_if_next(path: &Path, step: u64, line: &str) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    let content = fs::read(path)?;
    let whole_len = content.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
    let mut lines = content[..whole_len].rsplit(|&byte| byte == b'\n');
    let last = lines.find_map(|line| serde_json::from_slice::<Value>(line).ok()?["step"].as_u64());
    if step.checked_sub(1) != Some(last.unwrap_or(0)) {
        return Ok(());
    }
    // Windows does not shorten a file that is open for appending.
    File::options().write(true).open(path)?.set_len(whole_len as u64)?;
    file.write_all(format!("{line}\n").as_bytes())
}
