//! `.launch`, by which a restart finds its run on any disk, and tells it from another.

use std::fs;
use std::path::Path;

use super::rank::Rank;
use crate::checkpoint::fault::is_read_error;
use crate::checkpoint::folder::Folder;
use crate::durable::{replace_file, sync_folder};
use crate::train::CheckpointDir;
use crate::{Error, Result};

const MARK_FILE: &str = ".launch";

/// The ids of two launches, each on a line.
pub(super) struct LaunchMark {
    /// The last that has written on this disk.
    latest: String,
    /// The one that began the run. Earlier releases left it out.
    first: Option<String>,
}

impl LaunchMark {
    pub fn new(latest: &str, first: Option<&str>) -> Self {
        Self { latest: latest.into(), first: Some(first.unwrap_or(latest).into()) }
    }

    fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MARK_FILE);
        let text = match fs::read(&path) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(cause) if is_read_error(&cause) => return Err(Error::io("read", &path, cause)),
            Err(_) => return Ok(None),
        };
        let mut lines = text.lines().map(String::from);
        Ok(lines.next().map(|latest| Self { latest, first: lines.next() }))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let text = format!("{}\n{}\n", self.latest, self.first.as_ref().unwrap_or(&self.latest));
        replace_file(&folder.join(MARK_FILE), text.as_bytes()).and_then(|()| sync_folder(folder))
    }

    pub fn remove(folder: &Path) -> Result<()> {
        let path = folder.join(MARK_FILE);
        match fs::remove_file(&path) {
            Err(cause) if is_read_error(&cause) => Err(Error::io("remove", &path, cause)),
            _ => Ok(()),
        }
    }
}

pub(super) fn was_started_by(folder: &Path, launch_id: Option<&str>) -> bool {
    let is_marked = |id| matches!(LaunchMark::read(folder), Ok(Some(mark)) if mark.latest == id);
    launch_id.is_some_and(is_marked)
}

/// What the marks on all disks say of the run that a job is to write.
#[derive(Default)]
pub(super) struct Lineage {
    /// Whether this launch has started it before.
    pub is_restart: bool,
    /// The launch that began it, if the job resumes it.
    pub first_launch: Option<String>,
    /// Whether the job resumes a run, and this rank's disk holds another.
    pub is_of_another_run: bool,
}

impl Lineage {
    /// `holds_a_run` says whether this rank speaks for a `folder` with a run's files. Every rank
    /// calls it.
    pub fn find(rank: &Rank, folder: &Path, holds_a_run: bool) -> Result<Self> {
        let Rank { options, consensus, .. } = rank;
        let mark = consensus.agree(LaunchMark::read(folder))?;
        let is_ours = mark.as_ref().is_some_and(|mark| Some(&*mark.latest) == rank.launch_id());
        let [is_restart] = consensus.any([is_ours])?;
        if !is_restart && !options.resume {
            return Ok(Self::default());
        }
        let local = mark.and_then(|mark| mark.first);
        let tells = if is_restart { is_ours } else { holds_a_run };
        let told = from_all_ranks(rank, local.iter().filter(|_| tells))?;
        // Disks that were empty when this launch went on without the run's take it for the first.
        let first_launch = told.into_iter().min_by_key(|id| Some(&**id) == rank.launch_id());
        let is_marked_alike =
            is_ours || local == first_launch && (local.is_some() || options.resume);

        // A copy made with `cp out/*` has no mark, and is known by its saves.
        let [any_lacks_mark] =
            consensus.any([holds_a_run && !is_marked_alike && local.is_none()])?;
        let saves = if any_lacks_mark && holds_a_run { save_ids(folder) } else { Vec::new() };
        let saves_of_run = from_all_ranks(rank, saves.iter().filter(|_| is_marked_alike))?;
        let is_copy = local.is_none() && saves.iter().any(|id| saves_of_run.contains(id));
        let is_of_another_run = holds_a_run && !is_marked_alike && !is_copy;
        Ok(Self { is_restart, first_launch, is_of_another_run })
    }
}

/// Every rank's `ids`, in rank order.
fn from_all_ranks<'a>(rank: &Rank, ids: impl Iterator<Item = &'a String>) -> Result<Vec<String>> {
    let lines: String = ids.flat_map(|id| [id, "\n"]).collect();
    let all = rank.consensus.world.exchange(lines.as_bytes())?.concat();
    Ok(String::from_utf8_lossy(&all).lines().map(String::from).collect())
}

/// Of the checkpoints in a run's `folder` that can be opened.
fn save_ids(folder: &Path) -> Vec<String> {
    let dir = CheckpointDir::of_run(folder);
    let id_of = |step| Some(Folder::open(&dir.path(step)).ok()?.manifest.id);
    dir.steps().unwrap_or_default().into_iter().filter_map(id_of).collect()
}
