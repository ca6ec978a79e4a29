//! `.launch`, by which a restart finds its run on any disk, and tells it from another.

use std::fs;
use std::path::Path;

use super::rank::Rank;
use crate::checkpoint::fault::is_read_error;
use crate::durable::{replace_file, sync_folder};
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
            return Ok(Self { is_restart, first_launch: None, is_of_another_run: false });
        }
        let local = mark.and_then(|mark| mark.first);
        let tells = if is_restart { is_ours } else { holds_a_run };
        let told = local.as_deref().filter(|_| tells).unwrap_or_default();
        let all = consensus.world.exchange(told.as_bytes())?;
        let first_launch = all.iter().find(|id| !id.is_empty());
        let first_launch = first_launch.map(|id| String::from_utf8_lossy(id).into_owned());
        // A run that has a mark is on no disk without it.
        let differs = local != first_launch || local.is_none() && !options.resume;
        Ok(Self { is_restart, first_launch, is_of_another_run: holds_a_run && differs })
    }
}
