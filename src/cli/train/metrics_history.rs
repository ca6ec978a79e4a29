//! Gives each disk of a resumed run the metrics of the disk that has the most.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::files::METRICS_FILE;
use super::metrics_log::try_read_rows;
use super::rank::Rank;
use super::run_folder::RunFolder;
use super::tensorboard::EventFile;
use crate::cli::console::note;
use crate::durable::replace_file;
use crate::{Error, Result};

/// One disk's metrics, up to the step that the run resumes from.
#[derive(Default, Serialize, Deserialize)]
struct Summary {
    lines: u64,
    /// Of the steps and their losses. Times differ from disk to disk.
    checksum: u32,
    /// A disk that was away may hold as many steps, from before the run went back and changed.
    written_at: Option<Duration>,
}

impl Summary {
    fn of(folder: &Path, last_step: u64) -> Result<Self> {
        let (mut lines, mut checksum) = (0, crc32fast::Hasher::new());
        for row in try_read_rows(folder) {
            if let (step, row) = row?
                && step <= last_step
            {
                lines += 1;
                checksum.update(format!("{step} {}\n", row["loss"]).as_bytes());
            }
        }
        let modified = folder.join(METRICS_FILE).metadata().and_then(|file| file.modified());
        let written_at =
            modified.ok().and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        Ok(Self { lines, checksum: checksum.finalize(), written_at })
    }
}

/// Replaces the metrics of each disk that does not have the best up to `step`. Every rank calls it.
pub(super) fn share_history(rank: &Rank, folder: &RunFolder, step: u64) -> Result<()> {
    if let Some(history) = better_history(rank, folder, step)? {
        // The log makes them anew from the metrics.
        EventFile::remove_all_in(folder.path());
        if replace_file(&folder.path().join(METRICS_FILE), &history).is_err() {
            folder.hold_history(history);
        }
    }
    Ok(())
}

/// For a rank that keeps records, another disk's metrics if those are better than its own.
fn better_history(rank: &Rank, folder: &RunFolder, step: u64) -> Result<Option<Vec<u8>>> {
    let (consensus, path) = (&rank.consensus, folder.path().join(METRICS_FILE));
    let local = folder.keeps_records().then(|| Summary::of(folder.path(), step)).transpose();
    let unread = local.as_ref().err().cloned();
    let local = local.unwrap_or_else(|_| Some(Summary::default()));
    let all = consensus.world.exchange(serde_json::json!(local).to_string().as_bytes())?;
    let parse = |json: &Vec<u8>| serde_json::from_slice::<Summary>(json).ok();
    let all =
        Vec::from_iter(all.iter().map(parse).enumerate().filter_map(|(at, s)| Some((at, s?))));
    let Some((holder, best)) = all.iter().max_by_key(|(_, its)| (its.lines, its.written_at)) else {
        return Ok(None);
    };
    // The file that cannot be read may be the only one with every line.
    consensus.agree(unread.clone().filter(|_| best.lines < step).map_or(Ok(()), Err))?;
    if let Some(error) = unread {
        note(format!("warning: {error}; another disk's copy replaces it"));
    }
    let differs = |its: &Summary| (its.lines, its.checksum) != (best.lines, best.checksum);
    if !all.iter().any(|(_, its)| differs(its)) {
        return Ok(None);
    }
    let read = || fs::read(&path).map_err(|cause| Error::io("read", &path, cause));
    let sent = consensus.agree((consensus.world.rank() == *holder).then(read).transpose())?;
    let content = consensus.world.exchange(&sent.unwrap_or_default())?.swap_remove(*holder);
    Ok(local.is_some_and(|local| differs(&local)).then_some(content))
}
